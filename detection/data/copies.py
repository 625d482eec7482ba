"""Finding the images that two sets share, by their files' content."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from detection.data.inventory import Entry
from detection.files import sha256_of


def without_copies(entries: Sequence[Entry], others: Iterable[Path]) -> tuple[Entry, ...]:
    """Leaves out the entries whose image is one of the files `others`, or a copy of one."""
    sizes, other_sizes = [_size(x.path) for x in entries], {x: _size(x) for x in others}
    shared = set(sizes).intersection(other_sizes.values()) - {0}  # so that few files are read
    digests = {sha256_of(path) for path, size in other_sizes.items() if size in shared}
    return tuple(
        entry
        for entry, size in zip(entries, sizes, strict=True)
        if size not in shared or sha256_of(entry.path) not in digests
    )


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
