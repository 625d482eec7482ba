"""Operations on feature maps, which write ONNX nodes and keep track of the shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detection.models.onnx.builder import GraphBuilder
from detection.utils.arrays import Array

Pair = tuple[int, int]  # y, x
TRIAL_SIDE = 3 << 10  # of the input that shapes are worked out for. Every stride divides it


@dataclass(frozen=True)
class Kernel:
    """The weights and geometry of a convolution."""

    weights: Array  # (outputs, inputs of a group, height, width)
    bias: Array
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def rows(self, outputs: Any) -> "Kernel":
        """Keeps these output channels, in this order."""
        if self.groups != 1:
            raise ValueError("a convolution has groups")
        return replace(self, weights=self.weights[outputs], bias=self.bias[outputs])

    def scaled(self, scale: Array, shift: Array | float = 0.0) -> "Kernel":
        """Folds in a scale and a shift for each output channel."""
        weights = self.weights * scale[:, None, None, None]
        return replace(self, weights=weights, bias=self.bias * scale + shift)

    def __add__(self, smaller: "Kernel") -> "Kernel":
        """The one convolution that gives the sum of both. `smaller` lies at this one's centre."""
        sides = zip(self.weights.shape[2:], smaller.weights.shape[2:], strict=True)
        y, x = ((large - small) // 2 for large, small in sides)
        centred = replace(smaller, padding=(smaller.padding[0] + y, smaller.padding[1] + x))
        if self._geometry != centred._geometry or self.dilation != (1, 1):
            raise ValueError("its branches cover different pixels")
        weights = self.weights + np.pad(smaller.weights, ((0, 0), (0, 0), (y, y), (x, x)))
        return replace(self, weights=weights, bias=self.bias + smaller.bias)

    @property
    def _geometry(self) -> tuple[Any, ...]:
        return self.weights.shape[:2], self.stride, self.padding, self.dilation, self.groups


@dataclass(frozen=True)
class Map:
    """A value (batch, channels, height, width) in a graph. Operations raise ValueError on a misfit.

    Attributes:
        sides: Its height and width for an input of `TRIAL_SIDE`.
        coarsest: The largest stride on the way to it.
    """

    graph: GraphBuilder
    name: str
    channels: int
    sides: Pair = (TRIAL_SIDE, TRIAL_SIDE)
    coarsest: int = 1

    @property
    def stride(self) -> int:
        return round(TRIAL_SIDE / self.sides[0])

    def then(self, operator: str, *operands: Any, **attributes: Any) -> "Map":
        """Applies an ONNX operator that keeps the shape."""
        return replace(self, name=self.graph.node(operator, self.name, *operands, **attributes))

    def __add__(self, other: "Map") -> "Map":
        if (self.channels, self.sides) != (other.channels, other.sides):
            raise ValueError("it adds maps of different shapes")
        return replace(self.then("Add", other.name), coarsest=max(self.coarsest, other.coarsest))

    def convolved(self, kernel: Kernel, name: str) -> "Map":
        outputs, inputs, *size = kernel.weights.shape
        if inputs * kernel.groups != self.channels or outputs % kernel.groups:
            raise ValueError(f"{name} gets {self.channels} channels, not {inputs * kernel.groups}")
        window = size, kernel.stride, kernel.padding, kernel.dilation
        given: dict[str, Any] = {"name": name, "group": kernel.groups, "dilations": kernel.dilation}
        result = self._windowed("Conv", [kernel.weights, kernel.bias], *window, **given)
        return replace(result, channels=outputs)

    def pooled(self, operator: str, size: Pair, stride: Pair, padding: Pair = (0, 0)) -> "Map":
        return self._windowed(operator, [], size, stride, padding, (1, 1))

    def padded(self, left: int, right: int, top: int, bottom: int) -> "Map":
        sides = self.sides[0] + top + bottom, self.sides[1] + left + right
        return replace(self.then("Pad", [0, 0, top, left, 0, 0, bottom, right]), sides=sides)

    def enlarged(self, factor: int) -> "Map":
        """Repeats each pixel."""
        if factor == 1:
            return self
        how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        result = self.then("Resize", "", [1.0, 1.0, factor, factor], mode="nearest", **how)
        return replace(result, sides=(self.sides[0] * factor, self.sides[1] * factor))

    def subsampled(self, row: int, column: int) -> "Map":
        """Takes every second pixel on both axes, from this one on."""
        end = np.iinfo(np.int64).max
        result = self.then("Slice", [row, column], [end, end], [2, 3], [2, 2])
        return result._at((self.sides[0] // 2, self.sides[1] // 2))

    def split(self, *widths: int) -> list["Map"]:
        if sum(widths) != self.channels or min(widths) < 1:
            raise ValueError(f"it splits {self.channels} channels into {widths}")
        names = [self.graph.new_name("Split") for _ in widths]
        self.graph.nodes("Split", self.name, widths, outputs=names, axis=1)
        return [replace(self, name=x, channels=n) for x, n in zip(names, widths, strict=True)]

    def halves(self) -> list["Map"]:
        """Splits the channels in two. Of an odd number, the first part gets more."""
        return self.split(self.channels - self.channels // 2, self.channels // 2)

    def _windowed(
        self,
        operator: str,
        operands: list[Array],
        size: Sequence[int],
        stride: Pair,
        pads: Pair,
        dilation: Pair,
        **attributes: Any,
    ) -> "Map":
        if min(*size, *stride, *dilation) < 1 or min(pads) < 0:
            raise ValueError("a window is empty")
        axes = zip(self.sides, size, stride, pads, dilation, strict=True)
        height, width = ((x + 2 * pad - gap * (n - 1) - 1) // s + 1 for x, n, s, pad, gap in axes)
        attributes |= {"kernel_shape": size, "strides": stride, "pads": pads * 2}
        return self.then(operator, *operands, **attributes)._at((height, width))

    def _at(self, sides: Pair) -> "Map":
        return replace(self, sides=sides, coarsest=max(self.coarsest, round(TRIAL_SIDE / sides[0])))


def joined(*maps: Map) -> Map:
    """Concatenates along the channels."""
    if len({x.sides for x in maps}) != 1:
        raise ValueError("it joins maps of different sizes")
    result = maps[0].then("Concat", *(x.name for x in maps[1:]), axis=1)
    return replace(
        result, channels=sum(x.channels for x in maps), coarsest=max(x.coarsest for x in maps)
    )


def attended(queries: Map, keys: Map, values: Map, heads: int, areas: int = 1) -> Map:
    """Multi-head attention between pixels: softmax(Q K^T / sqrt(d)) V.

    The pixels, in reading order, are cut into `areas` equal runs, and attend only within theirs.
    """
    graph = values.graph

    def per_pixel(x: Map) -> str:
        """(batch, heads x areas, pixels, channels of a head)"""
        planes = graph.node("Reshape", x.name, [0, heads, x.channels // heads, -1])
        rows = graph.node("Transpose", planes, perm=[0, 1, 3, 2])
        shape = [0, heads * areas, -1, x.channels // heads]
        return graph.node("Reshape", rows, shape) if areas > 1 else rows

    if queries.channels != keys.channels or keys.channels % heads or values.channels % heads:
        raise ValueError(f"its channels cannot be shared between {heads} heads")
    scaled = queries.then("Mul", (keys.channels // heads) ** -0.5)
    columns = graph.node("Transpose", per_pixel(keys), perm=[0, 1, 3, 2])
    weights = graph.node("Softmax", graph.node("MatMul", per_pixel(scaled), columns), axis=3)
    rows = graph.node("MatMul", weights, per_pixel(values))
    if areas > 1:
        rows = graph.node("Reshape", rows, [0, heads, -1, values.channels // heads])
    planes = graph.node("Transpose", rows, perm=[0, 1, 3, 2])
    return replace(values, name=graph.node("Reshape", planes, graph.node("Shape", values.name)))
