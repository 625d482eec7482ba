"""Compiled and converted models, kept between runs."""

import atexit
import functools
import hashlib
import json
import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from detection._version import __version__
from detection.utils.arrays import Array
from detection.utils.errors import InputError, notify
from detection.utils.files import atomic_path, write_text
from detection.utils.locations import cache_folder
from detection.utils.machine import proc_field, processor_name
from detection.utils.process_state import ProcessLock

MOST_BYTES = 20 << 30  # beyond this, the entries that were used longest ago are removed
_Loaded = TypeVar("_Loaded")
_locks: dict[Path, ProcessLock] = {}


def cached(
    fingerprint: Mapping[str, Any],
    suffix: str,
    build: Callable[[Path], object],
    load: Callable[[Path], _Loaded],
) -> _Loaded:
    """Loads the cache entry with this fingerprint. Builds it if missing or damaged.

    An entry is a file, and beside it a description with its checksum.
    """
    fingerprint = _with_machine(fingerprint)
    path = _usable(cache_folder()) / f"{_key(fingerprint)}{suffix}"
    with _locks.setdefault(path, ProcessLock()):  # two threads would write one partial file
        return _load_or_build(path, fingerprint, build, load)


def _load_or_build(
    path: Path,
    fingerprint: Mapping[str, Any],
    build: Callable[[Path], object],
    load: Callable[[Path], _Loaded],
) -> _Loaded:
    description = path.with_suffix(".json")
    if path.exists():
        try:
            if json.loads(description.read_text())["crc32"] == _checksum(path):
                os.utime(path)
                return load(path)
        except InputError:
            raise
        except Exception:  # each library fails in its own way
            pass
        notify(f"The cached file {path} is damaged, so it is being built again.")
    with atomic_path(path) as partial:
        build(partial)
        write_text(
            description,
            json.dumps({"crc32": _checksum(partial), "fingerprint": fingerprint}, indent=1),
        )
    _evict(path)
    return load(path)


def cached_arrays(
    fingerprint: Mapping[str, Any], compute: Callable[[], list[Array]]
) -> list[Array]:
    """Like `cached`, for a list of arrays."""

    def build(path: Path) -> None:
        arrays = compute()
        with path.open("wb") as file:
            np.savez(file, *arrays)

    def load(path: Path) -> list[Array]:
        with np.load(path) as stored:
            return list(stored.values())

    return cached(fingerprint, ".npz", build, load)


def remember(fingerprint: Mapping[str, Any], note: Mapping[str, Any]) -> None:
    """Keeps a small result that holds on any machine, in place of an earlier one."""
    write_text(library_folder("notes") / f"{_key(fingerprint)}.json", json.dumps(note))


def recall(fingerprint: Mapping[str, Any], kind: type[_Loaded]) -> _Loaded | None:
    """Returns what `remember` kept, unless that is missing or damaged."""
    try:
        path = library_folder("notes") / f"{_key(fingerprint)}.json"
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def library_folder(library: str, fingerprint: Mapping[str, Any] | None = None) -> Path:
    """Makes a folder for a library's own cache.

    Each `fingerprint` gets a separate one, for a library whose own keys leave something out.
    """
    folder = cache_folder() / library
    return _usable(folder / _key(_with_machine(fingerprint)) if fingerprint else folder)


def _with_machine(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    features = proc_field("cpuinfo", "flags") or proc_field("cpuinfo", "Features")
    processor = [processor_name(), platform.machine(), features]
    return {**fingerprint, "yolometer": __version__, "cpu": processor}


def _key(fingerprint: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fingerprint, sort_keys=True).encode()).hexdigest()[:32]


@functools.cache
def _usable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        notify(
            f"Cannot write to {folder} ({error.strerror}), so compiled models are not cached. "
            "Set YOLOMETER_HOME to another folder."
        )
        folder = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _evict(newest: Path) -> None:
    try:
        files = [(path.stat(), path) for path in newest.parent.glob("?" * 32 + ".*")]
        room = MOST_BYTES
        for status, path in sorted(files, key=lambda entry: -entry[0].st_mtime):
            room -= status.st_size
            if room < 0 and path.suffix != ".json" and path != newest:
                path.unlink()
                path.with_suffix(".json").unlink()
    except OSError:  # another process is tidying too
        pass
