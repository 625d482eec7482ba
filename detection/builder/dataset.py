"""From a resolved config to the images to run on."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from detection.config.merging import Settings, as_tree
from detection.config.options import GENERATED
from detection.data.checking import check_dataset
from detection.data.dataset import Dataset, seeded_sample
from detection.data.formats.box_fields import NO_IGNORE_FIELD
from detection.data.formats.layouts import NoDatasetError, open_dataset
from detection.data.formats.options import LabelOptions
from detection.data.inventory import Entry, Inventory
from detection.data.scenes import generated_scenes
from detection.downloads import coco
from detection.errors import InputError, counted, notify, suggestion
from detection.locations import download_folder, usual_places


def dataset_from_settings(settings: Settings, **options: Any) -> Dataset:
    """Builds the dataset that dotted config keys describe. The options are `build_dataset`'s."""
    return build_dataset(as_tree(settings), **options)


def build_dataset(
    config: CfgNode,
    *,
    class_names: Sequence[str] | None = None,
    any_few: int | None = None,
    needs_images: bool = True,
    download: bool = False,
) -> Dataset:
    """Reads, samples and checks the dataset. `download` fetches what is missing of COCO val2017.

    `any_few` asks for no more than that many images, whichever are at hand.
    """
    settings, seed = config.dataset, config.system.seed
    is_optional = bool(any_few) and not settings.path
    download = download and not is_optional
    inventory = None if settings.path == GENERATED else open_inventory(config, download)
    entries = inventory.entries if inventory else ()
    if is_optional:  # a limited download leaves only some of them
        entries = tuple(entry for entry in entries if entry.path.is_file())
    if inventory is None or not entries:
        if settings.path != GENERATED:
            can_download = settings.name == "coco" and not is_optional
            hint = " --download fetches COCO." if can_download else ""
            notify(
                f"No --data, and no dataset in data/{settings.name}: using generated scenes.{hint}"
            )
        _require_ignore_field(settings.ignore_field, "Generated scenes", ())
        scenes = generated_scenes(settings.scenes, seed)
        return scenes.sample(settings.limit, seed) if settings.limit else scenes

    entries = (seeded_sample(entries, settings.limit, seed) if settings.limit else entries)[
        :any_few
    ]
    if needs_images:
        _complete_coco(inventory, entries, config, download)
    return check_dataset(
        inventory,
        entries,
        class_names=class_names,
        skip_bad=settings.skip_bad,
        needs_images=needs_images,
        pixel_range=settings.pixel_range,
    )


def voc_origin(config: CfgNode) -> int | None:
    return None if config.dataset.voc_origin == "auto" else int(config.dataset.voc_origin)


def label_options(config: CfgNode) -> LabelOptions:
    """How the config says that label files are to be read."""
    return LabelOptions(
        has_keypoints={"keypoints": True, "polygons": False}.get(config.dataset.long_labels),
        voc_origin=voc_origin(config),
        ignore_field=config.dataset.ignore_field,
        box_format=None if config.dataset.box_format == "auto" else config.dataset.box_format,
    )


def open_inventory(config: CfgNode, download: bool) -> Inventory | None:
    """Reads the dataset's labels. Returns None if none is named or found in the usual places."""
    settings, options = config.dataset, label_options(config)
    places = [Path(settings.path)] if settings.path else usual_places("data", settings.name)
    for place in places:
        try:
            found = open_dataset(place, settings.split, settings.test.annotation, options=options)
        except NoDatasetError as error:
            refusal = error
        else:
            _require_ignore_field(settings.ignore_field, found.source, found.field_names)
            return found
    folder = places[0] if settings.path else download_folder() / "data" / settings.name
    is_coco = settings.name == "coco" and coco.ANNOTATIONS.endswith(f"/{settings.test.annotation}")
    # A folder that holds anything but an interrupted download is the user's own.
    is_free = not folder.suffix and all(".zip" in path.name for path in folder.glob("*"))
    if download and is_coco and (is_free or not settings.path):
        return open_dataset(coco.download_annotations(config.download.coco_url, folder))
    if settings.path:
        raise refusal
    return None


def _require_ignore_field(name: str, source: str, present: Collection[str]) -> None:
    if name not in ("", NO_IGNORE_FIELD, *present):
        fix = suggestion(name, sorted(present)) or " Leave it out."
        raise InputError(
            f"{source}: no object has the field `{name}` that `dataset.ignore_field` names.{fix}"
        )


def _complete_coco(
    inventory: Inventory, entries: Sequence[Entry], config: CfgNode, download: bool
) -> None:
    if not Path(inventory.source).match(coco.ANNOTATIONS):
        return
    missing = [e.path for e in entries if coco.is_coco_image(e.name) and not e.path.is_file()]
    if missing and download:
        coco.download_images(config.download.coco_url, missing)
    elif missing:
        notify(
            f"{counted(len(missing), 'COCO image is', 'COCO images are')} missing. Add --download "
            "to fetch what is missing."
        )
