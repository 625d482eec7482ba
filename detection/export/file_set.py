"""Writing several files so that all of them take their places, or none does."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from detection.errors import InputError


@contextmanager
def atomic_paths(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yields a path to write to for each of `paths`, which they replace if the block succeeds."""
    partials = [_beside(path, "partial") for path in paths]
    try:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield partials
        for partial in partials:
            with partial.open(
                "r+b"
            ) as written:  # or a power cut could leave a name without content
                os.fsync(written.fileno())
        _replace_all(partials, paths)
    except OSError as error:
        raise InputError(
            f"Cannot write {paths[0]}: {error.strerror}. Free some disk space, or choose another "
            "--output."
        ) from None
    finally:
        for partial in partials:
            with suppress(OSError):
                partial.unlink()


def _replace_all(partials: Sequence[Path], paths: Sequence[Path]) -> None:
    backups = [_beside(path, "old") for path in paths]
    try:
        for path, backup in zip(paths, backups, strict=True):
            if os.path.lexists(path):
                path.replace(backup)
        for partial, path in zip(partials, paths, strict=True):
            partial.replace(path)
    except BaseException:  # Ctrl-C too
        for partial, path, backup in zip(partials, paths, backups, strict=True):
            if os.path.lexists(backup):
                backup.replace(path)
            elif not partial.exists():
                path.unlink()
        raise
    for backup in backups:
        backup.unlink(missing_ok=True)


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.stem}.{os.getpid()}.{role}{path.suffix}")
