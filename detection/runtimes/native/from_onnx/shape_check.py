"""Checking ONNX's shape inference, which the engine plans from, against ONNX Runtime's kernels.

They differ for a Resize by 0.7, a pooling window that starts outside the input, and others.
"""

from math import prod

import numpy as np
from onnx import helper

from detection.runtimes.native.from_onnx.folding import (
    Axes,
    Folded,
    Node,
    open_session,
    rounds_its_shape,
)

_MOST_ELEMENTS = 1 << 26  # a larger output is checked only when the model runs


def has_true_shapes(model: Folded) -> bool:
    """Runs each doubtful node alone, and compares its output's shape with ONNX's."""
    doubtful = (x for x in model.nodes if rounds_its_shape(x.proto) or _slices_backwards(x))
    return all(map(_is_inferred_correctly, doubtful))


def _slices_backwards(node: Node) -> bool:
    """To ONNX Runtime, an end of the largest integer then means the axis's start."""
    steps = node.constant(4) if node.kind == "Slice" else None
    return steps is not None and bool((steps < 0).any())


def _is_inferred_correctly(node: Node) -> bool:
    model, output = node.model, node.outputs[0]
    inferred = _fixed_shape(model, output)
    shapes = {name: x for name in node.variables if (x := _fixed_shape(model, name)) is not None}
    if inferred is None or len(shapes) < len(node.variables):
        return True  # nothing is planned from an unknown shape
    if _has_whole_scales(node) or prod(inferred) > _MOST_ELEMENTS:
        return True
    types = {name: model.types[name].type.tensor_type.elem_type for name in shapes}
    zeros = {x: np.zeros(shapes[x], helper.tensor_dtype_to_np_dtype(types[x])) for x in shapes}
    # Declared without shapes, from which ONNX Runtime would infer too.
    declared = [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]
    session = open_session(model.part([node], declared, [output]).SerializeToString())
    return session.run(None, zeros)[0].shape == inferred


def _fixed_shape(model: Folded, name: str) -> Axes | None:
    """Returns a value's inferred shape, even an empty one, if no axis of it varies."""
    axes = model.types[name].type.tensor_type.shape.dim if name in model.types else ()
    is_fixed = axes and all(axis.HasField("dim_value") for axis in axes)
    return tuple(axis.dim_value for axis in axes) if is_fixed else None


def _has_whole_scales(node: Node) -> bool:
    """Tells a plain upsampling, which needs no rounding."""
    scales = node.constant(2) if node.kind == "Resize" else None
    return scales is not None and scales.size > 0 and bool((scales == scales.round()).all())
