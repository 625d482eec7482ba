"""Any Python callable as a detector. It does its own preprocessing and NMS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detection.config.settings import Settings
from detection.data.images import size_of, with_channels
from detection.models.model import CALLABLE, Decoder, Form, Model, ModelInfo
from detection.processing.nms import Thresholds, survivors
from detection.processing.predictions import as_detections
from detection.processing.preprocessing import Placement
from detection.structures import Detections, Image, Postprocessing, Size


class CallableModel(Model):
    """A function from an RGB uint8 image to its detections."""

    forms = Form.FUNCTION

    def __init__(
        self, function: Callable[[Image], Any], class_names: Sequence[str], name: str
    ) -> None:
        self._function, self.preprocessor, self.settings = function, _Unchanged(), Settings.of()
        self.info = ModelInfo(
            name,
            len(class_names),
            tuple(class_names),
            weights_format=CALLABLE,
            batch_size=1,
            postprocessing=Postprocessing(nms="model"),
        )

    def decoder(self, thresholds: Thresholds) -> Decoder:
        return _Checker(self.info.classes)

    def function(self) -> Callable[[Image], Any]:
        return self._function


class _Unchanged:
    """Passes an image on at its own size, in RGB."""

    mode = size = None

    def place(self, original: Size) -> Placement:
        return Placement(original, original, original)

    def __call__(self, image: Image) -> tuple[Image, Placement]:
        return with_channels(image, 3), self.place(size_of(image))


@dataclass
class _Checker:
    """Checks what the callable returned. It can only remove detections, never bring one back."""

    classes: int
    confidence: float | None = None
    iou: float | None = None
    thresholds: None = None
    labels: tuple[int, ...] | None = None

    def __call__(self, outputs: Sequence[Any], placements: Sequence[Placement]) -> list[Detections]:
        checked = (
            as_detections(output, self.classes, "The callable returned") for output in outputs
        )
        return [self._filtered(found) for found in checked]

    def with_thresholds(self, confidence: float | None, iou: float | None) -> "_Checker":
        return replace(self, confidence=confidence, iou=iou)

    def _filtered(self, found: Detections) -> Detections:
        if self.labels:
            found = found[np.isin(found.labels, self.labels)]
        if self.confidence is not None:
            found = found[found.scores > self.confidence]
        if self.iou is None or not len(found):
            return found
        return found[survivors(found.boxes, found.scores, found.labels, self.iou, len(found))]
