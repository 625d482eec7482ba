"""The ONNX operators that are one operation of the engine on maps, and when they are.

A rule gets a node whose variable inputs and whose outputs are FP32 (batch, channels, height,
width). It returns None for a case that the engine does not have, which ONNX Runtime then runs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.engine import graph as ops
from detection.models.onnx.folding import Node

_MOST_REACH, _MOST_TAPS = 255, 1024  # of a window, whose scratch memory grows with them
# How Resize finds the source of a pixel, where that repeats each pixel equally often.
_REPEATING = {
    (b"asymmetric", b"floor"),
    *((mode, rounding) for mode in (b"half_pixel", b"pytorch_half_pixel")
      for rounding in (b"round_prefer_floor", b"round_prefer_ceil")),
}  # fmt: skip


def _convolution(node: Node) -> ops.Filters | None:
    weights, bias, groups = node.constant(1), node.constant(2), node.attributes.get("group", 1)
    if weights is None or weights.ndim != 4 or node.variables != node.inputs[:1]:
        return None
    filters, inputs, *size = weights.shape
    window = _window(node, size)
    is_sound = (
        list(node.attributes.get("kernel_shape", size)) == size
        and (inputs * groups, filters) == (node.input_shape[1], node.output_shape[1])
        and filters % groups == 0
        and (not node.has_input(2) or (bias is not None and bias.shape == (filters,)))
    )
    if window is None or not is_sound:
        return None
    return ops.Filters(weights, window, groups, (ops.Stage(shift=0.0 if bias is None else bias),))


def _max_pool(node: Node) -> ops.MaxPool | None:
    window = _window(node, node.attributes.get("kernel_shape", ()))
    return ops.MaxPool(window) if window and window.dilation == (1, 1) else None


def _average_pool(node: Node) -> ops.Filters | None:
    """As a depthwise convolution, which counts the padding."""
    window, channels = _window(node, node.attributes.get("kernel_shape", ())), node.input_shape[1]
    if window is None or node.attributes.get("ceil_mode"):
        return None
    if any(window.before + window.after) and not node.attributes.get("count_include_pad"):
        return None
    weights = np.ones((channels, 1, *window.size), np.float32)
    mean = ops.Stage(scale=1 / weights[0].size)
    return ops.Filters(weights, window, channels, (mean,), is_added=True)


def _padding(node: Node) -> ops.Filters | None:
    """With zeros, as a depthwise convolution that copies each pixel."""
    pads, value, channels = node.constant(1), node.constant(2), node.input_shape[1]
    is_zero = node.attributes.get("mode", b"constant") == b"constant" and not node.has_input(3)
    is_zero &= not node.has_input(2) or (value is not None and not value.any())
    if not is_zero or pads is None or pads.shape != (8,) or node.variables != node.inputs[:1]:
        return None
    if pads[[0, 1, 4, 5]].any() or pads.min() < 0 or pads.max() > _MOST_REACH:
        return None
    top, left, bottom, right = pads[[2, 3, 6, 7]].tolist()
    window = ops.Window((1, 1), (1, 1), (top, left), (bottom, right))
    weights = np.ones((channels, 1, 1, 1), np.float32)
    return ops.Filters(weights, window, channels, (ops.Stage(),), is_added=True)


def _window(node: Node, size: Any) -> ops.Window | None:
    """None unless it gives the shape that ONNX infers, which rounding up may not."""
    given, sides = node.attributes, node.input_shape[2:]
    stride, dilation = (given.get(name, [1, 1]) for name in ("strides", "dilations"))
    pads, automatic = given.get("pads", [0] * 4), given.get("auto_pad", b"NOTSET")
    if [len(x) for x in (size, stride, dilation, pads)] != [2, 2, 2, 4]:
        return None
    if min(*size, *stride, *dilation) < 1 or size[0] * size[1] > _MOST_TAPS:
        return None
    reach = [step * (length - 1) + 1 for length, step in zip(size, dilation, strict=True)]
    if automatic in (b"SAME_UPPER", b"SAME_LOWER") and reach == list(size):
        axes = zip(sides, stride, reach, strict=True)
        totals = [(-(-side // step) - 1) * step + far - side for side, step, far in axes]
        pads = [(total + (automatic == b"SAME_LOWER")) // 2 for total in totals]
        pads += [total - before for total, before in zip(totals, pads, strict=True)]
    elif automatic != b"NOTSET" and (automatic != b"VALID" or any(pads)):
        return None
    if max(*reach, *stride, *dilation) > _MOST_REACH:
        return None
    if not all(0 <= pad < far for pad, far in zip(pads, 2 * reach, strict=True)):
        return None
    window = ops.Window(*((y, x) for y, x in (size, stride, pads[:2], pads[2:], dilation)))
    expected = ops.Shape.of_planes(node.output_shape)
    fits = window.output(ops.Shape.of_planes(node.input_shape), expected.channels) == expected
    return window if fits else None


def _resize(node: Node) -> ops.Upsample | None:
    given, (batch, channels, height, width) = node.attributes, node.input_shape
    factor, is_old = node.output_shape[2] // height, node.model.opset < 11
    rule = (
        given.get("coordinate_transformation_mode", b"half_pixel"),
        given.get("nearest_mode", b"round_prefer_floor"),
    )
    if given.get("mode", b"nearest") != b"nearest" or not (is_old or rule in _REPEATING):
        return None
    # A scale of 2.01 may give the same shape as 2, and other pixels.
    scales = node.constant(1 if is_old else 2)
    scales = np.array(given.get("scales", []) if scales is None else scales)
    is_whole = set(scales.ravel()) <= {1, factor}
    is_whole &= given.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    fits = node.output_shape == (batch, channels, factor * height, factor * width)
    return ops.Upsample(factor) if fits and is_whole else None


def _batch_norm(node: Node) -> ops.Pointwise | None:
    parts = [node.constant(position) for position in range(1, 5)]
    known = [x.astype(float) for x in parts if x is not None and x.shape == node.input_shape[1:2]]
    if len(known) < 4 or node.attributes.get("training_mode"):
        return None
    weight, bias, mean, variance = known
    with np.errstate(all="ignore"):
        scale = weight / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        return _affine(scale, bias - mean * scale)


def _arithmetic(node: Node) -> ops.Operation | None:
    """With a constant for each channel, or a sum of two maps."""
    if any(node.model.shapes[name] != node.output_shape for name in node.variables):
        return None
    if all(name in node.variables for name in node.inputs):
        return ops.Add() if node.kind == "Add" else None
    is_first = node.inputs[0] not in node.variables
    if (constant := node.constant(0 if is_first else 1)) is None:
        return None
    axes = (1, 1, 1, 1, *constant.shape)[-4:]
    if axes not in ((1, 1, 1, 1), (1, node.output_shape[1], 1, 1)):
        return None
    value = constant.ravel().astype(float)
    with np.errstate(all="ignore"):
        match node.kind, is_first:
            case "Add", _:
                return _affine(1.0, value)
            case "Sub", _:
                return _affine(-1.0, value) if is_first else _affine(1.0, -value)
            case "Mul", _:
                return _affine(value, 0.0)
            case "Div", False:
                return _affine(1 / value, 0.0)
    return None


def _affine(scale: NDArray[Any] | float, shift: NDArray[Any] | float) -> ops.Pointwise | None:
    stage = ops.Stage(np.asarray(scale, np.float32), np.asarray(shift, np.float32))
    is_finite = np.isfinite(stage.scale).all() and np.isfinite(stage.shift).all()
    return ops.Pointwise((stage,)) if is_finite else None


def _concatenation(node: Node) -> ops.Concatenate | None:
    is_of_maps = all(name in node.variables for name in node.inputs)
    return ops.Concatenate() if is_of_maps and node.attributes["axis"] in (1, -3) else None


RULES: dict[str, Callable[[Node], ops.Operation | None]] = {
    "Conv": _convolution,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "Pad": _padding,
    "Resize": _resize,
    "Upsample": _resize,
    "BatchNormalization": _batch_norm,
    "Add": _arithmetic,
    "Sub": _arithmetic,
    "Mul": _arithmetic,
    "Div": _arithmetic,
    "Concat": _concatenation,
}
