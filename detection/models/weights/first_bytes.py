"""What a weights file's first bytes tell, before a library for its format is imported."""

import os
import re
from pathlib import Path

from detection.utils.errors import InputError, shell_command


def start_of(path: Path) -> bytes:
    """Reads enough of a weights file to tell its format."""
    if os.path.isfile(path / "data.pkl"):  # noqa: PTH113, as Path raises for a name that is too long
        zipping = ["python", "-m", "zipfile", "-c", f"{path.resolve()}-zipped.pt", path.resolve()]
        raise InputError(
            f"{path} is a PyTorch checkpoint that was unzipped. Give the original file, or zip "
            f"this folder again: {shell_command(zipping)}"
        )
    try:
        with path.open("rb") as file:
            return file.read(512)
    except OSError as error:
        raise InputError(
            f"Cannot read the weights {path}: {error.strerror}. Check the path."
        ) from None


def is_onnx(path: Path) -> bool:
    """Tells whether a file starts like ONNX: the IR version, then another model field's tag."""
    start = start_of(path)
    is_model = re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", start)
    return bool(is_model) and not is_safetensors(start)


def is_safetensors(start: bytes) -> bool:
    """Tells whether a file starts like safetensors: eight bytes of length, then JSON."""
    return start[5:10] == b'\0\0\0{"'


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


def is_binary(start: bytes) -> bool:
    """Tells weights of any format from a config or a cfg."""
    is_utf16 = start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return bool(re.search(rb"[\0-\x08]", start)) and not is_utf16


def is_tflite(path: Path) -> bool:
    return start_of(path)[4:8] == b"TFL3"


def is_openvino(path: Path) -> bool:
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<net\b", start_of(path)))
