"""Telling a weights file's format by its content."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from detection.models.weights.first_bytes import diagnosis, is_safetensors, start_of
from detection.models.weights.torch_file import is_torch_file, read_model
from detection.models.yolov4.checkpoints import darknet
from detection.models.yolov4.checkpoints.checkpoint import Checkpoint
from detection.models.yolov4.checkpoints.safetensors_file import open_safetensors
from detection.models.yolov4.checkpoints.scaled_yolov4 import scaled_yolov4_checkpoint
from detection.utils.errors import InputError
from detection.utils.files import file_stamp

_UNKNOWN = (
    "is not Darknet weights, a PyTorch checkpoint, a safetensors file, or an ONNX, TFLite or "
    "OpenVINO model. If it is compressed, unpack it; if it was exported, give the file that it "
    "was made from."
)


def open_checkpoint(path: Path) -> Checkpoint:
    """Recognises a weights file of any supported format."""
    stamp = file_stamp(path)
    return replace(_recognised(path), stamp=stamp)


def _recognised(path: Path) -> Checkpoint:
    start = start_of(path)
    if is_safetensors(start):
        return open_safetensors(path)
    if is_torch_file(start):
        return scaled_yolov4_checkpoint(path, read_model(path))
    if darknet.header_size(start):
        return Checkpoint(path, "darknet", partial(darknet.load_darknet_weights, path=path))
    raise InputError(f"{path} {diagnosis(start) or _UNKNOWN}")
