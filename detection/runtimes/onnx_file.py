"""An ONNX file as the graph that ONNX Runtime and OpenVINO start from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from detection.data.resizing import Placement
from detection.data.scenes import sample_batch
from detection.errors import InputError
from detection.export.names import LAYER_PREFIX
from detection.extras import is_installed, optional, require
from detection.graphs.inspection import Graph
from detection.graphs.rewriting import with_more_outputs
from detection.graphs.signature import Signature
from detection.runtimes.cache import cached
from detection.runtimes.graph_source import Compile, GraphSource
from detection.runtimes.protocol import BatchShape
from detection.structures import Detections, Size

Array = NDArray[Any]
Decode = Callable[[Sequence[Any], Sequence[Placement]], list[Detections]]
_PER_CHANNEL_OPSET, _SIDE = 13, 640
_MOST_INT8_DIFFERENCE = 0.3  # rounding alone parts correct runtimes by 0.05, and at times by 0.25


class FileSource(GraphSource):
    """An ONNX file's graph, run as it is stored unless a `calibration` asks for int8.

    Args:
        facts: The graph's fingerprint, for use as a cache key.
        outputs: The names of the outputs that the decoder reads, in its order.
        decode: The decoder, with which quantisation measures accuracy.
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        signature: Signature,
        facts: Mapping[str, Any],
        outputs: Sequence[str],
        *,
        is_batched: bool,
        classes: int,
        decode: Decode,
        calibration: Any = None,
    ) -> None:
        self._name, self._graph, self._signature, self._fingerprint = name, graph, signature, facts
        self._classes, self._decode, self._calibration = classes, decode, calibration
        self.outputs, self.is_batched = list(outputs), is_batched
        self.precision = "int8" if calibration else graph.precision
        self.batch_size, self.dtype = signature.axes[0], signature.images.dtype

    @cached_property
    def facts(self) -> dict[str, Any]:
        entries = {**self._fingerprint, "precision": self.precision}
        if self._calibration:
            entries |= self._calibration.facts | {"nncf": optional("nncf").__version__}
        return entries

    def runnable(self, *, with_layers: bool = False) -> onnx.ModelProto:
        model = self._graph.model
        if self._calibration:
            model = cached(self.facts, ".onnx", self._quantize, onnx.load)
        if not with_layers:
            return model
        layers = (node for node in model.graph.node if node.op_type in ("Conv", "ConvInteger"))
        return with_more_outputs(model, {LAYER_PREFIX + x.name: x.output[0] for x in layers})

    def input_shapes(self, shape: BatchShape) -> dict[str, tuple[int, ...]]:
        return self._signature.shapes(shape)

    def feed(self, images: Array) -> dict[str, Array]:
        return self._signature.feed(images)

    @contextmanager
    def explaining(self, runtime: str, shape: BatchShape | None = None) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError, OSError):
            raise
        except Exception as error:  # the runtimes' errors have no common class
            raise _cannot_run(self._name, runtime, error, shape) from None

    def int8_fault(self, compile_graph: Compile, shape: BatchShape | None) -> str | None:
        """Compares the last convolutions on a generated scene. Later outputs may be reordered."""
        last = {LAYER_PREFIX + x.name: x.output[0] for x in self._graph.last_convolutions()}
        if not last or not is_installed("onnxruntime"):
            return None
        from detection.export.int8_tolerance import Int8Errors, relative_error

        axes = zip(shape or self._signature.axes, (1, 3, _SIDE, _SIDE), strict=True)
        batch, channels, height, width = (axis or usual for axis, usual in axes)
        images = sample_batch(batch, Size(width, height), channels).astype(self.dtype)

        def by_onnxruntime(model: onnx.ModelProto) -> list[Array]:
            outputs = run_once(self._name, with_more_outputs(model, last), self.feed(images))
            return [outputs[name] for name in last]

        quantized = self.runnable()
        actual = compile_graph(with_more_outputs(quantized, last))(images)[-len(last) :]
        reference = by_onnxruntime(quantized)
        if self._calibration:
            exact = by_onnxruntime(self._graph.model)
            errors = Int8Errors(relative_error(actual, exact), relative_error(reference, exact))
            return None if errors.is_acceptable else str(errors)
        if (difference := relative_error(actual, reference)) <= _MOST_INT8_DIFFERENCE:
            return None
        return f"its last convolutions differ from ONNX Runtime's by {difference:.1%}"

    def _quantize(self, path: Path) -> None:
        from detection.export.quantization import GraphInterface, quantize

        model, calibration = self._graph.model, self._calibration
        opset = next(
            entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")
        )
        with self.explaining("NNCF"):
            if opset < _PER_CHANNEL_OPSET:
                model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
            interface = GraphInterface(
                classes=self._classes,
                feed=lambda sample: self.feed(calibration.resizer(sample.read())[0][None]),
                outputs=self.outputs,
                decode=self._decode,
                in_float=[node.name for node in Graph(model).tail()],
            )
            onnx.save(quantize(model, interface, calibration), path)


def run_once(name: str, model: onnx.ModelProto, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Runs a graph on the CPU in whichever runtime is installed, and returns all its outputs."""
    names = [value.name for value in model.graph.output]
    uses_openvino = not is_installed("onnxruntime") and is_installed("openvino")
    require("An ONNX file", "openvino" if uses_openvino else "onnxruntime")
    try:
        if uses_openvino:
            from detection.runtimes.open_vino import core

            compiled = core().compile_model(core().read_model(model.SerializeToString()), "CPU")
            return dict(zip(names, compiled(dict(inputs)).values(), strict=True))
        from detection.export.session import open_session

        session = open_session(model.SerializeToString())
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))
    except InputError:
        raise
    except Exception as error:
        runtime = "OpenVINO" if uses_openvino else "ONNX Runtime"
        raise _cannot_run(name, runtime, error, next(iter(inputs.values())).shape) from None


def _cannot_run(name: str, runtime: str, error: Exception, shape: BatchShape | None) -> InputError:
    cause = " ".join(str(error).split())
    cause = cause if len(cause) <= 300 else f"...{cause[-300:]}"
    if shape is None:
        return InputError(
            f"{runtime} cannot load {name} ({cause}). Try another --runtime, upgrade this one, or "
            "export the model with an older opset and without custom operators."
        )
    return InputError(
        f"{runtime} cannot run {name} on an input of {' x '.join(map(str, shape))} ({cause}). "
        "Try the --image-size and --batch-size that it was exported with."
    )
