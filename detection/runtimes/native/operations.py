"""The graph that the engine plans from, whether a torch network or an ONNX file made it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Pair = tuple[int, int]  # y, x


class Shape(NamedTuple):
    """Of a map: a value that the engine holds, in FP32 with its channels last."""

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


@dataclass(frozen=True, eq=False)
class Filters:
    """A convolution before it is packed."""

    weights: NDArray[np.float32]  # (outputs, inputs of a group, height, width)
    window: Window
    groups: int
    stages: tuple[Stage, ...]
    is_pooling: bool = False  # an average, which the model does not count as a convolution


@dataclass(frozen=True)
class Convolution:
    """With its norms and activations. A second input is a residual, added last."""

    layer: Any  # the engine's, which holds the packed weights
    window: Window
    channels: int
    is_pooling: bool = False


@dataclass(frozen=True)
class Strips:
    """A chain of convolutions, run in strips of rows. A second input is the last one's residual."""

    chain: tuple[Convolution, ...]


@dataclass(frozen=True)
class Pointwise:
    """A second input is a residual, added last."""

    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class MaxPool:
    window: Window


@dataclass(frozen=True)
class Upsample:
    factor: int


@dataclass(frozen=True)
class Slice:
    """Of the channels."""

    channels: slice


@dataclass(frozen=True)
class Concatenate:
    """Along the channels."""


@dataclass(frozen=True)
class Add:
    """Of two tensors of one shape."""


@dataclass(frozen=True)
class Softmax:
    """Over the channels."""


@dataclass(frozen=True, eq=False)
class Gather:
    """Copies elements of dense inputs, which may be maps or arrays from outside the engine."""

    runs: NDArray[np.int32]  # see gathering.py
    sizes: tuple[int, ...]  # of the inputs
    shape: tuple[int, ...]  # of the result, which is a map if this is a Shape


@dataclass(frozen=True)
class Subgraph:
    """Nodes that ONNX Runtime runs. Its step's own output stands for these `outputs`."""

    run: Any  # from a list of arrays to a list of arrays
    outputs: tuple[str, ...]
    operators: tuple[str, ...]


Operation = (
    Filters | Convolution | Strips | Pointwise | MaxPool | Upsample | Slice | Concatenate | Add
    | Softmax | Gather | Subgraph
)  # fmt: skip


@dataclass(frozen=True)
class Step:
    """Values are named by strings. Without an operation that fits its inputs, torch is called."""

    output: str
    inputs: tuple[str, ...]
    operation: Operation | None
    call_torch: Callable[[dict[str, Any]], Any] | None = None  # takes values by name
    label: str = ""  # in a profile


@dataclass(frozen=True)
class Graph:
    input: str
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    layers: dict[str, str]  # from a layer's name to its value, which a fusion may have removed
