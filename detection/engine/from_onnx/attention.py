"""Recognising softmax(scale Q K^T) V among an ONNX model's nodes, however it is transposed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from detection.engine.from_onnx.moves import Move, move_of
from detection.models.onnx.folding import Folded, Node
from detection.utils.arrays import Array

_MOST_STEPS = 8


@dataclass(frozen=True)
class Operand:
    """A value that the engine holds, as it is moved and scaled on its way to a product."""

    value: str
    moves: tuple[Move, ...] = ()
    scale: float = 1.0

    def moved(self, elements: Array) -> Array:
        for move in self.moves:
            elements = move([elements])
        return elements

    def transposed(self) -> "Operand":
        return replace(self, moves=(*self.moves, lambda parts: parts[0].swapaxes(-1, -2)))


@dataclass(frozen=True)
class FoundAttention:
    """The operands are (..., tokens, channels)."""

    queries: Operand
    keys: Operand
    values: Operand
    scale: float
    is_transposed: bool  # the node gives (..., channels, tokens)


def attention_ending_in(node: Node, is_ours: Callable[[str], bool]) -> FoundAttention | None:
    """Matches a product of attention weights and values, if the engine holds the three operands."""
    if node.kind != "MatMul" or not _is_batched_product(node):
        return None
    model, (weights, values) = node.model, node.inputs
    swap = model.producers.get(values)
    rank = len(node.output_shape)
    is_transposed = bool(
        swap
        and swap.kind == "Transpose"
        and swap.attributes.get("perm") == [*range(rank - 2), rank - 1, rank - 2]
        and _is_row_softmax(model.producers.get(swap.inputs[0]), rank)
    )
    if swap and is_transposed:
        weights, values = swap.inputs[0], weights
    if not (softmax := model.producers.get(weights)) or not _is_row_softmax(softmax, rank):
        return None

    def is_product(name: str) -> bool:
        return name in model.producers and model.producers[name].kind == "MatMul"

    logits = _traced(model, softmax.inputs[0], is_product)
    if not logits or logits.moves or not _is_batched_product(model.producers[logits.value]):
        return None
    names = *model.producers[logits.value].inputs, values
    queries, keys, rows = (_traced(model, name, is_ours) for name in names)
    if not (queries and keys and rows and rows.scale == 1):
        return None
    scale = logits.scale * queries.scale * keys.scale
    rows = rows.transposed() if is_transposed else rows
    return FoundAttention(queries, keys.transposed(), rows, scale, is_transposed)


def _is_batched_product(node: Node) -> bool:
    """Tells a product of two variables that broadcasts neither."""
    shapes = [node.model.shapes.get(name, ()) for name in (*node.inputs, *node.outputs)]
    return len(shapes) == 3 and all(len(x) >= 2 and x[:-2] == shapes[0][:-2] for x in shapes)


def _is_row_softmax(node: Node | None, rank: int) -> bool:
    if node is None or node.kind != "Softmax":
        return False
    return node.attributes.get("axis", 1 if node.model.opset < 13 else -1) in (-1, rank - 1)


def _traced(model: Folded, value: str, is_source: Callable[[str], bool]) -> Operand | None:
    """Follows a value back through moves, and products with a number, to a source."""
    moves, scale = list[Move](), 1.0
    for _ in range(_MOST_STEPS):
        if value not in model.shapes:
            break
        if is_source(value):
            return Operand(value, tuple(moves), scale)
        node = model.producers.get(value)
        if node is None or len(node.variables) != 1 or node.variables[0] not in model.shapes:
            break
        if (factor := _factor(node)) is not None:
            scale *= factor
        elif node.kind != "Concat" and node.is_well_formed and (move := move_of(node, value)):
            moves.insert(0, move)
        else:
            break
        value = node.variables[0]
    return None


def _factor(node: Node) -> float | None:
    if node.kind not in ("Mul", "Div") or node.input_shape != node.output_shape:
        return None
    number = node.constant(1)
    number = node.constant(0) if number is None and node.kind == "Mul" else number
    if number is None or number.size != 1 or not 1e-12 < np.abs(number).item() < 1e12:
        return None
    return float(number.item()) ** (1 if node.kind == "Mul" else -1)
