"""Telling a weights file's format by its content."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from detection.checkpoints import darknet
from detection.checkpoints.checkpoint import Checkpoint
from detection.checkpoints.first_bytes import is_safetensors, start_of
from detection.checkpoints.safetensors_file import open_safetensors
from detection.checkpoints.scaled_yolov4.recognition import scaled_yolov4_checkpoint
from detection.checkpoints.torch_file import is_torch_file, read_model
from detection.errors import InputError
from detection.files import file_stamp

_UNKNOWN = (
    "is not Darknet weights, a PyTorch checkpoint, a safetensors file or an ONNX file. "
    "If it is compressed, unpack it; if it was exported, give the file that it was made from."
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


def diagnosis(start: bytes) -> str | None:
    """Says what a file is that was mistaken for weights, if its first bytes tell."""
    if not start:
        return "is empty. Download or copy it again."
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "is a web page, not weights: the download failed. Download the file itself."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not weights. Run `git lfs pull` where it came from."
    if len(start) < 20 and not start.startswith(b"\x80"):
        return f"has only {len(start)} bytes: it is cut short. Download or copy it again."
    if start.startswith(b"\x80"):
        return "is refused: it is a bare pickle, not a file from torch.save. Nothing in it was run."
    if b"[net" in start or b"model:" in start:
        return "is a cfg or a config, not weights. Give it as --config."
    return None
