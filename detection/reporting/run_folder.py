"""The folder that a run leaves: config.yaml, detections.json and result.json."""

import itertools
import json
import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from detection.errors import InputError, listing
from detection.files import write_text
from detection.reporting.record import Record

RUN_FILES = ("result.json", "detections.json", "config.yaml")


def check_run_folder(path: Path | None, names: Iterable[str] = RUN_FILES) -> None:
    """Fails now, not after hours of work, if the results could not be stored there."""
    if path is not None and (taken := [name for name in names if (path / name).exists()]):
        raise InputError(f"{path} already holds {listing(taken, 3)}. Choose another --output.")
    target = (path or Path("runs")).absolute()
    nearest = next(place for place in (target, *target.parents) if place.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {nearest}: {error.strerror}. Choose another place with --output."
        ) from None


def new_run_folder(name: str) -> Path:
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path


def write_detections(folder: Path, config: str, detections: list[dict[str, Any]]) -> None:
    write_text(folder / "config.yaml", config)
    write_text(folder / "detections.json", json.dumps(detections, separators=(",", ":")))


def write_record(folder: Path, record: Record) -> None:
    """Written last, so a folder that has it holds a finished run."""
    write_text(folder / "result.json", json.dumps(asdict(record), indent=2, allow_nan=False) + "\n")
