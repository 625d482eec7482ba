"""The journal of a run that has not finished: a line of JSON per batch. See docs/formats.md."""

import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from detection.detector import Outcome
from detection.structures import Detections
from detection.utils import manifest
from detection.utils.errors import InputError
from detection.utils.files import atomic_path
from detection.utils.locking import lock_file

NAME = "journal.jsonl"
VERSION = 1
_SYNC_SECONDS = 5.0  # what a power cut can cost


def create_journal(folder: Path, identity: dict[str, Any]) -> None:
    """Creates a journal. `identity` is the fingerprint that must match to resume the run."""
    with manifest.writing(folder, NAME), atomic_path(folder / NAME) as partial:
        partial.write_bytes(_line({"version": VERSION, "identity": identity}))


class Journal:
    """An open journal, with the entries that it had when opened. One process can open it."""

    def __init__(self, folder: Path) -> None:
        self._path, self._synced = folder / NAME, time.monotonic()
        with self._writing():
            self._file = self._path.open("r+b", buffering=0)
        try:
            lock_file(self._file, folder)
            header, *entries = self._read_intact_lines()
        except InputError:
            self._file.close()
            raise
        self.identity: dict[str, Any] = header["identity"]
        self.outcomes = [_outcome(entry) for entry in entries if "indices" in entry]
        self.unreadable: set[int] = {line["unreadable"] for line in entries if "unreadable" in line}

    def add(self, outcome: Outcome) -> None:
        found = [[a.tolist() for a in (d.boxes, d.scores, d.labels)] for d in outcome.found]
        self._append(vars(outcome) | {"found": found})

    def add_unreadable(self, index: int) -> None:
        """Records an unreadable image, so that the user may replace it before resuming."""
        self._append({"unreadable": index})

    def close(self) -> None:
        self._file.close()

    def _read_intact_lines(self) -> list[dict[str, Any]]:
        """Cuts the file off at the first torn or damaged line: those batches are run again."""
        entries, length = [], 0
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                if (entry := _parse(line)) is None:
                    break
                entries.append(entry)
                length += len(line)
        if not entries or "version" not in entries[0]:
            raise InputError(
                f"{self._path} is damaged in its first line, so the run cannot be resumed. Start "
                "the run again."
            )
        if entries[0]["version"] > VERSION:
            raise InputError(
                f"{self._path} was written by a newer version of yolometer. Upgrade yolometer."
            )
        with self._writing():
            self._file.seek(length)
            self._file.truncate()
        return entries

    def _append(self, entry: dict[str, Any]) -> None:
        with self._writing():
            rest = _line(entry)
            while rest:
                rest = rest[self._file.write(rest) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot write {self._path}: {error.strerror}.") from None


def _line(entry: dict[str, Any]) -> bytes:
    body = json.dumps(entry, separators=(",", ":")).encode()
    return b"[%d,%s]\n" % (zlib.crc32(body), body)


def _parse(line: bytes) -> dict[str, Any] | None:
    checksum, _, body = line.removeprefix(b"[").removesuffix(b"]\n").partition(b",")
    is_intact = line.endswith(b"]\n") and checksum == b"%d" % zlib.crc32(body)
    return json.loads(body) if is_intact else None


def _outcome(entry: dict[str, Any]) -> Outcome:
    found = [
        Detections(
            np.array(boxes, np.float32).reshape(-1, 4),
            np.array(scores, np.float32),
            np.array(labels, np.int64),
        )
        for boxes, scores, labels in entry["found"]
    ]
    skipped = {int(index): fault for index, fault in entry["skipped"].items()}
    return Outcome(entry["indices"], found, entry["seconds"], skipped)
