"""From a batch's raw head maps to each image's detections."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from detection.data.resizing import Placement
from detection.postprocess.decoding import decode
from detection.postprocess.nms import Thresholds, select_detections
from detection.structures import Detections, Head


@torch.inference_mode()
def postprocess(
    maps: Sequence[Tensor],
    placements: Sequence[Placement],
    heads: Sequence[Head],
    thresholds: Thresholds,
) -> list[Detections]:
    """On the maps' device. The boxes are in each image's own pixels."""
    results = []
    for placement, *own in zip(placements, *maps, strict=True):
        candidates = decode(own, heads, placement.canvas, thresholds.min_objectness)
        found = select_detections(candidates, thresholds)
        results.append(replace(found, boxes=placement.to_original(found.boxes)))
    return results
