"""The native engine as a runtime: a plan for each input shape, all in one arena."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.engine.extension import FP32, choose_instruction_set, int16_kernel, load_engine
from detection.engine.graph import (
    Convolution,
    Frontend,
    Graph,
    ImageConvolution,
    SparseConvolution,
    Step,
    Subgraph,
    Values,
)
from detection.engine.memory import new_arena, plan_memory
from detection.engine.packing import Packer
from detection.engine.plan import ExecutionPlan, arena_floats
from detection.engine.specializing import Shapes, fuse_strips, specialize
from detection.models.model import Form, Model, wanted_labels
from detection.processing.anchor_heads import YoloDecoder
from detection.processing.distance_heads import DistanceDecoder
from detection.processing.nms import Thresholds, least_logit
from detection.runtimes.protocol import WIDENED, Runtime, RuntimeInfo, RuntimeOptions, Span
from detection.structures import BatchShape, DistanceHead, Head, SparseMap
from detection.utils.arrays import Array, ArrayOrTensor
from detection.utils.errors import InputError
from detection.utils.machine import available_memory

_FASTER_IN_INT16, _MOST_OF_THE_WORK = ("avx512", "avx2"), 0.85
_SMALL_ARENA = 64 << 20  # floats, for which it is not worth asking the system
_MOST_PLANS, _MOST_HEAVY_PLANS = 64, 8  # a heavy subgraph has threads and weights in each plan


def start(model: Model, options: RuntimeOptions) -> Runtime:
    decoder = model.decoder(Thresholds())
    heads = decoder.heads if isinstance(decoder, YoloDecoder | DistanceDecoder) else ()
    labels = wanted_labels(model.settings, model.info) or ()
    if Form.NETWORK in model.forms:
        from detection.engine.from_torch import TorchFrontend

        return NativeRuntime(partial(TorchFrontend, model.network()), options, heads, labels)
    from detection.engine.from_onnx.frontend import OnnxFrontend

    frontend = partial(OnnxFrontend, model.graph("single"), options.threads)
    return NativeRuntime(frontend, options, heads, labels)


class NativeRuntime(Runtime):
    """Runs the operations that the engine has kernels for, and leaves the rest to fallbacks."""

    has_own_threads = survives_fork = True

    def __init__(
        self,
        frontend: Callable[[Packer], Frontend],
        options: RuntimeOptions,
        heads: Sequence[Head | DistanceHead] = (),
        labels: Sequence[int] = (),
    ) -> None:
        """`heads` and `labels` are as for `Packer`."""
        self._options = options
        self._instruction_set = choose_instruction_set(options.instruction_set)
        self._engine = load_engine(self._instruction_set)
        self._kernel = int16_kernel(self._instruction_set) if options.precision == "int16" else FP32
        self._frontend = frontend(Packer(self._engine, self._kernel, heads, labels))
        self._team = self._engine.Team(options.threads)
        self._plans: dict[BatchShape, ExecutionPlan] = {}
        self._arena = new_arena(0)
        self._graph: Graph | None = None  # the latest, before its convolutions are chained
        self._gains_from_int16 = False
        self._seconds = {False: 0.0, True: 0.0}  # by whether they were spent in the engine
        self._threshold = 0.0  # the latest
        self._levels = {False: 0, True: 0}  # of images since then, by whether they ran densely

    @property
    def info(self) -> RuntimeInfo:
        details, options = {"instruction_set": self._instruction_set}, self._options
        layers = list(_convolutions(self._graph).values()) if self._graph else []
        if self._graph and self._kernel != FP32:
            count = sum(layer.is_int16 for layer in layers)
            details["int16"] = f"{count} of {len(layers)} convolutions in int16 by {self._kernel}"
        if options.precision == "half":
            details["precision"] = WIDENED
        if levels := sum(self._levels.values()):
            details["sparse"] = (
                f"sparse head at threshold {self._threshold:g} "
                f"({100 * self._levels[False] / levels:.0f} % of its maps)"
            )
        if self._graph and self._frontend.is_of_file:
            others = sum("Conv" in kind for x in _subgraphs(self._graph) for kind in x.operators)
            details["convolutions"] = f"{len(layers)} of {len(layers) + others} convolutions native"
            if total := sum(self._seconds.values()):
                details["native_time"] = (
                    f"{100 * self._seconds[True] / total:.0f} % of the time native"
                )
        return RuntimeInfo("native", options.precision, "cpu", options.threads, details)

    def prepare(self, shape: BatchShape) -> None:
        if shape in self._plans:
            return
        self._graph, shapes = specialize(self._frontend.graph(shape))
        self._gains_from_int16 = _is_mostly_wide(self._graph, shapes)
        graph, shapes = fuse_strips(self._graph, shapes, self._options.threads)
        layout = plan_memory(graph, shapes)
        if (floats := arena_floats(graph, layout)) > len(self._arena):
            self._plans.clear()  # they hold on to the old memory
            self._arena = new_arena(0)
            self._arena = _arena_of(floats)
        is_heavy = any(subgraph.threads > 1 for subgraph in _subgraphs(graph))
        while len(self._plans) >= (_MOST_HEAVY_PLANS if is_heavy else _MOST_PLANS):
            del self._plans[next(iter(self._plans))]
        self._plans[shape] = ExecutionPlan(
            graph, layout, self._arena, self._engine, self._options.threads
        )

    def __call__(self, images: Array) -> list[ArrayOrTensor]:
        return self._outputs(images, -math.inf)

    def above(self, images: Array, threshold: float) -> list[Any]:
        if threshold != self._threshold:
            self._threshold, self._levels = threshold, {False: 0, True: 0}
        outputs: list[Any] = self._outputs(images, least_logit(threshold))
        for place, selection in self._plans[images.shape].selections.items() if threshold else ():
            cells = [selection.cells(image) for image in range(len(images))]
            outputs[place] = SparseMap(outputs[place], cells)
            for image in range(len(images)):
                self._levels[selection.is_dense(image)] += 1
        return outputs

    def layer_outputs(self, images: Array) -> dict[str, ArrayOrTensor]:
        graph, layers = self._frontend.layers(images.shape)
        values, _ = self._run(self._profiling_plan(graph), images, -math.inf)
        return {name: values[value] for name, value in layers.items()}

    def profile(self, images: Array, runs: int) -> list[list[Span]]:
        plan = self._profiling_plan(self._frontend.graph(images.shape))
        floor = least_logit(self._threshold)
        times = [self._run(plan, images, floor)[1] for _ in range(runs + 1)]
        sparse = {x.label for x in plan.graph.steps if isinstance(x.operation, SparseConvolution)}
        marks = [label in sparse for label in plan.labels]
        return [list(map(Span, plan.labels, seconds, marks)) for seconds in times[1:]]

    def time_tasks(self, images: Array) -> list[list[float]]:
        """Runs a batch on one thread, and returns the seconds of each task, phase by phase."""
        self.prepare(images.shape)
        phases: list[list[float]] = []
        plan, floor = self._plans[images.shape], least_logit(self._threshold)
        with self._frontend.running(images.shape):
            inputs = self._frontend.feed(images)
            plan.run(inputs, lambda part: phases.extend(self._team.time_tasks(part)), floor)
        return phases

    def speed_hint(self) -> str | None:
        """Suggests int16 where it multiplies faster, and most of the work is in wide layers."""
        is_faster = self._gains_from_int16 and self._instruction_set in _FASTER_IN_INT16
        if is_faster and "precision" in self._options.automatic:
            return "On this processor, --precision int16 is faster. It needs no calibration."
        return None

    def _outputs(self, images: Array, floor: float) -> list[ArrayOrTensor]:
        self.prepare(images.shape)
        plan = self._plans[images.shape]
        try:
            values, seconds = self._run(plan, images, floor)
        except InputError:  # a wrong shape may show only now; a faulty model fails again
            if not self._frontend.give_up(images.shape):
                raise
            del self._plans[images.shape]
            return self._outputs(images, floor)
        for part, spent in zip(plan.parts, seconds, strict=True):
            self._seconds[not isinstance(part, Step)] += spent
        return [values[name] for name in plan.graph.outputs]

    def _run(self, plan: ExecutionPlan, images: Array, floor: float) -> tuple[Values, list[float]]:
        with self._frontend.running(images.shape):
            return plan.run(self._frontend.feed(images), self._team.run, floor)

    def _profiling_plan(self, graph: Graph) -> ExecutionPlan:
        """Makes a plan with memory of its own, and a program for each step."""
        graph, shapes = specialize(graph)
        layout = plan_memory(graph, shapes)
        arena = _arena_of(arena_floats(graph, layout))
        return ExecutionPlan(
            graph, layout, arena, self._engine, self._options.threads, step_by_step=True
        )


def _subgraphs(graph: Graph) -> list[Subgraph]:
    return [step.operation for step in graph.steps if isinstance(step.operation, Subgraph)]


def _arena_of(floats: int) -> NDArray[np.float32]:
    """Allocates an arena, or raises InputError if there is too little memory.

    The system would grant the allocation, and then kill the process when it is used.
    """
    if floats > _SMALL_ARENA and 4 * floats > (room := available_memory()):
        raise InputError(
            f"This network's activations need {floats / 2**28:,.1f} GB of memory, and "
            f"{room / 2**30:,.1f} GB is available. Use a smaller model, --image-size or "
            "--batch-size."
        )
    return new_arena(floats)


def _convolutions(graph: Graph) -> dict[str, Any]:
    """Returns the layers of the model's convolutions, by the name of the value that each gives."""
    layers = {}
    for step in graph.steps:
        match step.operation:
            case (
                Convolution(layer, is_added=False)
                | ImageConvolution(layer)
                | SparseConvolution(_, Convolution(layer))
            ):
                layers[step.output] = layer
    return layers


def _is_mostly_wide(graph: Graph, shapes: Shapes) -> bool:
    work = [
        (layer, layer.weight_count * shapes[name].height * shapes[name].width)
        for name, layer in _convolutions(graph).items()
    ]
    in_wide_layers = sum(count for layer, count in work if layer.gains_from_int16)
    return bool(work) and in_wide_layers >= _MOST_OF_THE_WORK * sum(count for _, count in work)
