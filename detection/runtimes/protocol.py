"""What every runtime offers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from detection.arrays import ArrayOrTensor, as_tensor, in_kind_of, is_tensor

if TYPE_CHECKING:  # a record can then be written without waiting for torch
    from torch import Tensor

    from detection.export.quantization import Calibration

BatchShape = tuple[int, ...]  # the batch's size, then the shape that a preprocessor gives


@dataclass(frozen=True)
class RuntimeOptions:
    """What is asked for. The config keys of the same names explain them."""

    name: str = "auto"
    precision: str = "auto"
    device: str = "auto"
    threads: int = 1
    instruction_set: str = "auto"
    provider: str = "auto"
    hint: str = "latency"
    shapes_vary: bool = False  # so compiling for any one of them would be wasted
    calibration: "Calibration | None" = None


@dataclass(frozen=True)
class RuntimeInfo:
    """What really runs, not what was asked for."""

    name: str
    precision: str
    device: str
    threads: int | None  # None where that is up to a callable
    details: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.threads is None:
            return f"{self.name}, timed as one stage"
        threads = f"{self.threads} {'thread' if self.threads == 1 else 'threads'}"
        parts = self.name, *self.details.values(), f"{self.precision} precision", self.device
        return ", ".join([*parts, threads])


class Span(NamedTuple):
    """A piece of one run. Its name begins with its layer's, where the runtime knows layers."""

    name: str
    seconds: float


class Runtime(ABC):
    """Executes a network: input arrays in, output arrays out. It knows nothing of boxes."""

    is_whole_detector = False  # a callable: one image at a time, and no stages to time apart
    has_own_threads = False  # instead of torch's
    survives_fork = False  # most libraries would wait for ever for threads that a child lacks
    device_seconds: float | None = None  # of the last call, where the device has its own clock

    @property
    def prefers_tensors(self) -> bool:
        """Tells whether it computes in torch, or leaves its outputs on a device for decoding."""
        return not self.has_own_threads

    @property
    @abstractmethod
    def info(self) -> RuntimeInfo:
        """Complete once a shape has been prepared."""

    @abstractmethod
    def __call__(self, images: ArrayOrTensor) -> list[ArrayOrTensor]:
        """Runs a batch from the model's preprocessor, and returns the outputs.

        A NumPy array gives NumPy arrays, and a tensor gives tensors, which may be on a device.
        For a YOLOv4 network, a batch is uint8 (batch, height, width, channels).
        The work has finished when the call returns, and the next call may overwrite the outputs.
        """

    @abstractmethod
    def profile(self, images: "Tensor", runs: int) -> list[list[Span]]:
        """For each of some runs, its pieces in order."""

    def prepare(self, shape: BatchShape) -> None:  # noqa: B027
        """Does any one-off work for batches of this shape, so that it can be timed apart."""

    def expect_batch_size(self, size: int) -> None:  # noqa: B027
        """Says how large a full batch is, so that none is padded to the size of earlier ones."""

    def announce(self, images: "Tensor") -> None:  # noqa: B027
        """These come after the next call's, so they may be sent to the device during it."""

    def layer_outputs(self, images: "Tensor") -> dict[str, "Tensor"]:
        """By the names of `layer_nodes`, for as many layers as the runtime can expose."""
        return {}

    def speed_hint(self) -> str | None:
        """A sentence on a setting that would be faster for the shapes that have run."""
        return None

    def peak_device_memory_mb(self) -> float | None:
        return None


def also_for_arrays(
    call: Callable[[Any, "Tensor"], list["Tensor"]],
) -> Callable[[Any, ArrayOrTensor], list[ArrayOrTensor]]:
    """Lets the `__call__` of a runtime that computes in torch take and give NumPy arrays too."""

    @functools.wraps(call)
    def answer(self: Any, images: ArrayOrTensor) -> list[ArrayOrTensor]:
        if is_tensor(images):
            return call(self, images)
        return in_kind_of(images, call(self, as_tensor(images)))

    return answer
