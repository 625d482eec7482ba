"""From a batch's raw head maps to each image's detections."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from detection.data.resizing import Placement
from detection.postprocess.decoding import decode, not_finite
from detection.postprocess.extension import compiled
from detection.postprocess.nms import Thresholds, select_detections
from detection.structures import Detections, Head, Size


@torch.inference_mode()
def postprocess(
    maps: Sequence[Tensor],
    placements: Sequence[Placement],
    heads: Sequence[Head],
    thresholds: Thresholds,
) -> list[Detections]:
    """Decodes a batch and applies NMS, on the maps' device. The boxes are in images' pixels."""
    results = []
    for placement, *own in zip(placements, *maps, strict=True):
        if compiled and own[0].is_cpu:
            found = _by_compiled_code(own, heads, placement.canvas, thresholds)
        else:
            candidates = decode(own, heads, placement.canvas, thresholds.min_objectness)
            found = select_detections(candidates, thresholds)
        results.append(replace(found, boxes=placement.to_original(found.boxes)))
    return results


def _by_compiled_code(
    maps: Sequence[Tensor], heads: Sequence[Head], size: Size, thresholds: Thresholds
) -> Detections:
    """Does what `decode` and `select_detections` do, in one call."""
    arguments = [
        (raw.float().numpy(), head.anchors, head.scale_xy, head.sizes == "squared")
        for raw, head in zip(maps, heads, strict=True)
    ]
    limit = min(thresholds.max_detections, sum(raw.numel() for raw in maps))
    boxes, scores = np.empty((limit, 4), np.float32), np.empty(limit, np.float32)
    labels = np.empty(limit, np.int64)
    cuts = thresholds.objectness, thresholds.score, thresholds.max_boxes or 0, thresholds.iou
    count = compiled.detect(arguments, *size, *cuts, boxes, scores, labels)
    if count < 0:
        raise not_finite()
    return Detections(boxes[:count], scores[:count].copy(), labels[:count].copy())
