"""Decoding anchor-based heads and choosing detections in torch, on the tensors' device."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from detection.processing.nms import Thresholds, not_finite, survivors
from detection.processing.preprocessing import Placement
from detection.processing.torchvision_nms import nms_by_torchvision
from detection.structures import Detections, Head, Size


def decode(
    maps: Sequence[Tensor], heads: Sequence[Head], size: Size, min_objectness: float | None = None
) -> Tensor:
    """Decodes one image's maps, each (anchors x (5 + classes), rows, columns).

    Returns (N, 5 + classes): centre x, centre y, width and height in the pixels of an input of
    `size`, objectness, then class probabilities. Rows run by head, anchor, row, column. With
    `min_objectness`, only the boxes above it are decoded.
    """
    pairs = zip(maps, heads, strict=True)
    return torch.cat([_decode_head(raw, head, size, min_objectness) for raw, head in pairs])


def _decode_head(raw: Tensor, head: Head, size: Size, min_objectness: float | None) -> Tensor:
    raw = raw.unflatten(0, (len(head.anchors), -1)).permute(0, 2, 3, 1)
    _, rows, columns, _ = raw.shape
    objectness = raw[..., 4].float().contiguous()
    _require_finite(objectness)
    chosen = objectness.sigmoid() > (-1 if min_objectness is None else min_objectness)
    anchor, row, column = chosen.nonzero(as_tuple=True)

    logits = raw[anchor, row, column].float()
    _require_finite(logits)
    decoded = logits.sigmoid()
    cell = torch.stack([column, row], dim=1)
    # The head's stride, except in a cfg whose unpadded layers shrink the map.
    cell_size = logits.new_tensor([size.width / columns, size.height / rows])
    offsets, factors = box_terms(logits, decoded, head)
    decoded[:, :2] = (offsets + cell) * cell_size
    decoded[:, 2:4] = factors * logits.new_tensor(head.anchors)[anchor]
    return decoded


def box_terms(logits: Tensor, sigmoids: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """Decodes (N, 4 or more) logits to box centres and sizes.

    A centre is an offset from its cell's corner, in cells. A size is a multiple of its anchor.
    """
    offsets = head.scale_xy * sigmoids[:, :2] - (head.scale_xy - 1) / 2
    offsets = logits[:, :2] if head.sizes == "yolox" else offsets
    if head.sizes == "squared":
        return offsets, (2 * sigmoids[:, 2:4]).square()
    return offsets, logits[:, 2:4].clamp(max=30).exp()  # so that a box's area stays finite


def _require_finite(values: Tensor) -> None:
    if not values.sum().isfinite():
        raise not_finite()


@torch.inference_mode()
def detect_by_torch(
    maps: Sequence[Tensor],
    heads: Sequence[Head],
    placement: Placement,
    thresholds: Thresholds,
    labels: Sequence[int] = (),
) -> Detections:
    """Decodes one image's maps and applies NMS. The boxes are in the image's pixels."""
    candidates = decode(maps, heads, placement.canvas, thresholds.min_objectness)
    if labels:
        candidates[:, [x for x in range(5, candidates.shape[1]) if x - 5 not in labels]] = 0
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
