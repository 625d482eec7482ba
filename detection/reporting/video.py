"""Writing annotated frames as a video."""

from pathlib import Path

import cv2

from detection.errors import InputError
from detection.structures import Image


class VideoWriter:
    """MPEG-4, the one codec that every build of OpenCV can write. The first frame sets the size."""

    def __init__(self, path: Path, frames_per_second: float) -> None:
        self._path, self._rate = path, frames_per_second
        self._writer: cv2.VideoWriter | None = None

    def write(self, frame: Image) -> None:
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), (frame.shape[1], frame.shape[0])
            self._writer = cv2.VideoWriter(
                str(self._path.absolute()), cv2.CAP_FFMPEG, codec, self._rate, size
            )
        if not self._writer.isOpened():
            raise InputError(f"Cannot write the video {self._path}. Choose another --output.")
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        """Makes what has been written so far a playable file."""
        if self._writer is not None:
            self._writer.release()
