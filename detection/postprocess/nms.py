"""Choosing an image's detections from its decoded candidates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detection.postprocess.extension import compiled as _compiled
from detection.structures import Detections

_KEYS = {
    "objectness": "inference.obj_threshold",
    "score": "inference.class_conf_threshold",
    "iou": "inference.iou_threshold",
    "max_boxes": "inference.pre_nms_topk_k",
    "max_detections": "inference.nms_max_detections",
}


@dataclass(frozen=True)
class Thresholds:
    """The defaults are the published protocol."""

    objectness: float = 0.001
    score: float = 0.001  # on objectness x class probability
    iou: float = 0.65
    max_boxes: int | None = None  # kept by objectness before NMS
    max_detections: int = 300

    @property
    def min_objectness(self) -> float:
        """No class of a box can score above the box's objectness."""
        return max(self.objectness, self.score)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Thresholds":
        """Reads the `inference.` config keys."""
        values = {name: settings[key] for name, key in _KEYS.items()}
        values["max_boxes"] = values["max_boxes"] or None
        return cls(**values)

    def as_settings(self) -> dict[str, Any]:
        """The same values under their config keys."""
        return {key: getattr(self, name) for name, key in _KEYS.items()} | {
            _KEYS["max_boxes"]: self.max_boxes or 0
        }

    def changed(self, confidence: float | None, iou: float | None) -> "Thresholds":
        """A copy in which `confidence` alone decides what is kept. None changes nothing."""
        scores = {} if confidence is None else {"score": confidence, "objectness": 0.0}
        return replace(self, iou=self.iou if iou is None else iou, **scores)  # type: ignore[arg-type]


def select_detections(candidates: Tensor, thresholds: Thresholds) -> Detections:
    """`candidates` is what `decode` returns. A box may be kept for several classes."""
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
    if _compiled is None or not boxes.is_cpu:
        return nms_by_torchvision(boxes, scores, labels, iou, limit)
    arrays = (each.contiguous().numpy() for each in (boxes, scores, labels))
    return torch.tensor(_compiled.keep_best(*arrays, iou, limit), dtype=torch.int64)


def survivors(
    boxes: NDArray[np.float32],
    scores: NDArray[np.float32],
    labels: NDArray[np.int64],
    iou: float,
    limit: int,
) -> NDArray[np.int64]:
    """The same for NumPy arrays."""
    arrays = [np.ascontiguousarray(each) for each in (boxes, scores, labels)]
    if _compiled is None:
        first, second, third = map(torch.from_numpy, arrays)
        return nms_by_torchvision(first, second, third, iou, limit).numpy()
    return np.array(_compiled.keep_best(*arrays, iou, limit), np.int64)


def nms_by_torchvision(
    boxes: Tensor, scores: Tensor, labels: Tensor, iou: float, limit: int
) -> Tensor:
    """The same, on any device.

    A box's fate depends only on better boxes. So NMS runs on the best few, and on more only
    while fewer than `limit` survive: the result is that of NMS on all of them.
    """
    order = scores.argsort(descending=True, stable=True)
    considered = 4 * limit
    while True:
        best = order[:considered]
        kept = best[_survivors(boxes[best], scores[best], labels[best], iou)]
        if len(kept) >= limit or considered >= len(order):
            return kept[:limit]
        considered *= 4


def _survivors(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
    """A mask. torchvision's batched_nms shifts boxes by class, which rounds their corners."""
    from torchvision.ops import nms  # importing it takes seconds and 150 MB

    if boxes.device.type == "cuda":
        return survivors_in_one_call(boxes, scores, labels, iou)
    by_class = labels.argsort(stable=True)
    counts = labels[by_class].unique_consecutive(return_counts=True)[1].tolist()
    mask = torch.zeros_like(labels, dtype=torch.bool)
    for members in by_class.split(counts):
        mask[members[nms(boxes[members], scores[members], iou)]] = True
    return mask


def survivors_in_one_call(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
    """For a GPU, where each call costs a wait. In double precision the shift rounds nothing."""
    from torchvision.ops import nms

    mask = torch.zeros_like(labels, dtype=torch.bool)
    if len(boxes):
        wide = boxes.double()
        shifts = labels * (wide.max() - wide.min() + 1).ceil()
        mask[nms(wide + shifts[:, None], scores.double(), iou)] = True
    return mask
