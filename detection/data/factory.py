"""Reading, sampling and checking the dataset that the settings name."""

from collections.abc import Collection, Sequence
from pathlib import Path

from detection.config.options import GENERATED
from detection.config.settings import Settings
from detection.config.values import pairs_as_map
from detection.data import coco_download as coco
from detection.data.checking import check_dataset
from detection.data.dataset import Dataset, seeded_sample
from detection.data.formats.box_fields import NO_IGNORE_FIELD
from detection.data.formats.layouts import NoDatasetError, open_dataset
from detection.data.formats.options import LabelOptions
from detection.data.inventory import Entry, Inventory
from detection.data.merging import with_merged_categories
from detection.data.scenes import generated_scenes
from detection.utils.errors import InputError, counted, notify, suggestion
from detection.utils.locations import download_folder, usual_places


def build_dataset(
    settings: Settings,
    *,
    class_names: Sequence[str] | None = None,
    max_images: int | None = None,
    needs_images: bool = True,
    download: bool = False,
    has_labels: bool = True,
) -> Dataset:
    """Reads, samples and checks the dataset. `download` fetches what is missing of COCO val2017.

    With `max_images`, any that many images will do, so none is downloaded for it. Without
    `has_labels`, any that it has are left out.
    """
    wanted, seed = settings.dataset, settings.system.seed
    is_optional = bool(max_images) and not wanted.path
    download = download and not is_optional
    inventory = None if wanted.path == GENERATED else open_inventory(settings, download)
    if inventory and not has_labels:
        inventory = inventory.without_labels()
    entries = inventory.entries if inventory else ()
    if is_optional:  # a limited download leaves only some of them
        entries = tuple(entry for entry in entries if entry.path.is_file())
    if inventory is None or not entries:
        if wanted.path != GENERATED:
            can_download = wanted.name == "coco" and not is_optional
            hint = " --download fetches COCO." if can_download else ""
            notify(
                f"No --data, and no dataset in data/{wanted.name}: using generated scenes.{hint}"
            )
        _require_ignore_field(wanted.ignore_field, "Generated scenes", ())
        scenes = generated_scenes(wanted.scenes, seed)
        return scenes.sample(wanted.limit, seed) if wanted.limit else scenes

    entries = (seeded_sample(entries, wanted.limit, seed) if wanted.limit else entries)[:max_images]
    if needs_images:
        _complete_coco(inventory, entries, settings, download)
    dataset = check_dataset(
        inventory,
        entries,
        class_names=class_names,
        skip_bad=wanted.skip_bad,
        needs_images=needs_images,
        pixel_range=wanted.pixel_range,
    )
    return with_merged_categories(dataset, pairs_as_map(wanted.class_map))


def label_options(settings: Settings) -> LabelOptions:
    """Returns how label files are to be read."""
    wanted = settings.dataset
    return LabelOptions(
        has_keypoints={"keypoints": True, "polygons": False}.get(wanted.long_labels),
        voc_origin=None if wanted.voc_origin == "auto" else int(wanted.voc_origin),
        frames=wanted.frames,
        ignore_field=wanted.ignore_field,
        box_format=None if wanted.box_format == "auto" else wanted.box_format,
    )


def open_inventory(settings: Settings, download: bool) -> Inventory | None:
    """Reads the dataset's labels. Returns None if none is named or found in the usual places."""
    wanted, options = settings.dataset, label_options(settings)
    places = [Path(wanted.path)] if wanted.path else usual_places("data", wanted.name)
    for place in places:
        try:
            found = open_dataset(place, wanted.split, wanted.test.annotation, options=options)
        except NoDatasetError as error:
            refusal = error
        else:
            _require_ignore_field(wanted.ignore_field, found.source, found.field_names)
            return found
    folder = places[0] if wanted.path else download_folder() / "data" / wanted.name
    is_coco = wanted.name == "coco" and coco.ANNOTATIONS.endswith(f"/{wanted.test.annotation}")
    # A folder that holds anything but an interrupted download is the user's own.
    is_free = not folder.suffix and all(".zip" in path.name for path in folder.glob("*"))
    if download and is_coco and (is_free or not wanted.path):
        return open_dataset(coco.download_annotations(settings.download.coco_url, folder))
    if wanted.path:
        raise refusal
    return None


def _require_ignore_field(name: str, source: str, present: Collection[str]) -> None:
    if name not in ("", NO_IGNORE_FIELD, *present):
        fix = suggestion(name, sorted(present)) or " Leave it out."
        raise InputError(
            f"{source}: no object has the field `{name}` that `dataset.ignore_field` names.{fix}"
        )


def _complete_coco(
    inventory: Inventory, entries: Sequence[Entry], settings: Settings, download: bool
) -> None:
    if not Path(inventory.source).match(coco.ANNOTATIONS):
        return
    missing = [e.path for e in entries if coco.is_coco_image(e.name) and not e.path.is_file()]
    if missing and download:
        coco.download_images(settings.download.coco_url, missing)
    elif missing:
        notify(
            f"{counted(len(missing), 'COCO image is', 'COCO images are')} missing. Add --download "
            "to fetch what is missing."
        )
