"""A network's layers as ONNX nodes."""

import operator
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from detection.export.onnx_graph import GraphBuilder
from detection.models.darknet.layers import MaxPool
from detection.models.tracing import trace


def add_network(graph: GraphBuilder, network: nn.Module, images: str) -> list[str]:
    """Returns the names of the raw head maps."""
    placeholder, *nodes, result = trace(network).nodes
    values = {placeholder: images}
    for node in nodes:
        args: Any = fx.map_arg(node.args, values.__getitem__)
        if node.op == "call_module":
            values[node] = _module(
                graph, network.get_submodule(str(node.target)), args[0], str(node.target)
            )
        else:
            values[node] = _function(graph, node.target, args)
    return [values[output] for output in result.args[0]]  # type: ignore[union-attr]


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
    """The node that gives the module's output has the module's name."""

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
            return node("Mul", x, graph.node("Tanh", graph.node("Softplus", x)))
        case nn.SiLU():
            return node("Mul", x, graph.node("Sigmoid", x))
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
        case nn.MaxPool2d():
            size, stride, padding = module.kernel_size, module.stride, module.padding
            return node(
                "MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[padding] * 4
            )
        case nn.AdaptiveAvgPool2d():
            return node("GlobalAveragePool", x)
        case nn.Upsample():
            return node(
                "Resize", x, "", [1.0, 1.0, module.scale_factor, module.scale_factor],
                mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor",
            )  # fmt: skip
    raise NotImplementedError(f"no ONNX form for {module}")
