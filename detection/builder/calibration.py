"""From a resolved config to the images that INT8 is calibrated on."""

from collections.abc import Sequence
from pathlib import Path

from yacs.config import CfgNode

from detection.builder.dataset import label_options, open_inventory
from detection.config.values import pairs_as_map
from detection.data.checking import check_dataset
from detection.data.copies import without_copies
from detection.data.dataset import seeded_sample
from detection.data.formats.layouts import open_dataset
from detection.data.inventory import Entry
from detection.data.resizing import Preprocessor
from detection.errors import InputError, counted, muted_notices, notify
from detection.evaluation.class_matching import match_classes
from detection.export.quantization import Calibration


def build_calibration(config: CfgNode, resizer: Preprocessor) -> Calibration:
    settings, model = config.int8, config.model
    try:
        inventory = open_dataset(Path(settings.calibration), "train", options=label_options(config))
    except InputError:
        inventory = open_dataset(Path(settings.calibration), options=label_options(config))
    # Ranges alone do not flatter the images that they come from. A choice of layers does.
    entries = _not_scored(inventory.entries, config) if settings.max_loss else inventory.entries
    entries = seeded_sample(entries, settings.images, config.system.seed)
    names = model.class_names or None
    dataset = check_dataset(
        inventory,
        entries,
        class_names=names or [str(label) for label in range(model.n_classes)],
        skip_bad=config.dataset.skip_bad,
        pixel_range=config.dataset.pixel_range,
    )
    categories = None
    if settings.max_loss and dataset.used_categories:
        class_map = pairs_as_map(config.dataset.class_map)
        categories = match_classes(names, model.n_classes, dataset, class_map).categories
    return Calibration(dataset, resizer, categories, settings.max_loss or None)


def _not_scored(entries: Sequence[Entry], config: CfgNode) -> Sequence[Entry]:
    """Leaves out the images of the dataset that is to be scored, unless that leaves none."""
    try:
        with muted_notices():
            dataset = open_inventory(config, download=False) if config.dataset.path else None
    except InputError:  # a job that needs the dataset says so itself
        dataset = None
    scored = dataset.entries if dataset else ()
    scored = seeded_sample(scored, config.dataset.limit or len(scored), config.system.seed)
    kept = without_copies(entries, (entry.path for entry in scored))
    if 0 < len(kept) < len(entries):
        shared = counted(len(entries) - len(kept), "image")
        notify(f"Left {shared} out of the calibration, because the dataset has the same.")
    return kept or entries
