"""Choosing the runtime for an ONNX file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from detection.config.options import precision_name
from detection.errors import InputError
from detection.extras import is_installed, require
from detection.graphs.inspection import Graph
from detection.graphs.layers import convolutions_share
from detection.machine import cuda_is_available
from detection.runtimes.graph_source import GraphSource
from detection.runtimes.native.engine import (
    EngineUnavailableError,
    choose_instruction_set,
    load_engine,
)
from detection.runtimes.protocol import Runtime, RuntimeOptions
from detection.runtimes.selection import onnx_reader, prefers_cuda, refuse_others_keys

_RUNTIMES = ("native", "onnxruntime", "openvino")
_FASTER_WITH = ("avx512", "avx2")  # those on which it has been timed
_ANY_SIZE = ("short-side", "none")  # nearly every image would need a plan of its own
_MIN_CONV_FRACTION = 0.4


def choose_runtime(path: Path, graph: Graph, given: Mapping[str, Any], resize: str) -> str:
    """Chooses the runtime for an ONNX file, and returns its name.

    `given` holds the config keys that the user set. Its precision is `auto` for the precision that
    the file is stored in.
    """
    wanted, precision = given.get("system.runtime", "auto"), given["model.precision"]
    if wanted not in ("auto", *_RUNTIMES):
        raise InputError(
            f"{path} is an ONNX file, which the {wanted} runtime cannot run. Use --runtime "
            f"{', '.join(_RUNTIMES[:-1])} or {_RUNTIMES[-1]}."
        )
    if precision == "int16" and wanted not in ("auto", "native"):
        raise InputError(f"The {wanted} runtime does not support int16. Use --runtime native.")
    if wanted not in ("auto", "native"):
        return wanted
    if (
        wanted == "native"
        or precision == "int16"
        or given.get("system.instruction_set", "auto") != "auto"
    ):
        _refuse_what_native_lacks(precision, given.get("system.device", "auto"))
        return "native"
    if (precision == "int8" or not is_installed("onnxruntime")) and is_installed("openvino"):
        return "openvino"
    return "native" if _is_faster_natively(graph, given, resize) else "onnxruntime"


def _refuse_what_native_lacks(precision: str, device: str) -> None:
    if device.lower() not in ("auto", "cpu"):
        raise InputError(
            f"The native engine runs only on the CPU. For {device}, use --runtime onnxruntime or "
            "--runtime openvino, without int16."
        )
    if precision not in ("auto", "single", "int16"):
        raise InputError(
            f"The native engine supports only FP32 and int16. For {precision_name(precision)}, "
            "use --runtime openvino."
        )


def _is_faster_natively(graph: Graph, given: Mapping[str, Any], resize: str) -> bool:
    """Predicts whether the native engine beats ONNX Runtime, from docs/performance.md."""
    device = given.get("system.device", "auto").lower()
    is_plain = (
        given["model.precision"] in ("auto", "single")
        and graph.precision in ("single", "half")
        and given.get("system.provider", "auto") == "auto"
        and resize not in _ANY_SIZE
        and is_installed("onnxruntime")
    )
    if (
        not is_plain
        or convolutions_share(graph) < _MIN_CONV_FRACTION
        or device not in ("auto", "cpu")
    ):
        return False
    if device == "auto" and prefers_cuda("onnxruntime", "single", "auto") and cuda_is_available():
        return False
    try:
        load_engine(instruction_set := choose_instruction_set("auto"))
    except EngineUnavailableError:
        return False
    return instruction_set in _FASTER_WITH


def start_runtime(source: GraphSource, options: RuntimeOptions) -> Runtime:
    """Starts the runtime that the options name. The precision `auto` is the file's own."""
    refuse_others_keys(options)
    is_chosen = options.precision != "auto"
    actual = options if is_chosen else replace(options, precision=source.precision or "single")
    if options.name != "native":
        return onnx_reader(source, actual)
    require("An ONNX file on the native engine", "onnx", "onnxruntime")
    from detection.runtimes.native.file_runtime import NativeFileRuntime

    try:
        runtime = NativeFileRuntime(source, actual)
    except EngineUnavailableError as error:
        raise InputError(
            f"The native engine cannot be used: {error}. You can also use --runtime onnxruntime."
        ) from None
    runtime.suggests_int16 = not is_chosen
    return runtime
