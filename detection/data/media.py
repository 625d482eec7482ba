"""The images and videos that a user names: files, folders and glob patterns."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from detection.data.images import IMAGE_SUFFIXES
from detection.errors import InputError
from detection.structures import Image

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_media(names: Sequence[str]) -> list[Path]:
    """Expands files, folders and glob patterns to image and video files, in order and once each."""
    found: dict[Path, Path] = {}
    for name in names:
        given = Path(name).expanduser()
        if given.is_file():
            paths = [given]
        else:
            paths = sorted(filter(_is_media, given.iterdir() if given.is_dir() else _glob(given)))
        if not paths and given.is_dir():
            raise InputError(
                f"{name} holds no images or videos. For its subfolders, give '{given}/**'."
            )
        if not paths:
            raise InputError(f"No image or video matches {name}. Check the path.")
        for path in paths:
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _glob(pattern: Path) -> Iterator[Path]:
    """Path.glob takes no absolute pattern."""
    return map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207


def _is_media(path: Path) -> bool:
    is_known = path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES
    return is_known and not path.name.startswith(".") and path.is_file()


class Video:
    """Iterates once over the frames of a video, in RGB."""

    def __init__(self, path: Path) -> None:
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # a failure gets our own message
        self._path = path
        self._capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frames_per_second = rate if 0 < rate < 1000 else 25.0
        self.announced_frames = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        self._frames, self._seconds = 0, 0.0  # that have been read

    @property
    def is_cut_short(self) -> bool:
        """Tells, once it has been read, whether it ended before its container says it does."""
        # Some containers store only a duration, and the frame rate may vary: time counts too.
        reached = max(self._frames, self._seconds * self.frames_per_second + 1)
        slack = min(0.02 * self.announced_frames, self.frames_per_second) + 1
        return reached < self.announced_frames - slack

    def __iter__(self) -> Iterator[Image]:
        try:
            has_frame, frame = self._capture.read()
            if not has_frame:
                raise InputError(
                    f"{self._path} is not a video, or is damaged. Replace or remove it."
                )
            while has_frame:
                self._frames += 1
                self._seconds = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                yield np.asarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), np.uint8)
                has_frame, frame = self._capture.read()
        finally:
            self._capture.release()
