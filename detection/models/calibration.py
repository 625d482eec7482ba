"""The images that int8 is calibrated on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detection.config.settings import Settings
from detection.config.values import pairs_as_map
from detection.data.checking import check_dataset
from detection.data.dataset import Dataset, Sample, seeded_sample
from detection.data.factory import label_options, open_inventory
from detection.data.formats.layouts import open_dataset
from detection.data.inventory import Entry, without_copies
from detection.evaluation.class_matching import match_classes
from detection.processing.preprocessing import Preprocessor
from detection.processing.small_objects import in_crops
from detection.structures import Size
from detection.utils.errors import InputError, counted, muted_notices, notify
from detection.utils.extras import require

_REVISION = 2  # in cache keys and fingerprints: raise it with any change to the quantised graph


@dataclass(frozen=True)
class Calibration:
    """The images that a model is quantised on, and the accuracy that it may lose on them."""

    dataset: Dataset
    resizer: Preprocessor
    categories: dict[int, int] | None = None  # from a class to the dataset's; None if unlabelled
    max_loss: float | None = None  # as a fraction of the float model's accuracy
    tile: Size | None = None  # the size of the crops that the dataset holds in place of its images

    @property
    def samples(self) -> list[Sample]:
        return [sample for sample in self.dataset.samples if not sample.fault]

    @property
    def fingerprint(self) -> dict[str, Any]:
        """The fingerprint of everything but the network that the quantised graph depends on."""
        labels = (
            [self.dataset.annotations_digest(), str(self.categories)] if self.max_loss else None
        )
        images = [sample.digest[:16] for sample in self.samples]
        return {
            "images": images,
            "resizer": str(self.resizer),
            "max_loss": self.max_loss,
            "labels": labels,
            "rewrites": _REVISION,
        } | ({"tile": list(self.tile)} if self.tile else {})


def build_calibration(settings: Settings, resizer: Preprocessor) -> Calibration:
    """Reads and checks the images that the settings name for calibration."""
    wanted, model = settings.int8, settings.model
    if not wanted.calibration:
        raise InputError(
            "INT8 needs images to calibrate on, separate from the evaluation images. Give "
            "--calibration a folder of about 100 images, or a video."
        )
    require("int8", "nncf")
    try:
        inventory = open_dataset(Path(wanted.calibration), "train", options=label_options(settings))
    except InputError:
        inventory = open_dataset(Path(wanted.calibration), options=label_options(settings))
    entries = _not_scored(inventory.entries, settings)
    entries = seeded_sample(entries, wanted.images, settings.system.seed)
    names = model.class_names or None
    dataset = check_dataset(
        inventory,
        entries,
        class_names=names or [str(label) for label in range(model.n_classes)],
        skip_bad=settings.dataset.skip_bad,
        pixel_range=settings.dataset.pixel_range,
    )
    categories = None
    if wanted.max_loss and dataset.used_categories:
        class_map = pairs_as_map(settings.dataset.class_map)
        categories = match_classes(names, model.n_classes, dataset, class_map).categories
    tile = settings.tiling.size if settings.tiling else None
    dataset = in_crops(dataset, tile) if tile else dataset
    return Calibration(dataset, resizer, categories, wanted.max_loss or None, tile)


def _not_scored(entries: Sequence[Entry], settings: Settings) -> Sequence[Entry]:
    """Leaves out the images of the dataset that is to be scored, unless that leaves none."""
    try:
        with muted_notices():
            dataset = open_inventory(settings, download=False) if settings.dataset.path else None
    except InputError:  # a job that needs the dataset says so itself
        dataset = None
    scored = dataset.entries if dataset else ()
    scored = seeded_sample(scored, settings.dataset.limit or len(scored), settings.system.seed)
    kept = without_copies(entries, (entry.path for entry in scored))
    if 0 < len(kept) < len(entries):
        shared = counted(len(entries) - len(kept), "image")
        notify(f"Left {shared} out of the calibration, because the dataset has the same.")
    return kept or entries
