"""Progress bars on standard error. By default they are shown only in a terminal."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

_is_shown: ContextVar[bool | None] = ContextVar("is_shown", default=None)


@cache
def _bar_class() -> "type[tqdm]":
    """Imports tqdm at the first bar, since loading and calling a detector shows none."""
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # the monitor is a thread that would outlive the call

    # tqdm's own lock would fix multiprocessing's start method for the whole process.
    Bar.set_lock(threading.RLock())
    return Bar


def progress_bar(
    items: Iterable[Any] | None = None, *, hidden: bool = False, **options: Any
) -> "tqdm":
    """A bar that disappears when it is done. The options are tqdm's."""
    is_shown = False if hidden else _is_shown.get()
    disable = None if is_shown is None else not is_shown
    return _bar_class()(items, leave=False, disable=disable, **options)


@contextmanager
def showing_progress(is_shown: bool) -> Iterator[None]:
    """Shows or hides the bars within the block, whatever standard error is."""
    token = _is_shown.set(is_shown)
    try:
        yield
    finally:
        _is_shown.reset(token)


def print_above_bars(line: str) -> None:
    """Prints to standard output without tearing a bar."""
    _bar_class().write(line)
