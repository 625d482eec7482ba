"""The images and videos that a user names: files, folders and glob patterns."""

import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from detection.data.image_files import RAW_SUFFIXES, UNSUPPORTED_SUFFIXES
from detection.data.images import IMAGE_SUFFIXES
from detection.data.own_pictures import own_pictures
from detection.utils.errors import InputError, counted, listing, notify, shell_command
from detection.utils.files import user_path

_STREAM_SUFFIXES = {".m2ts", ".mts", ".ts"}  # TypeScript has two of them too
VIDEO_SUFFIXES = _STREAM_SUFFIXES | {
    ".264", ".265", ".3g2", ".3gp", ".asf", ".avi", ".dav", ".divx", ".dv", ".f4v", ".flv", ".h264",
    ".h265", ".hevc", ".m2v", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg",
    ".mxf", ".ogv", ".qt", ".vob", ".webm", ".wmv", ".y4m",
}  # fmt: skip
_MEDIA_SUFFIXES = IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES | VIDEO_SUFFIXES
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_media(names: Sequence[str]) -> list[Path]:
    """Expands files, folders and glob patterns to image and video files, in order and once each.

    Images in unsupported formats are among them, so that they are reported as failures.
    """
    found: dict[str, Path] = {}
    subfolders: list[Path] = []
    for name in names:
        given = user_path(name)
        if os.path.isfile(given):  # noqa: PTH113  (Path.is_file raises for a long name)
            paths = [given]
        elif os.path.isdir(given):  # noqa: PTH112
            paths = _media_among(inner := sorted(given.iterdir()))
            subfolders += filter(_holds_media, inner)
            if not paths:
                raise InputError(
                    f"{name} holds no images or videos. For its subfolders, give '{given}/**'."
                )
        else:  # Path.glob takes no absolute pattern
            paths = _media_among(map(Path, glob.glob(str(given), recursive=True)))  # noqa: PTH207
        if not paths:
            raise InputError(f"No image or video matches {name}. Check the path.")
        for path in paths:
            found.setdefault(os.path.realpath(path), path)
    searched = {os.path.realpath(path.parent) for path in found.values()}
    if left := [folder for folder in subfolders if os.path.realpath(folder) not in searched]:
        pattern = shell_command([f"{glob.escape(str(left[0].parent))}/**"])
        notify(f"Subfolders are not searched: {listing(left, 3)}. To include them, give {pattern}.")
    return list(found.values())


def _media_among(paths: Iterable[Path]) -> list[Path]:
    media = sorted(filter(_is_media, paths))
    developed = {path.with_suffix("") for path in media if path.suffix.lower() in IMAGE_SUFFIXES}
    raw = {x for x in media if x.suffix.lower() in RAW_SUFFIXES and x.with_suffix("") in developed}
    if raw:
        notify(
            f"Skipped {counted(len(raw), 'camera raw file')} with an image of the same name: "
            f"{listing(sorted(raw), 3)}."
        )
    return [path for path in media if path not in raw]


def _is_media(path: Path) -> bool:
    suffix = path.suffix.lower()
    if path.name.startswith("."):
        return False
    if not os.path.isfile(path):  # noqa: PTH113  (a link to nowhere is reported when it is read)
        return suffix in _MEDIA_SUFFIXES and not os.path.exists(path)  # noqa: PTH110
    if suffix in _MEDIA_SUFFIXES - _STREAM_SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError:
        return suffix in _STREAM_SUFFIXES
    if suffix in _STREAM_SUFFIXES:
        return b"\0" in start
    return start.startswith(_IMAGE_STARTS) or start[8:12] in (b"WEBP", b"avif", b"heic")


def _holds_media(folder: Path) -> bool:
    """Whether a visible folder holds images or videos at any depth, other than our own."""
    for parent, _, names in () if folder.name.startswith(".") else os.walk(folder):
        media = [Path(parent, x) for x in names if Path(x).suffix.lower() in _MEDIA_SUFFIXES]
        if set(media) - own_pictures(Path(parent), media):
            return True
    return False
