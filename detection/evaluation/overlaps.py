"""The overlaps between two sets of boxes, image by image, for a whole dataset at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset
from detection.evaluation.results import Results
from detection.utils.arrays import Array

_PAIRS_AT_ONCE = 100_000  # their arrays stay in the cache


@dataclass(frozen=True)
class Boxes:
    """Boxes of many images. `corners` is (4, N): x1, y1, x2, y2."""

    image: NDArray[np.int64]
    category: NDArray[np.int64]
    corners: NDArray[np.float64]
    area: NDArray[np.float64]  # width x height as given, so that IoUs round as COCO's do

    @classmethod
    def of(cls, image: Array, category: Array, xywh: Array) -> "Boxes":
        starts, sides = xywh[:, :2].T, xywh[:, 2:].T
        corners = np.vstack([starts, starts + sides])
        return cls(image.astype(np.int64), category.astype(np.int64), corners, sides[0] * sides[1])

    @classmethod
    def of_results(cls, results: Results) -> "Boxes":
        return cls.of(results[:, 0], results[:, 6], results[:, 1:5])

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Array) -> "Boxes":
        return Boxes(self.image[rows], self.category[rows], self.corners[:, rows], self.area[rows])

    def by_class(self) -> "Boxes":
        """Treats each class of each image as an image of its own, which pairs far fewer boxes."""
        return Boxes(cells(self.image, self.category), self.category, self.corners, self.area)


@dataclass(frozen=True)
class Labels:
    """A dataset's annotations as arrays, in its order."""

    boxes: Boxes
    area: NDArray[np.float64]  # as annotated, which may be a mask's
    is_crowd: NDArray[np.bool_]
    counts: NDArray[np.bool_]  # false for crowds and difficult objects

    @classmethod
    def of(cls, dataset: Dataset) -> "Labels":
        table = np.array([
            (index, *label.box, label.area, label.category, label.crowd, label.counts)
            for index, sample in enumerate(dataset.samples)
            for label in sample.annotations
        ], float).reshape(-1, 9)  # fmt: skip
        return cls(Boxes.of_results(table), table[:, 5], table[:, 7] > 0, table[:, 8] > 0)


@dataclass(frozen=True)
class Overlaps:
    """An entry for each pair of boxes of one image that intersect, in the first set's order."""

    first: NDArray[np.int64]  # index into the first set
    second: NDArray[np.int64]
    iou: NDArray[np.float64]
    inside: NDArray[np.float64]  # the fraction of the first box that lies in the second
    is_same_class: NDArray[np.bool_]

    @classmethod
    def of(cls, a: Boxes, b: Boxes, least_iou: float = 0.0) -> "Overlaps":
        """Finds the pairs with at least this IoU."""
        return cls.joined([part[part.iou >= least_iou] for part in cls.parts(a, b)])

    @classmethod
    def parts(cls, a: Boxes, b: Boxes) -> Iterator["Overlaps"]:
        """Yields all pairs, a few at a time. The pairs of one box of `a` are in one part."""
        # Complex numbers sort by their real part first: by image, and within it along x.
        order = np.argsort(b.image + 1j * b.corners[0], kind="stable")
        lefts, rights = b.image[order] + 1j * b.corners[0::2, order]
        starts = np.searchsorted(np.maximum.accumulate(rights), a.image + 1j * a.corners[0])
        counts = (np.searchsorted(lefts, a.image + 1j * a.corners[2]) - starts).clip(min=0)
        cuts = np.searchsorted(counts.cumsum(), np.arange(0, counts.sum(), _PAIRS_AT_ONCE)[1:])
        for low, high in pairwise([0, *cuts, len(a)]):
            start, count = starts[low:high], counts[low:high]
            first = np.arange(low, high).repeat(count)
            second = order[np.arange(len(first)) + (start - count.cumsum() + count).repeat(count)]
            yield _intersecting(a, b, first, second)

    @classmethod
    def joined(cls, parts: list["Overlaps"]) -> "Overlaps":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, rows: Array) -> "Overlaps":
        return Overlaps(*(column[rows] for column in vars(self).values()))


def _intersecting(a: Boxes, b: Boxes, first: Array, second: Array) -> Overlaps:
    shared = np.ones(len(first))
    for low, high in ((1, 3), (0, 2)):
        end = np.minimum(a.corners[high][first], b.corners[high][second])
        side = end - np.maximum(a.corners[low][first], b.corners[low][second])
        kept = np.flatnonzero(shared * side > 0)
        first, second, shared = first[kept], second[kept], shared[kept] * side[kept]
    area = a.area[first]
    iou = shared / (area + b.area[second] - shared)
    return Overlaps(first, second, iou, shared / area, a.category[first] == b.category[second])


def cells(image: Array, category: Array) -> NDArray[np.int64]:
    """Numbers each pair of an image and a category."""
    return image.astype(np.int64) << 24 | category.astype(np.int64)


def ranks_within(groups: Array) -> NDArray[np.int64]:
    """Numbers the members of each group from 0, in the order in which they appear."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def best_by_image(results: Results, limits: Array) -> Results:
    """Keeps each image's `limits[image]` best detections, by image and then best first."""
    ranked = results[np.lexsort((-results[:, 5], results[:, 0]))]
    images = ranked[:, 0].astype(np.int64)
    return ranked[ranks_within(images) < limits[images]]


def largest(values: Array, groups: Array, count: int, where: Array) -> NDArray[np.float64]:
    """Returns the largest of the chosen values in each of `count` groups, or 0 if it has none."""
    result = np.zeros(count)
    np.maximum.at(result, groups[where], values[where])
    return result
