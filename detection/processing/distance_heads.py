"""Decoding the raw maps of anchor-free heads, such as YOLOv8's, to detections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from detection.processing.nms import Thresholds, not_finite, survivors
from detection.processing.preprocessing import Placement
from detection.structures import Detections, DistanceHead, Size
from detection.utils.arrays import Array, ArrayOrTensor, as_array

_MARGIN = 0.01  # below the threshold's logit, so that the probability alone decides


@dataclass
class DistanceDecoder:
    """Applies the threshold to the logits, and decodes the boxes of only the cells that pass.

    Attributes:
        needs_nms: False for a one-to-one head, which is trained to give one box per object.
    """

    heads: tuple[DistanceHead, ...]
    needs_nms: bool
    thresholds: Thresholds

    def __call__(
        self, outputs: Sequence[ArrayOrTensor], placements: Sequence[Placement]
    ) -> list[Detections]:
        # A batch may have been padded.
        images = zip(placements, *map(as_array, outputs), strict=False)
        return [self._detect(maps, placement) for placement, *maps in images]

    def with_thresholds(self, confidence: float | None, iou: float | None) -> "DistanceDecoder":
        return replace(self, thresholds=self.thresholds.changed(confidence, iou))

    def candidates(self, outputs: Sequence[ArrayOrTensor], size: Size) -> NDArray[np.float32]:
        """Decodes every box of a batch: (batch, boxes, 5 + classes), with an objectness of 1."""
        tables = []
        for maps in zip(*map(as_array, outputs), strict=True):
            levels = []
            for head, distances, logits in zip(self.heads, maps[::2], maps[1::2], strict=True):
                rows, columns = np.indices(logits.shape[1:]).reshape(2, -1)
                first, last = np.hsplit(_corners(head, distances, rows, columns), 2)
                scores = _sigmoid(logits[:, rows, columns].T)
                ones = np.ones_like(scores[:, :1])
                levels.append(np.hstack([(first + last) / 2, last - first, ones, scores]))
            tables.append(np.concatenate(levels))
        return np.stack(tables)

    def _detect(self, maps: Sequence[Array], placement: Placement) -> Detections:
        thresholds = self.thresholds
        levels = map(self._above_threshold, self.heads, maps[::2], maps[1::2])
        boxes, scores, labels = map(np.concatenate, zip(*levels, strict=True))
        if not self.needs_nms:
            kept = np.argsort(-scores, kind="stable")[: thresholds.max_detections]
        else:
            if thresholds.max_boxes:
                best = _of_best_boxes(boxes, scores, thresholds.max_boxes)
                boxes, scores, labels = boxes[best], scores[best], labels[best]
            kept = survivors(boxes, scores, labels, thresholds.iou, thresholds.max_detections)
        return Detections(placement.to_original(boxes[kept]), scores[kept], labels[kept])

    def _above_threshold(
        self, head: DistanceHead, distances: Array, logits: Array
    ) -> tuple[Array, Array, Array]:
        """Returns one level's boxes, scores and labels, by row, then column, then class."""
        threshold = self.thresholds.score
        if not np.isfinite(logits.max()):
            raise not_finite()
        least = math.log(threshold / max(1 - threshold, 1e-7)) if threshold > 0 else -math.inf
        # In whichever order the runtime stores them: a search across that order is far slower.
        pixels = logits.transpose(1, 2, 0)
        if pixels.flags.c_contiguous:
            places = np.flatnonzero(pixels > least - _MARGIN)
        else:
            labels, cells = np.divmod(np.flatnonzero(logits > least - _MARGIN), logits[0].size)
            places = np.sort(cells * len(logits) + labels)
        rows, columns, labels = np.unravel_index(places, pixels.shape)
        scores = _sigmoid(pixels[rows, columns, labels])
        passes = scores > threshold
        cells, of_score = np.unique(places[passes] // len(logits), return_inverse=True)
        boxes = _corners(head, distances, *np.divmod(cells, logits.shape[2]))
        return boxes[of_score], scores[passes], labels[passes]


def _corners(head: DistanceHead, distances: Array, rows: Array, columns: Array) -> Array:
    """Decodes the boxes of these cells to x1, y1, x2, y2 in the input's pixels."""
    bins = distances[:, rows, columns].astype(np.float32, order="C").reshape(4, head.bins, -1)
    if not np.isfinite(bins).all():
        raise not_finite()
    sides = bins[:, 0]
    if head.bins > 1:
        weights = np.exp(bins - bins.max(axis=1, keepdims=True))
        steps = np.arange(head.bins, dtype=np.float32)[:, None]
        sides = (weights * steps).sum(axis=1) / weights.sum(axis=1)
    centres = np.array([columns, rows], np.float32) + 0.5
    return np.concatenate([centres - sides[:2], centres + sides[2:]]).T * head.stride


def _sigmoid(logits: Array) -> Array:
    return 1 / (1 + np.exp(np.minimum(-logits.astype(np.float32), 80)))


def _of_best_boxes(boxes: Array, scores: Array, count: int) -> Array:
    """Marks the scores of the `count` boxes with the best scores. A box's scores are adjacent."""
    box = np.cumsum(np.diff(boxes, axis=0, prepend=np.nan).any(axis=1))
    by_score = box[np.argsort(-scores, kind="stable")]
    first_places = np.sort(np.unique(by_score, return_index=True)[1])
    return np.isin(box, by_score[first_places[:count]])
