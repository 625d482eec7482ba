"""Noticing detections whose classes or coordinates mean something else than they should."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from pycocotools.mask import iou

from detection.data.dataset import Annotation, Dataset
from detection.errors import listing, notify
from detection.evaluation.matches import Matches
from detection.evaluation.results import Results

_CONFIDENT, _FEWEST, _MOST_IMAGES = 0.25, 10, 1000
_LOW_PRECISION = 0.15


def warn_of_misplaced_boxes(origin: str, matches: Matches) -> None:
    """Warns if a user's own code finds nothing, or is confident and nearly always wrong."""
    outcomes = matches.outcomes_at_iou_50()
    hits = outcomes[outcomes[:, 1] >= _CONFIDENT, 2]
    if not len(matches.score):
        notify(f"{origin}: there are no detections of the dataset's classes.")
    elif len(hits) >= _FEWEST and hits.mean() < _LOW_PRECISION:
        notify(
            f"{origin}: only {hits.sum():.0f} of {len(hits)} confident detections are "
            "true positives. Check that boxes are x1, y1, x2, y2, in the pixels of the image and "
            "not of the network's input."
        )


def warn_of_boxes_off_objects(origin: str, dataset: Dataset, results: Results) -> None:
    """Warns if few confident boxes of a COCO results file lie on an object of any class."""
    placed = [
        iou(found[:, 1:5], np.array([x.box for x in objects], float), [x.crowd for x in objects])
        .max(axis=1) >= 0.5
        for objects, found in _confident_by_image(dataset, results)
        if objects and len(found)
    ]  # fmt: skip
    on_objects = np.concatenate([np.zeros(0, bool), *placed])
    if len(on_objects) >= _FEWEST // 2 and on_objects.mean() < 2 * _LOW_PRECISION:
        notify(
            f"{origin}: only {on_objects.sum()} of {len(on_objects)} confident detections overlap "
            "a labelled object. Check that bbox is left, top, width, height, in the pixels of the "
            "image and not of the network's input, and that the image ids are the dataset's."
        )


def _confident_by_image(
    dataset: Dataset, results: Results
) -> Iterator[tuple[Sequence[Annotation], Results]]:
    """The objects and the confident detections, best first, of each of the first images."""
    confident = results[(results[:, 5] >= _CONFIDENT) & (results[:, 0] < _MOST_IMAGES)]
    confident = confident[np.lexsort((-confident[:, 5], confident[:, 0]))]
    starts = np.searchsorted(confident[:, 0], range(len(dataset.samples) + 1))
    for index, sample in enumerate(dataset.samples[:_MOST_IMAGES]):
        yield sample.annotations, confident[starts[index] : starts[index + 1]]


def class_pairs(dataset: Dataset, results: Results) -> Counter[tuple[int, int]]:
    """Counts (true class, detected class) for objects that a confident detection localises."""
    pairs: Counter[tuple[int, int]] = Counter()
    for annotations, found in _confident_by_image(dataset, results):
        if objects := [label for label in annotations if label.counts and len(found)]:
            near = (
                iou(
                    np.array([label.box for label in objects], float),
                    found[:, 1:5],
                    [0] * len(found),
                )
                >= 0.5
            )
            for label, overlapping in zip(objects, near, strict=True):
                classes = found[overlapping, 6].astype(int).tolist()
                if classes:
                    pairs[
                        label.category, label.category if label.category in classes else classes[0]
                    ] += 1
    return pairs


def warn_of_confused_classes(dataset: Dataset, results: Results) -> None:
    """Warns of shifted class numbers or names in the wrong order: the AP is low, but plausible."""
    pairs = class_pairs(dataset, results)
    wrong = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
    if (total := sum(count for _, count in wrong)) >= max(_FEWEST, 0.7 * pairs.total()):
        names = [category.name for category in dataset.categories]
        examples = [f"{names[truth]} as {names[found]}" for (truth, found), _ in wrong]
        notify(
            f"Of {pairs.total()} objects that are localised correctly, {total} are detected as "
            f"another class ({listing(examples, 3)}). Check the order of the class names, and "
            "whether the class indices start at 1 instead of 0."
        )
