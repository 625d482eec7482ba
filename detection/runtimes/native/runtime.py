"""The native engine as a runtime for a torch network."""

import time
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from detection.forking import is_inherited
from detection.runtimes.native.engine import FP32, torch_thread_pool
from detection.runtimes.native.lowering import lower
from detection.runtimes.native.memory import Layout, plan_memory
from detection.runtimes.native.operations import Graph, Shape
from detection.runtimes.native.plan import Plan
from detection.runtimes.native.planning import PlanningRuntime, arena_for
from detection.runtimes.native.specializing import Shapes, specialize
from detection.runtimes.protocol import BatchShape, RuntimeInfo, Span, also_for_arrays


class NativeRuntime(PlanningRuntime[Plan]):
    """Runs what it has kernels for, and leaves the rest to torch."""

    def __init__(
        self,
        network: nn.Module,
        instruction_set: str = "auto",
        precision: str = "single",
        threads: int | None = None,
    ) -> None:
        """Takes the network over, unless it raises EngineUnavailableError."""
        super().__init__(instruction_set, precision, threads or torch.get_num_threads())
        self._graph = lower(network, self._engine, self._kernel)
        self._on_torchs_threads = self._engine.Team(self._threads, torch_thread_pool())
        self._images = np.empty(0, np.uint8)

    @property
    def info(self) -> RuntimeInfo:
        precision = "single" if self._kernel == FP32 else "int16"
        return RuntimeInfo("native", precision, "cpu", self._threads, self._details(self._graph))

    @torch.inference_mode()
    def prepare(self, shape: BatchShape) -> None:
        self._plan_for(shape)

    @also_for_arrays
    @torch.inference_mode()
    def __call__(self, images: Tensor) -> list[Tensor]:
        return self._plan_for(tuple(images.shape)).run(images, self._team)

    @torch.inference_mode()
    def layer_outputs(self, images: Tensor) -> dict[str, Tensor]:
        computed = {step.output for step in self._graph.steps}
        layers = {name: value for name, value in self._graph.layers.items() if value in computed}
        plan = self._lone_plan(replace(self._graph, outputs=tuple(layers.values())), images)
        return dict(zip(layers, plan.run(images, self._team), strict=True))

    @torch.inference_mode()
    def profile(self, images: Tensor, runs: int) -> list[list[Span]]:
        plan, profiles = self._lone_plan(self._graph, images), []
        for _ in range(runs + 1):
            starts: list[float] = []
            plan.run(images, self._team, starts)
            profiles.append(
                list(map(Span, plan.labels, np.diff([*starts, time.perf_counter()]).tolist()))
            )
        return profiles[1:]

    @property
    def _team(self) -> Any:
        # OpenMP's threads do not exist in a forked child, and waiting for them never ends.
        return self._on_own_threads if is_inherited("torch") else self._on_torchs_threads

    def _lone_plan(self, graph: Graph, images: Tensor) -> Plan:
        """With memory of its own, and a program for each step."""
        graph, shapes = specialize(graph, Shape(*images.shape))
        layout, input_buffer = plan_memory(graph, shapes), np.empty(images.shape, np.uint8)
        return Plan(
            graph,
            layout,
            arena_for(layout),
            input_buffer,
            self._engine,
            self._threads,
            step_by_step=True,
        )

    def _specialized(self, shape: BatchShape) -> tuple[Graph, Shapes]:
        return specialize(self._graph, Shape(*shape))

    def _new_plan(
        self, shape: BatchShape, graph: Graph, layout: Layout, arena: NDArray[np.float32]
    ) -> Plan:
        if prod(shape) > len(self._images):
            self._plans.clear()  # they hold on to the old memory
            self._images = np.empty(prod(shape), np.uint8)
        images = self._images[: prod(shape)].reshape(shape)
        return Plan(graph, layout, arena, images, self._engine, self._threads)
