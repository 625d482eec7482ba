"""Tells the images that yolometer drew from a dataset's images in the same folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from detection.utils.errors import InputError
from detection.utils.files import read_json

_COMMENT = b"Drawn by yolometer"
_PLOT_NAME = re.compile(r"[0-9]{5,}_.*\.jpg", re.DOTALL)


def marked_as_ours(jpeg: bytes) -> bytes:
    """Adds a comment to a JPEG, after its first segment."""
    end = 4 + int.from_bytes(jpeg[4:6])
    return jpeg[:end] + b"\xff\xfe" + (len(_COMMENT) + 2).to_bytes(2) + _COMMENT + jpeg[end:]


def is_own_folder(folder: Path) -> bool:
    """Tells a folder that holds only what a run wrote. Any other may also be an --output."""
    if folder.parent.name == "runs":
        return (folder / "detections.json").exists()
    # The plots of release 0.1.0 have no comment.
    return folder.name in ("plots", "wandb") and (folder.parent / "result.json").is_file()


def own_pictures(folder: Path, images: Sequence[Path]) -> set[Path]:
    """Picks those of a folder's images that `detect` or --plot-output wrote."""
    plots = {image for image in images if _PLOT_NAME.fullmatch(image.name) and _is_marked(image)}
    return plots | _written_by_detect(folder) if images else set()


def _is_marked(image: Path) -> bool:
    try:
        with image.open("rb") as file:
            return _COMMENT in file.read(64)
    except OSError:
        return False


def _written_by_detect(folder: Path) -> set[Path]:
    try:
        with (folder / "detections.json").open("rb") as file:
            if not file.read(10).startswith(b'{"schema"'):  # a run's list may be very long
                return set()
        files = read_json(folder / "detections.json")["files"]
        return {folder / entry["output"] for entry in files if entry["output"]}
    except (OSError, InputError, KeyError, TypeError):
        return set()
