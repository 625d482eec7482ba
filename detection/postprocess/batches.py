"""From a batch's raw head maps to each image's detections."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detection.data.resizing import Placement
from detection.postprocess.decoding import decode, not_finite
from detection.postprocess.extension import compiled
from detection.postprocess.nms import Thresholds, select_detections
from detection.structures import Detections, Head


def postprocess(
    maps: Sequence[Tensor],
    placements: Sequence[Placement],
    heads: Sequence[Head],
    thresholds: Thresholds,
) -> list[Detections]:
    """Decodes a batch and applies NMS, on the maps' device. The boxes are in images' pixels."""
    if compiled is None or not maps[0].is_cpu:
        images = zip(placements, *maps, strict=True)
        return [_by_torch(own, heads, placement, thresholds) for placement, *own in images]
    # Converted once, since the network has emptied the caches and each call into torch is slow.
    arrays = [(x if x.dtype == torch.float32 else x.float()).numpy(force=True) for x in maps]
    images = zip(placements, *arrays, strict=True)
    return [_by_compiled_code(own, heads, placement, thresholds) for placement, *own in images]


@torch.inference_mode()
def _by_torch(
    maps: Sequence[Tensor], heads: Sequence[Head], placement: Placement, thresholds: Thresholds
) -> Detections:
    candidates = decode(maps, heads, placement.canvas, thresholds.min_objectness)
    found = select_detections(candidates, thresholds)
    return replace(found, boxes=placement.to_original(found.boxes))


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
