"""A Python callable as a runtime."""

from collections.abc import Callable
from typing import Any

from detection.models.model import CALLABLE, Model
from detection.processing.predictions import on_host
from detection.runtimes.protocol import Runtime, RuntimeInfo, RuntimeOptions, Span
from detection.structures import Image
from detection.utils.arrays import Array
from detection.utils.errors import InputError


def start(model: Model, options: RuntimeOptions) -> Runtime:
    return CallableRuntime(model.function())


class CallableRuntime(Runtime):
    """Calls a whole detector on one image at a time."""

    is_whole_detector = survives_fork = True

    def __init__(self, function: Callable[[Image], Any]) -> None:
        self._function = function

    @property
    def info(self) -> RuntimeInfo:
        return RuntimeInfo(CALLABLE, "unknown", "unknown", None)

    def __call__(self, images: Array) -> list[Any]:
        # Copying to the host waits for a GPU, so its work is within the time.
        return [on_host(self._detect(image)) for image in images]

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

    def profile(self, images: Array, runs: int) -> list[list[Span]]:
        raise InputError("A callable has no layers to profile.")
