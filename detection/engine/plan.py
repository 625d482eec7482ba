"""Execution plans: a graph made ready to run on one input shape."""

import time
from collections.abc import Callable
from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.engine import graph as ops
from detection.engine.memory import MemoryLayout


class ExecutionPlan:
    """Native programs and fallback steps for one input shape.

    Attributes:
        parts: The programs and the fallback steps, in order.
        labels: That of each part's first step.
        selections: Those of a head's cells, by the place of the output that each goes with.
    """

    def __init__(
        self,
        graph: ops.Graph,
        layout: MemoryLayout,
        arena: NDArray[np.float32],
        engine: Any,
        threads: int,
        *,
        step_by_step: bool = False,
    ) -> None:
        """The arena holds `arena_floats`, and may be shared with other plans.

        With `step_by_step`, each step is a program of its own, so that it can be timed.
        """
        self.graph, self._layout, self._engine, self._threads = graph, layout, engine, threads
        self._views = {name: layout.view(name, arena) for name in layout.shapes}
        self._sources: dict[str, Any] = {}  # of gathers, by the names of their arrays
        self._images: NDArray[np.uint8] | None = None
        self.parts: list[Any] = []
        self.labels: list[str] = []
        self.selections: dict[int, Any] = {}
        if graph.images:
            shape, how = graph.images.shape, graph.images.normalisation
            self._images = arena[layout.floats :].view(np.uint8)[: prod(shape)].reshape(shape)
            if graph.input in self._views:
                self._new_program("input").add_image_input(
                    self._images,
                    ops.normalisation_for_engine(how, engine, shape.channels),
                    self._views[graph.input],
                )
        self._values = {name: view.transpose(0, 3, 1, 2) for name, view in self._views.items()}
        for step in graph.steps:
            if step.falls_back:
                self.parts.append(step)
                self.labels.append(step.label)
                continue
            if step_by_step or not self.parts or isinstance(self.parts[-1], ops.Step):
                self._new_program(step.label)
            if isinstance(step.operation, ops.Gather):
                self._add_gather(step, step.operation, self.parts[-1])
                self._values[step.output] = self._views[step.output].reshape(step.operation.shape)
            elif isinstance(select := step.operation, ops.Select):
                selection = engine.Selection(self._views[step.inputs[0]], select.reach)
                self.selections[select.output] = selection
                self.parts[-1].add_selection(selection)
            elif isinstance(step.operation, ops.ImageConvolution):
                output = self._views[step.output]
                self.parts[-1].add_image_convolution(step.operation.layer, self._images, output)
            else:
                self._add(step, self.parts[-1])

    def run(
        self, inputs: ops.Values, execute: Callable[[Any], object], floor: float = -inf
    ) -> tuple[ops.Values, list[float]]:
        """Returns the values by name, and the seconds that each part took.

        Args:
            execute: Runs a program.
            floor: A head's boxes are computed only at cells with a logit above this.
        """
        values, seconds, start = dict(self._values), [], time.perf_counter()
        for selection in self.selections.values():
            selection.floor = floor
        others = dict(inputs)
        if self._images is not None:
            np.copyto(self._images, others.pop(self.graph.input), casting="no")
        self._receive(others, values)
        for part in self.parts:
            if isinstance(part, ops.Step):
                assert part.fallback is not None
                self._receive(part.fallback(values), values)
            else:
                execute(part)
            seconds.append((end := time.perf_counter()) - start)
            start = end
        return values, seconds

    def _receive(self, new: ops.Values, values: dict[str, Any]) -> None:
        """Copies maps into the arena. Other arrays are read where they are."""
        for name, value in new.items():
            if name in self._views:
                np.copyto(values[name], value)
                continue
            if name in self._sources:
                self._sources[name].point_at(np.ascontiguousarray(value))
            values[name] = value

    def _new_program(self, label: str) -> Any:
        self.parts.append(self._engine.Program(self._threads))
        self.labels.append(label)
        return self.parts[-1]

    def _add_gather(self, step: ops.Step, gather: ops.Gather, program: Any) -> None:
        for name, size in zip(step.inputs, gather.sizes, strict=True):
            source = self._sources.setdefault(name, self._engine.Source(size))
            if name in self._views:
                source.point_at(self._views[name])
        sources = [self._sources[name] for name in step.inputs]
        program.add_gather(sources, gather.runs, self._views[step.output])

    def _add(self, step: ops.Step, program: Any) -> None:
        source, *more = (self._views[name] for name in step.inputs)
        output = self._views[step.output]
        match step.operation:
            case ops.Convolution(layer, adds_coarse=True):
                program.add_layer(layer, source, output, coarse=more[0])
            case ops.Convolution(layer):
                program.add_layer(layer, source, output, *more)
            case ops.SparseConvolution(layer, dense, near):
                selection = self.selections[near.output]
                program.add_sparse(layer, dense.layer, source, output, selection, near.reach)
            case ops.Attention(scale):
                program.add_attention(source, *more, output, scale)
            case ops.Strips(chain):
                shape, sizes = self._layout.shapes[step.inputs[0]], []
                for convolution in chain:
                    shape = convolution.window.output(shape, convolution.channels)
                    sizes.append((shape.height, shape.width))
                program.add_strips([link.layer for link in chain], sizes, source, output, *more)
            case ops.Pointwise(stages):
                channels = output.shape[3]
                compiled = [stage.for_engine(self._engine, channels) for stage in stages]
                program.add_layer(self._engine.Pointwise(compiled, channels), source, output, *more)
            case ops.MaxPool(window):
                program.add_max_pool(source, output, window.size, window.stride, window.before)
            case ops.Softmax():
                program.add_softmax(source, output)
            case ops.Upsample():
                program.add_upsample(source, output)
            case ops.Concatenate():
                buffer, start = self._layout.homes[step.output]
                first = 0
                for name, part in zip(step.inputs, (source, *more), strict=True):
                    if self._layout.homes[name] != (buffer, start + first):
                        program.add_upsample(part, output[..., first : first + part.shape[3]])
                    first += part.shape[3]


def arena_floats(graph: ops.Graph, layout: MemoryLayout) -> int:
    """Returns the size of a plan's arena: its maps, and after them any input bytes."""
    return layout.floats + (prod(graph.images.shape) // 4 + 1 if graph.images else 0)
