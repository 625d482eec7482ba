"""How many detections of an image are kept and scored: the standard limits, or enough for all."""

from collections import Counter

from detection.config.settings import Settings
from detection.data.dataset import Dataset
from detection.structures import Tiling

STANDARD_CAP = 100  # detections per image and class, as COCO's protocol has it
STANDARD_LIMIT = 300  # detections per image, as NMS usually keeps and LVIS scores
CAP_KEY, LIMIT_KEY = "eval.max_detections", "inference.nms_max_detections"
STANDARD_CAPS = {CAP_KEY: STANDARD_CAP, LIMIT_KEY: STANDARD_LIMIT}


def scoring_cap(dataset: Dataset, setting: int | str = "auto") -> int:
    """Returns the most detections that are scored per image and class, or per image in LVIS."""
    if isinstance(setting, int):
        return setting
    if dataset.is_federated:
        return STANDARD_LIMIT
    return _fitted(STANDARD_CAP, most_of_one_class(dataset))


def detection_limit(dataset: Dataset, settings: Settings) -> int:
    """Returns the most detections that a detector keeps per image, or per tile."""
    if isinstance(setting := settings.inference.nms_max_detections, int):
        return setting
    if dataset.is_federated:
        return STANDARD_LIMIT
    return _fitted(STANDARD_LIMIT, most_objects(dataset, settings.tiling))


def fitted_caps(settings: Settings, dataset: Dataset) -> dict[str, int]:
    """Returns both limits under their config keys, with `auto` resolved for the dataset."""
    return {
        CAP_KEY: scoring_cap(dataset, settings.eval.max_detections),
        LIMIT_KEY: detection_limit(dataset, settings),
    }


def most_objects(dataset: Dataset, tiling: Tiling | None = None) -> int:
    """Counts the objects of the most crowded image, or about those of the most crowded tile."""
    width, height = tiling.size if tiling else (0, 0)
    places = Counter(
        (index, label.box[0] // width, label.box[1] // height) if tiling else index
        for index, sample in enumerate(dataset.samples)
        for label in sample.annotations
        if label.counts
    )
    return max(places.values(), default=0)


def most_of_one_class(dataset: Dataset) -> int:
    """Counts the most objects that one class has in one image."""
    cells = Counter(
        (index, label.category)
        for index, sample in enumerate(dataset.samples)
        for label in sample.annotations
        if label.counts
    )
    return max(cells.values(), default=0)


def _fitted(standard: int, objects: int) -> int:
    """Keeps the standard limit if it has room for every object, so that figures stay comparable.

    Otherwise it leaves room for as many false positives as objects, in whole hundreds.
    """
    return standard if objects <= standard else -(-2 * objects // 100) * 100
