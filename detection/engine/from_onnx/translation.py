"""Deciding who computes each value of an ONNX model, and in what form.

A value may be wanted as a map, which is channels last, or as an array in ONNX's own order. Each
gets a recipe for both. Only the recipes that the outputs need are ever followed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod

import numpy as np
from numpy.typing import NDArray

from detection.engine import graph as ops
from detection.engine.from_onnx.activations import activation_ending_in
from detection.engine.from_onnx.attention import Operand, attention_ending_in
from detection.engine.from_onnx.gathering import SOURCE_SHIFT, gathering_runs, transposing_runs
from detection.engine.from_onnx.moves import Move, cuts_of, move_of, operands_of
from detection.engine.from_onnx.operators import RULES
from detection.models.onnx.folding import Folded, Node

MAP, ARRAY = "map:", "array:"  # before a value's name in ONNX
Addresses = NDArray[np.int64]
Recipe = Callable[[], ops.Step] | Node  # a node is left to ONNX Runtime

_MOST_ELEMENTS, _LONGEST_SIDE = 2**31 - 1, 1 << 16  # the kernels count in 32 bits
_MOST_MOVED, _MOST_MOVES = 1 << 23, 24  # planning takes several times 8 bytes for each element
_TO_MAP, _TO_PLANES = (0, 2, 3, 1), (0, 3, 1, 2)


@dataclass(frozen=True)
class _Moved:
    """A value that is made of other values' elements."""

    addresses: Callable[[], Addresses]
    moves: int  # in the longest chain that leads to it


class Translation:
    """The recipes of a model's values, in an order in which they can be followed."""

    def __init__(self, model: Folded, as_map: str | None = None) -> None:
        """`as_map` is the one input that is given as a map, and not as an array."""
        self.recipes: dict[str, Recipe] = {}
        self._model = model
        self._shapes = {
            name: shape for name, shape in model.shapes.items() if prod(shape) <= _MOST_ELEMENTS
        }
        # The values that an operation on maps computes, or that are given as maps.
        self._maps: dict[str, ops.Operation | None] = {as_map: None} if as_map else {}
        self._moved: dict[str, _Moved] = {}
        self._sources: dict[str, int] = {}  # what elements are gathered from, with its size
        self._map_sources: set[str] = set()
        self._addresses = lru_cache(maxsize=8)(self._find_addresses)
        for name in model.inputs:
            self._add_conversions(name, "input")
        for node in model.nodes:
            if not self._take(node):
                self.recipes |= dict.fromkeys((ARRAY + name for name in node.outputs), node)
            for name in node.outputs:
                self._add_conversions(name, node.proto.name)

    def _take(self, node: Node) -> bool:
        """Gives the node to the engine if it can run it, and that saves converting its inputs."""
        values = (*node.variables, *node.outputs)
        if not (node.variables and node.outputs and all(x in self._shapes for x in values)):
            return False
        if not (node.kind and node.is_well_formed):
            return False
        operation = None
        if node.kind in RULES and len(node.outputs) == 1 and all(map(self._fits_a_map, values)):
            operation = RULES[node.kind](node)
        if isinstance(operation, ops.Add | ops.Pointwise | None) and self._take_activation(node):
            return True
        is_taken = self._take_moves(node) or self._take_softmax(node) or self._take_attention(node)
        is_cheap = is_taken or isinstance(operation, ops.Add | ops.Pointwise)
        is_near = any(map(self._is_map if is_cheap else self._is_ours, node.variables))
        if operation is not None and (is_near or node.kind == "Conv"):
            operands = [name for name in node.inputs if name in node.variables]
            self._add_map(node.outputs[0], operands, operation, node)
            return True
        return is_taken

    def _take_activation(self, node: Node) -> bool:
        if not (found := activation_ending_in(node, self._is_ours)):
            return False
        (argument, stage), output = found, node.outputs[0]
        if self._is_map(argument):
            self._add_map(output, [argument], ops.Pointwise((stage,)), node)
            return True
        if argument not in self._moved:
            return False
        # It is applied before the moves instead, where it can become part of a convolution.
        numbers = self._numbers_in(self._addresses(argument))
        sources = [list(self._sources)[number] for number in numbers]
        is_whole = sum(self._sources[name] for name in sources) == prod(node.output_shape)
        if not (is_whole and self._map_sources.issuperset(sources)):
            return False
        shifts = np.zeros(len(self._sources), np.int64)
        for number, source in zip(numbers, sources, strict=True):
            name = f"activation{len(self.recipes)}"
            self._add_step(name, (source,), ops.Pointwise((stage,)), node)
            shifts[number] = self._first_address(name, self._sources[source], is_map=True)
            shifts[number] -= number << SOURCE_SHIFT

        def addresses() -> Addresses:
            before = self._addresses(argument)
            return before + shifts[before >> SOURCE_SHIFT]

        self._moved[output] = _Moved(addresses, self._moved[argument].moves + 1)
        return True

    def _take_moves(self, node: Node) -> bool:
        """Takes a node that only moves elements. Cutting a map's channels needs no copy."""
        moves, operands = [move_of(node, name) for name in node.outputs], operands_of(node)
        if None in moves:
            return False
        sizes = [(prod(self._shapes[name]), self._is_ours(name)) for name in operands]
        if 2 * sum(size for size, is_ours in sizes if is_ours) < sum(size for size, _ in sizes):
            return False
        chain = 1 + max(self._moved[x].moves if x in self._moved else 0 for x in operands)
        is_light = chain <= _MOST_MOVES and all(
            prod(self._shapes[name]) <= _MOST_MOVED for name in (*operands, *node.outputs)
        )
        channels = [self._channels_cut(node, name) for name in node.outputs]
        for name, move, cut in zip(node.outputs, moves, channels, strict=True):
            if is_light and move:
                self._moved[name] = _Moved(partial(self._moved_addresses, move, operands), chain)
            if cut and None not in channels:
                self._add_map(name, operands, ops.ChannelSlice(cut), node)
        return is_light or None not in channels

    def _channels_cut(self, node: Node, output: str) -> slice | None:
        if not (self._fits_a_map(node.inputs[0]) and (cuts := cuts_of(node, output))):
            return None
        is_whole = [
            cut == slice(0, side, 1) for cut, side in zip(cuts, node.input_shape, strict=True)
        ]
        return cuts[1] if is_whole[0] and all(is_whole[2:]) and cuts[1].step == 1 else None

    def _take_softmax(self, node: Node) -> bool:
        """Gathers the rows of any axis as a map's pixels."""
        argument, shape = node.variables[0], node.input_shape
        if node.kind != "Softmax" or not self._is_ours(argument) or prod(shape) > _MOST_MOVED:
            return False
        is_old = self._model.opset < 13  # when it took all later axes as one
        axis = node.attributes.get("axis", 1 if is_old else -1) % len(shape)
        rows = (*shape[:axis], *shape[axis + 1 :], shape[axis])
        if (is_old and axis != len(shape) - 1) or max(rows) > _LONGEST_SIDE or len(rows) > 4:
            return False
        gathered, name = f"rows{len(self.recipes)}", f"softmax{len(self.recipes)}"
        as_map = ops.Shape(*(1, 1, 1, *rows)[-4:])
        self.recipes[gathered] = lambda: self._gather(
            gathered, np.moveaxis(self._addresses(argument), axis, -1), as_map, node.proto.name
        )
        self._add_step(name, (gathered,), ops.Softmax(), node)
        first = self._first_address(name, prod(rows), is_map=True)
        self._moved[node.outputs[0]] = _Moved(
            lambda: np.moveaxis(_addresses_from(first, rows), -1, axis), 1
        )
        return True

    def _take_attention(self, node: Node) -> bool:
        """Gathers queries, keys and values as maps, with a row for each head of each image."""
        if not (found := attention_ending_in(node, self._is_ours)):
            return False
        shape, operands = node.output_shape, (found.queries, found.keys, found.values)
        shape = (*shape[:-2], shape[-1], shape[-2]) if found.is_transposed else shape
        shapes = [shape, *(self._shapes[x.value] for x in operands)]
        if any(prod(x) > _MOST_MOVED or max(x) > _LONGEST_SIDE for x in shapes):
            return False

        def gather(name: str, operand: Operand) -> ops.Step:
            addresses = operand.moved(self._addresses(operand.value))
            as_map = ops.Shape(1, prod(addresses.shape[:-2]), *addresses.shape[-2:])
            return self._gather(name, addresses, as_map, node.proto.name)

        name = f"attention{len(self.recipes)}"
        inputs = tuple(f"{name}:{role}" for role in ("queries", "keys", "values"))
        self.recipes |= {x: partial(gather, x, y) for x, y in zip(inputs, operands, strict=True)}
        self._add_step(name, inputs, ops.Attention(found.scale), node)
        first, axis = self._first_address(name, prod(shape), is_map=True), -1 - found.is_transposed
        self._moved[node.outputs[0]] = _Moved(
            lambda: _addresses_from(first, shape).swapaxes(-1, axis), 1
        )
        return True

    def _fits_a_map(self, value: str) -> bool:
        shape = self._shapes.get(value, ())
        return len(shape) == 4 and max(shape) <= _LONGEST_SIDE

    def _is_map(self, value: str) -> bool:
        return value in self._maps or (value in self._model.inputs and self._fits_a_map(value))

    def _is_ours(self, value: str) -> bool:
        return self._is_map(value) or value in self._moved

    def _add_map(self, value: str, inputs: list[str], operation: ops.Operation, node: Node) -> None:
        self._maps[value] = operation
        self._add_step(MAP + value, tuple(MAP + name for name in inputs), operation, node)

    def _add_step(
        self, output: str, inputs: tuple[str, ...], operation: ops.Operation, node: Node
    ) -> None:
        self.recipes[output] = partial(ops.Step, output, inputs, operation, label=node.proto.name)

    def _add_conversions(self, value: str, label: str) -> None:
        """Gives a value the recipes that it lacks."""
        if isinstance(
            self._maps.get(value), ops.ChannelSlice
        ):  # only dense arrays can be gathered from
            dense = self._source_of(value)
            self.recipes[dense] = partial(
                ops.Step, dense, (MAP + value,), ops.Upsample(1), label=label
            )
        if value not in self._maps and self._fits_a_map(value):
            self.recipes[MAP + value] = partial(self._convert, value, label, to_map=True)
        if value in self._maps or value in self._moved:
            self.recipes[ARRAY + value] = partial(self._convert, value, label, to_map=False)

    def _convert(self, value: str, label: str, *, to_map: bool) -> ops.Step:
        planes = self._shapes[value]
        name, shape = (MAP, ops.Shape.of_planes(planes)) if to_map else (ARRAY, planes)
        if value in self._moved and not (value in self._maps and value in self._model.outputs):
            addresses = self._addresses(value)
            ordered = addresses.transpose(_TO_MAP) if to_map else addresses
            return self._gather(name + value, ordered, shape, label)
        runs = transposing_runs(planes[0], prod(planes[2:]), planes[1], to_planes=not to_map)
        gather = ops.Gather(runs, (prod(planes),), shape)
        return ops.Step(name + value, (self._source_of(value),), gather, label=label)

    def _gather(
        self, output: str, addresses: Addresses, shape: tuple[int, ...], label: str
    ) -> ops.Step:
        runs = gathering_runs(addresses)
        numbers, runs[:, 0] = np.unique(runs[:, 0], return_inverse=True)
        sources = tuple(list(self._sources)[number] for number in numbers)
        gather = ops.Gather(runs, tuple(self._sources[name] for name in sources), shape)
        return ops.Step(output, sources, gather, label=label)

    def _source_of(self, value: str) -> str:
        if value not in self._maps:
            return ARRAY + value
        return ("dense:" if isinstance(self._maps[value], ops.ChannelSlice) else MAP) + value

    def _find_addresses(self, value: str) -> Addresses:
        """Where each of a value's elements is stored, in an array of the value's shape."""
        if value in self._moved:
            return self._moved[value].addresses()
        shape, is_map = self._shapes[value], value in self._maps
        first = self._first_address(self._source_of(value), prod(shape), is_map=is_map)
        if is_map:
            return _addresses_from(first, ops.Shape.of_planes(shape)).transpose(_TO_PLANES)
        return _addresses_from(first, shape)

    def _moved_addresses(self, move: Move, operands: list[str]) -> Addresses:
        return move([self._addresses(name) for name in operands])

    def _first_address(self, source: str, size: int, *, is_map: bool) -> int:
        self._sources[source] = size
        if is_map:
            self._map_sources.add(source)
        return list(self._sources).index(source) << SOURCE_SHIFT

    @staticmethod
    def _numbers_in(addresses: Addresses) -> list[int]:
        return np.flatnonzero(np.bincount(addresses.ravel("K") >> SOURCE_SHIFT)).tolist()


def _addresses_from(first: int, shape: tuple[int, ...]) -> Addresses:
    return np.arange(first, first + prod(shape), dtype=np.int64).reshape(shape)
