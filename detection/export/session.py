"""A plain ONNX Runtime session, for checks and trial runs."""

from typing import Any

from detection.extras import optional


def open_session(model: bytes) -> Any:
    """Opens a serialised model on the CPU, with the default settings."""
    onnxruntime = optional("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
