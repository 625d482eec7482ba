"""COCO's greedy matching of detections to objects, and LVIS's federated rules for it.

Only boxes that overlap are paired, so time and memory do not grow with the product of an image's
detections and objects, as they do in the COCO libraries.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset
from detection.evaluation.overlaps import Boxes, Labels, Overlaps, cells, ranks_within
from detection.evaluation.results import Results
from detection.utils.arrays import Array

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
BITS = 1 << np.arange(len(IOU_THRESHOLDS))  # bit n stands for IOU_THRESHOLDS[n]
ANY_AREA = (0.0, 1e10)
UNMATCHED = -1


def are_checked(dataset: Dataset, found: Boxes) -> NDArray[np.bool_]:
    """Tells for each detection whether its category was looked for in its image.

    Only those detections are scored.
    """
    checked = [
        (index, category)
        for index, sample in enumerate(dataset.samples)
        if sample.coverage
        for category in sample.coverage.negative.union(x.category for x in sample.annotations)
    ]
    is_complete = np.array([sample.coverage is None for sample in dataset.samples], bool)
    return is_complete[found.image] | _are_among(found, checked)


def are_partly_labelled(dataset: Dataset, found: Boxes) -> NDArray[np.bool_]:
    """Tells for each detection whether its image may have unlabelled objects of its category.

    Such a detection is no false positive if it matches nothing.
    """
    partly = [
        (index, category)
        for index, sample in enumerate(dataset.samples)
        if sample.coverage
        for category in sample.coverage.not_exhaustive
    ]
    return _are_among(found, partly)


def _are_among(found: Boxes, pairs: list[tuple[int, int]]) -> NDArray[np.bool_]:
    listed = cells(*np.array(pairs, np.int64).reshape(-1, 2).T)
    return np.isin(cells(found.image, found.category), listed)


@dataclass(frozen=True)
class Outcomes:
    """How each detection fares against the objects of one range of areas."""

    right: NDArray[np.uint16]  # in BITS
    ignored: NDArray[np.uint16]  # neither a true nor a false positive, in BITS
    label: NDArray[np.int64]  # the index of the label that it matches at IoU 0.5, or UNMATCHED
    is_wanted: NDArray[np.bool_]  # for each label: whether missing it is a false negative


class Matching:
    """The detections that are scored, and the labels that they compete for.

    Args:
        categories: The indices of those that are scored.
        cap: The most detections per image and category, or per image in a federated dataset.

    Attributes:
        results: Those detections, by category and then best first, as COCO ranks them.
        rank: Each one's place among those of its image and category, from 0.
    """

    def __init__(
        self, dataset: Dataset, results: Results, categories: Collection[int], cap: int
    ) -> None:
        self.dataset, self.categories, self.labels = dataset, sorted(categories), Labels.of(dataset)
        results = results[np.lexsort((results[:, 0], -results[:, 5]))]
        if dataset.is_federated:
            results = results[ranks_within(results[:, 0]) < cap]
            results = results[are_checked(dataset, Boxes.of_results(results))]
        rows = np.flatnonzero(np.isin(results[:, 6], self.categories))
        rows = rows[np.argsort(results[rows, 6].astype(np.int32), kind="stable")]
        rank = ranks_within(cells(results[rows, 0], results[rows, 6]))
        self.results, self.rank = results[rows[rank < cap]], rank[rank < cap]
        self.found = Boxes.of_results(self.results)

    @cached_property
    def overall(self) -> Outcomes:
        """The outcomes for objects of any size."""
        return self.outcomes(ANY_AREA)

    def outcomes(self, areas: tuple[float, float]) -> Outcomes:
        """Matches at every IoU threshold. Objects and misses outside the `areas` are ignored."""
        labels, found, (least, most) = self.labels, self.found, areas
        is_wanted = labels.counts & (labels.area >= least) & (labels.area <= most)
        is_wanted &= np.isin(labels.boxes.category, self.categories)
        groups = cells(found.image, found.category)
        rows, taken = assign(self._pairs, groups, IOU_THRESHOLDS, is_wanted, labels.is_crowd)
        is_excused = (found.area < least) | (found.area > most)
        is_excused |= are_partly_labelled(self.dataset, found)
        is_right = (taken != UNMATCHED) & is_wanted[taken]
        is_ignored = np.where(taken == UNMATCHED, is_excused[rows, None], ~is_right)
        right, label = np.zeros(len(found), np.uint16), np.full(len(found), UNMATCHED)
        ignored = (is_excused * BITS.sum()).astype(np.uint16)
        right[rows], ignored[rows], label[rows] = is_right @ BITS, is_ignored @ BITS, taken[:, 0]
        return Outcomes(right, ignored, label, is_wanted)

    @cached_property
    def _pairs(self) -> Overlaps:
        """The pairs that can match. A crowd's IoU is the fraction of the detection in it."""
        found, labels, parts = self.found.by_class(), self.labels.boxes.by_class(), []
        rows = np.flatnonzero(np.isin(found.image, labels.image))  # most have no label to meet
        for part in Overlaps.parts(found[rows], labels):
            iou = np.where(self.labels.is_crowd[part.second], part.inside, part.iou)
            parts.append(replace(part, first=rows[part.first], iou=iou)[iou >= IOU_THRESHOLDS[0]])
        return Overlaps.joined(parts)


def assign(
    pairs: Overlaps, groups: Array, thresholds: Array, is_wanted: Array, is_crowd: Array
) -> tuple[Array, Array]:
    """Lets each detection in turn take the free label that it overlaps most.

    A label that is not wanted is taken only if no wanted one is left. A crowd is always free.

    Args:
        pairs: Of detections, which are numbered best first within a group, and labels.
        groups: For each detection, the group that competes for the same labels.

    Returns:
        The detections that have a pair, and for each of them and each IoU threshold, the label
        that it takes or UNMATCHED.
    """
    rows, row_of_pair = np.unique(pairs.first, return_inverse=True)
    # Groups are independent, so the n-th detections of all groups take their turn together.
    turns = ranks_within(groups[rows])[row_of_pair]
    order = np.lexsort((pairs.second, pairs.iou, is_wanted[pairs.second], row_of_pair, turns))
    taken = np.full((len(rows), len(thresholds)), UNMATCHED)
    is_free = np.ones((len(is_wanted), len(thresholds)), bool)
    for start, stop in pairwise(np.append(0, np.bincount(turns).cumsum())):
        turn = order[start:stop]  # each detection's pairs, with the one that it prefers last
        row, label = row_of_pair[turn], pairs.second[turn]
        firsts = np.flatnonzero(np.diff(row, prepend=-1))
        is_open = is_free[label] & (pairs.iou[turn, None] >= thresholds)
        places = np.where(is_open, np.arange(len(turn))[:, None], -1)
        best = np.maximum.reduceat(places, firsts)
        detection, level = np.nonzero(best >= 0)
        winner = label[best[detection, level]]
        taken[row[firsts[detection]], level], is_free[winner, level] = winner, is_crowd[winner]
    return rows, taken
