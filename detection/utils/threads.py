"""Thread counts. Each is set for one block, so that a call leaves the process as it found it."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from typing import Any

import cv2

from detection.utils.forking import is_inherited
from detection.utils.machine import distinct_cores
from detection.utils.process_state import overridden

# torch's count in a forked child, by process. Runtimes with their own threads can still use it.
_before_limit: dict[int, int] = {}
_budget: ContextVar[int | None] = ContextVar("thread budget", default=None)


def default_threads() -> int:
    """Returns torch's thread count, or the one that it would start with if it is not imported."""
    if torch := _imported_torch():
        return _before_limit.get(os.getpid()) or torch.get_num_threads()
    cores = distinct_cores()
    for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        wanted = os.environ.get(name, "").partition(",")[0].strip()  # the rest is for nested teams
        if wanted.isdecimal() and int(wanted):
            return min(int(wanted), cores)
    return cores


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Limits torch, and each ONNX Runtime session that is opened, to `count` threads in a block."""
    token = _budget.set(count)
    try:
        with torch_threads(count):
            yield
    finally:
        _budget.reset(token)


def thread_budget() -> int:
    """Returns the count of the enclosing `using_threads`, or else the default."""
    return _budget.get() or default_threads()


def limit_torch_after_fork() -> None:
    """Keeps torch to the calling thread in a forked child, for good.

    OpenMP would wait for ever for the threads of the parent, which the child does not have.
    """
    if is_inherited("torch"):
        _before_limit.setdefault(os.getpid(), default_threads())
        _set_torch_threads(1)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Runs this thread's torch operations on `count` threads, or on one in a forked child.

    Does nothing if torch is not imported.
    """
    limit_torch_after_fork()
    torch = _imported_torch()
    if torch is None or is_inherited("torch") or count == (before := torch.get_num_threads()):
        yield
        return
    _set_torch_threads(count)
    try:
        yield
    finally:
        _set_torch_threads(before)


def torch_threads_initializer() -> Callable[[], None] | None:
    """Returns a thread pool's `initializer` that gives each worker the caller's torch threads."""
    torch = _imported_torch()
    return partial(_set_torch_threads, torch.get_num_threads()) if torch else None


@cache
def _torch_function(name: str) -> Any:
    """Finds a C function of torch or of its OpenMP library. Returns None if they have none."""
    import torch

    # A symbol is looked up in a library's dependencies too, whatever the wheel calls them.
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


def _imported_torch() -> Any:
    """Returns torch if it is imported. It waits for another thread that is still importing it."""
    return import_module("torch") if sys.modules.get("torch") else None


def _set_torch_threads(count: int) -> None:
    """Sets the calling thread's count. torch's own setter also sets that of every new thread."""
    torch = _imported_torch()
    if torch.get_num_threads() == count:  # a thread's first call also sets its initial count
        return
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if function := _torch_function(name):
            function(count)
    if torch.get_num_threads() != count:  # a build without OpenMP has only the process's count
        torch.set_num_threads(count)


def without_opencv_threads() -> AbstractContextManager[None]:
    """Runs OpenCV on the calling thread within the block. Its count is the whole process's.

    Its own threads do not survive a fork, and they spin on into the network's time.
    """
    if is_inherited("cv2"):  # a thread of the parent may have held the lock of its pool
        return nullcontext()
    return overridden(cv2, cv2.getNumThreads, cv2.setNumThreads, 0)
