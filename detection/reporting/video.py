"""Writing annotated frames as a video."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2

from detection.data import containers
from detection.data.video import open_capture, opencv_name
from detection.structures import Image
from detection.utils.errors import InputError
from detection.utils.files import atomic_path

_MOST_TICKS = 0xFFFF  # per second, in MPEG-4


class VideoWriter:
    """MPEG-4, the one codec that every build of OpenCV can write. The first frame sets the size."""

    def __init__(self, path: Path, frames_per_second: float) -> None:
        # OpenCV takes the rate's decimals for ticks.
        digits = next(x for x in (3, 2, 1, 0) if frames_per_second * 10**x <= _MOST_TICKS)
        self._path, self._rate = path, max(round(frames_per_second, digits), 0.01)
        self._writer: cv2.VideoWriter | None = None
        self._frames = 0

    def write(self, frame: Image) -> None:
        if self._writer is None:
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), (frame.shape[1], frame.shape[0])
            with opencv_name(self._path) as name:
                self._writer = cv2.VideoWriter(name, cv2.CAP_FFMPEG, codec, self._rate, size)
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        self._frames += 1

    def close(self) -> bool:
        """Finishes the file, and returns whether it is whole. OpenCV reports no failed write."""
        if self._writer is None or not self._writer.isOpened():
            return False
        self._writer.release()
        frames = open_capture(self._path).get(cv2.CAP_PROP_FRAME_COUNT)
        # The index of the frames is written last. Ctrl-C may have come before a frame was counted.
        return frames >= max(self._frames, 1) and not containers.is_broken(self._path)


@contextmanager
def written_video(path: Path, frames_per_second: float) -> Iterator[VideoWriter]:
    """Yields a writer whose frames become `path` if the block succeeds and the file is whole."""
    with atomic_path(path) as partial:
        partial.touch()  # which gives a reason if it fails
        writer = VideoWriter(partial, frames_per_second)
        try:
            yield writer
        finally:
            is_whole = writer.close()
        if not is_whole:
            raise InputError(
                f"Cannot write {path}: the disk is full, a limit on file size was reached, or "
                "MPEG-4 cannot hold frames of this size. Free some space, or choose another "
                "--output."
            )
