"""What an ONNX graph shows of itself: its inputs and outputs, its precision and its NMS."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from detection.models.exported.outline import NmsSettings, Port, Stem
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
_NO_LIMIT, _LONGEST_STEM = 100_000, 16


def port_of(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    is_known = tensor.elem_type in helper.get_all_tensor_dtypes()
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if is_known else "other"
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    return Port(value.name, dtype, shape if tensor.HasField("shape") else None)


class GraphView:
    """An ONNX model, indexed for looking up its nodes, constants and thresholds."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.inputs = [port_of(value) for value in model.graph.input]
        self.outputs = [port_of(value) for value in model.graph.output]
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

    def has_values(self, names: Sequence[str]) -> bool:
        """Tells that there are some names, and that the graph computes them all."""
        return bool(names) and set(names) <= self._producers.keys()

    def array(self, value: str) -> NDArray[Any] | None:
        """The content of what `stored` finds."""
        return numpy_helper.to_array(found[1]) if (found := self.stored(value)) else None

    def number(self, node: onnx.NodeProto, position: int) -> float | None:
        """A node's input, if it is one constant number, to the digits that its format holds."""
        array = self.array(node.input[position]) if position < len(node.input) else None
        return float(str(array.ravel()[0])) if array is not None and array.size == 1 else None

    def stem(self, images: str) -> Stem:
        """Follows the input for as long as it is only scaled, shifted and rearranged."""
        stem, value = Stem(), images
        for _ in range(_LONGEST_STEM):
            readers = [x for x in self.nodes if value in x.input and x.op_type != "Shape"]
            if len(readers) != 1:
                return stem
            operator, (first, *others) = readers[0].op_type, readers[0].input
            if first != value and operator not in ("Add", "Mul"):
                return stem
            constant = self.array(others[0] if first == value else first) if others else None
            if operator == "Slice" and len(others) == 4 and self.number(readers[0], 4) == -1:
                operator, constant = "Gather", np.array([2, 1, 0])  # as for `x[:, ::-1]`
            if operator in ("QuantizeLinear", "DequantizeLinear"):
                operator = "Identity"
            if (longer := stem.then(operator, constant)) is None:
                return stem
            stem, value = longer, readers[0].output[0]
        return stem

    def step_of(self, output: str) -> float | None:
        """The quantisation step of an output whose last operation is to leave int8."""
        for _ in _PASSING:
            node = self._producers.get(output)
            if node is None or node.op_type not in (*_PASSING, "Transpose"):
                break
            if node.op_type == "DequantizeLinear":
                return self.number(node, 1)
            output = node.input[0]
        return None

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


def pruned(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Iterable[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    """Makes a model of those nodes, and of those constants of `model`, that the outputs need."""
    outputs = list(outputs)
    wanted, kept = {value.name for value in outputs}, []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(inputs_of(node))
    stored = [tensor for tensor in model.graph.initializer if tensor.name in wanted]
    graph = helper.make_graph(kept[::-1], model.graph.name, list(inputs), outputs, stored)
    return like(model, graph)


def like(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    """Makes a model of `graph`, whose operators mean what they do in `model`."""
    return onnx.ModelProto(
        ir_version=max(model.ir_version, 4),  # before it, every constant had to be an input too
        opset_import=model.opset_import,
        functions=model.functions,
        graph=graph,
    )


def opset_of(model: onnx.ModelProto) -> int:
    return max((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=0)
