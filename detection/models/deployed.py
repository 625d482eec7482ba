"""Finding the model in a folder that an exporter wrote, and naming the formats that cannot run."""

import os
import re
from pathlib import Path

from detection.models.weights.first_bytes import is_openvino, start_of
from detection.utils.errors import InputError, listing

_SOURCE = "Give the ONNX file or the checkpoint that it was made from."
_BY_SUFFIX = {
    ".engine": "a TensorRT engine", ".trt": "a TensorRT engine", ".plan": "a TensorRT engine",
    ".mlmodel": "a Core ML model", ".mlpackage": "a Core ML model", ".mlmodelc": "a Core ML model",
    ".hef": "compiled for a Hailo chip", ".rknn": "compiled for a Rockchip NPU",
    ".pb": "a TensorFlow graph",
}  # fmt: skip
_BY_START = {
    rb"[fp]trt|...\0\{\"description": "a TensorRT engine",  # Ultralytics puts its metadata first
    rb"7767517\s": "an ncnn model",
    rb"RKNN": "compiled for a Rockchip NPU",
}
_BY_MEMBER = {
    "*.param": "an ncnn model", "Manifest.json": "a Core ML model",
    "saved_model.pb": "a TensorFlow SavedModel",
}  # fmt: skip


def model_file(path: Path) -> Path:
    """Returns the file that a path stands for: that of an OpenVINO folder, or else itself."""
    if os.path.isdir(path):  # noqa: PTH112, as Path raises an error for a name that is too long
        return _in_folder(path)
    if path.suffix.lower() == ".bin" and (described := path.with_suffix(".xml")).is_file():
        return described
    if os.path.isfile(path) and (what := other_format(path)):  # noqa: PTH113
        raise _refusal(path, what)
    return path


def other_format(path: Path) -> str | None:
    """Says what a file is, if it is a model that only another runtime or device can run."""
    if path.suffix.lower() == ".bin" and path.with_suffix(".param").is_file():
        return "an ncnn model"
    start = start_of(path)
    found = (what for pattern, what in _BY_START.items() if re.match(pattern, start, re.DOTALL))
    return next(found, _BY_SUFFIX.get(path.suffix.lower()))


def holds_model(folder: Path) -> bool:
    xml = next(filter(Path.is_file, folder.glob("*.xml")), None)  # a dataset may have thousands
    has_other = any(any(folder.glob(pattern)) for pattern in ("*.bin", "*.tflite", *_BY_MEMBER))
    return has_other or bool(xml and is_openvino(xml))


def _in_folder(folder: Path) -> Path:
    beside_weights = (x for x in sorted(folder.glob("*.xml")) if x.is_file() and is_openvino(x))
    models = [*beside_weights, *sorted(folder.glob("*.tflite"))]
    if len(models) > 1:
        raise InputError(
            f"{folder} holds several models: {listing([x.name for x in models])}. Name one."
        )
    if not models and (
        what := next((x for key, x in _BY_MEMBER.items() if any(folder.glob(key))), None)
    ):
        raise _refusal(folder, what)
    return models[0] if models else folder


def _refusal(path: Path, what: str) -> InputError:
    fix = _SOURCE + " For TensorRT's speed, add --provider tensorrt." * ("TensorRT" in what)
    return InputError(f"{path} is {what}, which yolometer cannot run. {fix}")
