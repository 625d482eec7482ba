"""Rewriting a network that was exported for one input size, so that it takes any.

Convolutions take any size as they are. What does not is the constant shape of a Reshape, as in
attention, or of a Resize. The shapes are worked out again for an input of twice the height and
three times the width, so each axis's growth shows which of the sides it depends on.
"""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
import onnx
from onnx import helper

from detection.models.onnx.builder import GraphBuilder
from detection.models.onnx.folding import Axes, Folded, Node
from detection.models.onnx.inspection import port_of, pruned
from detection.models.onnx.sessions import run_once
from detection.structures import Size
from detection.utils.arrays import Array

_DOWN, _ACROSS = 2, 3
_GROWTHS = 1, _DOWN, _ACROSS, _DOWN * _ACROSS
_FEW_VALUES = 64  # a constant up to this size may decide a shape


class FixedSizeError(Exception):
    """The network cannot be rewritten. The message says why."""


def with_any_size(
    name: str, model: onnx.ModelProto, inputs: Mapping[str, Array], is_channels_last: bool
) -> onnx.ModelProto:
    """Rewrites a model in FP32 that has one input and gives maps, and checks it on `inputs`.

    The new model's metadata holds its largest stride.
    """
    (images,) = inputs.values()
    result = _rewritten(model, images.shape, is_channels_last)
    expected, actual = (run_once(name, x, inputs).values() for x in (model, result))
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-3, atol=1e-3):
            raise FixedSizeError("the rewritten graph gives other results than the original")
    return result


def at_one_size(model: onnx.ModelProto, shape: Axes) -> onnx.ModelProto:
    """Makes constants of the shapes again, for tools that cannot follow their computation."""
    (images,) = model.graph.input
    folded = Folded(model, {images.name: shape})
    part = folded.part(folded.nodes, [folded.types[images.name]], folded.outputs)
    return pruned(part, part.graph.node, part.graph.input, model.graph.output)


def stride_of(model: onnx.ModelProto) -> int:
    return int(model.metadata_props[0].value)


def _rewritten(model: onnx.ModelProto, shape: Axes, is_channels_last: bool) -> onnx.ModelProto:
    images, first = model.graph.input[0], 1 if is_channels_last else 2
    folded, size = Folded(model, {images.name: shape}), Size(shape[first + 1], shape[first])
    growth = [1, 1, 1, 1]
    growth[first : first + 2] = _DOWN, _ACROSS
    larger = _LargerShapes(folded, images, np.multiply(shape, growth).tolist())
    if any(larger.growth(name) != (1, 1, _DOWN, _ACROSS) for name in folded.outputs):
        raise FixedSizeError("its maps do not grow with its input")

    declared: list[int | str] = list(shape)
    declared[first : first + 2] = "height", "width"
    port = helper.make_tensor_value_info(images.name, images.type.tensor_type.elem_type, declared)
    result = folded.part([], [port], [])
    graph = GraphBuilder(result.graph, mark="resized")
    axes = graph.node("Shape", port.name)
    height, width = (graph.node("Gather", axes, [axis]) for axis in (first, first + 1))
    sides = graph.node("Concat", [1], height, width, graph.node("Mul", height, width), axis=0)
    before = np.array([1, size.height, size.width, size.height * size.width])
    for node in folded.nodes:
        proto = onnx.NodeProto()
        proto.CopyFrom(node.proto)
        if (position := _shape_operand(node)) and max(larger.growth(node.outputs[0])) > 1:
            kinds = list(map(_GROWTHS.index, larger.growth(node.outputs[0])))
            scaled = graph.node(
                "Mul", graph.node("Gather", sides, kinds), larger.old(node.outputs[0])
            )
            proto.input[position] = graph.node("Div", scaled, before[kinds])
        result.graph.node.append(proto)
    result.graph.initializer.extend(folded.stored.values())
    maps = [
        x.outputs[0]
        for x in folded.nodes
        if x.kind == "Conv" and larger.growth(x.outputs[0])[2:] == (_DOWN, _ACROSS)
    ]
    stride = max(round(size.height / larger.old(name)[2]) for name in maps)
    result = pruned(result, result.graph.node, [port], model.graph.output)
    helper.set_model_props(result, {"stride": str(stride)})
    return result


def _shape_operand(node: Node) -> int | None:
    """Returns the position of the input that gives the output's shape, if it has one."""
    if node.kind == "Resize" and node.has_input(3):
        return 3
    return 1 if node.kind == "Reshape" else None


class _LargerShapes:
    """Each value's shape for the larger input, once the constant shapes have grown too."""

    def __init__(self, model: Folded, images: onnx.ValueInfoProto, shape: Sequence[int]) -> None:
        self._model = model
        self._types = {
            name: helper.make_tensor_type_proto(x.data_type, x.dims)
            for name, x in model.stored.items()
        }
        self._types[images.name] = _with_shape(images.type, shape)
        self._sides: set[Axes] = set()  # of the maps so far, at the original size
        for node in model.nodes:
            try:
                self._types |= self._infer(node)
                growths = [self.growth(name) for name in node.outputs]
            except (
                onnx.shape_inference.InferenceError,
                onnx.checker.ValidationError,
                onnx.defs.SchemaError,
                KeyError,
                ValueError,
            ):
                raise FixedSizeError(f"its node {node.proto.name} fits only that size") from None
            if node.kind == "Conv" and growths[0][2:] == (_DOWN, _ACROSS):
                self._sides.add(self.old(node.outputs[0])[2:])

    def old(self, name: str) -> Axes:
        return _axes(self._model.types[name].type)

    def growth(self, name: str) -> Axes:
        """By what factor each axis has grown. A padded one counts as the axis that it pads."""
        ratios = np.divide(_axes(self._types[name]), self.old(name))
        return tuple(min(_GROWTHS, key=lambda x: abs(x - ratio)) for ratio in ratios)

    def _infer(self, node: Node) -> Mapping[str, onnx.TypeProto]:
        if (position := _shape_operand(node)) is not None:
            source, output = node.inputs[0], node.outputs[0]
            growth = self.growth(source)
            is_exact = _axes(self._types[source]) == tuple(np.multiply(self.old(source), growth))
            if node.constant(position) is None or not is_exact:
                raise ValueError
            if node.kind == "Reshape":
                growth = self._reshaped(self.old(source), growth, self.old(output))
            shape = np.multiply(self.old(output), growth).tolist()
            return {output: _with_shape(self._types[source], shape)}
        schema = onnx.defs.get_schema(node.proto.op_type, self._model.opset, node.proto.domain)
        stored = {x: self._model.stored[x] for x in node.reads if x not in node.variables}
        small = {name: x for name, x in stored.items() if prod(x.dims) <= _FEW_VALUES}
        types = {name: self._types[name] for name in node.reads}
        opsets = [helper.make_opsetid("", self._model.opset)]
        return onnx.shape_inference.infer_node_outputs(
            schema, node.proto, types, small, opset_imports=opsets
        )

    def _reshaped(self, before: Axes, growth: Axes, after: Axes) -> Axes:
        """Hands each axis's growth to the new axis that holds its elements. Refuses to guess."""
        result = [1] * len(after)
        spans = [(prod(after[i + 1 :]), prod(after[i:])) for i in range(len(after))]
        for axis, factor in enumerate(growth):
            if factor == 1:
                continue
            low, high = prod(before[axis + 1 :]), prod(before[axis:])
            within = [i for i, span in enumerate(spans) if span[0] < high and low < span[1]]
            if len(within) == 1:
                result[within[0]] *= factor
            elif len(within) != 2 or factor != _DOWN * _ACROSS:
                raise ValueError
            elif within[0] == 0:  # YOLO12 cuts the pixels into a fixed number of areas
                result[within[1]] *= factor
            elif (after[within[0]], after[within[1]]) in self._sides:
                result[within[0]], result[within[1]] = _DOWN, _ACROSS
            else:
                raise ValueError
        if not set(result) <= set(_GROWTHS):
            raise ValueError
        return tuple(result)


def _axes(kind: onnx.TypeProto) -> Axes:
    shape = port_of(onnx.ValueInfoProto(type=kind)).shape
    if shape is None or not all(shape):
        raise ValueError("a shape is unknown")
    return tuple(filter(None, shape))


def _with_shape(kind: onnx.TypeProto, shape: Sequence[int]) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(kind.tensor_type.elem_type, shape)
