"""Thread counts that hold for one block, so that a call leaves the process as it found it."""

from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import torch


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Runs torch on `count` threads within the block."""
    before = torch.get_num_threads()
    if count == before:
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
    before = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(before)
