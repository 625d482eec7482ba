"""An ONNX model made ready to run on one input shape: engine programs, with subgraphs between."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.runtimes.native import operations as ops
from detection.runtimes.native.memory import Layout
from detection.runtimes.native.stretches import Stretches


class FilePlan(Stretches):
    """Arrays from outside the arena are read where they are."""

    def __init__(
        self,
        graph: ops.Graph,
        layout: Layout,
        arena: NDArray[np.float32],
        engine: Any,
        threads: int,
        *,
        step_by_step: bool = False,
    ) -> None:
        super().__init__(layout, arena, engine, threads)
        self._add_steps(graph, step_by_step=step_by_step)
        self._arrays = {
            step.output: self._views[step.output].reshape(step.operation.shape)
            for step in graph.steps
            if isinstance(step.operation, ops.Gather)
        }

    def run(
        self, inputs: Mapping[str, NDArray[Any]], team: Any
    ) -> tuple[dict[str, NDArray[Any]], list[float]]:
        """Returns the arrays by name, and the seconds that each stretch took."""
        arrays, seconds, start = dict(self._arrays), [], time.perf_counter()
        self._receive(inputs, arrays)
        for stretch in self.stretches:
            if isinstance(stretch, ops.Step):
                subgraph: Any = stretch.operation
                outputs = subgraph.run([arrays[name] for name in stretch.inputs])
                self._receive(dict(zip(subgraph.outputs, outputs, strict=True)), arrays)
            else:
                team.run(stretch)
            seconds.append((end := time.perf_counter()) - start)
            start = end
        return arrays, seconds

    def _receive(self, new: Mapping[str, NDArray[Any]], arrays: dict[str, NDArray[Any]]) -> None:
        arrays |= new
        for name in new.keys() & self._sources.keys():
            self._sources[name].point_at(np.ascontiguousarray(new[name]))
