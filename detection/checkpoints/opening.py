"""Telling a weights file's format by its content."""

from functools import partial
from pathlib import Path

from detection.checkpoints import darknet
from detection.checkpoints.checkpoint import Checkpoint
from detection.errors import InputError


def open_checkpoint(path: Path) -> Checkpoint:
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise InputError(
            f"Cannot read the weights {path}: {error.strerror}. Check the path."
        ) from None
    if darknet.header_size(start):
        return Checkpoint(path, "darknet", partial(darknet.load_darknet_weights, path=path))
    raise InputError(f"{path} {_diagnosis(start)}")


def _diagnosis(start: bytes) -> str:
    if not start:
        return "is empty. Download or copy it again."
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "is a web page, not weights: the download failed. Download the file itself."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not weights. Run `git lfs pull` where it came from."
    if len(start) < 20:
        return f"has only {len(start)} bytes: it is cut short. Download or copy it again."
    return "is not a Darknet weights file."
