"""Copies of an ONNX model in another form."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from detection.graphs.reading import graphs_of, tensors_of

_HALF, _SINGLE = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def widened(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with FP32 wherever the model has FP16, its inputs and outputs included."""
    model = copy_of(model)
    for tensor in tensors_of(model.graph):
        if tensor.data_type == _HALF:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for graph in graphs_of(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == _HALF:
                value.type.tensor_type.elem_type = _SINGLE
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i == _HALF:
                attribute.i = _SINGLE
    return model


def with_more_outputs(model: onnx.ModelProto, values: Mapping[str, str]) -> onnx.ModelProto:
    """A copy that also returns these values in FP32, under the names that are their keys."""
    model = copy_of(model)
    for name, value in values.items():
        model.graph.node.append(onnx.helper.make_node("Cast", [value], [name], name, to=_SINGLE))
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, _SINGLE, None))
    return model
