"""What a weights file's first bytes tell, before a library for its format is imported."""

import re
from pathlib import Path

from detection.errors import InputError


def start_of(path: Path) -> bytes:
    """Reads enough of a weights file to tell its format."""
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
