"""From a batch's raw head maps to each image's detections."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from detection.arrays import ArrayOrTensor, as_array, as_tensor, is_tensor
from detection.data.resizing import Placement
from detection.postprocess.extension import compiled
from detection.postprocess.faults import not_finite
from detection.postprocess.nms import Thresholds
from detection.structures import Detections, Head


def postprocess(
    maps: Sequence[ArrayOrTensor],
    placements: Sequence[Placement],
    heads: Sequence[Head],
    thresholds: Thresholds,
) -> list[Detections]:
    """Decodes a batch and applies NMS, on the maps' device. The boxes are in images' pixels."""
    if compiled is None or (is_tensor(maps[0]) and not maps[0].is_cpu):
        from detection.postprocess.selecting import detect_by_torch

        images = zip(placements, *map(as_tensor, maps), strict=True)
        return [
            detect_by_torch(image_maps, heads, placement, thresholds)
            for placement, *image_maps in images
        ]
    # Converted once, since the network has emptied the caches and each call into torch is slow.
    arrays = [_in_fp32(raw) for raw in maps]
    images = zip(placements, *arrays, strict=True)
    return [
        _by_compiled_code(image_maps, heads, placement, thresholds)
        for placement, *image_maps in images
    ]


def _in_fp32(raw: ArrayOrTensor) -> NDArray[np.float32]:
    if is_tensor(raw) and raw.itemsize != 4:
        raw = raw.float()  # torch widens FP16 several times as fast as NumPy
    return as_array(raw).astype(np.float32, copy=False)


def _by_compiled_code(
    maps: Sequence[NDArray[np.float32]],
    heads: Sequence[Head],
    placement: Placement,
    thresholds: Thresholds,
) -> Detections:
    arguments = [
        (raw, head.anchors, head.scale_xy, head.sizes == "squared")
        for raw, head in zip(maps, heads, strict=True)
    ]
    limit = min(thresholds.max_detections, sum(raw.size for raw in maps))
    boxes, scores = np.empty((limit, 4), np.float32), np.empty(limit, np.float32)
    labels = np.empty(limit, np.int64)
    cuts = thresholds.objectness, thresholds.score, thresholds.max_boxes or 0, thresholds.iou
    count = compiled.detect(arguments, *placement.canvas, *cuts, boxes, scores, labels)
    if count < 0:
        raise not_finite()
    return Detections(
        placement.to_original(boxes[:count]), scores[:count].copy(), labels[:count].copy()
    )
