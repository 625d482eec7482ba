"""OpenVINO, on any of its devices."""

import io
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.models.model import Model
from detection.models.onnx.graph import LAYER_PREFIX
from detection.models.onnx.sessions import openvino_core
from detection.runtimes.builds import Build, Builds
from detection.runtimes.protocol import (
    WIDENED,
    Runtime,
    RuntimeInfo,
    RuntimeOptions,
    Span,
    describe_int8,
    describe_precision,
)
from detection.structures import BatchShape
from detection.utils.arrays import Array, ArrayOrTensor
from detection.utils.cache import cached
from detection.utils.errors import InputError, counted, notify
from detection.utils.extras import optional
from detection.utils.forking import keep_after_fork

ov = optional("openvino")
# Always given, because the default is BF16 or FP16 wherever the hardware has it.
_NUMBER_TYPES = {"single": "f32", "half": "f16", "bfloat16": "bf16", "int8": "f32"}
_NPU_NUMBER_TYPES = {"half": "f16", "int8": "f16"}  # an NPU has no other floating-point type


class OpenVinoRuntime(Runtime):
    """Runs a graph in OpenVINO.

    With the throughput hint, a batch's images run concurrently as separate requests.
    """

    has_own_threads = True

    def __init__(self, model: Model, options: RuntimeOptions) -> None:
        if options.precision not in _NUMBER_TYPES:
            raise InputError(
                f"OpenVINO does not support {describe_precision(options.precision)}. Use "
                "--precision fp16 or fp32."
            )
        self._options, self._core = options, openvino_core()
        keep_after_fork(self)
        self._device = "CPU" if options.device == "auto" else options.device.upper()
        number_types = _NPU_NUMBER_TYPES if self._device.startswith("NPU") else _NUMBER_TYPES
        if options.precision not in number_types:
            raise InputError(
                f"OpenVINO's {self._device} computes only in FP16 and int8. "
                "Use --precision fp16 or --precision int8."
            )
        # OpenVINO converts FP32 weights itself.
        self._source, self._number_type = model.graph("single"), number_types[options.precision]
        # A file stored in FP16 must still run: a CPU without FP16 arithmetic runs it in FP32.
        is_half_on_cpu = (
            options.precision == model.stored_precision == "half" and self._device == "CPU"
        )
        self._is_widened = is_half_on_cpu and "FP16" not in self._capabilities()
        if self._is_widened:
            self._number_type = "f32"
        if options.hint == "throughput" and not (
            self._source.is_batched and self._source.signature.axes[0] in (None, 1)
        ):
            raise InputError(
                "The throughput hint runs each image as a separate request, which this file does "
                "not support. Leave out --hint, or export the model with batch size 1 and without "
                "NMS."
            )
        self._settings = {
            "PERFORMANCE_HINT": options.hint.upper(),
            "INFERENCE_PRECISION_HINT": self._number_type,
        } | ({"INFERENCE_NUM_THREADS": str(options.threads)} if self._device == "CPU" else {})
        try:
            self._hardware = self._core.get_property(self._device, "FULL_DEVICE_NAME")
        except RuntimeError:
            devices = ", ".join(self._core.available_devices)
            raise InputError(f"OpenVINO has no device {self._device}. It has: {devices}.") from None
        self._blobs: list[Any] = []  # an imported model reads its weights from there
        self._builds = Builds(self._build, options.shapes_vary or not self._source.is_batched)
        self._info = RuntimeInfo(
            "openvino", options.precision, self._device.lower(), options.threads
        )

    @property
    def info(self) -> RuntimeInfo:
        self._info.details["shapes"] = self._builds.description
        return self._info

    def expect_batch_size(self, size: int) -> None:
        self._builds.expect_batch_size(size)

    def prepare(self, shape: BatchShape) -> None:
        self._builds.prepare(shape)

    def __call__(self, images: Array) -> list[ArrayOrTensor]:
        return self._builds(images)

    def layer_outputs(self, images: Array) -> dict[str, ArrayOrTensor]:
        compiled = self._compile(self._source.runnable(with_layers=True), tuple(images.shape))
        values = compiled(self._source.feed(images))
        return {
            name.removeprefix(LAYER_PREFIX): value
            for port, value in values.items()
            for name in port.names
            if name.startswith(LAYER_PREFIX)
        }

    def profile(self, images: Array, runs: int) -> list[list[Span]]:
        compiled = self._compile(self._source.runnable(), tuple(images.shape), PERF_COUNT="YES")
        profiles = []
        for _ in range(runs + 1):
            (request := compiled.create_infer_request()).infer(self._source.feed(images))
            nodes = [node for node in request.profiling_info if node.real_time]
            profiles.append(
                [
                    Span(self._source.layer_of(node.node_name), node.real_time.total_seconds())
                    for node in nodes
                ]
            )
        return profiles[1:]

    def _compile(self, graph: Any, shape: BatchShape | None, **more: str) -> Any:
        with self._source.explaining("OpenVINO"):
            is_ir = isinstance(graph, ov.Model)
            model = graph if is_ir else self._core.read_model(graph.SerializeToString())
        del graph
        if shape:
            with self._source.explaining("OpenVINO", shape):
                model.reshape(
                    {name: list(x) for name, x in self._source.input_shapes(shape).items()}
                )
        try:
            return self._core.compile_model(model, self._device, self._settings | more)
        except RuntimeError as error:
            cause = str(error).strip().rpartition("\n")[2][:200]
            raise InputError(
                f"OpenVINO cannot run this model on {self._device} in "
                f"{describe_precision(self._options.precision)} ({cause}). Choose another --device "
                "or --precision."
            ) from None

    def _build(self, shape: BatchShape | None) -> Build:
        is_split = self._options.hint == "throughput"
        compiled_shape = (1, *shape[1:]) if shape and is_split else shape
        built = []

        def build(path: Path) -> None:
            built.append(self._compile(self._source.runnable(), compiled_shape))
            if self._options.precision == "int8":
                self._check_int8(built[0], compiled_shape)
            built[0].export_model(stream := io.BytesIO())
            path.write_bytes(stream.getbuffer())

        def load(path: Path) -> Any:
            if built:
                return built[0]
            self._blobs.append(ov.Tensor(np.memmap(path, np.uint8, "c"), shared_memory=True))
            return self._core.import_model(self._blobs[-1], self._device, self._settings)

        build_key = {"openvino": ov.__version__, "device": self._hardware, "shape": compiled_shape}
        compiled = cached(
            self._source.fingerprint | build_key | self._settings, ".blob", build, load
        )
        self._info = self._read_back(compiled)
        return self._concurrently(compiled, shape) if is_split else self._at_once(compiled)

    def _check_int8(self, compiled: Any, shape: BatchShape | None) -> None:
        """Refuses a model that OpenVINO has compiled wrongly."""

        def compile_graph(graph: Any) -> Any:
            request = (self._compile(graph, shape) if graph else compiled).create_infer_request()
            return lambda images: list(request.infer(self._source.feed(images)).values())

        if errors := self._source.int8_fault(compile_graph, shape):
            raise InputError(
                f"OpenVINO {ov.__version__.partition('-')[0]} computes this int8 model wrongly on "
                f"{self._device}: {errors}. Use --runtime onnxruntime, another --precision, or "
                "another release of OpenVINO."
            )

    def _read_back(self, compiled: Any) -> RuntimeInfo:
        kinds = _convolution_types(compiled)
        wanted, details = self._options.precision, {"hint": f"{self._options.hint} hint"}
        if self._is_widened:
            details["precision"] = WIDENED
        if not kinds and self._device != "CPU":
            details["precision"] = "precision not confirmed by this device"
        elif wanted == "int8":
            details["int8"] = describe_int8(kinds["u8"] + kinds["i8"], kinds.total())
        actual = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        if actual != self._number_type or (wanted != "int8" and kinds and not kinds[actual]):
            raise InputError(
                f"OpenVINO's {self._device} has no hardware support for "
                f"{describe_precision(wanted)}, and would compute in {', '.join(kinds) or actual}. "
                "Choose another --precision."
            )
        # As with AVX-512 before Cooper Lake.
        if wanted == "bfloat16" and "BF16" not in self._capabilities():
            details["emulated"] = "emulated"
            notify(
                f"OpenVINO's {self._device} has no hardware support for BF16 and emulates it, "
                "which is slow. Use --precision fp32."
            )
        devices = ",".join(np.ravel(compiled.get_property("EXECUTION_DEVICES"))).lower()
        threads = (
            compiled.get_property("INFERENCE_NUM_THREADS")
            if devices == "cpu"
            else self._options.threads
        )
        return RuntimeInfo("openvino", wanted, devices, threads, details)

    def _capabilities(self) -> list[str]:
        return self._core.get_property(self._device, "OPTIMIZATION_CAPABILITIES")

    def _concurrently(self, compiled: Any, shape: BatchShape | None) -> Build:
        optimal = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._info.details["requests"] = f"{counted(optimal, 'request')} at once"
        if shape and shape[0] < optimal:
            notify(
                f"The throughput hint needs --batch-size {optimal} or more to keep the device busy."
            )
        requests: list[Any] = []
        ports = self._wanted_outputs(compiled)

        def run(images: NDArray[Any]) -> list[NDArray[Any]]:
            requests.extend(compiled.create_infer_request() for _ in images[len(requests) :])
            busy = requests[: len(images)]
            for request, image in zip(busy, images, strict=True):
                request.start_async(self._source.feed(image[None]), share_inputs=True)
            for request in busy:
                request.wait()
            heads = zip(*(map(request.get_tensor, ports) for request in busy), strict=True)
            return [np.concatenate([tensor.data for tensor in head]) for head in heads]

        return run

    def _at_once(self, compiled: Any) -> Build:
        request, ports = compiled.create_infer_request(), self._wanted_outputs(compiled)

        def run(images: NDArray[Any]) -> list[NDArray[Any]]:
            inputs = self._source.feed(images)
            with self._source.explaining("OpenVINO", images.shape):
                outputs = request.infer(inputs, share_inputs=True, share_outputs=True)
            return [outputs[port] for port in ports]

        return run

    def _wanted_outputs(self, compiled: Any) -> list[Any]:
        return [compiled.output(name) for name in self._source.outputs]


def _convolution_types(compiled: Any) -> Counter[str]:
    """Counts the convolutions by number type. Empty for a device that does not show its graph."""
    try:
        infos = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    except RuntimeError:
        return Counter()
    return Counter(
        info["runtimePrecision"].astype(str).lower()
        for info in infos
        if "layerType" in info and "Convolution" in info["layerType"].astype(str)
    )


start = OpenVinoRuntime
