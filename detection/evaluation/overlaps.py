"""The overlaps between two sets of boxes, image by image, for a whole dataset at once."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_PAIRS_AT_ONCE = 100_000  # their arrays stay in the cache


@dataclass(frozen=True)
class Boxes:
    """Boxes of many images. `corners` is (4, N): x1, y1, x2, y2."""

    image: NDArray[np.int64]
    category: NDArray[np.int64]
    corners: NDArray[np.float64]

    @classmethod
    def of(cls, image: Array, category: Array, xywh: Array) -> "Boxes":
        corners = np.vstack([xywh[:, :2].T, (xywh[:, :2] + xywh[:, 2:]).T])
        return cls(image.astype(np.int64), category.astype(np.int64), corners)

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Array) -> "Boxes":
        return Boxes(self.image[rows], self.category[rows], self.corners[:, rows])

    @property
    def area(self) -> NDArray[np.float64]:
        return (self.corners[2] - self.corners[0]) * (self.corners[3] - self.corners[1])


@dataclass(frozen=True)
class Overlaps:
    """An entry for each pair of boxes that intersect."""

    first: NDArray[np.int64]  # index into the first set
    second: NDArray[np.int64]
    iou: NDArray[np.float64]
    inside: NDArray[np.float64]  # the fraction of the first box that lies in the second
    is_same_class: NDArray[np.bool_]

    @classmethod
    def of(cls, a: Boxes, b: Boxes, before: Array | None = None) -> "Overlaps":
        """Pairs each box of `a` with those of its image in `b`, which is in the images' order.

        Args:
            before: For each box of `a`, the index in `b` at which its partners end.
        """
        starts = np.searchsorted(b.image, a.image)
        counts = (np.searchsorted(b.image, a.image, "right") if before is None else before) - starts
        cuts = np.searchsorted(counts.cumsum(), np.arange(0, counts.sum(), _PAIRS_AT_ONCE)[1:])
        parts = [
            _intersecting(a, b, np.arange(low, high), starts[low:high], counts[low:high])
            for low, high in pairwise([0, *cuts, len(a)])
        ]
        first, second, shared = map(np.concatenate, zip(*parts, strict=True))
        area = a.area[first]
        iou = shared / (area + b.area[second] - shared)
        return cls(first, second, iou, shared / area, a.category[first] == b.category[second])


def _intersecting(
    a: Boxes, b: Boxes, rows: Array, starts: Array, counts: Array
) -> tuple[Array, Array, Array]:
    first = rows.repeat(counts)
    second = np.arange(len(first)) + (starts - counts.cumsum() + counts).repeat(counts)
    shared = np.ones(len(first))
    for low, high in ((0, 2), (1, 3)):
        end = np.minimum(a.corners[high][first], b.corners[high][second])
        side = end - np.maximum(a.corners[low][first], b.corners[low][second])
        kept = np.flatnonzero(side > 0)
        first, second, shared = first[kept], second[kept], shared[kept] * side[kept]
    return first, second, shared


def largest(values: Array, groups: Array, count: int, where: Array) -> NDArray[np.float64]:
    """Returns the largest of the chosen values in each of `count` groups, or 0 if it has none."""
    result = np.zeros(count)
    np.maximum.at(result, groups[where], values[where])
    return result
