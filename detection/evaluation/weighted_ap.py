"""COCO's AP when each image counts a given number of times, for many such weightings at once.

Weights are (images, columns), with a column per weighting. Every step works on whole rows of them,
which NumPy vectorises, and on a block of detections at a time, which bounds the memory.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.evaluation.matches import RECALLS, Matches
from detection.evaluation.matching import BITS
from detection.utils.arrays import Array

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
_BLOCK_MATCHES = 1024
_PARALLEL_SUMS = 16
# Below these, float32 holds a count of detections exactly, and tells recall levels apart.
_FLOAT32_DETECTIONS, _FLOAT32_OBJECTS = 2**24, 2**14


def class_ap(matches: Matches, weights: NDArray[np.uint8]) -> dict[int, Array]:
    """Compute the AP of each category that has objects, under each column of weights.

    It is NaN where none of the category's objects is drawn. The first column, which holds the point
    estimate, is computed in float64. The others have rounding errors below 1e-6.
    """
    counter, first_column, result = _Counter(weights), weights[:, 0].copy(), {}
    for category in np.unique(matches.objects[:, 1]).tolist():
        ranking = _Ranking.of(matches, category)
        objects = counter.total(matches.objects[matches.objects[:, 1] == category, 0])
        aps = _ap_of_columns(ranking, counter, objects.clip(min=1))
        aps[0] = _interpolated_precision(ranking, first_column, objects[0]).mean()
        result[category] = np.where(objects > 0, aps, np.nan)
    return result


def precision_curve(matches: Matches, category: int) -> Array:
    """Compute COCO's interpolated precision: (IOU_THRESHOLDS, RECALLS)."""
    objects = int((matches.objects[:, 1] == category).sum())
    weights = np.ones(matches.images, np.uint8)
    return _interpolated_precision(_Ranking.of(matches, category), weights, objects)


@dataclass(frozen=True)
class _Ranking:
    """Consecutive detections of a category, best first, of which the last is matched.

    Most detections are false positives at every IoU threshold, and need only be counted.
    """

    image: Integers  # of every detection
    matched: Integers  # positions of those that are a true positive or ignored at some threshold
    right: Integers  # of the matched ones, as in Matches
    ignored: Integers

    @classmethod
    def of(cls, matches: Matches, category: int) -> "_Ranking":
        """Take the detections down to the last true positive. Later ones cannot change AP."""
        span = matches.span(category)
        length = np.flatnonzero(matches.right[span]).max(initial=-1) + 1
        span = slice(span.start, span.start + length)
        right, ignored = matches.right[span], matches.ignored[span]
        matched = np.flatnonzero(right | ignored)
        return cls(matches.image[span], matched, right[matched], ignored[matched])

    def blocks(self) -> list["_Ranking"]:
        blocks, start = [], 0
        for first in range(0, len(self.matched), _BLOCK_MATCHES):
            rows = slice(first, first + _BLOCK_MATCHES)
            stop = self.matched[rows][-1] + 1
            image, matched = self.image[start:stop], self.matched[rows] - start
            blocks.append(_Ranking(image, matched, self.right[rows], self.ignored[rows]))
            start = stop
        return blocks


def _interpolated_precision(ranking: _Ranking, weights: NDArray[np.uint8], objects: int) -> Array:
    """Compute the precision at RECALLS for each IoU threshold, under one column of weights."""
    drawn = weights.take(ranking.image).astype(int)
    ranks, drawn, curves = drawn.cumsum()[ranking.matched], drawn[ranking.matched], []
    for bit in BITS:
        hits = np.flatnonzero(ranking.right & bit)
        found = drawn[hits].cumsum()
        counted = (ranks - (drawn * (ranking.ignored & bit > 0)).cumsum())[hits]
        envelope = np.maximum.accumulate((found / np.maximum(counted, 1))[::-1])[::-1]
        curves.append(np.append(envelope, 0)[np.searchsorted(found / max(objects, 1), RECALLS)])
    return np.array(curves)


class _Counter:
    """Counts detections or objects, given by their images, under each column of weights."""

    def __init__(self, weights: NDArray[np.uint8]) -> None:
        self._padding, self._columns = weights.shape  # the padding is an image of weight 0
        self._weights = np.zeros((len(weights) + 1, self._columns), np.uint8)
        self._weights[:-1] = weights
        self.most_weight = int(weights.max(initial=1))

    def total(self, images: Integers) -> Integers:
        """Count all of them: (columns,)."""
        padded = np.append(images, np.full(-len(images) % _PARALLEL_SUMS, self._padding))
        return self._sums(padded.reshape(-1, _PARALLEL_SUMS)).sum(axis=0, dtype=np.int32)

    def running(self, start: Floats, images: Integers) -> Floats:
        """Count on from `start`, which is the first row: (1 + len(images), columns)."""
        counts = np.empty((1 + len(images), self._columns), start.dtype)
        counts[0], counts[1:] = start, self._weights.take(images, axis=0)
        return _accumulate(np.add, counts)

    def running_at(self, start: Floats, images: Integers, positions: Integers) -> Floats:
        """Count on from `start`, up to and with each position: (len(positions), columns)."""
        counts = np.empty((len(positions), self._columns), start.dtype)
        firsts = np.append(0, positions[:-1] + 1)
        # The stretches between positions are padded to a few lengths, to sum many in one call.
        lengths = 2 ** np.ceil(np.log2(positions + 1 - firsts)).astype(int)
        for length in np.unique(lengths):
            chosen = np.flatnonzero(lengths == length)
            stretches = firsts[chosen] + np.arange(length)[:, None]
            is_inside = stretches <= positions[chosen]
            padded = np.where(is_inside, images.take(stretches, mode="clip"), self._padding)
            counts[chosen] = self._sums(padded)
        counts[0] += start
        return _accumulate(np.add, counts)

    def _sums(self, images: Integers) -> Integers:
        """Count each column of a table of images: (images.shape[1], columns)."""
        step = 255 // self.most_weight  # sums are several times faster in uint8
        if len(images) <= step:
            return np.add.reduce(self._weights.take(images, axis=0), dtype=np.uint8)
        sums = np.zeros((images.shape[1], self._columns), np.int32)
        for start in range(0, len(images), step):
            sums += self._sums(images[start : start + step])
        return sums


class _RecallLevels:
    """Tells how many of RECALLS, after 0, a number of true positives reaches in each column."""

    def __init__(self, objects: Integers) -> None:
        dtype = np.float32 if objects.max() < _FLOAT32_OBJECTS else np.float64
        # The excess lifts a whole number clear of rounding, and is too small to reach the next.
        self._scale: Floats = ((100 + 0.5 / objects) / objects).astype(dtype)
        # Ten of COCO's levels, such as 0.7, are stored a little too high, so that 7 of 10 objects
        # fall short. Only a multiple of ten objects can give exactly such a recall.
        self._tens = np.flatnonzero(objects % 10 == 0)
        self._objects = objects[self._tens].astype(float)

    def reached(self, found: Floats) -> Floats:
        levels = found * self._scale
        levels = np.floor(levels, out=levels).astype(found.dtype, copy=False)
        doubtful = levels.take(self._tens, axis=1)
        recall = found.take(self._tens, axis=1) / self._objects
        levels[:, self._tens] = doubtful - (recall < doubtful.astype(float) * RECALLS[1])
        return levels


def _ap_of_columns(ranking: _Ranking, counter: _Counter, objects: Integers) -> Array:
    """Compute a category's AP under every column of weights.

    The blocks are taken from the worst score to the best, so that the precision envelope is a
    running maximum. A true positive adds the envelope once for each recall level it reaches first.
    """
    levels, total = _RecallLevels(objects), np.zeros(len(objects))
    dtype = np.float32 if len(ranking.image) * counter.most_weight < _FLOAT32_DETECTIONS else float
    envelopes = np.zeros((len(BITS), len(objects)), dtype)
    zeros, blocks = envelopes.copy(), ranking.blocks()
    counts = [_Counts(zeros[0], zeros, zeros)]
    for block in blocks[:-1]:
        counts.append(counts[-1].plus(block, counter))
    for block in reversed(blocks):
        before = counts.pop()
        ranks = counter.running_at(before.detections, block.image, block.matched)
        for iou, envelope in enumerate(envelopes):
            found, precision = _peaks(block, iou, ranks, before, counter)
            if len(precision):
                np.fmax(precision[-1], envelope, out=precision[-1])
                envelope[:] = _accumulate(np.fmax, precision[::-1])[-1]
                total += np.einsum("ij,ij->j", np.diff(levels.reached(found), axis=0), precision)
    total += envelopes.sum(axis=0)  # at recall 0
    return total / (len(BITS) * len(RECALLS))


@dataclass(frozen=True)
class _Counts:
    """What the blocks before a block hold, under each column of weights."""

    detections: Floats  # (columns,)
    true_positives: Floats  # (IOU_THRESHOLDS, columns)
    ignored: Floats  # (IOU_THRESHOLDS, columns)

    def plus(self, block: _Ranking, counter: _Counter) -> "_Counts":
        image, dtype = block.image[block.matched], self.detections.dtype
        true_positives, ignored = (
            np.array([counter.total(image[flags & bit > 0]) for bit in BITS], dtype)
            for flags in (block.right, block.ignored)
        )
        return _Counts(
            self.detections + counter.total(block.image).astype(dtype),
            self.true_positives + true_positives,
            self.ignored + ignored,
        )


def _peaks(
    block: _Ranking, iou: int, ranks: Floats, before: _Counts, counter: _Counter
) -> tuple[Floats, Floats]:
    """Find the peaks of a block's precision-recall curve at one IoU threshold.

    Returns:
        The number of true positives before the block and then at each peak: (1 + peaks, columns).
        The precision at each peak, NaN if nothing is drawn that far: (peaks, columns).
    """
    hits, skipped = (np.flatnonzero(flags & BITS[iou]) for flags in (block.right, block.ignored))
    found = counter.running(before.true_positives[iou], block.image[block.matched[hits]])
    # Precision rises along consecutive true positives, so only the last can be on the envelope.
    is_peak = np.diff(block.matched[hits], append=-1) != 1
    peaks, found = hits[is_peak], found.compress(np.append(True, is_peak), axis=0)
    counted = ranks.take(peaks, axis=0)
    if len(skipped) or before.ignored[iou].any():
        ignored = counter.running(before.ignored[iou], block.image[block.matched[skipped]])
        counted -= ignored.take(np.searchsorted(skipped, peaks), axis=0)
    with np.errstate(invalid="ignore"):
        return found, np.divide(found[1:], counted, out=counted)


def _accumulate(operation: np.ufunc, table: Floats) -> Floats:
    """Accumulate down the rows, in place. NumPy's own `accumulate` is not vectorised."""
    for previous, row in pairwise(table):
        operation(previous, row, row)
    return table
