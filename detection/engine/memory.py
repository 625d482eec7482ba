"""Where each value lives in one block of memory that every run reuses."""

from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from detection.engine import graph as ops
from detection.engine.specializing import Shapes

_LINE = 16  # floats in a cache line


@dataclass(frozen=True)
class MemoryLayout:
    """A value is some channels of a buffer, and a buffer is named after the value that fills it.

    So a slice costs nothing, and the parts of a concatenation are written straight into it.
    """

    shapes: Shapes
    homes: dict[str, tuple[str, int]]  # from a value to its buffer and its first channel there
    offsets: dict[str, int]  # of each buffer, in floats
    floats: int

    def view(self, name: str, arena: NDArray[np.float32]) -> NDArray[np.float32]:
        """(batch, height, width, channels)"""
        buffer, first = self.homes[name]
        shape, offset = self.shapes[buffer], self.offsets[buffer]
        whole = arena[offset : offset + prod(shape)].reshape(shape)
        return whole[..., first : first + self.shapes[name].channels]


def plan_memory(graph: ops.Graph, shapes: Shapes) -> MemoryLayout:
    homes = _homes(graph, shapes)
    lifetimes: dict[str, range] = {}
    uses = [(graph.input,), *((*step.inputs, step.output) for step in graph.steps), graph.outputs]
    for time, names in enumerate(uses):
        for buffer in (homes[name][0] for name in names if name in homes):
            lifetimes[buffer] = range(lifetimes.get(buffer, [time])[0], time + 1)

    # Largest first, each at the lowest offset that is free for as long as it lives.
    sizes = {buffer: -(-prod(shapes[buffer]) // _LINE) * _LINE for buffer in lifetimes}
    offsets: dict[str, int] = {}
    for buffer in sorted(sizes, key=lambda name: -sizes[name]):
        lifetime, offset = lifetimes[buffer], 0
        for other in sorted(offsets, key=offsets.__getitem__):
            if lifetimes[other].start < lifetime.stop and lifetime.start < lifetimes[other].stop:
                if offset + sizes[buffer] <= offsets[other]:
                    break
                offset = max(offset, offsets[other] + sizes[other])
        offsets[buffer] = offset
    floats = max((offsets[name] + sizes[name] for name in sizes), default=0)
    return MemoryLayout(shapes, homes, offsets, floats)


def new_arena(floats: int) -> NDArray[np.float32]:
    """Aligned to a cache line. NumPy asks for huge pages, which torch does not."""
    memory = np.empty(floats + _LINE, np.float32)
    start = -(memory.ctypes.data // 4) % _LINE
    return memory[start : start + floats]


def _homes(graph: ops.Graph, shapes: Shapes) -> dict[str, tuple[str, int]]:
    within: dict[str, tuple[str, int]] = {}
    gathers = (step for step in graph.steps if isinstance(step.operation, ops.Gather))
    dense = {graph.input, *(name for step in gathers for name in (*step.inputs, step.output))}
    for step in graph.steps:
        if isinstance(step.operation, ops.ChannelSlice):
            (source,) = step.inputs
            within[step.output] = source, range(shapes[source].channels)[step.operation.channels][0]
        elif isinstance(step.operation, ops.Concatenate):
            first = 0
            for part in step.inputs:
                # A part that already lies within something is copied instead.
                if part not in within and part not in dense:
                    within[part] = step.output, first
                first += shapes[part].channels

    def home(name: str) -> tuple[str, int]:
        first = 0
        while name in within:
            name, further = within[name]
            first += further
        return name, first

    return {name: home(name) for name in shapes}
