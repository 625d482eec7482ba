"""Thread counts. Each is set for one block, so that a call leaves the process as it found it."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2

from detection.machine import distinct_cores

# OpenCV's count is the whole process's, so of several blocks at once the last one restores it.
_opencv_counts: list[int] = []
_opencv_guard = threading.Lock()


def default_threads() -> int:
    """Returns torch's thread count, or the one that it would start with if it is not imported."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    cores = distinct_cores()
    for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        wanted = os.environ.get(name, "").partition(",")[0].strip()  # the rest is for nested teams
        if wanted.isdecimal() and int(wanted):
            return min(int(wanted), cores)
    return cores


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Runs torch on `count` threads within the block. Does nothing if torch is not imported."""
    torch = sys.modules.get("torch")
    if torch is None or count == (before := torch.get_num_threads()):
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def without_opencv_threads() -> Iterator[None]:
    """Runs OpenCV on the calling thread within the block.

    Its own threads do not survive a fork, and they spin on into the network's time.
    """
    with _opencv_guard:
        _opencv_counts.append(_opencv_counts[0] if _opencv_counts else cv2.getNumThreads())
        cv2.setNumThreads(0)
    try:
        yield
    finally:
        with _opencv_guard:
            before = _opencv_counts.pop()
            if not _opencv_counts:
                cv2.setNumThreads(before)
