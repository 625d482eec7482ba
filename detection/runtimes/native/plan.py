"""A graph made ready to run on one input shape: engine programs, with torch calls between."""

import time
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from detection.runtimes.native import operations as ops
from detection.runtimes.native.memory import Layout


class Plan:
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
        self._engine, self._layout, self._images = engine, layout, images
        self._views = {name: layout.view(name, arena) for name in layout.shapes}
        self._tensors = {
            name: torch.from_numpy(view).permute(0, 3, 1, 2) for name, view in self._views.items()
        }
        self._outputs = graph.outputs
        self.stretches: list[Any] = [engine.Program(threads)]  # programs, and steps for torch
        self.stretches[0].add_image_input(images, self._views[graph.input])
        self.labels = ["input"]  # of each stretch's first step
        for step in graph.steps:
            if step.operation is None:
                self.stretches.append(step)
                self.labels.append(step.label)
                continue
            if step_by_step or isinstance(self.stretches[-1], ops.Step):
                self.stretches.append(engine.Program(threads))
                self.labels.append(step.label)
            self._add(step, self.stretches[-1])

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
                own = [stage.for_engine(self._engine, channels) for stage in stages]
                program.add_layer(self._engine.Pointwise(own, channels), source, output, *more)
            case ops.MaxPool(window):
                program.add_max_pool(source, output, window.size, window.stride, window.before)
            case ops.Upsample():
                program.add_upsample(source, output)
            case ops.Concatenate():
                buffer, start = self._layout.homes[step.output]
                first = 0
                for name, part in zip(step.inputs, (source, *more), strict=True):
                    if self._layout.homes[name] != (buffer, start + first):
                        program.add_upsample(part, output[..., first : first + part.shape[3]])
                    first += part.shape[3]


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
