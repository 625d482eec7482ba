"""Reading the frames of a video or of an animated image."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import PIL.ImageSequence

from detection.data import containers
from detection.data.image_files import check_size, image_errors, pillow_file, pixels_of
from detection.structures import Image, Size
from detection.utils.errors import InputError, counted
from detection.utils.process_state import environment_with

KEPT = "The detections in those are kept. "
_USUAL_RATE = 25.0
_MOST_FAILED_READS = 300  # in a row, after which a video has ended
_LEADING_FRAMES = 4  # of a copied stream, that may refer to a frame before its start
_USUAL_DELAY = 100  # milliseconds for which browsers show a frame that states no duration


@contextmanager
def opencv_name(path: Path) -> Iterator[str]:
    """Yields a name by which OpenCV can open a file. One that is not UTF-8 would crash it."""
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # a failure gets our own message
    name = str(path.absolute())
    if os.fsencode(name) == name.encode(errors="replace"):
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        (link := Path(folder, f"video{path.suffix}")).symlink_to(name)
        yield str(link)


def open_capture(path: Path) -> cv2.VideoCapture:
    with opencv_name(path) as name:
        return cv2.VideoCapture(name, cv2.CAP_FFMPEG)


class Video:
    """Iterates once over the frames of a video, in RGB, each with its time in seconds.

    If the file is truncated or damaged, InputError follows the frames that could be read.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._is_broken = containers.is_broken(path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        self._path, self._capture = path, open_capture(path)
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frames_per_second = rate if 0 < rate < 1000 else _USUAL_RATE
        # In most containers, this is an estimate from the duration.
        self.announced_frames = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def __iter__(self) -> Iterator[tuple[Image, float]]:
        return ((frame, seconds) for _, frame, seconds in self.frames(lambda _: True))

    def frames(self, is_wanted: Callable[[int], bool]) -> Iterator[tuple[int, Image, float]]:
        """Yields only some frames, each after its number from 0. The others are not converted."""
        frames, has_gap = 0, False
        for failed_reads in _grabs(self._capture):
            has_frame, frame = self._capture.retrieve() if is_wanted(frames) else (True, None)
            has_gap |= not has_frame or bool(failed_reads and frames)
            if has_frame and frame is not None:
                pixels = np.asarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), np.uint8)
                yield frames, pixels, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            frames += has_frame
        if not frames:
            raise InputError(
                f"{self._path} is not a video, is damaged, or has a codec that OpenCV lacks. "
                "Replace or remove it, or convert it to H.264."
            )
        if self._is_broken or has_gap or self._lacks_frames(frames):
            raise _cut_short(self._path, frames)

    def _lacks_frames(self, frames: int) -> bool:
        """Whether announced frames are missing because of damage, and not by design."""
        least = self.announced_frames - _LEADING_FRAMES
        if frames >= least:
            return False
        if not containers.counts_frames(self._path):
            return containers.ends_blank(self._path)
        with environment_with({"OPENCV_FFMPEG_CAPTURE_OPTIONS": "ignore_editlist;1"}):
            capture = open_capture(self._path)
        return sum(1 for _ in _grabs(capture)) < least


def _grabs(capture: cv2.VideoCapture) -> Iterator[int]:
    """Grabs each frame, and yields how many reads failed before it. Then releases the capture."""
    failed_reads = 0
    try:
        while failed_reads < _MOST_FAILED_READS:  # OpenCV reports a damaged frame like the end
            if capture.grab():
                yield failed_reads
                failed_reads = 0
            else:
                failed_reads += 1
    finally:
        capture.release()


class Animation:
    """Iterates like `Video` over an animated GIF, PNG, WebP or AVIF."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with image_errors(path), path.open("rb") as stream:
            file = pillow_file(stream, path)
            file.load()  # only then do all formats give the duration
            self.frames_per_second = 1000 / (file.info.get("duration") or _USUAL_DELAY)
        self.announced_frames = 0  # counting them would read the whole file

    def __iter__(self) -> Iterator[tuple[Image, float]]:
        frames, milliseconds = 0, 0.0
        try:
            with image_errors(self._path), self._path.open("rb") as stream:
                for frame in PIL.ImageSequence.Iterator(pillow_file(stream, self._path)):
                    check_size(Size(*frame.size), self._path)  # a GIF's frames may grow
                    yield pixels_of(frame.convert("RGBA")), milliseconds / 1000
                    frames += 1
                    milliseconds += frame.info.get("duration") or _USUAL_DELAY
        except InputError:
            raise _cut_short(self._path, frames) from None


def _cut_short(path: Path, frames: int) -> InputError:
    return InputError(
        f"{path} is truncated or damaged: only {counted(frames, 'frame')} could be read. "
        + KEPT
        + "Copy or record it again."
    )
