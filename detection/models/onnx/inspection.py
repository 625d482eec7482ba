"""What an ONNX graph shows of itself: its inputs and outputs, its precision and its NMS."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from detection.models.onnx.reading import graphs_of, nodes_of, tensors_of

CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv")
# These pass their first input on with the same values, up to rounding.
_PASSING = (
    "Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "QuantizeLinear", "DequantizeLinear",
)  # fmt: skip
_QUANTIZING = {"DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "ConvInteger"}
_PRECISIONS: dict[int, str] = {
    onnx.TensorProto.FLOAT: "single",
    onnx.TensorProto.FLOAT16: "half",
    onnx.TensorProto.BFLOAT16: "bfloat16",
}
_NO_LIMIT = 100_000


@dataclass(frozen=True)
class Port:
    """An input or an output, as it is declared."""

    name: str
    dtype: str  # NumPy's name for it, or "other"
    shape: tuple[int | None, ...] | None  # None for an axis that varies, or for an unknown rank

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "Port":
        tensor = value.type.tensor_type
        is_known = tensor.elem_type in helper.get_all_tensor_dtypes()
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if is_known else "other"
        shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
        return cls(value.name, dtype, shape if tensor.HasField("shape") else None)

    def __str__(self) -> str:
        axes = "..." if self.shape is None else ", ".join(str(x or "?") for x in self.shape)
        return f"{self.name} {self.dtype} ({axes})"


@dataclass(frozen=True)
class NmsSettings:
    """The thresholds of a graph's last NMS. Those that are no constants are None."""

    score: float | None
    iou: float | None
    max_detections: int | None


class GraphView:
    """An ONNX model, indexed for looking up its nodes, constants and thresholds."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.inputs = [Port.of(value) for value in model.graph.input]
        self.outputs = [Port.of(value) for value in model.graph.output]
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.nodes = list(nodes_of(model.graph))
        in_functions = [node for function in model.functions for node in function.node]
        self.operators = {node.op_type for node in (*self.nodes, *in_functions)}
        self._producers = {value: node for node in self.nodes for value in node.output}
        self._stored = {x.name: x for graph in graphs_of(model.graph) for x in graph.initializer}

    @cached_property
    def precision(self) -> str:
        """The stored precision: int8 if anything is quantised, else that of most weights."""
        if self.operators & _QUANTIZING:
            return "int8"
        elements: Counter[str] = Counter()
        for tensor in tensors_of(self.model.graph):
            if tensor.data_type in _PRECISIONS:
                elements[_PRECISIONS[tensor.data_type]] += math.prod(tensor.dims)
        return max(elements, key=elements.__getitem__, default="single")

    def stored(self, value: str) -> tuple[str, onnx.TensorProto] | None:
        """The constant that a value is, or is a cast or a reshaping of, and that one's name."""
        for _ in range(len(_PASSING) + 1):
            if value in self._stored:
                return value, self._stored[value]
            node = self._producers.get(value)
            if node is None or node.op_type not in (*_PASSING, "Constant"):
                break
            if node.op_type == "Constant":
                held = helper.get_attribute_value(node.attribute[0])
                is_tensor = isinstance(held, onnx.TensorProto)
                return value, held if is_tensor else numpy_helper.from_array(np.array(held))
            value = node.input[0]
        return None

    def array(self, value: str) -> NDArray[Any] | None:
        """The content of what `stored` finds."""
        return numpy_helper.to_array(found[1]) if (found := self.stored(value)) else None

    def number(self, node: onnx.NodeProto, position: int) -> float | None:
        """A node's input, if it is one constant number, to the digits that its format holds."""
        array = self.array(node.input[position]) if position < len(node.input) else None
        return float(str(array.ravel()[0])) if array is not None and array.size == 1 else None

    def nms_settings(self) -> NmsSettings | None:
        """Reads the last NMS, and the comparison before it and the cut after it that torch adds."""
        places = [i for i, node in enumerate(self.nodes) if node.op_type == "NonMaxSuppression"]
        if not places:
            return None
        nms = self.nodes[places[-1]]
        limit, iou, score = (self.number(nms, position) for position in (2, 3, 4))
        if not score or score < 0:
            score = next(self._lower_bounds(self.nodes[: places[-1]]), score)
        cuts = (
            self.number(node, 2)
            for node in self._readers(nms.output[0], through=("Gather", "If"))
            if node.op_type == "Slice" and self.number(node, 1) == 0 and not self.number(node, 3)
        )
        limits = [int(x) for x in (limit, next(cuts, None)) if x and 0 < x < _NO_LIMIT]
        return NmsSettings(score, iou, min(limits, default=None))

    def _lower_bounds(self, nodes: Sequence[onnx.NodeProto]) -> Iterator[float]:
        """Yields what may be a score threshold, the likeliest first."""
        # torchvision drops small boxes with GreaterOrEqual, so that one is only a second choice.
        for operator, position in (("Greater", 1), ("Less", 0), ("GreaterOrEqual", 1)):
            for node in (node for node in reversed(nodes) if node.op_type == operator):
                bound = self.array(node.input[position])
                is_float = bound is not None and bound.dtype.kind == "f"
                if is_float and (x := self.number(node, position)) is not None and 0 <= x < 1:
                    yield x

    def top_k_divisor(self) -> str | None:
        """The value that splits the best pairs into row and class: the number of classes."""
        top_k = [node for node in self.model.graph.node if node.op_type == "TopK"]
        # Gathered values may be boxes, which may be divided too, but never with a remainder.
        for through, operators in (((), ("Div", "Mod")), (("Gather",), ("Mod",))):
            for node in self._readers(top_k[-1].output[1], through) if top_k else ():
                if node.op_type in operators:
                    return node.input[1]
        return None

    def _readers(self, value: str, through: Sequence[str]) -> Iterator[onnx.NodeProto]:
        """Yields the nodes that read a value, or what those operators or a cast make of it."""
        values = {value}
        for node in self.nodes:
            if values.intersection(inputs_of(node)):
                yield node
                if node.op_type in (*_PASSING, *through):
                    values.update(node.output)

    def tail(self) -> list[onnx.NodeProto]:
        """The heads' last convolutions, and all that lies between them and the outputs."""
        wanted, found = {port.name for port in self.outputs}, []
        for node in reversed(self.model.graph.node):
            if wanted.intersection(node.output):
                found.append(node)
                if node.op_type != "Shape" and not self._is_learned_convolution(node):
                    wanted.update(inputs_of(node))
        return found[::-1]

    def last_convolutions(self) -> list[onnx.NodeProto]:
        return [node for node in self.tail() if self._is_learned_convolution(node)]

    def _is_learned_convolution(self, node: onnx.NodeProto) -> bool:
        """Returns whether a node is a convolution with trained weights.

        Ultralytics averages a box's bins by a convolution whose weights are fixed at 0, 1, 2...
        """
        if node.op_type != "Conv":
            return node.op_type in CONVOLUTIONS
        weights = self.array(node.input[1])
        return weights is None or not np.array_equal(weights.ravel(), np.arange(weights.size))


def inputs_of(node: onnx.NodeProto) -> Iterable[str]:
    """Lists a node's inputs, including the outer values that its branches or loops read."""
    inner = (part for attribute in node.attribute for part in nodes_of(attribute.g))
    return [*node.input, *(value for part in inner for value in part.input)]


@dataclass(frozen=True)
class Signature:
    """A graph's inputs. Images are float (batch, channels, height, width), or one image."""

    images: Port
    sizes: Port | None = None  # (batch, 2): the width and height that boxes are scaled to
    mask: Port | None = None  # (batch, height, width): which pixels are no padding

    @classmethod
    def of(cls, inputs: Sequence[Port]) -> "Signature | None":
        """Assigns a role to each input. Returns None if an input belongs to no known family."""
        roles = {_role(port): port for port in inputs}
        is_known = len(roles) == len(inputs) and "images" in roles and "" not in roles
        return cls(**roles) if is_known else None

    @property
    def is_one_image(self) -> bool:
        return len(self.images.shape or ()) == 3

    @property
    def axes(self) -> tuple[int | None, ...]:
        """Batch, channels, height and width. None for those that vary."""
        batch, *others = (1, *(self.images.shape or ()))[-4:]
        batches = [
            batch,
            *(port.shape[0] for port in (self.sizes, self.mask) if port and port.shape),
        ]
        return next(filter(None, batches), None), *others

    def shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Each input's shape, for a batch of this shape."""
        batch, channels, height, width = shape
        whole = self.axes[0] or batch, channels, height, width
        shapes = {self.images.name: whole[-len(self.images.shape or ()) :]}
        if self.sizes:
            shapes[self.sizes.name] = (whole[0], 2)
        if self.mask:
            pairs = zip(self.mask.shape or (), (whole[0], height, width), strict=True)
            shapes[self.mask.name] = tuple(fixed or actual for fixed, actual in pairs)
        return shapes

    def feed(self, images: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Makes the inputs from (batch, channels, height, width). It pads a batch that is short."""
        shapes = self.shapes(images.shape)
        if (missing := (self.axes[0] or 0) - len(images)) > 0:
            images = np.concatenate([images, images[-1:].repeat(missing, axis=0)])
        inputs = {self.images.name: images.reshape(shapes[self.images.name])}
        if self.sizes:
            sizes = np.array([images.shape[:1:-1]] * len(images), self.sizes.dtype)
            inputs[self.sizes.name] = sizes
        if self.mask:
            inputs[self.mask.name] = np.ones(shapes[self.mask.name], self.mask.dtype)
        return inputs


def _role(port: Port) -> str:
    shape = port.shape or ()
    if port.name == "pixel_mask" and len(shape) == 3:
        return "mask"
    if port.dtype in ("float32", "float16") and len(shape) in (3, 4) and shape[-3] in (1, 3, None):
        return "images" if shape[-1] != 3 else ""  # channels last, with sides that vary
    return "sizes" if shape[1:] == (2,) and port.dtype != "other" else ""
