"""The thresholds that choose an image's detections, and NMS on the CPU."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.arrays import ArrayOrTensor, as_array, as_tensor
from detection.postprocess.extension import compiled as _compiled

_KEYS = {
    "objectness": "inference.obj_threshold",
    "score": "inference.class_conf_threshold",
    "iou": "inference.iou_threshold",
    "max_boxes": "inference.pre_nms_topk_k",
    "max_detections": "inference.nms_max_detections",
}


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
    def from_settings(cls, settings: Mapping[str, Any]) -> "Thresholds":
        """Reads the `inference.` config keys."""
        values = {name: settings[key] for name, key in _KEYS.items()}
        values["max_boxes"] = values["max_boxes"] or None
        if values["max_detections"] == "auto":  # only a job with labels can fit it to them
            del values["max_detections"]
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


def survivors(
    boxes: ArrayOrTensor, scores: ArrayOrTensor, labels: ArrayOrTensor, iou: float, limit: int
) -> NDArray[np.int64]:
    """Applies NMS to each class, and returns the indices of the best `limit` boxes, best first.

    Args:
        boxes: FP32 (N, 4): x1, y1, x2, y2.
    """
    arrays = [np.ascontiguousarray(as_array(values)) for values in (boxes, scores, labels)]
    if _compiled is None:
        from detection.postprocess.torchvision_nms import nms_by_torchvision

        boxes, scores, labels = map(as_tensor, arrays)
        return nms_by_torchvision(boxes, scores, labels, iou, limit).numpy()
    return np.array(_compiled.keep_best(*arrays, iou, limit), np.int64)
