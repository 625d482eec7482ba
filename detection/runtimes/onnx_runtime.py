"""ONNX Runtime, with any of its execution providers."""

import json
import tempfile
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from detection.models.model import Model
from detection.models.onnx.graph import LAYER_PREFIX
from detection.models.onnx.inspection import GraphView
from detection.models.onnx.sessions import open_session
from detection.runtimes.protocol import (
    WIDENED,
    Runtime,
    RuntimeInfo,
    RuntimeOptions,
    Span,
    describe_int8,
    describe_precision,
    precision_choices,
)
from detection.structures import BatchShape
from detection.utils.arrays import Array, ArrayOrTensor
from detection.utils.cache import cached, library_folder
from detection.utils.errors import InputError, notify
from detection.utils.extras import optional
from detection.utils.machine import cuda_is_available
from detection.utils.process_state import environment_with

ort = optional("onnxruntime")
_ON_CUDA = ("CUDA", "Tensorrt")
_MOST_BINDINGS = 4


@dataclass(frozen=True)
class _Binding:
    """Output buffers that are allocated once, on the device where decoding reads them."""

    io: Any
    maps: list[ArrayOrTensor]


def choose_providers(
    options: RuntimeOptions, installed: list[str], stored: str | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """Returns the requested execution provider with its settings, then its fallbacks.

    `stored` is the precision of an ONNX file.
    """
    if stored == "half":  # any provider runs it, with casts where it lacks the arithmetic
        options = replace(options, precision="single")
    known = {name.removesuffix("ExecutionProvider").lower(): name for name in installed}
    kind, _, number = options.device.lower().partition(":")
    wanted = options.provider.lower().removesuffix("executionprovider")
    if wanted == "auto":
        has_gpu = "cuda" in known and cuda_is_available() and options.precision != "int8"
        wanted = (
            ("cuda" if has_gpu else "cpu") if kind == "auto" else {"mps": "coreml"}.get(kind, kind)
        )
    if kind not in ("auto", "cuda") and wanted in ("cuda", "tensorrt"):
        raise InputError(f"The {wanted} provider does not run on {kind}. Leave out --device.")
    if wanted == "cpu" and kind not in ("auto", "cpu"):
        raise InputError(f"The cpu provider does not run on {kind}. Leave out --provider.")
    if wanted not in known:
        raise InputError(
            f"The installed ONNX Runtime has no {wanted} provider, only {', '.join(known)}. For "
            "CUDA and TensorRT, uninstall onnxruntime and run: pip install onnxruntime-gpu"
        )
    usable = {"cpu": ("single", "int8")}.get(wanted, ("single", "half", "mixed"))
    if stored == "int8" and stored not in usable:
        raise InputError(
            f"ONNX Runtime's {wanted} provider cannot compute in int8. Run the int8 model on the "
            "CPU, with --cpu and without --provider, or use an unquantised model."
        )
    if options.precision not in usable:
        raise InputError(
            f"ONNX Runtime's {wanted} provider cannot compute in "
            f"{describe_precision(options.precision)}. Use --precision {precision_choices(usable)}."
        )
    if wanted not in ("cuda", "tensorrt"):
        return [(known[wanted], {})]
    device: dict[str, Any] = {"device_id": int(number) if number.isdecimal() else 0}
    providers = [
        (known["cuda"], device | {"use_tf32": 0, "prefer_nhwc": int(options.precision != "single")})
    ]
    if wanted == "tensorrt":
        providers.insert(
            0, (known[wanted], device | {"trt_fp16_enable": options.precision != "single"})
        )
    return providers


class OnnxRuntime(Runtime):
    """Runs a graph in ONNX Runtime. One session with dynamic axes serves every shape."""

    has_own_threads = True

    def __init__(self, model: Model, options: RuntimeOptions) -> None:
        self._options, stored = options, model.stored_precision
        self._providers = choose_providers(options, ort.get_available_providers(), stored)
        self._provider = self._providers[0][0].removesuffix("ExecutionProvider")
        # Asking imports torch, which also loads the CUDA libraries that these providers need.
        self._is_on_cuda = self._provider in _ON_CUDA and cuda_is_available()
        has_slow_mish = self._provider == "CPU" and options.precision == "single"
        self._source = model.graph(options.precision, explicit_mish=has_slow_mish)
        if self._provider == "Tensorrt":
            # ONNX Runtime keys an engine by the names in the graph, and not by the weights.
            folder = library_folder("tensorrt", self._source.fingerprint | {"ort": ort.__version__})
            self._providers[0][1].update(
                trt_engine_cache_enable=True,
                trt_engine_cache_path=str(folder),
                trt_fp16_enable=options.precision != "single",
            )
        elif stored is not None and stored != options.precision:
            raise InputError(
                f"This file is stored in {describe_precision(stored)}, and ONNX Runtime runs it as "
                "it is stored. Leave out --precision, or export the model in "
                f"{describe_precision(options.precision)}."
            )
        self._session: Any = None
        self._details = {"provider": f"{self._provider} provider"}
        self._bindings: dict[BatchShape, _Binding | None] = {}

    @property
    def info(self) -> RuntimeInfo:
        device = self._provider.lower()
        if self._provider in _ON_CUDA:
            device = f"cuda:{self._providers[0][1]['device_id']}"
        threads = self._options.threads
        if self._session:
            threads = self._session.get_session_options().intra_op_num_threads
        return RuntimeInfo("onnxruntime", self._options.precision, device, threads, self._details)

    def prepare(self, shape: BatchShape) -> None:
        if shape in self._bindings:
            return
        if self._session is None:
            self._session = (
                self._cpu_session() if self._provider == "CPU" else self._device_session()
            )
        if len(self._bindings) == _MOST_BINDINGS:
            del self._bindings[next(iter(self._bindings))]
        self._bindings[shape] = (
            self._bind(shapes) if (shapes := self._source.output_shapes(shape)) else None
        )
        if self._provider != "CPU":  # they build engines and choose kernels in a shape's first run
            with self._without_tf32():
                self._run(np.zeros(shape, self._source.dtype))

    def __call__(self, images: Array) -> list[ArrayOrTensor]:
        self.prepare(images.shape)
        return self._run(np.ascontiguousarray(images))

    def _run(self, images: NDArray[Any]) -> list[ArrayOrTensor]:
        shape, inputs = images.shape, self._source.feed(images)
        if (binding := self._bindings[shape]) is None:
            with self._source.explaining("ONNX Runtime", shape):
                return self._session.run(self._source.outputs, inputs)
        for name, array in inputs.items():
            binding.io.bind_cpu_input(name, array)
        self._session.run_with_iobinding(binding.io)
        binding.io.synchronize_outputs()
        return binding.maps

    def _bind(self, shapes: list[tuple[int, ...]]) -> _Binding:
        io, number = self._session.io_binding(), self._providers[0][1].get("device_id", 0)
        maps: list[ArrayOrTensor]
        if self._is_on_cuda:
            import torch

            maps = [torch.empty(shape, device=torch.device("cuda", number)) for shape in shapes]
            kind, addresses = "cuda", [raw.data_ptr() for raw in maps]
        else:
            maps = [np.empty(shape, np.float32) for shape in shapes]
            kind, number, addresses = "cpu", 0, [raw.ctypes.data for raw in maps]
        for name, shape, address in zip(self._source.outputs, shapes, addresses, strict=True):
            io.bind_output(name, kind, number, np.float32, shape, address)
        return _Binding(io, maps)

    def layer_outputs(self, images: Array) -> dict[str, ArrayOrTensor]:
        session = self._open(self._source.runnable(with_layers=True).SerializeToString())
        names = [
            output.name for output in session.get_outputs() if output.name.startswith(LAYER_PREFIX)
        ]
        with self._without_tf32():
            values = session.run(names, self._source.feed(images))
        pairs = zip(names, values, strict=True)
        return {name.removeprefix(LAYER_PREFIX): value for name, value in pairs}

    def profile(self, images: Array, runs: int) -> list[list[Span]]:
        with tempfile.TemporaryDirectory() as folder:
            model = self._source.runnable().SerializeToString()
            session = self._open(model, enable_profiling=True, profile_file_prefix=f"{folder}/run")
            with self._without_tf32():
                for _ in range(runs + 1):
                    session.run(None, self._source.feed(images))
            events = json.loads(Path(session.end_profiling()).read_text())
        nodes = [event for event in events if event["name"].endswith("_kernel_time")]
        spans = [
            Span(
                self._source.layer_of(node["name"].removesuffix("_kernel_time")), node["dur"] / 1e6
            )
            for node in nodes
        ]
        length = len(spans) // (runs + 1)
        return [spans[run * length : (run + 1) * length] for run in range(1, runs + 1)]

    def _without_tf32(self) -> AbstractContextManager[None]:
        """Sets TensorRT's only switch for TF32, for a block in which it may build an engine."""
        is_tensorrt = self._provider == "Tensorrt"
        return environment_with({"NVIDIA_TF32_OVERRIDE": "0"} if is_tensorrt else {})

    def _open(
        self, model: bytes | Path, entries: dict[str, str] | None = None, **settings: Any
    ) -> Any:
        threads, providers = self._options.threads, self._providers
        with self._without_tf32(), self._source.explaining("ONNX Runtime"):
            session = open_session(model, threads, providers=providers, entries=entries, **settings)
        if session.get_providers()[0] != self._providers[0][0]:
            raise InputError(
                f"ONNX Runtime's {self._provider} provider did not start, so the model would run "
                "on a different provider. Check that its drivers and libraries are installed, or "
                "use --cpu."
            )
        return session

    def _cpu_session(self) -> Any:
        """The cache holds the optimised graph, so a later start neither converts nor optimises."""

        def build(path: Path) -> None:
            self._open(
                self._source.runnable().SerializeToString(), optimized_model_filepath=str(path)
            )

        def load(path: Path) -> Any:
            if self._options.precision != "single":
                self._describe_arithmetic(onnx.load(path))
            return self._open(
                path, graph_optimization_level=ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            )

        return cached(
            self._source.fingerprint | {"onnxruntime": ort.__version__}, ".onnx", build, load
        )

    def _describe_arithmetic(self, optimised: onnx.ModelProto) -> None:
        if self._options.precision == "int8":
            kinds = Counter(node.op_type for node in optimised.graph.node)
            total = sum(count for kind, count in kinds.items() if "Conv" in kind)
            self._details["int8"] = describe_int8(
                kinds["QLinearConv"] + kinds["ConvInteger"], total
            )
        elif GraphView(optimised).precision == "single":
            self._details["precision"] = WIDENED

    def _device_session(self) -> Any:
        model = self._source.runnable().SerializeToString()
        if self._provider not in _ON_CUDA:
            self._details["precision"] = "precision not confirmed by this provider"
        try:
            return self._open(model, {"session.disable_cpu_ep_fallback": "1"})
        except Exception:  # its errors have no common class
            pass
        try:
            session = self._open(model)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"ONNX Runtime's {self._provider} provider failed: {str(error)[:300]}"
            ) from None
        self._details["fallback"] = "some nodes on the CPU"
        notify(
            f"The {self._provider} provider cannot run the whole network, so some nodes run on the "
            "CPU."
        )
        return session


start = OnnxRuntime
