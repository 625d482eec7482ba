"""Rewriting a quantised graph so that OpenVINO, ONNX Runtime and OpenCV all compute it correctly.

Each rewrite avoids a faulty optimisation in one of them, and none changes what the graph means.
Any change here needs a new revision in calibration.py.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_LEVELS = np.iinfo(np.uint8)


def make_portable(model: onnx.ModelProto) -> onnx.ModelProto:
    """Rewrites the model in place, and returns it."""
    graph = model.graph
    _make_activations_unsigned(graph)
    _clip_before_per_channel_quantizers(graph)
    _keep_max_pools_in_float(graph)
    _keep_padded_averages_in_float(graph)
    return model


def _make_activations_unsigned(graph: onnx.GraphProto) -> None:
    """Stores activations as uint8, by moving their zero points up by 128.

    Given signed ones, OpenVINO miscompiles the layers around a CSP block's concatenation. In
    YOLOv4-tiny it rounds their real values to whole numbers.
    """
    zero_points = {node.input[2] for node in graph.node if node.op_type == "QuantizeLinear"}
    for tensor in graph.initializer:
        if tensor.name in zero_points and tensor.data_type == onnx.TensorProto.INT8:
            shifted = numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(shifted, np.uint8), tensor.name))
    graph.ClearField("value_info")  # it names the old types


def _clip_before_per_channel_quantizers(graph: onnx.GraphProto) -> None:
    """Clips to a range that the quantiser saturates at anyway, which keeps it from being fused.

    ONNX Runtime and OpenCV would fuse it into a kernel that has one scale for all channels. The
    first then fails, and the second gives wrong values. Neither fuses it into a leaky ReLU.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    unfused = {node.output[0] for node in graph.node if node.op_type == "LeakyRelu"}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "QuantizeLinear" or node.input[0] in unfused:
            continue
        scales, zero_points = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
        if scales.size > 1:
            ends = np.outer([_LEVELS.min, _LEVELS.max], scales) - zero_points * scales
            name = f"{node.output[0]}/clipped"
            low = _add_constant(graph, f"{name}/low", ends.min())
            high = _add_constant(graph, f"{name}/high", ends.max())
            clip = helper.make_node("Clip", [node.input[0], low, high], [name], name)
            node.input[0] = name
            graph.node.insert(index, clip)


def _keep_max_pools_in_float(graph: onnx.GraphProto) -> None:
    """Writes each max pool's input as 1 * x, which the other runtimes optimise away.

    OpenCV gives a max pool an integer kernel if a chain of first inputs leads back to a quantiser,
    and then fails on its floating-point input. The constant ends that chain.
    """
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "MaxPool":
            name = f"{node.output[0]}/input"
            one = _add_constant(graph, f"{name}/one", 1.0)
            product = helper.make_node("Mul", [one, node.input[0]], [name], name)
            node.input[0] = name
            graph.node.insert(index, product)


def _keep_padded_averages_in_float(graph: onnx.GraphProto) -> None:
    """Takes the maximum with the least number first, which no integer kernel is moved past.

    OpenVINO would pad the integers with 0, where an average must count their zero point.
    """
    for index, node in reversed(list(enumerate(graph.node))):
        counts_padding = any(x.name == "count_include_pad" and x.i for x in node.attribute)
        if node.op_type == "AveragePool" and counts_padding:
            name = f"{node.output[0]}/input"
            least = _add_constant(graph, f"{name}/least", float(np.finfo(np.float32).min))
            maximum = helper.make_node("Max", [node.input[0], least], [name], name)
            node.input[0] = name
            graph.node.insert(index, maximum)


def _add_constant(graph: onnx.GraphProto, name: str, value: float) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
    return name
