"""Making the engine's graph from an ONNX model. What has no kernel is left to ONNX Runtime."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from detection.engine import graph as ops
from detection.engine.from_onnx.folding import Folded, has_true_shapes
from detection.engine.from_onnx.partitioning import partition, undivided
from detection.engine.from_onnx.translation import ARRAY, MAP
from detection.engine.packing import Packed, pack
from detection.models.onnx.graph import LAYER_PREFIX, OnnxGraph
from detection.models.onnx.inspection import GraphView, port_of
from detection.models.onnx.reading import widened
from detection.structures import BatchShape
from detection.utils.arrays import Array
from detection.utils.errors import InputError, notify

_NAME = "The native engine"


class OnnxFrontend:
    """Translates a model for each input shape. Its weights are packed once, in FP32 or int16.

    At an input shape for which ONNX infers wrong shapes, ONNX Runtime gets the whole model.
    """

    def __init__(self, source: OnnxGraph, threads: int, engine: Any, kernel: str) -> None:
        self._source, self._threads, self._engine, self._kernel = source, threads, engine, kernel
        self._model = _in_fp32(source.runnable())
        self._packed: Packed = {}
        self._unplannable: set[BatchShape] = set()
        self._undivided: ops.Step | None = None  # shared by all those shapes

    def graph(self, shape: BatchShape) -> ops.Graph:
        outputs = tuple(ARRAY + name for name in self._source.outputs)
        graph = replace(self._graph_of(self._model, shape, self._packed), outputs=outputs)
        return _with_maps_as_outputs(graph)

    def layers(self, shape: BatchShape) -> tuple[ops.Graph, dict[str, str]]:
        model = _in_fp32(self._source.runnable(with_layers=True))
        names = [x.name for x in model.graph.output if x.name.startswith(LAYER_PREFIX)]
        layers = {name.removeprefix(LAYER_PREFIX): ARRAY + name for name in names}
        return self._graph_of(model, shape, dict(self._packed)), layers

    def feed(self, images: Array) -> dict[str, Array]:
        return {
            ARRAY + name: array.astype(np.float32) if array.dtype == np.float16 else array
            for name, array in self._source.feed(images).items()
        }

    @contextmanager
    def running(self, shape: BatchShape) -> Iterator[None]:
        with self._source.explaining(_NAME, shape):
            yield
        if shape in self._unplannable:
            notify(
                "ONNX infers wrong shapes for this model, so the native engine leaves all of it to "
                "ONNX Runtime, in FP32."
            )

    def give_up(self, shape: BatchShape) -> bool:
        is_new = shape not in self._unplannable
        self._unplannable.add(shape)
        return is_new

    def _graph_of(self, model: onnx.ModelProto, shape: BatchShape, packed: Packed) -> ops.Graph:
        if (steps := self._partition(model, shape)) is None:
            self._unplannable.add(shape)
            steps = [self._whole(model)]
        outputs = tuple(ARRAY + value.name for value in model.graph.output)
        in_order = pack(steps, outputs, self._engine, self._kernel, packed)
        return ops.Graph(ARRAY + model.graph.input[0].name, in_order, outputs)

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


def _with_maps_as_outputs(graph: ops.Graph) -> ops.Graph:
    """Drops the copy of an output map into ONNX's order. A view has the same shape and values."""
    read = {name for step in graph.steps for name in step.inputs}
    maps = {
        step.output: step.inputs[0]
        for step in graph.steps
        if step.output in graph.outputs
        and step.output not in read
        and step.inputs == (MAP + step.output.removeprefix(ARRAY),)
    }
    steps = tuple(step for step in graph.steps if step.output not in maps)
    return replace(graph, steps=steps, outputs=tuple(maps.get(x, x) for x in graph.outputs))


def _in_fp32(model: onnx.ModelProto) -> onnx.ModelProto:
    takes_half = any(port_of(value).dtype == "float16" for value in model.graph.input)
    return widened(model) if takes_half or GraphView(model).precision == "half" else model
