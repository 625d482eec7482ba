"""What a runtime needs to know of an ONNX graph, whether it is a file or a network of ours."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import onnx
from numpy.typing import NDArray

from detection.errors import notify
from detection.runtimes.protocol import BatchShape

WIDENED = "FP16 file computed in FP32"  # on a CPU without FP16 arithmetic
Compile = Callable[[onnx.ModelProto | None], Callable[[NDArray[Any]], list[NDArray[Any]]]]
"""From a graph, or None for the source's own, to a function from a batch to all its outputs."""


def describe_int8(in_int8: int, convolutions: int) -> str:
    """Describes how many convolutions run in int8, and warns if that is fewer than half."""
    description = f"{in_int8} of {convolutions} convolutions in int8"
    if 2 * in_int8 < convolutions:
        notify(
            f"This runtime runs only {description}. It runs the others in FP32, so int8 may be "
            "slower than FP32."
        )
    return description


class GraphSource(ABC):
    """Supplies an ONNX graph and its inputs to a runtime.

    Nothing is converted or quantised until a runtime finds its cache entry missing.
    """

    precision: str | None = None  # of a graph that is stored in one, whatever computes it
    outputs: list[str] | None = None  # the names of those that are wanted, or None for all
    dtype = "uint8"  # of a batch
    is_batched = True  # every output's first axis is that of the images
    batch_size: int | None = None  # the only one that the graph takes, if so

    @cached_property
    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """The fingerprint of everything that determines the graph, for use as a cache key."""

    @abstractmethod
    def runnable(self, *, with_layers: bool = False) -> onnx.ModelProto:
        """The graph that `feed` is for. `with_layers` makes each layer an output too."""

    @abstractmethod
    def input_shapes(self, shape: BatchShape) -> dict[str, tuple[int, ...]]:
        """The shapes of the graph's inputs for a batch of this shape."""

    @abstractmethod
    def feed(self, images: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The graph's inputs for a batch."""

    def map_shapes(self, shape: BatchShape) -> list[tuple[int, ...]] | None:
        """The shapes of the outputs, if they are FP32 and known before a run."""
        return None

    def layer_of(self, node: str) -> str:
        """The layer that a node in a runtime's profile belongs to."""
        return node

    def explaining(
        self, runtime: str, shape: BatchShape | None = None
    ) -> AbstractContextManager[None]:
        """Turns a runtime's failure within the block into an InputError, if a file is at fault."""
        return nullcontext()

    @abstractmethod
    def int8_fault(self, compile_graph: Compile, shape: BatchShape | None) -> str | None:
        """Says how another runtime's int8 results are wrong, or returns None if they are not."""
