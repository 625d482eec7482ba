"""Finding the files that a dataset names, which were often named on another machine."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from detection.data.images import is_image_name
from detection.data.own_pictures import is_own_folder, own_pictures
from detection.utils.errors import InputError
from detection.utils.files import user_path

_PROBES = 64
_DEEPEST = 4  # parts at the end of a written path that are tried without those before them


def absolute(path: Path) -> Path:
    """Makes a path absolute without following links, since labels lie near an image's link."""
    return Path(os.path.abspath(user_path(path)))  # noqa: PTH100


def portable(written: str) -> str:
    return re.sub(r"\\+", "/", written.strip()).replace("\0", "")


def locate_all(written: Sequence[str], folders: Sequence[Path]) -> list[Path]:
    """Resolves paths with the one rule (a base folder and a path suffix) that finds the most.

    With a rule for each file, a missing val/1.jpg could be replaced by some other 1.jpg.
    """
    names = [PurePosixPath(portable(name)) for name in written]
    rules: list[tuple[Path, Sequence[PurePosixPath]]] = [(folder, names) for folder in folders]
    deepest = max((len(name.parts) for name in names), default=0)
    for kept in range(min(_DEEPEST, deepest), 0, -1):
        tails = [_tail(name, kept) for name in names]
        if tails != names and len(set(tails)) == len(set(names)):
            rules += [(folder, tails) for folder in folders]
    step = max(len(names) // _PROBES, 1)
    folder, chosen = max(
        rules,
        key=lambda rule: sum(os.path.exists(_on_disk(rule[0], x)) for x in rule[1][::step]),  # noqa: PTH110
    )
    return [absolute(_on_disk(folder, name)) for name in chosen]


def _on_disk(folder: Path, name: PurePosixPath) -> Path:
    """Joins a folder and a name, whose accents may be stored as on macOS, or in Latin-1."""
    if str(name).isascii():
        return folder / name
    for part in name.parts:
        composed = unicodedata.normalize("NFC", part)
        latin = os.fsdecode(composed.encode("cp1252", "replace"))
        spellings = (
            folder / x for x in (part, composed, unicodedata.normalize("NFD", part), latin)
        )
        folder = next(filter(os.path.exists, spellings), folder / part)
    return folder


def _tail(name: PurePosixPath, kept: int) -> PurePosixPath:
    return PurePosixPath(*[part for part in name.parts if part not in ("/", "..")][-kept:])


def locate(written: str, named_in: Path, folders: Sequence[Path]) -> Path:
    (path,) = locate_all([written], folders)
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a name that is too long)
        raise InputError(
            f"{named_in} names {written}, and there is no such path in or near "
            f"{absolute(folders[0])}. Fix the path, or choose another --split."
        )
    return path


def children(folder: Path) -> list[Path]:
    """Lists a folder in order, without hidden and archiver files. Empty if it is not a folder."""
    try:
        return sorted(
            path for path in folder.iterdir() if not path.name.startswith((".", "__MAC", "@eaDir"))
        )
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from None


def with_suffix(folder: Path, *suffixes: str) -> list[Path]:
    return [path for path in children(folder) if path.suffix.lower() in suffixes and path.is_file()]


def images_under(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields the images in a folder and its subfolders, except those that yolometer drew."""
    if (real := folder.resolve()) in _above:  # a link that leads back up
        return
    inner = children(folder)
    images = {path for path in inner if is_image_name(path.name) and not path.is_dir()}
    drawn = own_pictures(folder, list(images))
    for path in inner:
        if path in images:
            yield from () if path in drawn else (path,)
        elif path.is_dir() and not is_own_folder(path):
            yield from images_under(path, _above | {real})
