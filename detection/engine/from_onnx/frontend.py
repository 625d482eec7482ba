"""Making the engine's graph from an ONNX model. What has no kernel is left to ONNX Runtime."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import onnx

from detection.engine import graph as ops
from detection.engine.from_onnx.partitioning import partition, planes_of, undivided
from detection.engine.from_onnx.translation import ARRAY, MAP
from detection.engine.packing import Packer
from detection.models.onnx.folding import Folded, has_true_shapes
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

    is_of_file = True

    def __init__(self, source: OnnxGraph, threads: int, packer: Packer) -> None:
        self._source, self._threads = source, threads
        self._packer = replace(packer, normalisation=source.normalisation, packed={})
        self._model = _in_fp32(source.runnable())
        self._images = source.signature.images.name
        self._bytes = self._images if source.normalisation else None
        self._unplannable: set[BatchShape] = set()
        self._undivided: ops.Step | None = None  # shared by all those shapes

    def graph(self, shape: BatchShape) -> ops.Graph:
        return self._graph_of(self._model, shape, self._source.outputs, self._packer)

    def layers(self, shape: BatchShape) -> tuple[ops.Graph, dict[str, str]]:
        model = _in_fp32(self._source.runnable(with_layers=True))
        names = [x.name for x in model.graph.output if x.name.startswith(LAYER_PREFIX)]
        packer = replace(self._packer, heads=(), packed=dict(self._packer.packed or {}))
        graph = self._graph_of(model, shape, names, packer)
        layers = (name.removeprefix(LAYER_PREFIX) for name in names)
        return graph, dict(zip(layers, graph.outputs, strict=True))

    def feed(self, images: Array) -> dict[str, Array]:
        inputs = self._source.feed(images.transpose(0, 3, 1, 2) if self._bytes else images)
        pixels = {MAP + x: inputs.pop(x).transpose(0, 2, 3, 1) for x in filter(None, [self._bytes])}
        return pixels | {
            ARRAY + name: array.astype(np.float32) if array.dtype == np.float16 else array
            for name, array in inputs.items()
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

    def _graph_of(
        self, model: onnx.ModelProto, shape: BatchShape, names: Sequence[str], packer: Packer
    ) -> ops.Graph:
        source, images = ARRAY + self._images, None
        shapes = self._source.input_shapes(
            (shape[0], shape[3], *shape[1:3]) if self._bytes else shape
        )
        if how := self._source.normalisation:
            source = MAP + self._images
            images = ops.Images(ops.Shape.of_planes(shapes[self._images]), how)
        if shape in self._unplannable or (steps := self._partition(model, shapes)) is None:
            self._unplannable.add(shape)
            steps = [planes_of(self._images, shapes[self._images])] if images else []
            steps.append(self._whole(model))
        outputs = _as_maps(steps, [ARRAY + name for name in names])
        return ops.Graph(source, packer(steps, source, outputs), outputs, images)

    def _partition(
        self, model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]
    ) -> list[ops.Step] | None:
        """Returns None if the inferred shapes are wrong, or do not fit together."""
        with suppress(InputError), self._source.explaining(_NAME):
            if has_true_shapes(folded := Folded(model, shapes)):
                return partition(folded, self._threads, self._bytes)
        return None

    def _whole(self, model: onnx.ModelProto) -> ops.Step:
        with self._source.explaining(_NAME):
            if model is not self._model:
                return undivided(model, self._threads)
            self._undivided = self._undivided or undivided(model, self._threads)
        return self._undivided


def _as_maps(steps: list[ops.Step], outputs: Sequence[str]) -> tuple[str, ...]:
    """Drops the copy of an output map into ONNX's order. A view has the same shape and values."""
    read = {name for step in steps for name in step.inputs}
    maps = {
        step.output: step.inputs[0]
        for step in steps
        if step.output in outputs
        and step.output not in read
        and step.inputs == (MAP + step.output.removeprefix(ARRAY),)
    }
    steps[:] = [step for step in steps if step.output not in maps]
    return tuple(maps.get(name, name) for name in outputs)


def _in_fp32(model: onnx.ModelProto) -> onnx.ModelProto:
    takes_half = any(port_of(value).dtype == "float16" for value in model.graph.input)
    return widened(model) if takes_half or GraphView(model).precision == "half" else model
