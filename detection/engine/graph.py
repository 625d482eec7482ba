"""The graph that the engine plans from, whether a torch network or an ONNX file made it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from detection.processing.preprocessing import Normalisation
from detection.structures import BatchShape
from detection.utils.arrays import Array

Pair = tuple[int, int]  # y, x


class Shape(NamedTuple):
    """The shape of a map: a value that the engine holds, in FP32 with its channels last."""

    batch: int
    height: int
    width: int
    channels: int

    @classmethod
    def of_planes(cls, axes: Sequence[int]) -> "Shape":
        """From (batch, channels, height, width)."""
        return cls(axes[0], axes[2], axes[3], axes[1])


@dataclass(frozen=True)
class Window:
    size: Pair
    stride: Pair
    before: Pair  # padding
    after: Pair
    dilation: Pair = (1, 1)

    def output(self, shape: Shape, channels: int) -> Shape:
        sides = []
        for axis, side in enumerate((shape.height, shape.width)):
            reach = self.dilation[axis] * (self.size[axis] - 1) + 1
            sides.append(
                (side + self.before[axis] + self.after[axis] - reach) // self.stride[axis] + 1
            )
        return Shape(shape.batch, sides[0], sides[1], channels)


@dataclass(frozen=True, eq=False)
class Stage:
    """activation(x * scale + shift). A scale or shift is per channel, or one number for all."""

    scale: NDArray[np.float32] | float = 1.0
    shift: NDArray[np.float32] | float = 0.0
    activation: str = "linear"
    slope: float = 0.0

    def for_engine(self, engine: Any, channels: int) -> Any:
        scale, shift = (np.full(channels, part, np.float32) for part in (self.scale, self.shift))
        return engine.Stage(scale, shift, engine.Activation[self.activation], self.slope)

    def followed_by(self, later: "Stage") -> tuple["Stage", ...]:
        """Both stages, as one where this has no activation."""
        if self.activation != "linear":
            return self, later
        shift = self.shift * later.scale + later.shift
        return (replace(later, scale=self.scale * later.scale, shift=shift),)


@dataclass(frozen=True)
class Select:
    """Lists the cells of a map of scores that pass the threshold, and those within a reach."""

    output: int  # the place among the graph's outputs of the map that the cells go with
    reach: int


@dataclass(frozen=True, eq=False)
class Filters:
    """A convolution before it is packed."""

    weights: NDArray[np.float32]  # (outputs, inputs of a group, height, width)
    window: Window
    groups: int
    stages: tuple[Stage, ...]
    is_added: bool = False  # the model has no such convolution: it stands for an average, say
    adds_coarse: bool = False  # a second input, of half the size, is added before the stages
    near: Select | None = None  # the only cells at which it is needed


@dataclass(frozen=True)
class Convolution:
    """A convolution, its batch norms and activations. A second input is a residual, added last."""

    layer: Any  # the engine's, which holds the packed weights
    window: Window
    channels: int
    is_added: bool = False
    adds_coarse: bool = False  # instead of a residual


@dataclass(frozen=True)
class SparseConvolution:
    """Runs `layer` at the cells that are needed, or `dense` on the whole map if those are many."""

    layer: Any
    dense: Convolution
    near: Select


@dataclass(frozen=True)
class ImageConvolution:
    """The first convolution, which reads the bytes of the images."""

    layer: Any
    window: Window
    channels: int


@dataclass(frozen=True)
class Strips:
    """A chain of convolutions, run in strips of rows. A second input is the last one's residual."""

    chain: tuple[Convolution, ...]


@dataclass(frozen=True)
class Pointwise:
    """Applies stages to each element. A second input is a residual, added last."""

    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class MaxPool:
    window: Window


@dataclass(frozen=True)
class Upsample:
    factor: int


@dataclass(frozen=True)
class ChannelSlice:
    """Takes a range of a map's channels."""

    channels: slice


@dataclass(frozen=True)
class Concatenate:
    """Joins maps along their channels."""


@dataclass(frozen=True)
class Add:
    """Adds two maps of one shape."""


@dataclass(frozen=True)
class Softmax:
    """Applies softmax over the channels."""


@dataclass(frozen=True)
class Attention:
    """softmax(scale Q K^T) V of three maps, whose rows are heads and whose pixels are tokens."""

    scale: float


@dataclass(frozen=True, eq=False)
class Gather:
    """Copies elements of dense inputs, which may be maps or arrays from outside the engine."""

    runs: NDArray[np.int32]  # see from_onnx/gathering.py
    sizes: tuple[int, ...]  # of the inputs
    shape: tuple[int, ...]  # of the result, which is a map if this is a Shape


@dataclass(frozen=True)
class Subgraph:
    """Nodes that the step's fallback runs in ONNX Runtime. Their outputs are no maps."""

    operators: tuple[str, ...]
    threads: int


Operation = (
    Filters | Convolution | SparseConvolution | ImageConvolution | Strips | Pointwise | MaxPool
    | Upsample | ChannelSlice | Concatenate | Add | Softmax | Attention | Select | Gather | Subgraph
)  # fmt: skip


Values = Mapping[str, Any]
"""By name. A map is an array (batch, channels, height, width) whose channels lie last in memory."""
Fallback = Callable[[Values], Values]
"""Computes a step's results in a library, from the values so far."""


@dataclass(frozen=True)
class Step:
    """Computes a value by its operation if that fits the inputs, or else by its fallback."""

    output: str
    inputs: tuple[str, ...]
    operation: Operation | None
    fallback: Fallback | None = None
    label: str = ""  # in a profile

    @property
    def falls_back(self) -> bool:
        return isinstance(self.operation, Subgraph | None)


@dataclass(frozen=True)
class Images:
    """An input of uint8 (batch, height, width, channels), which the engine normalises."""

    shape: Shape
    normalisation: Normalisation


def normalisation_for_engine(how: Normalisation, engine: Any, channels: int) -> Any:
    offset, scale = (np.resize(part, channels).tolist() for part in (how.offset, how.scale))
    return engine.Normalisation(offset, scale, how.is_reversed)


@dataclass(frozen=True)
class Graph:
    """Steps in the order in which they run. Values are named by strings."""

    input: str
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    images: Images | None = None  # without them, the input is an array that steps gather from


class Frontend(Protocol):
    """Makes the engine's graph from a model, and its inputs from a batch."""

    is_of_file: bool  # which may hold any operator

    def graph(self, shape: BatchShape) -> Graph:
        """Returns the graph, with packed weights, for batches of this shape."""

    def layers(self, shape: BatchShape) -> tuple[Graph, dict[str, str]]:
        """Returns a graph whose outputs include the layers, and each layer's value by its name."""

    def feed(self, images: Array) -> dict[str, Array]:
        """Returns the graph's inputs for a batch."""

    def running(self, shape: BatchShape) -> AbstractContextManager[None]:
        """Prepares the fallbacks' library for a block, in which a graph runs on this shape."""

    def give_up(self, shape: BatchShape) -> bool:
        """Leaves a shape whose plan has failed to the fallbacks. False if there is no other way."""
