"""Whether an export finds what its source found, up to the rounding of their precision."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detection.processing.nms import Thresholds
from detection.structures import Detections
from detection.utils.errors import counted


class Tolerance(NamedTuple):
    score: float
    iou: float  # the least between two boxes that count as the same
    misses: float  # the fraction of detections without a partner, as from a tie in NMS


EXACT = Tolerance(0.002, 0.98, 0.02)
ROUNDED = Tolerance(0.03, 0.9, 0.05)  # in FP16 or int16, or after another library's resizing
QUANTISED = Tolerance(0.15, 0.6, 0.15)


@dataclass
class Agreement:
    """Counts the detections, of either side, that the other side has too."""

    thresholds: Thresholds
    tolerance: Tolerance
    source_threshold: float | None = None  # where the source has kept weaker detections too
    compared: int = 0
    missed: int = 0

    def add(self, expected: Detections, actual: Detections) -> None:
        """Compares one image. Those that rounding could have dropped need no partner."""
        limit, tolerance = self.thresholds.max_detections, self.tolerance
        cuts = [np.sort(x.scores)[-limit] for x in (expected, actual) if len(x) >= limit]
        least = self.thresholds.score
        sides = (expected, actual, least), (actual, expected, self.source_threshold or least)
        for ours, others, threshold in sides:
            ours = ours.above(max([threshold, *cuts]) + tolerance.score)
            first, second = ours.boxes[:, None], others.boxes[None]
            # Along each axis, so that a box which is clipped to no area still has a partner.
            union = np.maximum(first, second)[..., 2:] - np.minimum(first, second)[..., :2]
            common = np.minimum(first, second)[..., 2:] - np.maximum(first, second)[..., :2]
            overlap = ((common + 1).clip(min=0) / (union + 1).clip(min=1e-6)).prod(axis=2)
            is_alike = (
                (overlap >= tolerance.iou)
                & (ours.labels[:, None] == others.labels)
                & (abs(ours.scores[:, None] - others.scores) <= tolerance.score)
            )
            self.compared += len(ours)
            self.missed += int((~is_alike.any(axis=1)).sum())

    @property
    def holds(self) -> bool:
        return self.missed <= self.tolerance.misses * self.compared

    def __str__(self) -> str:
        return f"{self.missed} of their {counted(self.compared, 'detection')} differ"
