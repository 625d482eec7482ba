"""A network's layers as ONNX nodes."""

import json
import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np
import onnx
import torch
from torch import fx, nn

from detection.models.onnx.builder import INPUT, GraphBuilder
from detection.models.yolov4.darknet.layers import LocalAvgPool, MaxPool, SpaceToDepth
from detection.models.yolov4.gaussian_head import GaussianHead
from detection.models.yolov4.mish import LARGEST_EXPONENT, WrittenOutMish
from detection.models.yolov4.network import Network
from detection.models.yolov4.tracing import layer_nodes, trace

BYTES = "bytes"
_END = 2**31 - 1  # of a slice, beyond any map; some runtimes hold it in 32 bits


def network_model(network: Network, precision: str = "single") -> onnx.ModelProto:
    """Converts a network to ONNX, from float32 `images` to `head0`, `head1`, and so on.

    The batch and image size are dynamic. The metadata entry `layers` maps each layer's name to
    the name of its output value.
    """
    graph, traced = GraphBuilder(), trace(network)
    graph.declare_input(INPUT, ["batch", network.input_channels, "height", "width"])
    is_half = precision in ("half", "mixed")
    in_single = (
        {part for unit in network.output_units() for part in unit}
        if precision == "mixed"
        else set()
    )
    placeholder, *nodes, result = traced.nodes
    values = {placeholder: INPUT}
    types: dict[str, type[np.generic]] = {INPUT: np.float32}

    def operand(node: fx.Node) -> str:
        value = values[node]
        return value if types[value] == graph.float_type else graph.cast(value, graph.float_type)

    for node in nodes:
        module = network.get_submodule(node.target) if node.op == "call_module" else None
        graph.float_type = np.float16 if is_half and module not in in_single else np.float32
        args: Any = fx.map_arg(node.args, operand)
        if module is None:
            values[node] = _function(graph, node.target, args)
        else:
            values[node] = _module(graph, module, args[0], node.target)
        types[values[node]] = graph.float_type

    graph.float_type = np.float32
    outputs = zip(result.args[0], network.head_channels, strict=True)
    for index, (output, channels) in enumerate(outputs):
        name = graph.node("Identity", operand(output), name=f"head{index}")
        graph.declare_output(name, ["batch", channels, f"rows{index}", f"columns{index}"])
    layers = {name: values[node] for name, node in layer_nodes(network, traced).items()}
    return graph.model({"layers": json.dumps(layers)})


def take_bytes(model: onnx.ModelProto) -> None:
    """Makes uint8 (batch, height, width, channels) the input, as all our runtimes have it."""
    channels = model.graph.input.pop().type.tensor_type.shape.dim[1].dim_value
    nodes = list(model.graph.node)
    del model.graph.node[:]
    graph = GraphBuilder(model.graph)
    graph.declare_input(BYTES, ["batch", "height", "width", channels], np.uint8)
    planes = graph.node("Transpose", graph.cast(BYTES, np.float32), perm=[0, 3, 1, 2])
    graph.node("Div", planes, 255.0, name=INPUT)
    model.graph.node.extend(nodes)


def _function(graph: GraphBuilder, function: Any, args: Any) -> str:
    match function, args:
        case operator.add, _:
            return graph.node("Add", *args)
        case torch.mul, _:
            return graph.node("Mul", *args)
        case torch.cat, (parts,):
            return graph.node("Concat", *parts, axis=1)
        case operator.getitem, (x, (_, channels)):
            return graph.slice(x, 1, channels.start or 0, channels.stop)
    raise NotImplementedError(f"no ONNX form for {function}")


def _module(graph: GraphBuilder, module: nn.Module, x: str, name: str) -> str:
    """Adds a module's nodes. The last has the module's name; the others use it as a prefix."""

    def part(kind: str, *inputs: Any, **attributes: Any) -> str:
        return graph.node(kind, *inputs, name=graph.new_name(f"{name}/{kind}"), **attributes)

    def node(kind: str, *inputs: Any, **attributes: Any) -> str:
        return graph.node(kind, *inputs, name=name, **attributes)

    match module:
        case nn.Conv2d():
            return node(
                "Conv", x, *module.parameters(), kernel_shape=module.kernel_size,
                strides=module.stride, pads=[*module.padding] * 2, dilations=module.dilation,
                group=module.groups,
            )  # fmt: skip
        case nn.BatchNorm2d():
            statistics = module.running_mean, module.running_var
            return node(
                "BatchNormalization", x, module.weight, module.bias, *statistics, epsilon=module.eps
            )
        case nn.GroupNorm():
            groups = module.num_groups
            grouped = graph.node("Reshape", x, [0, groups, -1])
            normal = graph.node(
                "InstanceNormalization",
                grouped,
                np.ones(groups),
                np.zeros(groups),
                epsilon=module.eps,
            )
            normal = graph.node("Reshape", normal, graph.node("Shape", x))
            scale, shift = (part.reshape(1, -1, 1, 1) for part in (module.weight, module.bias))
            return node("Add", graph.node("Mul", normal, scale), shift)
        case nn.Mish():
            return node("Mul", x, part("Tanh", part("Softplus", x)))
        case WrittenOutMish():
            e = part("Exp", part("Min", x, LARGEST_EXPONENT))
            n = part("Mul", e, part("Add", e, 2.0))
            return node("Mul", x, part("Div", n, part("Add", n, 2.0)))
        case nn.SiLU():
            return node("Mul", x, part("Sigmoid", x))
        case nn.LeakyReLU():
            return node("LeakyRelu", x, alpha=module.negative_slope)
        case nn.ReLU6():
            return node("Clip", x, 0.0, 6.0)
        case nn.ReLU():
            return node("Relu", x)
        case nn.Sigmoid():
            return node("Sigmoid", x)
        case MaxPool():
            pads = [module.before] * 2 + [module.after] * 2
            return node(
                "MaxPool", x, kernel_shape=[module.size] * 2, strides=module.stride, pads=pads
            )
        case LocalAvgPool():
            return node(
                "AveragePool", x, kernel_shape=[module.size] * 2, strides=module.stride,
                pads=[module.before] * 2 + [module.after] * 2, count_include_pad=0,
            )  # fmt: skip
        case SpaceToDepth():
            # After ONNX's own SpaceToDepth, OpenVINO fails to infer an upsample's dynamic size.
            ends, steps = [_END] * 2, [module.size] * 2
            offsets = product(range(module.size), repeat=2)
            slices = [part("Slice", x, starts, ends, [2, 3], steps) for starts in offsets]
            return node("Concat", *slices, axis=1)
        case GaussianHead():
            return node("Identity", _gaussian_head(part, module, x))
        case nn.MaxPool2d():
            size, stride, padding = module.kernel_size, module.stride, module.padding
            return node(
                "MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[padding] * 4
            )
        case nn.AdaptiveAvgPool2d():
            return node("GlobalAveragePool", x)
        case nn.Upsample():
            scales = graph.constant(
                [1.0, 1.0, module.scale_factor, module.scale_factor], np.float32
            )
            return node(
                "Resize", x, "", scales,
                mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor",
            )  # fmt: skip
    raise NotImplementedError(f"no ONNX form for {module}")


def _gaussian_head(part: Callable[..., str], head: GaussianHead, x: str) -> str:
    """Writes `GaussianHead` by picking channels, which needs no Reshape of a dynamic size."""
    channels = np.arange(head.anchors * head.channels_per_anchor).reshape(head.anchors, -1)

    def pick(row: int) -> str:
        return part("Gather", x, channels[:, row], axis=1)

    def log(value: str) -> str:
        return part("Log", part("Max", value, head.SMALLEST))

    uncertainties = [part("Sigmoid", pick(row)) for row in head.UNCERTAINTIES]
    uncertainty = part("Mul", reduce(partial(part, "Add"), uncertainties), 1 / len(uncertainties))
    logit = pick(head.OBJECTNESS)
    objectness = part(
        "Sub",
        part("Add", logit, log(part("Sub", 1.0, uncertainty))),
        part("Softplus", part("Add", logit, log(uncertainty))),
    )
    appended = channels.size + np.arange(head.anchors)
    order = np.column_stack([channels[:, head.BOX], appended, channels[:, head.OBJECTNESS + 1 :]])
    return part("Gather", part("Concat", x, objectness, axis=1), order.ravel(), axis=1)
