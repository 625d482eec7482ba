"""The native engine as a runtime for an ONNX file. It does not need torch."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from detection.arrays import ArrayOrTensor, as_array, in_kind_of
from detection.errors import InputError, notify
from detection.export.names import LAYER_PREFIX
from detection.graphs.inspection import Port
from detection.graphs.rewriting import widened
from detection.runtimes.graph_source import WIDENED, GraphSource
from detection.runtimes.native import operations as ops
from detection.runtimes.native.file_plan import FilePlan
from detection.runtimes.native.from_onnx.folding import Folded
from detection.runtimes.native.from_onnx.partitioning import partition, undivided
from detection.runtimes.native.from_onnx.shape_check import has_true_shapes
from detection.runtimes.native.from_onnx.translation import ARRAY
from detection.runtimes.native.memory import Layout, plan_memory
from detection.runtimes.native.packing import Packed, pack
from detection.runtimes.native.planning import PlanningRuntime, arena_for, convolutions
from detection.runtimes.native.specializing import Shapes, specialize
from detection.runtimes.protocol import BatchShape, RuntimeInfo, RuntimeOptions, Span

_NAME = "The native engine"
_MOST_HEAVY_PLANS = 8  # a heavy subgraph has threads and weights of its own in each plan


class NativeFileRuntime(PlanningRuntime[FilePlan]):
    """Runs what it has kernels for, and leaves the rest to subgraphs in ONNX Runtime.

    At an input shape for which ONNX infers wrong shapes, ONNX Runtime gets the whole model.
    """

    has_own_threads = True

    def __init__(self, source: GraphSource, options: RuntimeOptions) -> None:
        super().__init__(options.instruction_set, options.precision, options.threads)
        self._source, self._precision = source, options.precision
        self._model = self._in_fp32(source.runnable())
        self._outputs = source.outputs or [value.name for value in self._model.graph.output]
        self._packed: Packed = {}
        self._unplannable: set[BatchShape] = set()
        self._undivided: ops.Step | None = None  # shared by all those shapes
        self._graph: ops.Graph | None = None  # the latest
        self._seconds = {False: 0.0, True: 0.0}  # by whether they were spent in the engine

    @property
    def info(self) -> RuntimeInfo:
        details = self._details(self._graph)
        if self._precision == "half":
            details["precision"] = WIDENED
        if self._graph:
            native = len(convolutions(self._graph))
            delegated = sum("Conv" in kind for x in _subgraphs(self._graph) for kind in x.operators)
            details["convolutions"] = f"{native} of {native + delegated} convolutions native"
        if total := sum(self._seconds.values()):
            details["native_time"] = f"{100 * self._seconds[True] / total:.0f} % of the time native"
        return RuntimeInfo("native", self._precision, "cpu", self._threads, details)

    def __call__(self, images: ArrayOrTensor) -> list[ArrayOrTensor]:
        plan = self._plan_for(shape := tuple(images.shape))
        try:
            arrays, seconds = self._run(plan, images)
        except InputError:  # a wrong shape may show only now; a faulty model fails again
            if shape in self._unplannable:
                raise
            self._unplannable.add(shape)
            del self._plans[shape]
            return self(images)
        if shape in self._unplannable:
            notify(
                "ONNX infers wrong shapes for this model, so the native engine leaves all of it to "
                "ONNX Runtime, in FP32."
            )
        for stretch, spent in zip(plan.stretches, seconds, strict=True):
            self._seconds[not isinstance(stretch, ops.Step)] += spent
        return in_kind_of(images, [arrays[ARRAY + name] for name in self._outputs])

    def layer_outputs(self, images: ArrayOrTensor) -> dict[str, ArrayOrTensor]:
        model = self._in_fp32(self._source.runnable(with_layers=True))
        arrays, _ = self._run(self._lone_plan(model, tuple(images.shape)), images)
        names = [x.name for x in model.graph.output if x.name.startswith(LAYER_PREFIX)]
        values = in_kind_of(images, [arrays[ARRAY + name] for name in names])
        return {name.removeprefix(LAYER_PREFIX): x for name, x in zip(names, values, strict=True)}

    def profile(self, images: ArrayOrTensor, runs: int) -> list[list[Span]]:
        plan = self._lone_plan(self._model, tuple(images.shape))
        times = [self._run(plan, images)[1] for _ in range(runs + 1)]
        return [list(map(Span, plan.labels, seconds)) for seconds in times[1:]]

    def _run(
        self, plan: FilePlan, images: ArrayOrTensor
    ) -> tuple[dict[str, NDArray[Any]], list[float]]:
        inputs = {
            ARRAY + name: array.astype(np.float32) if array.dtype == np.float16 else array
            for name, array in self._source.feed(as_array(images)).items()
        }
        with self._source.explaining(_NAME, tuple(images.shape)):
            return plan.run(inputs, self._on_own_threads)

    def _in_fp32(self, model: onnx.ModelProto) -> onnx.ModelProto:
        takes_half = any(Port.of(value).dtype == "float16" for value in model.graph.input)
        return widened(model) if takes_half or self._source.precision == "half" else model

    def _specialized(self, shape: BatchShape) -> tuple[ops.Graph, Shapes]:
        self._graph, shapes = self._graph_of(self._model, shape, self._packed)
        if any(subgraph.run.threads > 1 for subgraph in _subgraphs(self._graph)):
            self._most_plans = _MOST_HEAVY_PLANS
        return self._graph, shapes

    def _graph_of(
        self, model: onnx.ModelProto, shape: BatchShape, packed: Packed
    ) -> tuple[ops.Graph, Shapes]:
        if (steps := self._partition(model, shape)) is None:
            self._unplannable.add(shape)
            steps = [self._whole(model)]
        outputs = tuple(ARRAY + value.name for value in model.graph.output)
        in_order = pack(steps, outputs, self._engine, self._kernel, packed)
        return specialize(ops.Graph(ARRAY + model.graph.input[0].name, in_order, outputs, {}), None)

    def _partition(self, model: onnx.ModelProto, shape: BatchShape) -> list[ops.Step] | None:
        """Returns None if the inferred shapes are wrong, or do not fit together."""
        if shape not in self._unplannable:
            with suppress(InputError), self._source.explaining(_NAME):
                folded = Folded(model, self._source.input_shapes(shape))
                if has_true_shapes(folded):
                    return partition(folded, self._threads)
        return None

    def _whole(self, model: onnx.ModelProto) -> ops.Step:
        with self._source.explaining(_NAME):
            if model is not self._model:
                return undivided(model, self._threads)
            self._undivided = self._undivided or undivided(model, self._threads)
        return self._undivided

    def _new_plan(
        self, shape: BatchShape, graph: ops.Graph, layout: Layout, arena: NDArray[np.float32]
    ) -> FilePlan:
        return FilePlan(graph, layout, arena, self._engine, self._threads)

    def _lone_plan(self, model: onnx.ModelProto, shape: BatchShape) -> FilePlan:
        """Makes a plan for profiling: it has separate memory, and one program for each step."""
        graph, shapes = self._graph_of(model, shape, dict(self._packed))
        layout = plan_memory(graph, shapes)
        return FilePlan(
            graph, layout, arena_for(layout), self._engine, self._threads, step_by_step=True
        )


def _subgraphs(graph: ops.Graph) -> list[ops.Subgraph]:
    return [step.operation for step in graph.steps if isinstance(step.operation, ops.Subgraph)]
