"""The thresholds that choose an image's detections, and NMS on the CPU."""

import math
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.config.settings import Settings
from detection.structures import Postprocessing
from detection.utils.arrays import ArrayOrTensor, as_array, as_tensor
from detection.utils.errors import InputError

compiled: Any  # the C++ decoding and NMS, or None where they were not built
try:
    compiled = import_module(f"{__package__}._greedy_nms")
except ImportError:
    compiled = None

_KEYS = {
    "objectness": "inference.obj_threshold",
    "score": "inference.class_conf_threshold",
    "iou": "inference.iou_threshold",
    "max_boxes": "inference.pre_nms_topk_k",
    "max_detections": "inference.nms_max_detections",
}


def not_finite() -> InputError:
    """The error for an output that holds NaN or infinity."""
    return InputError(
        "The network's output is not finite (NaN or infinity). In FP16 the cause is an overflow: "
        "use --precision fp32. Otherwise, the weights are damaged or are for another network."
    )


def sigmoid(logits: NDArray[Any]) -> NDArray[np.float32]:
    return 1 / (1 + np.exp(np.minimum(-logits.astype(np.float32), 80)))


def least_logit(probability: float) -> float:
    """Returns a logit below which no sigmoid exceeds `probability`, with a margin for rounding."""
    safe = min(probability, 0.99)
    return math.log(safe / (1 - safe)) - 0.01 if safe > 0 else -math.inf


@dataclass(frozen=True)
class Thresholds:
    """The confidence and NMS thresholds. The defaults are those used for published AP."""

    objectness: float = 0.001
    score: float = 0.001  # on objectness x class probability
    iou: float = 0.65
    max_boxes: int | None = None  # kept by objectness before NMS
    max_detections: int = 300

    @property
    def min_objectness(self) -> float:
        """The lowest objectness that can pass, since a class score never exceeds objectness."""
        return max(self.objectness, self.score)

    @classmethod
    def of(cls, settings: Settings) -> "Thresholds":
        """Reads the thresholds. Only a job with labels can fit a limit of `auto` to them."""
        wanted = settings.inference
        return cls(
            objectness=wanted.obj_threshold,
            score=wanted.class_conf_threshold,
            iou=wanted.iou_threshold,
            max_boxes=wanted.pre_nms_topk_k or None,
            max_detections=(
                cls.max_detections
                if wanted.nms_max_detections == "auto"
                else wanted.nms_max_detections
            ),
        )

    def as_settings(self) -> dict[str, Any]:
        """The same values under their config keys."""
        return {key: getattr(self, name) for name, key in _KEYS.items()} | {
            _KEYS["max_boxes"]: self.max_boxes or 0
        }

    def within(self, built_in: Postprocessing | None) -> "Thresholds":
        """Returns those that apply in a model with these thresholds built in."""
        if built_in is None:
            return self
        return replace(
            self,
            objectness=max(self.objectness, built_in.objectness or 0),
            score=max(self.score, built_in.score or 0),
            iou=self.iou if built_in.iou is None else built_in.iou,
            max_boxes=self.max_boxes if built_in.nms == "yolometer" else None,
            max_detections=min(self.max_detections, built_in.max_detections or self.max_detections),
        )

    def changed(self, confidence: float | None, iou: float | None) -> "Thresholds":
        """A copy in which `confidence` alone decides what is kept. None changes nothing."""
        scores = {} if confidence is None else {"score": confidence, "objectness": 0.0}
        return replace(self, iou=self.iou if iou is None else iou, **scores)  # type: ignore[arg-type]


def survivors(
    boxes: ArrayOrTensor, scores: ArrayOrTensor, labels: ArrayOrTensor, iou: float, limit: int
) -> NDArray[np.int64]:
    """Applies NMS to each class, and returns the indices of the best `limit` boxes, best first.

    Args:
        boxes: FP32 (N, 4): x1, y1, x2, y2.
    """
    arrays = [np.ascontiguousarray(as_array(values)) for values in (boxes, scores, labels)]
    if compiled is None:
        from detection.processing.torchvision_nms import nms_by_torchvision

        boxes, scores, labels = map(as_tensor, arrays)
        return nms_by_torchvision(boxes, scores, labels, iou, limit).numpy()
    return np.array(compiled.keep_best(*arrays, iou, limit), np.int64)
