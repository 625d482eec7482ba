"""Choosing an image's detections from its decoded candidates, on the tensors' device."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from detection.data.resizing import Placement
from detection.postprocess.decoding import decode
from detection.postprocess.nms import Thresholds, survivors
from detection.postprocess.torchvision_nms import nms_by_torchvision
from detection.structures import Detections, Head


@torch.inference_mode()
def detect_by_torch(
    maps: Sequence[Tensor], heads: Sequence[Head], placement: Placement, thresholds: Thresholds
) -> Detections:
    """Decodes one image's maps and applies NMS. The boxes are in the image's pixels."""
    candidates = decode(maps, heads, placement.canvas, thresholds.min_objectness)
    found = select_detections(candidates, thresholds)
    return replace(found, boxes=placement.to_original(found.boxes))


def select_detections(candidates: Tensor, thresholds: Thresholds) -> Detections:
    """Applies the thresholds and NMS to the candidates that `decode` returns.

    A box may be kept for several classes.
    """
    candidates = candidates[candidates[:, 4] > thresholds.objectness]
    if thresholds.max_boxes is not None:
        best = candidates[:, 4].argsort(descending=True, stable=True)
        candidates = candidates[best[: thresholds.max_boxes]]
    class_scores = candidates[:, 4:5] * candidates[:, 5:]
    rows, labels = (class_scores > thresholds.score).nonzero(as_tuple=True)
    boxes = corners_of(candidates)[rows]
    scores = class_scores[rows, labels]
    kept = per_class_nms(boxes, scores, labels, thresholds.iou, thresholds.max_detections)
    return Detections(
        boxes[kept].numpy(force=True),
        scores[kept].numpy(force=True),
        labels[kept].numpy(force=True),
    )


def corners_of(candidates: Tensor) -> Tensor:
    centres, halves = candidates[:, :2], 0.5 * candidates[:, 2:4]
    return torch.cat([centres - halves, centres + halves], dim=1)


def per_class_nms(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float, limit: int) -> Tensor:
    """Indices of the best `limit` survivors, best first. `boxes` is (N, 4): x1, y1, x2, y2."""
    if not boxes.is_cpu:
        return nms_by_torchvision(boxes, scores, labels, iou, limit)
    return torch.from_numpy(survivors(boxes, scores, labels, iou, limit))
