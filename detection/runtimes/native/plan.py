"""A network made ready to run on one input shape: engine programs, with torch calls between."""

import time
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from detection.runtimes.native import operations as ops
from detection.runtimes.native.memory import Layout
from detection.runtimes.native.stretches import Stretches


class Plan(Stretches):
    def __init__(
        self,
        graph: ops.Graph,
        layout: Layout,
        arena: NDArray[np.float32],
        images: NDArray[np.uint8],
        engine: Any,
        threads: int,
        *,
        step_by_step: bool = False,
    ) -> None:
        """`images` is where each batch is put. It and the arena may be shared with other plans."""
        super().__init__(layout, arena, engine, threads)
        self._images = images
        self._tensors = {
            name: torch.from_numpy(view).permute(0, 3, 1, 2) for name, view in self._views.items()
        }
        self._outputs = graph.outputs
        self._new_program("input").add_image_input(images, self._views[graph.input])
        self._add_steps(graph, step_by_step=step_by_step)

    def run(self, images: Tensor, team: Any, starts: list[float] | None = None) -> list[Tensor]:
        """`starts` receives the time at which each stretch begins."""
        np.copyto(self._images, images.numpy(), casting="no")
        values: dict[str, Any] = dict(self._tensors)
        for stretch in self.stretches:
            if starts is not None:
                starts.append(time.perf_counter())
            if not isinstance(stretch, ops.Step):
                team.run(stretch)
                continue
            assert stretch.call_torch is not None
            result = stretch.call_torch(values)
            if stretch.output in self._tensors:
                self._tensors[stretch.output].copy_(result)
            else:  # it may be a view of memory that is about to be reused
                values[stretch.output] = fx.node.map_aggregate(result, _own_copy)
        return [values[name] for name in self._outputs]


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
