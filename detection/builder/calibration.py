"""From a resolved config to the images that INT8 is calibrated on."""

from pathlib import Path

from yacs.config import CfgNode

from detection.config.values import pairs_as_map
from detection.data.checking import check_dataset
from detection.data.dataset import seeded_sample
from detection.data.formats.layouts import open_dataset
from detection.data.resizing import Preprocessor
from detection.errors import InputError
from detection.evaluation.class_matching import match_classes
from detection.export.quantization import Calibration


def build_calibration(config: CfgNode, resizer: Preprocessor) -> Calibration:
    settings, model = config.int8, config.model
    try:
        inventory = open_dataset(Path(settings.calibration), "train")
    except InputError:
        inventory = open_dataset(Path(settings.calibration))
    entries = seeded_sample(inventory.entries, settings.images, config.system.seed)
    names = model.class_names or None
    dataset = check_dataset(
        inventory,
        entries,
        class_names=names or [str(label) for label in range(model.n_classes)],
        skip_bad=config.dataset.skip_bad,
    )
    categories = None
    if settings.max_loss and dataset.used_categories:
        class_map = pairs_as_map(config.dataset.class_map)
        categories = match_classes(names, model.n_classes, dataset, class_map).categories
    return Calibration(dataset, resizer, categories, settings.max_loss or None)
