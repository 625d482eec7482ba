"""Counting an ONNX graph's parameters and arithmetic."""

import math
from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import helper

from detection.models.onnx.inspection import CONVOLUTIONS, GraphView, port_of
from detection.structures import LayerSummary

_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul")
# The inputs that hold learned values. The second of a quantised operator's is its input's scale.
_LEARNED = {
    "Conv": (1, 2), "ConvTranspose": (1, 2), "ConvInteger": (1,), "QLinearConv": (3, 8),
    "Gemm": (1, 2), "MatMul": (1,), "MatMulInteger": (1,), "QLinearMatMul": (3,),
    "BatchNormalization": (1, 2), "LayerNormalization": (1, 2), "PRelu": (1,),
}  # fmt: skip
_FEW_VALUES = 64  # a constant up to this size may decide a shape


def count_parameters(graph: GraphView) -> int:
    """Counts weights and biases, but not the grids, anchors and scales in the graph."""
    return sum(dict(pair for node in graph.nodes for pair in _parameters(graph, node)).values())


def convolutions_share(graph: GraphView) -> float:
    """The fraction of the parameters that belong to plain convolutions."""
    nodes = (node for node in graph.model.graph.node if node.op_type == "Conv")
    counts = dict(pair for node in nodes for pair in _parameters(graph, node))
    return sum(counts.values()) / max(count_parameters(graph), 1)


def _parameters(graph: GraphView, node: onnx.NodeProto) -> Iterator[tuple[str, int]]:
    is_elementwise = node.op_type in ("Add", "Mul")  # a bias, or a norm that is written out
    for position in (0, 1) if is_elementwise else _LEARNED.get(node.op_type, ()):
        if found := position < len(node.input) and graph.stored(node.input[position]):
            axes = found[1].dims
            if not is_elementwise or (len(axes) == 1 and axes[0] > 4):
                yield found[0], math.prod(axes)


def summarize_graph(graph: GraphView, inputs: Mapping[str, Sequence[int]]) -> list[LayerSummary]:
    """Lists the convolutions and matrix products for one image of a batch of these inputs.

    The list is empty if a shape is only known when the graph runs.
    """
    shapes, batch = _inferred_shapes(graph, inputs), next(iter(inputs.values()))[:-3]
    layers = []
    for node in graph.nodes:
        if node.op_type not in (*CONVOLUTIONS, *_PRODUCTS):
            continue
        values = node.input[0], node.input[_LEARNED[node.op_type][0]], node.output[0]
        if not all(value in shapes for value in values):
            return []
        first, weights, output = (shapes[value] for value in values)
        if node.op_type in _PRODUCTS:  # the first operand's rows, times the second's columns
            kind, products = node.op_type, math.prod(first) * output[-1]
        else:
            kind = f"{node.op_type} {'x'.join(map(str, weights[2:]))}"
            places = first if node.op_type == "ConvTranspose" else output
            products = math.prod(places) * math.prod(weights[1:])
        parameters = sum(count for _, count in _parameters(graph, node))
        flops = 2 * products // math.prod(batch)
        layers.append(LayerSummary(node.name, kind, output[1:], parameters, flops))
    return layers


def _inferred_shapes(
    graph: GraphView, inputs: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    """Infers on a copy without the weights' values, which would take seconds to pass along."""
    source, declare = graph.model.graph, helper.make_tensor_value_info
    declared = [declare(x.name, x.type.tensor_type.elem_type, inputs[x.name]) for x in source.input]
    small = [x for x in source.initializer if math.prod(x.dims) <= _FEW_VALUES]
    large = [x for x in source.initializer if math.prod(x.dims) > _FEW_VALUES]
    declared += [declare(x.name, x.data_type, x.dims) for x in large]
    bare = helper.make_model(
        helper.make_graph(source.node, "bare", declared, [], small),
        opset_imports=graph.model.opset_import,
        functions=graph.model.functions,
    )
    try:
        inferred = onnx.shape_inference.infer_shapes(bare, data_prop=True).graph
    except onnx.shape_inference.InferenceError:
        return {}
    ports = map(port_of, (*inferred.input, *inferred.value_info))
    known = {x.name: tuple(filter(None, x.shape)) for x in ports if x.shape and all(x.shape)}
    return known | {tensor.name: tuple(tensor.dims) for tensor in small}
