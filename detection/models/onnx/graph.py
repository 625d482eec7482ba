"""An ONNX graph as the runtimes take it: with its inputs, its outputs and its int8 form."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from detection.models.exported.outline import Signature
from detection.models.onnx.inspection import GraphView, opset_of
from detection.models.onnx.reading import with_more_outputs
from detection.models.onnx.sessions import cannot_run, run_once
from detection.processing.preprocessing import Normalisation, Placement, sample_batch
from detection.structures import BatchShape, Detections, Size
from detection.utils.arrays import Array
from detection.utils.cache import cached
from detection.utils.errors import InputError
from detection.utils.extras import optional

if TYPE_CHECKING:  # they are slow to import
    from detection.models.calibration import Calibration
    from detection.models.onnx.quantization import GraphInterface

LAYER_PREFIX = "layer:"  # of an output that was added to expose a layer
Decode = Callable[[Sequence[Any], Sequence[Placement]], list[Detections]]
Compile = Callable[[onnx.ModelProto | None], Callable[[Array], list[Array]]]
"""From a model, or None for the graph's own, to a function from a batch to all its outputs."""

_PER_CHANNEL_OPSET, _SIDE = 13, 640
_FACTOR, _MARGIN = 2, 0.01  # how far a correct runtime's error may exceed ONNX Runtime's
_MOST_INT8_DIFFERENCE = 0.3  # rounding alone parts correct runtimes by 0.05, and at times by 0.25


@dataclass(eq=False)
class OnnxGraph:
    """A detector's ONNX graph, quantised if there is a `calibration`.

    Nothing is loaded or quantised until a runtime finds its cache entry missing.

    Attributes:
        load: Returns the model before any quantisation.
        source: The fingerprint of that model.
        outputs: The names of the outputs that `decode` reads, in its order.
        decode: The decoder, with which quantisation measures accuracy.
        is_batched: Every output's first axis is that of the images.
        normalisation: What the runtime must apply, if a batch comes as uint8 with channels last.
    """

    name: str
    load: Callable[[], onnx.ModelProto]
    source: Mapping[str, Any]
    signature: Signature
    outputs: list[str]
    classes: int
    decode: Decode
    calibration: "Calibration | None" = None
    is_batched: bool = True
    normalisation: Normalisation | None = None

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """Everything that determines the graph, for use as a cache key."""
        if not self.calibration:
            return dict(self.source)
        return {**self.source, **self.calibration.fingerprint, "nncf": optional("nncf").__version__}

    @property
    def dtype(self) -> str:
        """The number type of a batch."""
        return self.signature.images.dtype

    def model(self) -> onnx.ModelProto:
        """Returns the model, quantised if that was asked for."""
        if self.calibration:
            return cached(self.fingerprint, ".onnx", self._quantize, onnx.load)
        return self.load()

    def runnable(self, *, with_layers: bool = False) -> onnx.ModelProto:
        """Returns the model that `feed` is for. `with_layers` makes each layer an output too."""
        model = self.model()
        return with_more_outputs(model, self._layers(model)) if with_layers else model

    def input_shapes(self, shape: BatchShape) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the inputs for a batch of this shape."""
        return self.signature.shapes(shape)

    def feed(self, images: Array) -> dict[str, Array]:
        """Returns the inputs for a batch from the model's preprocessor."""
        return self.signature.feed(images)

    def planes(self, images: Array) -> Array:
        """Converts a preprocessor's batch to what the signature takes."""
        return images

    def output_shapes(self, shape: BatchShape) -> list[tuple[int, ...]] | None:
        """Returns the shapes of the outputs, if they are FP32 and known before a run."""
        return None

    def layer_of(self, node: str) -> str:
        """Returns the layer that a node in a runtime's profile belongs to."""
        return node

    @contextmanager
    def explaining(self, runtime: str, shape: BatchShape | None = None) -> Iterator[None]:
        """Turns a runtime's failure within the block into an InputError."""
        try:
            yield
        except (InputError, MemoryError, OSError):
            raise
        except Exception as error:  # the runtimes' errors have no common class
            raise cannot_run(self.name, runtime, error, shape) from None

    def interface(self, model: onnx.ModelProto) -> "GraphInterface":
        """Returns what quantisation must know of `model`, which is this graph in floating point."""
        from detection.models.onnx.quantization import GraphInterface

        def feed(image: Array) -> dict[str, Array]:
            return self.signature.feed(self.planes(image[None]))

        return GraphInterface(self.classes, feed, self.outputs, self.decode, self._heads(model))

    def int8_fault(self, compile_graph: Compile, shape: BatchShape | None) -> str | None:
        """Says how another runtime's int8 results are wrong, or returns None if they are not."""
        in_float = self.load()
        probes = self._probes(in_float)
        if not probes:
            return None
        images, added = self._trial_batch(shape), {k: x for k, x in probes.items() if k != x}

        def by_onnxruntime(model: onnx.ModelProto) -> list[Array]:
            inputs = self.signature.feed(self.planes(images))
            outputs = run_once(self.name, with_more_outputs(model, added), inputs)
            return [outputs[name] for name in probes]

        probed = with_more_outputs(self.runnable(), added) if added else None
        actual = compile_graph(probed)(images)[-len(probes) :]
        reference = by_onnxruntime(self.model())
        if self.calibration:
            exact = by_onnxruntime(in_float)
            errors = Int8Errors(relative_error(actual, exact), relative_error(reference, exact))
            return None if errors.is_acceptable else str(errors)
        if (difference := relative_error(actual, reference)) <= _MOST_INT8_DIFFERENCE:
            return None
        return f"its last convolutions differ from ONNX Runtime's by {difference:.1%}"

    def _quantize(self, path: Path) -> None:
        from detection.models.onnx.quantization import quantize

        assert self.calibration is not None
        model = self.load()
        with self.explaining("NNCF"):
            if opset_of(model) < _PER_CHANNEL_OPSET:
                model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
            onnx.save(quantize(model, self.interface(model), self.calibration), path)

    def _layers(self, model: onnx.ModelProto) -> dict[str, str]:
        """Returns each layer's value, under the name of the output that exposes it."""
        layers = (node for node in model.graph.node if node.op_type in ("Conv", "ConvInteger"))
        return {LAYER_PREFIX + node.name: node.output[0] for node in layers}

    def _heads(self, model: onnx.ModelProto) -> list[str]:
        """Names the nodes that stay in floating point."""
        return [node.name for node in GraphView(model).tail()]

    def _probes(self, model: onnx.ModelProto) -> dict[str, str]:
        """Returns the last convolutions' values, by output name. Later values may be reordered."""
        return {LAYER_PREFIX + x.name: x.output[0] for x in GraphView(model).last_convolutions()}

    def _trial_batch(self, shape: BatchShape | None) -> Array:
        axes = zip(self.signature.axes, (1, 3, _SIDE, _SIDE), strict=True)
        batch, channels, height, width = (axis or usual for axis, usual in axes)
        if shape:
            batch, channels, height, width = self.signature.channels_first(shape)
        images = sample_batch(batch, Size(width, height), channels)
        images = images.transpose(0, 2, 3, 1) if self.signature.is_channels_last else images
        return (images * (255 if self.dtype == "uint8" else 1)).astype(self.dtype, "C")


@dataclass(frozen=True)
class Int8Errors:
    """The relative errors of two runtimes' head maps, against those of the FP32 network.

    Rounding makes correct runtimes differ from each other by as much as the quantisation's own
    error, which depends on the network. So ONNX Runtime's error sets the tolerance.
    """

    subject: float
    onnxruntime: float

    @property
    def is_acceptable(self) -> bool:
        return self.subject <= _FACTOR * self.onnxruntime + _MARGIN

    def __str__(self) -> str:
        return (
            f"its outputs differ from FP32 by {self.subject:.1%}, "
            f"and ONNX Runtime's differ by {self.onnxruntime:.1%}"
        )


def relative_error(maps: Sequence[Array], reference: Sequence[Array]) -> float:
    """The norm of all the differences, over that of the reference."""
    actual, expected = (
        np.concatenate([raw.ravel() for raw in side], dtype=np.float64)
        for side in (maps, reference)
    )
    return float(np.linalg.norm(actual - expected)) / max(float(np.linalg.norm(expected)), 1e-12)
