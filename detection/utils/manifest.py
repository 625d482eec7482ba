"""The list of the files that yolometer wrote in a folder. Only these are replaced or removed.

It maps each file to its SHA-256, so a file that the user has edited or replaced is the user's.
A file without a digest is recognised by its content: see `signatures.py`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from detection.utils.errors import InputError, listing
from detection.utils.files import read_versioned, sha256_of, write_json
from detection.utils.signatures import files_of_earlier_release, has_signature, is_internal

NAME, VERSION = ".yolometer-files", 1

Digests = dict[str, str | None]
"""By the path within the folder."""


@dataclass(frozen=True)
class _Manifest:
    schema: int
    files: Digests


def own_files(folder: Path, names: Iterable[str] | None = None) -> list[str]:
    """Returns those of `names`, or of all files, that are still as yolometer wrote them."""
    digests = _read(folder)
    names = digests if names is None else names
    return [name for name in names if name in digests and _is_intact(folder, name, digests[name])]


def require_replaceable(
    folder: Path, names: Iterable[str], fix: str = "choose another --output"
) -> None:
    """Raises InputError if writing `names` would lose a file of the user's."""
    taken = [name for name in names if os.path.lexists(folder / name)]
    ours = set(own_files(folder, taken)) if taken else set()
    if lost := [name for name in taken if name not in ours]:
        verb, them = ("has", "it") if len(lost) == 1 else ("have", "them")
        raise InputError(
            f"{folder} holds {listing(lost, 4)}, which yolometer did not write there, or which "
            f"{verb} changed since. Move {them} away, or {fix}."
        )


@contextmanager
def writing(folder: Path, *names: str) -> Iterator[None]:
    """Lets a block write these files, and records them. Raises InputError if one is the user's."""
    require_replaceable(folder, names)
    announce(folder, names)
    try:
        yield
    finally:
        record(folder, names)


def announce(folder: Path, names: Iterable[str]) -> None:
    """Lists files before they are complete, in case the process is killed."""
    _write(folder, _read(folder) | dict.fromkeys(names))


def record(folder: Path, names: Iterable[str]) -> None:
    """Records files as yolometer's, with the content that they have now."""
    digests = _read(folder)
    for name in names:
        digests.pop(name, None)
        if (folder / name).is_file():
            digests[name] = None if is_internal(name) else sha256_of(folder / name)
    _write(folder, digests)


def remove(folder: Path, names: Sequence[str]) -> None:
    """Removes those of `names` that are yolometer's, in order, and the folders left empty."""
    if not (removed := own_files(folder, names)):
        return
    _write(folder, _read(folder))  # an earlier release's files are only recognised together
    for name in removed:
        (folder / name).unlink()
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()
    record(folder, removed)


def _is_intact(folder: Path, name: str, digest: str | None) -> bool:
    path = folder / name
    # A link is the user's. And a list that came with a folder must not reach outside it.
    if not (path.is_file() and path.resolve() == Path(f"{folder.resolve()}/{name}")):
        return False
    if path.stat().st_size == 0:  # as a full disk leaves it
        return True
    return sha256_of(path) == digest if digest else has_signature(path)


def _read(folder: Path) -> Digests:
    if not (folder / NAME).is_file():
        return dict.fromkeys(files_of_earlier_release(folder))
    fix = "Delete it: yolometer then recognises its files by their content."
    return read_versioned(folder / NAME, _Manifest, VERSION, fix).files


def _write(folder: Path, digests: Digests) -> None:
    if digests:
        write_json(folder / NAME, _Manifest(VERSION, digests))
    else:
        (folder / NAME).unlink(missing_ok=True)
