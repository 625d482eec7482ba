"""Importing optional libraries, with their usage reporting switched off."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any

from detection.utils.errors import NotInstalledError, quiet_logger
from detection.utils.process_state import environment_with

# The extra that brings a library, where that is not its own name.
_EXTRAS = {
    "nncf": "int8",
    "mlperf_loadgen": "loadgen",
    "transformers": "hf",
    "timm": "hf",
    "ai_edge_litert": "tflite",
}
_PACKAGES = {"mlperf_loadgen": "mlcommons-loadgen", "ai_edge_litert": "ai-edge-litert"}
TORCH = ("torch", "torchvision")
_ORT_SWITCH = "ORT_DISABLE_TELEMETRY"


def require(purpose: str, *libraries: str) -> None:
    """Raises an InputError with the install command if one of the libraries is missing."""
    if missing := [name for name in libraries if not is_installed(name)]:
        raise not_installed(purpose, missing)


def not_installed(purpose: str, missing: Sequence[str]) -> NotInstalledError:
    if set(missing) & set(TORCH):  # which only yolometer-lite is without
        missing = [*TORCH, *(name for name in missing if name not in TORCH)]
    packages = [_PACKAGES.get(name, name) for name in missing]
    extra = _EXTRAS.get(missing[-1], missing[-1])
    other_way = "" if missing[0] in TORCH else f" (or the extra yolometer[{extra}])"
    return NotInstalledError(
        f"{purpose} needs {' and '.join(packages)}. Install with: pip install "
        f"{' '.join(packages)}{other_way}"
    )


def is_installed(name: str) -> bool:
    """Tells whether an optional library can be imported."""
    try:
        optional(name)
    except ImportError:
        return False
    return True


def optional(name: str) -> Any:
    """Imports an optional library."""
    if name == "wandb":  # its helper process reads this later
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # OpenVINO and NNCF fall back to silent stubs when this cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    # ONNX Runtime reads its switch when it is imported, so the variable need not stay.
    switch = {_ORT_SWITCH: os.environ.get(_ORT_SWITCH, "1")}
    # NNCF makes torch look for CUDA.
    is_new = name not in sys.modules
    with (
        environment_with(switch if is_new else {}),
        quiet_logger("torch") if is_new else nullcontext(),
    ):
        library = import_module(name)
    if name == "onnxruntime":
        library.disable_telemetry_events()
    return library
