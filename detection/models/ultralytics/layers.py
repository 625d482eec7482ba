"""The rules for torch's own layers, and the table of all rules.

A rule takes a module and its input, and writes the nodes that compute its output.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from detection.models.ultralytics.maps import Kernel, Map, Pair
from detection.models.ultralytics.tree import Module
from detection.utils.arrays import Array

Rule = Callable[[Module, Any], Any]  # most take and return one map, and a few a list
_RULES: dict[str, Rule] = {}


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    """Makes a function the rule for modules of these classes."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def run(module: Module, x: Any) -> Any:
    """Applies a module of any known class."""
    module.expect(module.kind in _RULES, "is of an unknown class")
    with module.reading():
        return _RULES[module.kind](module, x)


def chain(parent: Module, x: Map, *names: str) -> Map:
    """Applies these children, one after the other."""
    for name in names:
        x = run(parent[name], x)
    return x


def kernel_of(conv: Module, norm: Module | None = None) -> Kernel:
    """Reads a convolution, and folds in the batch norm after it."""
    conv.expect(conv.kind == "nn.Conv2d", "is no plain convolution")
    with conv.reading():
        conv.require(transposed=(False,), padding_mode=("zeros",))
        weights, bias = _weights_of(conv, outputs_axis=0)
        stride, padding, gap = (_pair(conv.value(x)) for x in ("stride", "padding", "dilation"))
        kernel = Kernel(weights, bias, stride, padding, gap, conv.count("groups"))
    with np.errstate(all="ignore"):
        kernel = kernel.scaled(*affine_of(norm, len(weights))) if norm else kernel
    conv.require_finite(kernel.weights, kernel.bias)
    return kernel


def affine_of(norm: Module, channels: int) -> tuple[Array, Array]:
    """Reads a batch norm as a scale and a shift for each channel."""
    norm.expect(norm.kind in ("nn.BatchNorm2d", "nn.SyncBatchNorm"), "is no batch norm")
    with norm.reading(), np.errstate(all="ignore"):
        norm.skip("num_features", "momentum", "affine", "track_running_stats")
        norm.skip("num_batches_tracked", "process_group", "ddp_gpu_size")
        names = "weight", "bias", "running_mean", "running_var"
        weight, bias, mean, variance = (norm.weight(name, channels) for name in names)
        scale = weight / np.sqrt(variance + np.float32(norm.value("eps")))
        shift = bias - mean * scale
    norm.require_finite(scale, shift)
    return scale, shift


def linear_kernel(layer: Module) -> Kernel:
    """Reads a linear layer as a 1 x 1 convolution."""
    layer.expect(layer.kind.endswith("Linear") and "nn." in layer.kind, "is no linear layer")
    with layer.reading():
        layer.skip("in_features", "out_features")
        weights = layer.weight("weight", -1, -1)
        bias = layer.weight("bias", len(weights)) if layer.has("bias") else 0 * weights[:, 0]
    layer.require_finite(weights, bias)
    return Kernel(weights[:, :, None, None], bias)


def _weights_of(conv: Module, outputs_axis: int) -> tuple[Array, Array]:
    # The weights tell these, and pruning tools do not always update them.
    conv.skip("in_channels", "out_channels", "kernel_size")
    conv.skip("_reversed_padding_repeated_twice", "_padding_repeated_twice")
    conv.require(output_padding=((0, 0),))
    weights = conv.weight("weight", -1, -1, -1, -1)
    outputs = weights.shape[outputs_axis]
    bias = conv.weight("bias", outputs) if conv.has("bias") else np.zeros(outputs, np.float32)
    return weights, bias


def _pair(value: Any) -> Pair:
    y, x = value if isinstance(value, tuple | list) else (value, value)
    if y != int(y) or x != int(x):
        raise ValueError(f"{value!r} is no whole number")
    return int(y), int(x)


@rule("nn.Sequential")
def _sequence(module: Module, x: Map) -> Map:
    for child in module.items():
        x = run(child, x)
    return x


@rule("nn.Identity", "Silence", "nn.Dropout", "nn.Dropout2d")
def _identity(module: Module, x: Map) -> Map:
    module.skip("p")
    return x


@rule("nn.Conv2d")
def _convolution(module: Module, x: Map) -> Map:
    return x.convolved(kernel_of(module), module.name)


@rule("nn.ConvTranspose2d")
def _transposed_convolution(module: Module, x: Map) -> Map:
    """Covers the upsampling kind, whose windows do not overlap."""
    module.require(transposed=(True,), padding_mode=("zeros",), groups=(1,))
    module.require(padding=((0, 0),), dilation=((1, 1),))
    weights, bias = _weights_of(module, outputs_axis=1)
    module.require_finite(weights, bias)
    stride = _pair(module.value("stride"))
    module.expect(weights.shape == (x.channels, len(bias), *stride), "has windows that overlap")
    result = x.then("ConvTranspose", weights, bias, name=module.name, strides=stride)
    sides = x.sides[0] * stride[0], x.sides[1] * stride[1]
    return replace(result, channels=len(bias), sides=sides)


@rule("nn.BatchNorm2d", "nn.SyncBatchNorm")
def _batch_norm(module: Module, x: Map) -> Map:
    scale, shift = affine_of(module, x.channels)
    return x.then("Mul", scale[:, None, None]).then("Add", shift[:, None, None])


@rule("nn.MaxPool2d")
def _max_pool(module: Module, x: Map) -> Map:
    module.require(dilation=(1, (1, 1)), ceil_mode=(False,), return_indices=(False,))
    size, stride, padding = (_pair(module.value(x)) for x in ("kernel_size", "stride", "padding"))
    return x.pooled("MaxPool", size, stride, padding)


@rule("nn.ZeroPad2d")
def _zero_padding(module: Module, x: Map) -> Map:
    module.require(value=(0,))
    return x.padded(*map(int, module.value("padding")))


@rule("nn.Upsample")
def _upsample(module: Module, x: Map) -> Map:
    module.require(mode=("nearest",), size=())
    module.skip("name", "align_corners", "recompute_scale_factor")
    factor, across = _pair(module.value("scale_factor"))
    module.expect(factor == across > 0, "scales the axes differently")
    return x.enlarged(factor)


@rule("nn.SiLU", "SiLU")
def _silu(_: Module, x: Map) -> Map:
    return x.then("Mul", x.then("Sigmoid").name)


@rule("nn.Mish", "Mish")
def _mish(_: Module, x: Map) -> Map:
    return x.then("Mul", x.then("Softplus").then("Tanh").name)


@rule("nn.ReLU")
def _relu(_: Module, x: Map) -> Map:
    return x.then("Relu")


@rule("nn.ReLU6")
def _relu6(module: Module, x: Map) -> Map:
    return x.then("Clip", float(module.value("min_val")), float(module.value("max_val")))


@rule("nn.LeakyReLU")
def _leaky_relu(module: Module, x: Map) -> Map:
    return x.then("LeakyRelu", alpha=float(module.value("negative_slope")))


@rule("nn.Hardswish", "Hardswish")
def _hard_swish(_: Module, x: Map) -> Map:
    return x.then("HardSwish")


@rule("nn.GELU")
def _gelu(module: Module, x: Map) -> Map:
    module.require(approximate=("none",))
    return x.then("Mul", x.then("Div", 2**0.5).then("Erf").then("Add", 1.0).name).then("Mul", 0.5)
