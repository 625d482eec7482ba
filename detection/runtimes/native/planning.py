"""What the native engine does for any model: a plan for each input shape, in one arena."""

from abc import abstractmethod
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from detection.errors import InputError
from detection.machine import available_memory
from detection.runtimes.native.engine import FP32, choose_instruction_set, int16_kernel, load_engine
from detection.runtimes.native.memory import Layout, new_arena, plan_memory
from detection.runtimes.native.operations import Convolution, Graph
from detection.runtimes.native.specializing import Shapes
from detection.runtimes.native.stretches import Stretches
from detection.runtimes.native.strips import fuse_strips
from detection.runtimes.protocol import BatchShape, Runtime

_FASTER_IN_INT16, _MOST_OF_THE_WORK = ("avx512", "avx2"), 0.85
_SMALL_ARENA = 64 << 20  # floats, for which it is not worth asking the system
_Plan = TypeVar("_Plan", bound=Stretches)


class PlanningRuntime(Runtime, Generic[_Plan]):
    """The base of the native runtimes, which makes one execution plan for each input shape.

    Weights are packed once, and all plans share one memory arena.
    """

    survives_fork = True
    suggests_int16 = False  # set where the precision was left to `auto`
    _most_plans = 64

    def __init__(self, instruction_set: str, precision: str, threads: int) -> None:
        self._instruction_set = choose_instruction_set(instruction_set)
        self._engine = load_engine(self._instruction_set)
        self._kernel = int16_kernel(self._instruction_set) if precision == "int16" else FP32
        self._threads = threads
        self._on_own_threads = self._engine.Team(threads)
        self._plans: dict[BatchShape, _Plan] = {}
        self._arena = new_arena(0)
        self._gains_from_int16 = False

    @abstractmethod
    def _specialized(self, shape: BatchShape) -> tuple[Graph, Shapes]:
        """The model's graph for batches of this shape."""

    @abstractmethod
    def _new_plan(
        self, shape: BatchShape, graph: Graph, layout: Layout, arena: NDArray[np.float32]
    ) -> _Plan: ...

    def prepare(self, shape: BatchShape) -> None:
        self._plan_for(shape)

    def speed_hint(self) -> str | None:
        """Suggests int16 where it multiplies faster, and most of the work is in wide layers."""
        is_faster = self._gains_from_int16 and self._instruction_set in _FASTER_IN_INT16
        if self.suggests_int16 and is_faster:
            return "On this processor, --precision int16 is faster. It needs no calibration."
        return None

    def _details(self, graph: Graph | None) -> dict[str, str]:
        details = {"instruction_set": self._instruction_set}
        if graph and self._kernel != FP32:
            layers = [convolution.layer for convolution in convolutions(graph).values()]
            count = sum(layer.is_int16 for layer in layers)
            details["int16"] = f"{count} of {len(layers)} convolutions in int16 by {self._kernel}"
        return details

    def _plan_for(self, shape: BatchShape) -> _Plan:
        if shape not in self._plans:
            graph, shapes = self._specialized(shape)
            self._gains_from_int16 = _is_mostly_wide(graph, shapes)
            graph, shapes = fuse_strips(graph, shapes, self._threads)
            layout = plan_memory(graph, shapes)
            if layout.floats > len(self._arena):
                self._plans.clear()  # they hold on to the old memory
                self._arena = new_arena(0)
                self._arena = arena_for(layout)
            while len(self._plans) >= self._most_plans:
                del self._plans[next(iter(self._plans))]
            self._plans[shape] = self._new_plan(shape, graph, layout, self._arena)
        return self._plans[shape]


def arena_for(layout: Layout) -> NDArray[np.float32]:
    """Allocates the arena for a layout, or raises InputError if there is too little memory.

    The system would grant the allocation, and then kill the process when it is used.
    """
    if layout.floats > _SMALL_ARENA and 4 * layout.floats > (room := available_memory()):
        raise InputError(
            f"This network's activations need {layout.floats / 2**28:,.1f} GB of memory, and "
            f"{room / 2**30:,.1f} GB is available. Use a smaller model, --image-size or "
            "--batch-size."
        )
    return new_arena(layout.floats)


def convolutions(graph: Graph) -> dict[str, Convolution]:
    """Returns the graph's convolutions, keyed by the name of the value that each computes."""
    return {
        step.output: step.operation
        for step in graph.steps
        if isinstance(step.operation, Convolution) and not step.operation.is_pooling
    }


def _is_mostly_wide(graph: Graph, shapes: Shapes) -> bool:
    work: list[tuple[Any, int]] = [
        (conv.layer, conv.layer.weight_count * shapes[name].height * shapes[name].width)
        for name, conv in convolutions(graph).items()
    ]
    in_wide_layers = sum(count for layer, count in work if layer.gains_from_int16)
    return bool(work) and in_wide_layers >= _MOST_OF_THE_WORK * sum(count for _, count in work)
