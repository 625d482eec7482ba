"""A graph as programs of the engine, between the steps that a library has to run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.runtimes.native import operations as ops
from detection.runtimes.native.memory import Layout


class Stretches:
    """What every plan consists of.

    Attributes:
        stretches: Programs, and steps for torch or ONNX Runtime, in order.
        labels: Of each stretch's first step.
    """

    def __init__(
        self, layout: Layout, arena: NDArray[np.float32], engine: Any, threads: int
    ) -> None:
        self._engine, self._layout, self._threads = engine, layout, threads
        self._views = {name: layout.view(name, arena) for name in layout.shapes}
        self._sources: dict[str, Any] = {}  # of gathers, by the names of their arrays
        self.stretches: list[Any] = []
        self.labels: list[str] = []

    def _new_program(self, label: str) -> Any:
        self.stretches.append(self._engine.Program(self._threads))
        self.labels.append(label)
        return self.stretches[-1]

    def _add_steps(self, graph: ops.Graph, *, step_by_step: bool) -> None:
        for step in graph.steps:
            if isinstance(step.operation, ops.Subgraph | None):
                self.stretches.append(step)
                self.labels.append(step.label)
                continue
            if step_by_step or not self.stretches or isinstance(self.stretches[-1], ops.Step):
                self._new_program(step.label)
            if isinstance(step.operation, ops.Gather):
                self._add_gather(step, step.operation, self.stretches[-1])
            else:
                self._add(step, self.stretches[-1])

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
            case ops.Convolution(layer):
                program.add_layer(layer, source, output, *more)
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
