"""Progress on standard error: bars in a terminal, and for a command's log a line now and then."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

from detection.utils.process_state import ProcessLock

if TYPE_CHECKING:
    from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30.0
_is_shown: ContextVar[bool | None] = ContextVar("is_shown", default=None)
_is_logged = ContextVar("is_logged", default=False)


@cache
def _bar_class() -> "type[tqdm]":
    """Imports tqdm at the first bar, since loading and calling a detector shows none."""
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # the monitor is a thread that would outlive the call

    # tqdm's own lock would fix multiprocessing's start method for the whole process.
    Bar.set_lock(ProcessLock())
    return Bar


@cache
def _lines_class() -> "type[tqdm]":
    class Lines(_bar_class()):  # type: ignore[misc]
        """Prints whole lines, without control codes, and none for work that ends soon."""

        printed_at = 0.0

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            now = time.time()  # tqdm's own clock
            since = max(self.printed_at, getattr(self, "start_t", now))
            if msg is None and now - since >= SECONDS_BETWEEN_LINES:
                self.printed_at = now
                print(str(self).replace("||", "").strip(), file=sys.stderr, flush=True)

        def clear(self, nolock: bool = False) -> None:
            """A line stays."""

    return Lines


def progress_bar(
    items: Iterable[Any] | None = None, *, hidden: bool = False, **options: Any
) -> "tqdm":
    """Returns a bar that disappears when it is done. The options are tqdm's."""
    is_shown = False if hidden else _is_shown.get()
    if is_shown is None and _is_logged.get():
        layout = options.pop(
            "bar_format", "{l_bar}{bar}{r_bar}" if _has_total(items, options) else ""
        )
        options |= {"bar_format": layout.replace("{bar}", "") or None, "miniters": 0}
        return _lines_class()(items, leave=False, **options)
    disable = None if is_shown is None else not is_shown
    return _bar_class()(items, leave=False, disable=disable, **options)


def _has_total(items: Iterable[Any] | None, options: dict[str, Any]) -> bool:
    return bool(options.get("total")) or hasattr(items, "__len__")


@contextmanager
def showing_progress(is_shown: bool) -> Iterator[None]:
    """Shows or hides the bars within the block, whatever standard error is."""
    token = _is_shown.set(is_shown)
    try:
        yield
    finally:
        _is_shown.reset(token)


@contextmanager
def logging_progress() -> Iterator[None]:
    """Turns the block's bars into occasional lines, if standard error is a pipe or a file."""
    token = _is_logged.set(not (sys.stderr and sys.stderr.isatty()))
    try:
        yield
    finally:
        _is_logged.reset(token)


@contextmanager
def heartbeat(what: str) -> Iterator[None]:
    """Logs now and then that the block, whose own progress is not known, is still running."""
    has_ended, start = threading.Event(), time.monotonic()

    def beat() -> None:
        while not has_ended.wait(2 * SECONDS_BETWEEN_LINES):
            seconds = time.monotonic() - start
            print(f"{what} is still running, after {seconds:.0f} s", file=sys.stderr, flush=True)

    if _is_logged.get():
        threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def print_above_bars(line: str) -> None:
    """Prints to standard output without tearing a bar."""
    _bar_class().write(line)
