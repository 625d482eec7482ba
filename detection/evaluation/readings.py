"""Telling from the labels which of two readings of a detector's results is meant.

Taking whichever scores higher would tune on the test set. So the stated reading is left only for
one that finds many objects which it misses, and the results are refused if that is unclear.
"""

import math
from collections import Counter
from enum import Enum, auto

import numpy as np

from detection.data.dataset import Dataset
from detection.evaluation.overlaps import Boxes, Labels, Overlaps, best_by_image, largest
from detection.evaluation.results import Results
from detection.utils.arrays import Array

WELL_PLACED = 0.7  # an IoU that boxes rarely reach by chance
_MOST_IMAGES, _MOST_OBJECTS = 1000, 10_000  # that are looked at
_Z = 3.3  # one in 2,000, as several readings are tried


class Verdict(Enum):
    """What the labels say for another reading than the stated one."""

    NO = auto()
    PERHAPS = auto()
    YES = auto()


def weigh(wins: int, losses: int, trials: int) -> Verdict:
    """Judges a reading by the objects that only it finds, and those that only its rival finds.

    It must lead by half of the `trials`; or by a tenth, almost without losses; or by a twentieth,
    and pass a sign test.
    """
    lead, is_one_sided = wins - losses, wins >= max(3, 5 * losses)
    is_telling = (
        lead >= max(2, trials / 2)
        or (is_one_sided and lead >= max(4, trials / 10))
        or lead >= max(2, trials / 20, _Z * math.sqrt(wins + losses))
    )
    if not is_telling:
        return Verdict.NO
    return Verdict.YES if is_one_sided else Verdict.PERHAPS


class Probe:
    """The best detections of some images, two for each object, and those images' objects.

    It goes by rank and not by a threshold, since scores may be on any scale.

    Attributes:
        trials: How many objects so many detections could find.
    """

    def __init__(self, dataset: Dataset, results: Results) -> None:
        labels, images = Labels.of(dataset), len(dataset.samples)
        objects = np.bincount(labels.boxes.image[labels.counts], minlength=images)
        found = np.bincount(results[:, 0].astype(int), minlength=images)[:images]
        chosen = np.flatnonzero(objects * found)[:_MOST_IMAGES]
        chosen = chosen[objects[chosen].cumsum() - objects[chosen] < _MOST_OBJECTS]
        self.objects = labels.boxes[labels.counts & np.isin(labels.boxes.image, chosen)]
        self.results = best_by_image(results[np.isin(results[:, 0], chosen)], 2 * objects)
        self.trials = int(np.minimum(objects, found)[chosen].sum())

    def fit(self, xywh: Array) -> Array:
        """Returns each object's best IoU, whatever the classes, if the detections are these."""
        found = Boxes.of(self.results[:, 0], self.results[:, 6], xywh)
        pairs = Overlaps.of(self.objects, found, 0.5)
        return largest(pairs.iou, pairs.first, len(self.objects), pairs.iou > 0)

    def weigh(self, other: Array, stated: Array) -> Verdict:
        """Judges one result of `fit` against another."""
        wins, losses = (
            int(((a >= WELL_PLACED) & (a > b + 0.05)).sum())
            for a, b in ((other, stated), (stated, other))
        )
        return weigh(wins, losses, self.trials)

    def class_pairs(self) -> Counter[tuple[int, int]]:
        """Counts each object's class with that of the best detection that localises it."""
        objects, found = self.objects, Boxes.of_results(self.results)
        twins = Overlaps.of(objects, objects, 0.5)  # whose detections cannot be told apart
        objects = objects[~np.isin(np.arange(len(objects)), twins.first[~twins.is_same_class])]
        pairs = Overlaps.of(found, objects, 0.5)
        located, best = np.unique(pairs.second, return_index=True)
        classes = objects.category[located], found.category[pairs.first[best]]
        return Counter(zip(*(column.tolist() for column in classes), strict=True))
