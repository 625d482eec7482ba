"""Making another exporter's graph the first part of one of ours."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx.version_converter import convert_version

from detection.models.exported.outline import Signature
from detection.models.onnx.builder import INPUT, OPSET, GraphBuilder
from detection.models.onnx.inspection import opset_of, port_of
from detection.models.onnx.reading import copy_of, nodes_of, rename_values
from detection.models.onnx.sessions import cannot_run

_PREFIX = "network/"  # so that no name clashes with those of our own nodes
_OLDEST_OPSET = 13  # in which our nodes are written the same


def with_our_input(
    name: str, model: onnx.ModelProto, signature: Signature, outputs: Mapping[str, str]
) -> onnx.ModelProto:
    """Returns a copy whose only input is `images`: float32 (batch, channels, height, width).

    Args:
        name: What messages call the model.
        outputs: New names for some of its values.
    """
    try:
        is_old = opset_of(model) < _OLDEST_OPSET
        model = convert_version(model, OPSET) if is_old else copy_of(model)
    except RuntimeError as error:
        raise cannot_run(name, "ONNX's version converter", error, None) from None
    ports = {value.name: port_of(value) for value in model.graph.input}
    images = ports[signature.images.name]
    is_ours = images.dtype == "float32" and not signature.is_channels_last
    names = {images.name: INPUT} if is_ours and not signature.is_one_image else {}
    names |= outputs
    rename_values(model.graph, lambda value: names.get(value, _PREFIX + value))
    for node in nodes_of(model.graph):
        node.name = node.name and _PREFIX + node.name
    nodes = list(model.graph.node)
    for field in ("node", "input", "value_info"):
        model.graph.ClearField(field)

    graph = GraphBuilder(model.graph, f"input{len(nodes)}_")
    batch, *axes = Signature(images).axes
    shape = zip((batch, *axes), ("batch", "channels", "height", "width"), strict=True)
    graph.declare_input(INPUT, [length or axis for length, axis in shape])
    values = {} if images.name in names else {images.name: _as_it_takes_them(graph, signature)}
    if signature.sizes:  # then its boxes are in the input's pixels, as ours are
        sides = graph.node("Gather", graph.node("Shape", INPUT), [[3, 2]])
        values[signature.sizes.name] = graph.node("Expand", sides, _with_batch(graph, [2]))
    if signature.mask:
        values[signature.mask.name] = _mask(graph, signature)
    for port, value in values.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(ports[port].dtype))
        graph.node("Cast", value, name=_PREFIX + port, to=kind)
    model.graph.node.extend(nodes)
    return model


def _as_it_takes_them(graph: GraphBuilder, signature: Signature) -> str:
    images = INPUT
    if signature.is_channels_last:
        images = graph.node("Transpose", images, perm=[0, 2, 3, 1])
    return graph.node("Squeeze", images, [0]) if signature.is_one_image else images


def _mask(graph: GraphBuilder, signature: Signature) -> str:
    """As in `Signature.feed`: only padding is zero in every channel."""
    assert signature.mask is not None
    totals = graph.node("ReduceSum", graph.node("Abs", INPUT), [1], keepdims=0)
    if all(sides := (signature.mask.shape or ())[1:]):
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        totals = graph.node("Resize", totals, "", "", _with_batch(graph, list(sides)), **nearest)
    return graph.node("Greater", totals, 0.0)


def _with_batch(graph: GraphBuilder, axes: list[int | None]) -> str:
    batch = graph.node("Gather", graph.node("Shape", INPUT), [0])
    return graph.node("Concat", batch, axes, axis=0)
