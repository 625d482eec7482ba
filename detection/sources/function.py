"""Any Python callable as a detector. It does its own preprocessing and NMS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from detection.arrays import ArrayOrTensor, as_array
from detection.data.images import size_of, with_channels
from detection.data.resizing import Placement
from detection.errors import InputError
from detection.postprocess.nms import survivors
from detection.postprocess.predictions import as_detections, on_host
from detection.runtimes.protocol import Runtime, RuntimeInfo, Span
from detection.sources.components import Components, ModelInfo, Postprocessing
from detection.structures import Detections, Image, Size

CALLABLE = "callable"


def callable_components(
    function: Callable[[Image], Any], class_names: Sequence[str], name: str
) -> Components:
    """Wraps a function from an RGB uint8 image to its detections."""
    model = ModelInfo(
        name,
        len(class_names),
        tuple(class_names),
        weights_format=CALLABLE,
        batch_size=1,
        postprocessing=Postprocessing(nms="model"),
    )
    return Components(_Unchanged(), _CallableRuntime(function), _Checker(len(class_names)), model)


class _Unchanged:
    """Passes an image on at its own size, in RGB."""

    mode = size = None

    def place(self, original: Size) -> Placement:
        return Placement(original, original, original)

    def __call__(self, image: Image) -> tuple[Image, Placement]:
        return with_channels(image, 3), self.place(size_of(image))


class _CallableRuntime(Runtime):
    is_whole_detector = survives_fork = True

    def __init__(self, function: Callable[[Image], Any]) -> None:
        self._function = function

    @property
    def prefers_tensors(self) -> bool:
        return False

    @property
    def info(self) -> RuntimeInfo:
        return RuntimeInfo(CALLABLE, "unknown", "unknown", None)

    def __call__(self, images: ArrayOrTensor) -> list[Any]:
        # Copying to the host waits for a GPU, so its work is within the time.
        return [on_host(self._detect(image)) for image in as_array(images)]

    def _detect(self, image: Image) -> Any:
        try:
            return self._function(image)
        except Exception as error:
            if hasattr(self._function, "forward"):  # a PyTorch module, told without importing torch
                error.add_note(
                    f"The model was given one RGB image, as a uint8 NumPy array {image.shape}. If "
                    "it takes tensors, wrap it in a function that converts the image."
                )
            raise

    def profile(self, images: ArrayOrTensor, runs: int) -> list[list[Span]]:
        raise InputError("A callable has no layers to profile.")


@dataclass
class _Checker:
    """Checks what the callable returned. It can only remove detections, never bring one back."""

    classes: int
    confidence: float | None = None
    iou: float | None = None
    thresholds: None = None

    def __call__(self, outputs: Sequence[Any], placements: Sequence[Placement]) -> list[Detections]:
        checked = (
            as_detections(output, self.classes, "The callable returned") for output in outputs
        )
        return [self._filtered(found) for found in checked]

    def with_thresholds(self, confidence: float | None, iou: float | None) -> "_Checker":
        return replace(self, confidence=confidence, iou=iou)

    def _filtered(self, found: Detections) -> Detections:
        if self.confidence is not None:
            found = found[found.scores > self.confidence]
        if self.iou is None or not len(found):
            return found
        return found[survivors(found.boxes, found.scores, found.labels, self.iou, len(found))]
