"""Which of a dataset's images a file name stands for. Two images are never matched to one."""

import filecmp
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from detection.data.dataset import Dataset
from detection.data.formats.paths import portable

Parts = tuple[str, ...]
_CONTAINERS = ("image", "img", "data", "jpegimages")  # folder names that say nothing of an image
_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}  # as Python escapes them in names
_COMPARED_FILES = 5  # of each folder


class ImageNames:
    """The names and places of a dataset's images. Those outside a subset come after its samples."""

    def __init__(self, dataset: Dataset) -> None:
        self.names = [*(sample.name for sample in dataset.samples), *dataset.other_image_names]
        self._paths = {n: x.path.absolute() for n, x in enumerate(dataset.samples) if x.path}
        self._source = Path(dataset.source).parts
        self._by_name: dict[Parts, set[int]] = defaultdict(set)
        self._by_tail: dict[Parts, set[int]] = defaultdict(set)
        for index, name in enumerate(self.names):
            self._by_name[parts_of(name)].add(index)
            path = self._paths.get(index)
            for parts in (parts_of(name), *([parts_of(str(path))] if path else [])):
                for tail in (*_tails(parts), *_tails(_as_stem(parts))):
                    self._by_tail[tail].add(index)

    def candidates(self, name: str, *, by_stem: bool = True) -> set[int]:
        """Returns the images whose paths share the longest end with a name.

        Args:
            by_stem: Also try the name with another extension or none, and numbers without zeros.
        """
        parts = parts_of(name)
        stems = (*parts[:-1], f"{as_number(parts[-1])}/"), _as_stem(parts)
        for written in (parts, *stems) if by_stem else (parts,):
            for tail in _tails(written):
                if found := self._by_name.get(tail) or self._by_tail.get(tail):
                    return found
        return set()

    def of_other_folders(self, matched: Mapping[str, int]) -> set[Parts]:
        """Returns the folders whose files are here, and are not the images they are matched to."""
        differences: dict[Parts, list[bool]] = defaultdict(list)
        for name, index in matched.items():
            parts, path = parts_of(name), self._paths.get(index)
            if path and len(parts) > 1 and len(differences[parts[:-1]]) < _COMPARED_FILES:
                beside = Path(*path.parts[: -len(parts)], *parts)  # or an absolute path itself
                with suppress(OSError, ValueError):
                    if beside.is_file() and beside.suffix == path.suffix:
                        differences[parts[:-1]].append(not _is_same_content(beside, path))
        return {folder for folder, seen in differences.items() if 2 * sum(seen) > len(seen)}

    def contradicts(self, name: str, index: int) -> bool:
        """Tells whether a name and its image's name are in different folders, as day and night."""
        written, known = (_telling(parts_of(x)[:-1]) for x in (name, self.names[index]))
        if not (written and known) or is_whole(self.names[index]):
            return False
        folder = written[-1]
        is_alike = any(x.startswith(folder) or folder.startswith(x) for x in known)
        return not (is_alike or folder in map(str.lower, self._location(index)))

    def rightful(self, rivals: Sequence[str], index: int) -> str | None:
        """Returns the one of several names that is this image's, if folder or extension tells."""
        folders = [set(parts_of(name)[:-1]) for name in rivals]
        shared, location = set.intersection(*folders), set(self._location(index))
        own = parts_of(self.names[index])
        if all(folder == shared for folder in folders):
            fitting = [name for name in rivals if parts_of(name)[-1] == own[-1]]
        else:
            telling = (folder - shared for folder in folders)
            fitting = [
                x for x, parts in zip(rivals, telling, strict=True) if parts and parts <= location
            ]
        exact = [name for name in rivals if parts_of(name) == own]
        return next((names[0] for names in (fitting, exact) if len(names) == 1), None)

    def _location(self, index: int) -> Parts:
        path = self._paths.get(index)
        return (
            *self._source,
            *(path.parts[:-1] if path else ()),
            *parts_of(self.names[index])[:-1],
        )


def parts_of(name: str) -> Parts:
    """Splits a path of any system. Spellings of one letter, in Latin-1 too, become the same."""
    text = unicodedata.normalize("NFC", portable(name).translate(_LATIN_1))
    return PurePosixPath(text).parts or ("",)


def is_whole(name: str) -> bool:
    """Tells an absolute path, of any system. It may be from before the images were moved."""
    return parts_of(name)[0].endswith(("/", ":"))


def is_number(value: object) -> bool:
    return str(value).removesuffix(".0").isdecimal()


def as_number(stem: str) -> str:
    return stem.removesuffix(".0").lstrip("0") or "0" if is_number(stem) else stem


def _as_stem(parts: Parts) -> Parts:
    """Replaces a file's name by its stem, with a slash to keep it apart from whole names."""
    return *parts[:-1], f"{as_number(PurePosixPath(parts[-1]).stem)}/"


def _tails(parts: Parts) -> Iterator[Parts]:
    return (parts[start:] for start in range(len(parts)))


def _telling(folders: Iterable[str]) -> list[str]:
    names = (folder.lower() for folder in folders)
    return [name for name in names if name not in ("/", "..") and not name.startswith(_CONTAINERS)]


def _is_same_content(first: Path, second: Path) -> bool:
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
