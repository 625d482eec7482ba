"""The operations that a network is lowered to. None depends on the input's shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Pair = tuple[int, int]  # y, x


class Shape(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int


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


@dataclass(frozen=True)
class Convolution:
    """With its norms and activations. A second input is a residual, added last."""

    layer: Any  # the engine's, which holds the packed weights
    window: Window
    channels: int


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


Operation = Convolution | Strips | Pointwise | MaxPool | Upsample | Slice | Concatenate | Add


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
