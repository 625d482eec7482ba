"""Rewriting the broadcasts that ONNX Runtime is slow at, which a DETR's decoder is full of.

It makes a call for each run of elements along the last axes, and there the runs are pairs of
coordinates. Copying the smaller operand to the full size first is several times faster.
"""

from math import prod

import numpy as np
import onnx
from onnx import helper, numpy_helper

from detection.models.onnx.folding import Axes, Folded

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_SHORT_RUN, _MANY, _TOO_MANY = 4, 4096, 1 << 18  # elements


def speed_up_broadcasts(part: onnx.ModelProto, whole: Folded) -> None:
    """Changes a part of the model in place. Its results stay the same."""

    def shape_of(name: str) -> Axes | None:
        return tuple(whole.stored[name].dims) if name in whole.stored else whole.shapes.get(name)

    def added(kind: str, value: str, shape: Axes, name: str) -> onnx.NodeProto:
        constant = numpy_helper.from_array(np.array(shape, np.int64), f"{name}/shape")
        part.graph.initializer.append(constant)
        return helper.make_node(kind, [value, constant.name], [name])

    nodes = []
    for node in part.graph.node:
        shapes = [shape_of(name) for name in (*node.input, *node.output)]
        known = [shape for shape in shapes if shape is not None]
        nodes.append(node)
        if node.domain or len(shapes) != 3 or len(known) != 3 or whole.opset < 8:
            continue
        result, name = known[2], f"yolometer/{node.output[0]}"
        if node.op_type == "MatMul" and len(known[1]) == 1 < len(known[0]):  # one call for each row
            nodes[-1:] = [
                added("Reshape", node.input[1], (*known[1], 1), f"{name}/column"),
                helper.make_node("MatMul", [node.input[0], f"{name}/column"], [name], node.name),
                added("Reshape", name, result, node.output[0]),
            ]
        elif node.op_type in _ARITHMETIC and _MANY <= prod(result) <= _TOO_MANY:
            for place in (x for x in (0, 1) if _run_length(known[x], result) <= _SHORT_RUN):
                nodes.insert(-1, added("Expand", node.input[place], result, f"{name}/{place}"))
                node.input[place] = f"{name}/{place}"
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del part.graph.node[:]
    part.graph.node.extend(copies)


def _run_length(operand: Axes, result: Axes) -> int:
    """Counts the consecutive results for which an operand is either repeated, or read in order."""
    padded = (1,) * (len(result) - len(operand)) + operand
    axes = [(own == 1, side) for own, side in zip(padded, result, strict=True) if side > 1][::-1]
    change = next((i for i, axis in enumerate(axes) if axis[0] != axes[0][0]), len(axes))
    return prod(side for _, side in axes[:change])
