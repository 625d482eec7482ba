"""The ONNX operators that only move elements, as NumPy functions.

Applied to the elements' addresses, a chain of them says where each element of its result is from.
"""

from collections.abc import Callable, Sequence

import numpy as np

from detection.models.onnx.folding import Node
from detection.utils.arrays import Array

Move = Callable[[Sequence[Array]], Array]
_RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def operands_of(node: Node) -> list[str]:
    """The inputs whose elements are moved."""
    return node.inputs if node.kind == "Concat" else node.inputs[:1]


def move_of(node: Node, output: str) -> Move | None:
    """How an output follows from the operands, or None if the node is no plain move."""
    if set(node.variables) != set(operands_of(node)):
        return None
    given, shape, rank = node.attributes, node.model.shapes[output], len(node.input_shape)
    move: Move
    if node.kind in _RESHAPING:
        move = lambda parts: parts[0].reshape(shape)  # noqa: E731
    elif node.kind == "Transpose":
        move = lambda parts: parts[0].transpose(given.get("perm"))  # noqa: E731
    elif node.kind == "Concat":
        return lambda parts: np.concatenate(parts, given["axis"])
    elif cuts := cuts_of(node, output):
        move = lambda parts: parts[0][cuts]  # noqa: E731
    elif node.kind == "Gather" and (indices := node.constant(1)) is not None:
        length = node.input_shape[axis := given.get("axis", 0) % rank]
        is_within = -length <= indices.min() and indices.max() < length
        return (lambda parts: parts[0].take(indices, axis)) if is_within else None
    elif node.kind in ("SpaceToDepth", "DepthToSpace") and rank == 4:
        move = lambda parts: _blocks_moved(node, parts[0]).reshape(shape)  # noqa: E731
    else:
        return None
    try:  # on an array that takes no memory
        return move if move([np.broadcast_to(False, node.input_shape)]).shape == shape else None
    except ValueError:
        return None


def cuts_of(node: Node, output: str) -> tuple[slice, ...] | None:
    """What an output of a Split or a Slice takes of each axis."""
    if node.kind not in ("Split", "Slice") or node.variables != node.inputs[:1]:
        return None
    whole = node.input_shape
    cuts = [slice(0, length, 1) for length in whole]
    if node.kind == "Split":
        axis = node.attributes.get("axis", 0) % len(whole)
        lengths = [node.model.shapes[name][axis] for name in node.outputs]
        if sum(lengths) != whole[axis]:
            return None
        start = sum(lengths[: (place := node.outputs.index(output))])
        cuts[axis] = slice(start, start + lengths[place], 1)
        return tuple(cuts)

    def listed(name: str, position: int) -> list[int]:
        constant = node.constant(position)
        return list(node.attributes.get(name, [])) if constant is None else constant.tolist()

    starts, ends = listed("starts", 1), listed("ends", 2)
    axes, steps = listed("axes", 3) or range(len(starts)), listed("steps", 4) or [1] * len(starts)
    if min(steps, default=0) < 1:  # going backwards, ONNX and Python clamp differently
        return None
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        cuts[axis] = slice(*slice(start, end, step).indices(whole[axis]))
    return tuple(cuts)


def _blocks_moved(node: Node, x: Array) -> Array:
    side, (batch, _, height, width) = node.attributes["blocksize"], x.shape
    is_block_first = node.attributes.get("mode", b"DCR") == b"DCR"
    if node.kind == "SpaceToDepth":
        x = x.reshape(batch, -1, height // side, side, width // side, side)
        return x.transpose((0, 3, 5, 1, 2, 4) if is_block_first else (0, 1, 3, 5, 2, 4))
    if is_block_first:
        return x.reshape(batch, side, side, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    return x.reshape(batch, -1, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
