"""Decoding the raw maps of anchor-free heads, such as YOLOv8's, to detections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.processing.nms import Thresholds, least_logit, not_finite, sigmoid, survivors
from detection.processing.preprocessing import Placement
from detection.structures import Detections, DistanceHead, Postprocessing, Size, SparseMap
from detection.utils.arrays import Array, ArrayOrTensor, as_array


@dataclass
class DistanceDecoder:
    """Applies the threshold to the logits, and decodes the boxes of only the cells that pass.

    Attributes:
        needs_nms: False for a one-to-one head, which is trained to give one box per object.
        built_in: That of a file whose own decoding this replaces.
    """

    heads: tuple[DistanceHead, ...]
    needs_nms: bool
    thresholds: Thresholds
    labels: tuple[int, ...] | None = None
    built_in: Postprocessing | None = None

    def __call__(self, outputs: Sequence[Any], placements: Sequence[Placement]) -> list[Detections]:
        """Decodes a batch. Outputs beyond the placements are padding, and are ignored."""
        maps = [x if isinstance(x, SparseMap) else as_array(x) for x in outputs]
        return [self._detect(maps, image, place) for image, place in enumerate(placements)]

    @property
    def least_score(self) -> float:
        """What one of a cell's classes must exceed for its box to be read."""
        return self.thresholds.within(self.built_in).score

    def with_thresholds(self, confidence: float | None, iou: float | None) -> "DistanceDecoder":
        return replace(self, thresholds=self.thresholds.changed(confidence, iou))

    def candidates(self, outputs: Sequence[ArrayOrTensor], size: Size) -> NDArray[np.float32]:
        """Decodes every box of a batch: (batch, boxes, 5 + classes), with an objectness of 1."""
        tables = []
        for maps in zip(*map(as_array, outputs), strict=True):
            corners, logits = self._at(maps, [np.arange(x[0].size) for x in maps[1::2]])
            first, last = np.hsplit(corners, 2)
            ones = np.ones_like(first[:, :1])
            tables.append(np.hstack([(first + last) / 2, last - first, ones, sigmoid(logits)]))
        return np.stack(tables)

    def _detect(self, outputs: Sequence[Any], image: int, placement: Placement) -> Detections:
        thresholds = self.thresholds.within(self.built_in)
        floor, limit = least_logit(thresholds.score), thresholds.max_detections
        maps = [(x.values if isinstance(x, SparseMap) else x)[image] for x in outputs]
        wanted = list(self.labels) if self.labels else slice(None)
        cells = [
            x.cells[image] if isinstance(x, SparseMap) else _cells_above(x[image, wanted], floor)
            for x in outputs[1::2]
        ]
        corners, logits = self._at(maps, cells)
        rows, labels = np.nonzero((logits := logits[:, wanted]) > floor)
        scores = sigmoid(logits[rows, labels])
        labels = np.array(self.labels)[labels] if self.labels else labels
        passes = scores > thresholds.score
        if thresholds.max_boxes and self.needs_nms:
            best = np.argsort(-logits.max(axis=1), kind="stable")[: thresholds.max_boxes]
            passes &= np.isin(rows, best)
        boxes, scores, labels = corners[rows[passes]], scores[passes], labels[passes]
        if self.needs_nms:
            kept = survivors(boxes, scores, labels, thresholds.iou, limit)
        else:
            kept = np.argsort(-scores, kind="stable")[:limit]
        return Detections(placement.to_original(boxes[kept]), scores[kept], labels[kept])

    def _at(self, maps: Sequence[Array], cells: Sequence[Array]) -> tuple[Array, Array]:
        """Returns x1, y1, x2, y2 in the input's pixels, and the logits, of each level's cells."""
        places = [np.divmod(x, raw.shape[2]) for x, raw in zip(cells, maps[1::2], strict=True)]
        distances, logits = (
            np.concatenate([raw.transpose(1, 2, 0)[at] for raw, at in pairs], dtype=np.float32)
            for pairs in (zip(maps[first::2], places, strict=True) for first in (0, 1))
        )
        if not np.isfinite(distances.sum() + logits.max(initial=0)):
            raise not_finite()
        sides = distances
        if (bins := self.heads[0].bins) > 1:
            by_bin = distances.reshape(-1, bins).T.copy()  # NumPy is slow along a short axis
            weights = np.exp(by_bin - by_bin.max(axis=0))
            steps = np.arange(bins, dtype=np.float32)[:, None]
            sides = ((weights * steps).sum(axis=0) / weights.sum(axis=0)).reshape(-1, 4)
        centres = np.concatenate(places, axis=1, dtype=np.float32)[::-1].T + 0.5
        strides = np.array([head.stride for head in self.heads], np.float32)
        corners = np.hstack([centres - sides[:, :2], centres + sides[:, 2:]])
        return corners * strides.repeat(list(map(len, cells)))[:, None], logits


def _cells_above(logits: Array, floor: float) -> Array:
    """Numbers the cells of (classes, rows, columns) that have a logit above `floor`."""
    pixels = logits.transpose(1, 2, 0)
    if pixels.flags.c_contiguous:  # a maximum along so short an axis is far slower
        best, cells = logits.max(), np.unique(np.flatnonzero(pixels > floor) // len(logits))
    else:
        cells = np.flatnonzero((best := logits.max(axis=0)) > floor)
    if not np.isfinite(best.max()):
        raise not_finite()
    return cells
