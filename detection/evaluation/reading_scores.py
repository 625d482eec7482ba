"""How well one reading of a model explains labelled images, and whether it beats another.

An image's loss is the squared error of the scores against whether each detection matches an
object, plus one for each missed object. Two readings are compared by a paired t statistic.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from detection.data.dataset import Sample
from detection.structures import Detections
from detection.utils.arrays import Array

_IOU, _CONFIDENT = 0.5, 0.25
_LEAST_AP, _FEWEST_MATCHES = 0.1, 3  # of a reading that finds the objects at all
_GROSS = 3.0  # an AP this many times another's needs no test


class _Image(NamedTuple):
    objects: int
    scores: Array
    hits: Array  # whether each detection matches an object

    @property
    def loss(self) -> float:
        return float(((self.scores - self.hits) ** 2).sum()) + self.objects - int(self.hits.sum())


@dataclass
class ReadingScore:
    """The evidence so far, image by image."""

    images: list[_Image] = field(default_factory=list)

    @property
    def losses(self) -> list[float]:
        return [image.loss for image in self.images]

    def first(self, count: int) -> "ReadingScore":
        return ReadingScore(self.images[:count])

    def add(self, sample: Sample, found: Detections | None, categories: Mapping[int, int]) -> None:
        """Scores an image. Classes that only the model or only the dataset has are left out.

        Args:
            found: None if the outputs could not be decoded in this reading.
            categories: From the model's labels to the dataset's categories.
        """
        scored = set(categories.values())
        labels = [x for x in sample.annotations if x.category in scored]
        truth = np.array([x.box for x in labels], float).reshape(-1, 4)
        truth[:, 2:] += truth[:, :2]
        kinds = np.array([x.category for x in labels], int)
        counts = np.array([x.counts for x in labels], bool)
        is_free, scores, hits = counts.copy(), [], []
        for box, score, label in (
            zip(found.boxes, found.scores, found.labels, strict=True) if found else ()
        ):
            if label not in categories:
                continue
            is_same, is_hit = kinds == categories[label], False
            if is_same.any():
                iou, inside = _overlaps(box, truth)
                iou = np.where(is_same & is_free, iou, 0)
                if is_hit := bool(iou.max() >= _IOU):
                    is_free[iou.argmax()] = False
                elif (is_same & ~counts & (inside >= _IOU)).any():  # in a crowd
                    continue
            scores.append(score)
            hits.append(is_hit)
        self.images.append(_Image(int(counts.sum()), np.array(scores, float), np.array(hits, bool)))

    @property
    def ap(self) -> float:
        """AP at IoU 0.5, with all classes in one ranking."""
        objects, scores, hits = self._pooled()
        hits = hits[np.argsort(-scores, kind="stable")]
        precisions = hits.cumsum() / np.arange(1, len(hits) + 1)
        return float(precisions[hits].sum()) / max(objects, 1)

    @property
    def finds_objects(self) -> bool:
        """Tells a reading that works from one whose few matches may be luck."""
        objects, scores, hits = self._pooled()
        confident = int((hits & (scores >= _CONFIDENT)).sum())
        return self.ap >= _LEAST_AP and confident >= min(_FEWEST_MATCHES, max(objects, 1))

    def _pooled(self) -> _Image:
        objects, scores, hits = zip(
            _Image(0, np.zeros(0), np.zeros(0, bool)), *self.images, strict=True
        )
        return _Image(sum(objects), np.concatenate(scores), np.concatenate(hits))

    def lead_over(self, other: "ReadingScore") -> float:
        """The paired t statistic of the losses. It is positive if this one's are lower."""
        gains = np.subtract(other.losses, self.losses)
        if len(gains) < 2 or not gains.std():
            return 0.0
        return float(gains.mean() / gains.std(ddof=1)) * math.sqrt(len(gains))

    def crushes(self, other: "ReadingScore") -> bool:
        return self.finds_objects and self.ap > _GROSS * other.ap

    def clearly_beats(self, other: "ReadingScore", least_gain: float) -> bool:
        """Tests for a lower loss, and for an AP that is higher by this fraction.

        The loss alone would favour a reading that is merely less confident, where labels are
        missing. Few images must give a larger t, because their losses are far from normal.
        """
        is_significant = self.lead_over(other) > 1.75 + 16 / len(self.losses)
        is_higher = self.finds_objects and self.ap > (1 + least_gain) * other.ap
        return self.crushes(other) or (is_significant and is_higher)


def _overlaps(box: Array, others: Array) -> tuple[Array, Array]:
    """Returns a box's IoU with each of the others, and the fraction of it that lies inside each."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared, area = sides.clip(min=0).prod(axis=1), max(float((box[2:] - box[:2]).prod()), 1e-9)
    return shared / (area + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared), shared / area
