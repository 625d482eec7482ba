"""The native engine as a runtime."""

import os
import time
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detection.runtimes.native.engine import (
    FP32,
    choose_instruction_set,
    int16_kernel,
    load_engine,
    torch_thread_pool,
)
from detection.runtimes.native.lowering import lower
from detection.runtimes.native.memory import new_arena, plan_memory
from detection.runtimes.native.operations import Convolution, Graph, Shape
from detection.runtimes.native.plan import Plan
from detection.runtimes.native.specializing import specialize
from detection.runtimes.native.strips import fuse_strips
from detection.runtimes.protocol import BatchShape, Runtime, RuntimeInfo, Span

_MOST_PLANS = 64
_FIRST_PROCESS = os.getpid()
_FASTER_IN_INT16, _MOST_OF_THE_WORK = ("avx512", "avx2"), 0.85


def _convolutions(graph: Graph) -> dict[str, Convolution]:
    """By the name of the value that each computes."""
    return {x.output: x.operation for x in graph.steps if isinstance(x.operation, Convolution)}


class NativeRuntime(Runtime):
    """Weights are packed once. Each input shape gets a plan, and all plans share one arena."""

    survives_fork = True
    suggests_int16 = False  # set where the precision was left to `auto`

    def __init__(
        self, network: nn.Module, instruction_set: str = "auto", precision: str = "single"
    ) -> None:
        """Takes the network over, unless it raises EngineUnavailableError."""
        self._instruction_set = choose_instruction_set(instruction_set)
        self._engine = load_engine(self._instruction_set)
        self._kernel = int16_kernel(self._instruction_set) if precision == "int16" else FP32
        self._graph = lower(network, self._engine, self._kernel)
        self._threads = torch.get_num_threads()
        self._on_torchs_threads = self._engine.Team(self._threads, torch_thread_pool())
        self._on_own_threads = self._engine.Team(self._threads)
        self._plans: dict[Shape, Plan] = {}
        self._arena = new_arena(0)
        self._images = np.empty(0, np.uint8)

    @property
    def info(self) -> RuntimeInfo:
        details = {"instruction_set": self._instruction_set}
        if self._kernel == FP32:
            return RuntimeInfo("native", "single", "cpu", self._threads, details)
        layers = [conv.layer for conv in _convolutions(self._graph).values()]
        count = sum(layer.is_int16 for layer in layers)
        details["int16"] = f"{count} of {len(layers)} convolutions in int16 by {self._kernel}"
        return RuntimeInfo("native", "int16", "cpu", self._threads, details)

    def speed_hint(self) -> str | None:
        """Suggests int16 where it multiplies faster, and most of the work is in wide layers."""
        if not (self.suggests_int16 and self._plans and self._instruction_set in _FASTER_IN_INT16):
            return None
        graph, shapes = specialize(self._graph, next(iter(self._plans)))
        work = {
            conv.layer: conv.layer.weight_count * shapes[name].height * shapes[name].width
            for name, conv in _convolutions(graph).items()
        }
        in_wide_layers = sum(count for layer, count in work.items() if layer.gains_from_int16)
        if in_wide_layers < _MOST_OF_THE_WORK * sum(work.values()) or not work:
            return None
        return "On this processor, --precision int16 is faster. It needs no calibration."

    def prepare(self, shape: BatchShape) -> None:
        self._plan_for(Shape(*shape))

    @torch.inference_mode()
    def __call__(self, images: Tensor) -> list[Tensor]:
        return self._plan_for(Shape(*images.shape)).run(images, self._team)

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
        return self._on_torchs_threads if os.getpid() == _FIRST_PROCESS else self._on_own_threads

    def _lone_plan(self, graph: Graph, images: Tensor) -> Plan:
        """With memory of its own, and a program for each step."""
        graph, shapes = specialize(graph, Shape(*images.shape))
        layout, own = plan_memory(graph, shapes), np.empty(images.shape, np.uint8)
        return Plan(
            graph,
            layout,
            new_arena(layout.floats),
            own,
            self._engine,
            self._threads,
            step_by_step=True,
        )

    @torch.inference_mode()
    def _plan_for(self, shape: Shape) -> Plan:
        if shape not in self._plans:
            graph, shapes = fuse_strips(*specialize(self._graph, shape), self._threads)
            layout = plan_memory(graph, shapes)
            if layout.floats > len(self._arena) or prod(shape) > len(self._images):
                self._plans.clear()  # they hold on to the old memory
                self._arena = new_arena(max(layout.floats, len(self._arena)))
                self._images = np.empty(max(prod(shape), len(self._images)), np.uint8)
            elif len(self._plans) == _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            images = self._images[: prod(shape)].reshape(shape)
            self._plans[shape] = Plan(
                graph, layout, self._arena, images, self._engine, self._threads
            )
        return self._plans[shape]
