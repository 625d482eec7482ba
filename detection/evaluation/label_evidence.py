"""How firmly a detector disagrees with each label, as log-odds, for four kinds of label error.

The kinds are those of ObjectLab (Tkachenko et al., 2023). It and FiftyOne's mistakenness take an
object for unlabelled only above a fixed score of 0.95, which small models hardly reach. Here a
score counts relative to the model's own threshold, less what else could explain the detection.

The weights are rounded from logistic fits to errors planted in COCO's labels, on which three
detectors agreed. benchmarks/label_suspects.py measures the ranking on other seeds.
"""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np

from detection.data.dataset import Dataset
from detection.evaluation.matching import are_checked, are_partly_labelled
from detection.evaluation.overlaps import Boxes, Labels, Overlaps, best_by_image, cells, largest
from detection.evaluation.results import Results
from detection.utils.arrays import Array

NO_LABEL = -1
_NEAR, _OVERLAPPING, _SAME_OBJECT, _WELL_PLACED, _SAME_BOX = 0.1, 0.35, 0.5, 0.7, 0.85  # IoUs
_WEAKEST = -2.3  # the least strength that is looked at: a tenth of the threshold's odds
_SPARE_DETECTIONS = 20  # that are looked at in an image, beyond two for each label


class Disagreements(NamedTuple):
    """Each is of a label, or of `NO_LABEL`, with a detection or with another label."""

    log_odds: Array
    labels: Array
    others: Array


class Evidence:
    """The labels, the best detections of each image, and how they overlap.

    Attributes:
        strength: The log-odds of each detection's score, minus those of the threshold.
    """

    def __init__(
        self, dataset: Dataset, results: Results, categories: Collection[int], threshold: float
    ) -> None:
        self._results = results
        self._offset = _logit(min(threshold, 0.5))  # a near-perfect model has an arbitrary one
        truth = Labels.of(dataset)
        self.labels = labels = truth.boxes
        self._is_judged = truth.counts & np.isin(labels.category, list(categories))

        limits = 2 * np.bincount(labels.image, minlength=len(dataset.samples)) + _SPARE_DETECTIONS
        best = best_by_image(results[results[:, 5] >= sigmoid(self._offset + _WEAKEST)], limits)
        self.found = found = Boxes.of_results(best)
        self.scores, self.strength = best[:, 5], _logit(best[:, 5]) - self._offset
        self._smallness = _smallness(dataset, found, labels[truth.counts])

        # A dense image has too many pairs to keep, so those that barely overlap are summed up.
        in_crowd, self._part_of_object, self._group_of_objects = np.zeros((3, len(found)))
        parts = []
        for part in Overlaps.parts(found, labels):
            parts.append(part[part.iou >= _OVERLAPPING])
            own = part[part.is_same_class]
            encloses = own.inside * found.area[own.first] > _WELL_PLACED * labels.area[own.second]
            np.maximum.at(in_crowd, own.first, own.inside * ~truth.counts[own.second])
            np.maximum.at(self._part_of_object, own.first, own.inside)
            np.add.at(self._group_of_objects, own.first, own.inside * encloses)
        self._pairs = pairs = Overlaps.joined(parts)
        self._fit = largest(pairs.iou, pairs.first, len(found), pairs.is_same_class)
        self._is_ignored = (in_crowd >= _SAME_OBJECT) | ~are_checked(dataset, found)
        is_excused = self._is_ignored | are_partly_labelled(dataset, found)
        self._is_unlabelled = (self._fit < _SAME_OBJECT) & ~is_excused

        # A weaker detection of the same box is a second guess, and no news.
        rows = np.flatnonzero(self._is_unlabelled)
        rivals = Overlaps.of(found[rows], found, _SAME_OBJECT)
        weaker = rows[rivals.first]
        self._second_guess = largest(rivals.iou, weaker, len(found), rivals.second < weaker)

    def missing_labels(self) -> Disagreements:
        """Finds detections that no label of their class explains."""
        pairs, count = self._pairs, len(self.found)
        is_other = ~pairs.is_same_class & (pairs.iou >= _SAME_OBJECT)
        other_class = largest(pairs.iou, pairs.first, count, is_other)
        part_of_object, group_of_objects = self._part_of_object, self._group_of_objects.clip(max=1)
        doubt = 2.5 * (part_of_object + group_of_objects + other_class) + 2 * self._second_guess
        is_new = self._is_unlabelled.copy()
        is_new[self._misfits[0]] = False
        renamed, _, iou, _ = self._renamed
        is_new[renamed[iou >= _SAME_BOX]] = False
        rows = np.flatnonzero(is_new)
        log_odds = 1.3 * self.strength - 5 * self._smallness - doubt - 1.5
        return Disagreements(log_odds[rows], np.full(len(rows), NO_LABEL), rows)

    def wrong_classes(self) -> Disagreements:
        """Finds labels whose object is detected, but as another class.

        When a detector confuses two classes, it still gives the right one some score. So the
        evidence is strongest where the label's class has none, however low.
        """
        found, labels, iou, support = self._renamed
        doubt = 4 * self._smallness[found] + 2 * self._second_guess[found] + 2 * (1 - iou)
        return Disagreements(
            0.8 * self.strength[found] - 0.7 * support - doubt - 2.5, labels, found
        )

    def bad_boxes(self) -> Disagreements:
        """Finds labels whose object is detected as that class, but with a clearly different box."""
        found, labels, iou = self._misfits
        pairs = self._pairs
        is_in_place = pairs.is_same_class & (pairs.iou >= _WELL_PLACED)
        in_place = largest(self.scores[pairs.first], pairs.second, len(self.labels), is_in_place)
        doubt = 20 * (iou - _SAME_OBJECT).clip(min=0) + 5 * in_place[labels] / self.scores[found]
        log_odds = 1.3 * self.strength[found] - 5 * self._smallness[found] - doubt - 3.5
        return Disagreements(log_odds, labels, found)

    def duplicates(self) -> Disagreements:
        """Finds labels with nearly the box of another. Of two classes, the less likely is meant."""
        twins = Overlaps.of(self.labels, self.labels, _SAME_BOX)
        chosen = self._is_judged[twins.first] & self._is_judged[twins.second]
        chosen &= twins.second < twins.first
        later, earlier, same = (
            twins.first[chosen],
            twins.second[chosen],
            twins.is_same_class[chosen],
        )
        support_of_later, support = np.split(self._support(np.append(later, earlier)), 2)
        is_swapped = ~same & (support < support_of_later)
        log_odds = 30 * (twins.iou[chosen] - _SAME_BOX) - np.where(same, 0.5, 4)
        return Disagreements(
            log_odds, np.where(is_swapped, earlier, later), np.where(is_swapped, later, earlier)
        )

    @cached_property
    def _renamed(self) -> tuple[Array, Array, Array, Array]:
        """The pairs in which another class beats the label's, with the strength of the label's."""
        pairs = self._pairs
        fits_better = pairs.iou > self._fit[pairs.first].clip(min=_OVERLAPPING)
        found, labels, iou = self._judged(fits_better & ~self._is_ignored[pairs.first])
        support = _logit(self._support(labels)) - self._offset
        wins = self.strength[found] > support
        return found[wins], labels[wins], iou[wins], support[wins]

    @cached_property
    def _misfits(self) -> tuple[Array, Array, Array]:
        """The pairs of a label and its best detection whose boxes clearly differ."""
        pairs, scores = self._pairs, self.scores[self._pairs.first]
        is_nearest = pairs.is_same_class & (pairs.iou == self._fit[pairs.first])
        is_nearest &= pairs.iou >= _OVERLAPPING
        best = largest(scores, pairs.second, len(self.labels), is_nearest)
        chosen = is_nearest & (scores == best[pairs.second]) & (pairs.iou < _WELL_PLACED)
        return self._judged(chosen & ~self._is_ignored[pairs.first])

    def _judged(self, chosen: Array) -> tuple[Array, Array, Array]:
        """Returns the detections, labels and IoUs of the chosen pairs whose label is judged."""
        pairs = self._pairs
        rows = np.flatnonzero(chosen & self._is_judged[pairs.second])
        return pairs.first[rows], pairs.second[rows], pairs.iou[rows]

    def _support(self, labels: Array) -> Array:
        """Returns the best score of each label's class near it, among all the detections."""
        if not (len(labels) and len(self._results)):
            return np.zeros(len(labels))
        results, chosen = self._results, self.labels[labels].by_class()
        near = results[np.isin(cells(results[:, 0], results[:, 6]), chosen.image)]
        best = np.zeros(len(labels))
        for part in Overlaps.parts(chosen, Boxes.of_results(near).by_class()):
            np.maximum.at(best, part.first, near[part.second, 5] * (part.iou >= _NEAR))
        # Of scores under the results' own cut, all that is known is that they are lower.
        return best.clip(min=max(results[:, 5].min() / 10, 0.001))


def sigmoid(log_odds: Array | float) -> Array:
    return 1 / (1 + np.exp(-np.asarray(log_odds)))


def _logit(scores: Array | float) -> Array:
    inner = np.clip(scores, 1e-4, 1 - 1e-4)
    return np.log(inner / (1 - inner))


def _smallness(dataset: Dataset, found: Boxes, labels: Boxes) -> Array:
    """From 0 for a box like the largest quarter of the objects, to 1 for one of half that area.

    Small boxes are more often false positives, and matter less.
    """
    pixels = np.array(
        [max(sample.size.width * sample.size.height, 1) for sample in dataset.samples]
    )
    large = np.quantile(labels.area / pixels[labels.image], 0.75) if len(labels) else 0.0
    return -np.log2((found.area / pixels[found.image] / max(large, 1e-12)).clip(0.5, 1))
