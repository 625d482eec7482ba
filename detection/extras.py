"""Importing optional libraries, with their usage reporting switched off."""

import os
import sys
from importlib import import_module
from typing import Any

from detection.errors import InputError, quiet_logger

_EXTRAS = {"onnx": "onnx", "onnxruntime": "onnx", "openvino": "openvino", "nncf": "int8"}


def require(purpose: str, *libraries: str) -> None:
    """Raises an InputError with the install command if one of the libraries is missing."""
    missing = []
    for name in libraries:
        try:
            optional(name)
        except ImportError:
            missing.append(name)
    if missing:
        raise InputError(
            f"{purpose} needs {' and '.join(missing)}. Install with: pip install "
            f"{' '.join(missing)} (or the extra yolometer[{_EXTRAS[missing[-1]]}])"
        )


def optional(name: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read when the library loads
    # OpenVINO and NNCF fall back to silent stubs when this cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    with quiet_logger("torch"):  # NNCF makes it look for a CUDA toolkit
        library = import_module(name)
    if name == "onnxruntime":
        library.disable_telemetry_events()
    return library
