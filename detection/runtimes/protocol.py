"""The interface that every runtime implements.

A runtime's module has a function `start(model, options)`, and a row in the table of `choice.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from detection.config.options import precision_name
from detection.structures import BatchShape
from detection.utils.arrays import Array, ArrayOrTensor
from detection.utils.errors import counted, notify

WIDENED = "FP16 file computed in FP32"  # on a CPU without FP16 arithmetic


def describe_precision(precision: str) -> str:
    """Names a stored precision in a message: "FP32" for `single`, "int8 precision" for `int8`."""
    name = precision_name(precision)
    return f"{name} precision" if name == precision else name


def precision_choices(precisions: Iterable[str]) -> str:
    """Lists stored precisions as values for `--precision`, such as "fp32 or fp16"."""
    return " or ".join(precision_name(precision).lower() for precision in precisions)


@dataclass(frozen=True)
class RuntimeOptions:
    """How a network is to be run. The config keys of the same names explain the fields."""

    name: str
    precision: str = "single"
    device: str = "auto"  # which only ONNX Runtime and OpenVINO resolve themselves
    threads: int = 1
    instruction_set: str = "auto"
    provider: str = "auto"
    hint: str = "latency"
    shapes_vary: bool = False  # so compiling for any one of them would be wasted
    automatic: frozenset[str] = frozenset()  # which of `name` and `precision` the user left to us
    pipeline_splits: tuple[str, ...] = ()  # where the ranks form a pipeline


@dataclass(frozen=True)
class RuntimeInfo:
    """The runtime, precision and device that are actually used, with `auto` resolved."""

    name: str
    precision: str
    device: str
    threads: int | None  # None where that is up to a callable
    details: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.threads is None:
            return f"{self.name}, timed as one stage"
        parts = self.name, *self.details.values(), describe_precision(self.precision), self.device
        return ", ".join([*parts, counted(self.threads, "thread")])


class Span(NamedTuple):
    """One timed operation in a profile. Its name starts with the layer's name, if known."""

    name: str
    seconds: float
    is_sparse: bool = False  # it ran only at the cells near a detection


class Runtime(ABC):
    """Executes a network: input arrays in, output arrays out. It knows nothing of boxes."""

    is_whole_detector = False  # a callable: one image at a time, and no stages to time apart
    has_own_threads = False  # instead of torch's
    survives_fork = False  # most libraries would wait for ever for threads that a child lacks
    device_seconds: float | None = None  # of the last call, where the device has its own clock

    @property
    @abstractmethod
    def info(self) -> RuntimeInfo:
        """Describes what actually runs. It is complete once a shape has been prepared."""

    @abstractmethod
    def __call__(self, images: Array) -> list[ArrayOrTensor]:
        """Runs a batch from the model's preprocessor, and returns the outputs.

        They are NumPy arrays, or tensors where it computes in torch, which may be on a device.
        For a YOLOv4 network, a batch is uint8 (batch, height, width, channels).
        The work has finished when the call returns, and the next call may overwrite the outputs.
        """

    @abstractmethod
    def profile(self, images: Array, runs: int) -> list[list[Span]]:
        """Profiles a batch `runs` times. Returns each run's timed operations, in order."""

    def above(self, images: Array, threshold: float) -> Sequence[Any]:
        """Like a call, for a head whose boxes are read only where a score exceeds `threshold`.

        A runtime that leaves the others out gives a `SparseMap` for that level's scores.
        """
        return self(images)

    def prepare(self, shape: BatchShape) -> None:  # noqa: B027
        """Does any one-off work for batches of this shape, so that it can be timed apart."""

    def expect_batch_size(self, size: int) -> None:  # noqa: B027
        """Says how large a full batch is, so that none is padded to the size of earlier ones."""

    def announce(self, images: Array) -> None:  # noqa: B027
        """Prefetches the batch after the next one: it may be uploaded during the next call."""

    def layer_outputs(self, images: Array) -> dict[str, ArrayOrTensor]:
        """Returns the output of each layer that the runtime can expose, named by `layer_nodes`."""
        return {}

    def speed_hint(self) -> str | None:
        """Suggests a setting that would be faster for the shapes run so far, if there is one."""
        return None

    def peak_device_memory_mb(self) -> float | None:
        return None


def describe_int8(in_int8: int, convolutions: int) -> str:
    """Describes how many convolutions run in int8, and warns if that is fewer than half."""
    description = f"{in_int8} of {convolutions} convolutions in int8"
    if 2 * in_int8 < convolutions:
        notify(
            f"This runtime runs only {description}. It runs the others in FP32, so int8 may be "
            "slower than FP32."
        )
    return description
