"""Decoding the raw maps of anchor-based heads to detections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.processing.nms import Thresholds, compiled, not_finite, sigmoid
from detection.processing.preprocessing import Placement
from detection.structures import Detections, Head, Postprocessing, Size, SparseMap
from detection.utils.arrays import ArrayOrTensor, as_array, as_tensor, is_tensor


def postprocess(
    maps: Sequence[ArrayOrTensor],
    placements: Sequence[Placement],
    heads: Sequence[Head],
    thresholds: Thresholds,
    cells: Sequence[Sequence[NDArray[np.int32]] | None] = (),
    labels: Sequence[int] = (),
) -> list[Detections]:
    """Decodes a batch and applies NMS, on the maps' device. The boxes are in images' pixels.

    Args:
        cells: For each map that is sparse, those of each image.
        labels: The only ones to give. Default: all.
    """
    if compiled is None or (is_tensor(maps[0]) and not maps[0].is_cpu):
        from detection.processing.torch_decoding import detect_by_torch

        images = zip(placements, *map(as_tensor, maps), strict=True)
        return [
            detect_by_torch(image_maps, heads, placement, thresholds, labels)
            for placement, *image_maps in images
        ]
    # Converted once, since the network has emptied the caches and each call into torch is slow.
    arrays = [_in_fp32(raw) for raw in maps]
    listed = cells or [None] * len(maps)
    return [
        _by_compiled_code(
            image_maps, [x and x[image] for x in listed], heads, place, thresholds, labels
        )
        for image, (place, *image_maps) in enumerate(zip(placements, *arrays, strict=True))
    ]


def _in_fp32(raw: ArrayOrTensor) -> NDArray[np.float32]:
    if is_tensor(raw) and raw.itemsize != 4:
        raw = raw.float()  # torch widens FP16 several times as fast as NumPy
    return as_array(raw).astype(np.float32, copy=False)


def _by_compiled_code(
    maps: Sequence[NDArray[np.float32]],
    cells: Sequence[Any],
    heads: Sequence[Head],
    placement: Placement,
    thresholds: Thresholds,
    wanted: Sequence[int],
) -> Detections:
    arguments = [
        (raw, head.anchors, head.scale_xy, head.sizes, listed)
        for raw, head, listed in zip(maps, heads, cells, strict=True)
    ]
    limit = min(thresholds.max_detections, sum(raw.size for raw in maps))
    boxes, scores = np.empty((limit, 4), np.float32), np.empty(limit, np.float32)
    labels = np.empty(limit, np.int64)
    cuts = thresholds.objectness, thresholds.score, thresholds.max_boxes or 0, thresholds.iou
    count = compiled.detect(arguments, *placement.canvas, *cuts, wanted, boxes, scores, labels)
    if count < 0:
        raise not_finite()
    return Detections(
        placement.to_original(boxes[:count]), scores[:count].copy(), labels[:count].copy()
    )


@dataclass
class YoloDecoder:
    """Decodes anchor-based heads, and applies the thresholds and NMS."""

    heads: tuple[Head, ...]
    thresholds: Thresholds
    labels: tuple[int, ...] | None = None
    built_in: Postprocessing | None = None  # of a file whose own decoding this replaces

    def __call__(self, outputs: Sequence[Any], placements: Sequence[Placement]) -> list[Detections]:
        cells = [x.cells if isinstance(x, SparseMap) else None for x in outputs]
        maps = [x.values if isinstance(x, SparseMap) else x for x in outputs]
        maps = [raw[: len(placements)] for raw in maps]  # a batch may have been padded
        thresholds = self.thresholds.within(self.built_in)
        return postprocess(maps, placements, self.heads, thresholds, cells, self.labels or ())

    @property
    def least_score(self) -> float:
        """What a cell's objectness must exceed for its box and classes to be read."""
        least = self.thresholds.within(self.built_in).min_objectness
        return least if compiled else 0.0  # torch reads whole maps

    def with_thresholds(self, confidence: float | None, iou: float | None) -> "YoloDecoder":
        return replace(self, thresholds=self.thresholds.changed(confidence, iou))

    def candidates(self, outputs: Sequence[ArrayOrTensor], size: Size) -> NDArray[np.float32]:
        """Decodes every box of a batch, without thresholds: (batch, boxes, 5 + classes)."""
        pairs = zip(map(_in_fp32, outputs), self.heads, strict=True)
        return np.concatenate([_all_boxes(raw, head, size) for raw, head in pairs], axis=1)


def _all_boxes(raw: NDArray[np.float32], head: Head, size: Size) -> NDArray[np.float32]:
    """Applies `Head`'s formulas to a batch's map. Rows run by anchor, row and column."""
    if not np.isfinite(raw.sum()):
        raise not_finite()
    batch, _, rows, columns = raw.shape
    logits = raw.reshape(batch, len(head.anchors), -1, rows, columns).transpose(0, 1, 3, 4, 2)
    table = sigmoid(logits)
    offsets = head.scale_xy * table[..., :2] - (head.scale_xy - 1) / 2
    offsets = logits[..., :2] if head.sizes == "yolox" else offsets
    exponential = np.exp(np.minimum(logits[..., 2:4], 30))  # so that a box's area stays finite
    factors = (2 * table[..., 2:4]) ** 2 if head.sizes == "squared" else exponential
    cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1)
    table[..., :2] = (offsets + cells) * (size.width / columns, size.height / rows)
    table[..., 2:4] = factors * np.reshape(head.anchors, (-1, 1, 1, 2))
    return table.reshape(batch, -1, table.shape[-1])
