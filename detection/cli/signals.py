"""Making SIGTERM and SIGHUP end a command as Ctrl-C does."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_CLEAN_UP = 10


class Terminated(KeyboardInterrupt):
    """Raised for a signal. Whatever keeps work or cleans up after Ctrl-C does so for this too."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = signal.Signals(number)


@contextmanager
def signals_as_interruptions() -> Iterator[None]:
    """Raises Terminated within the block. A signal that is ignored, as under nohup, stays so."""
    quiet_until, process = 0.0, os.getpid()

    def interrupt(number: int, _: object) -> None:
        nonlocal quiet_until
        if os.getpid() != process:  # a forked helper, which has nothing to keep
            os._exit(0)
        _mute_closed_terminal()
        # A closed terminal signals twice, and a scheduler may signal each process and its group.
        if time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + _SECONDS_TO_CLEAN_UP
            raise Terminated(number)

    may_handle = threading.current_thread() is threading.main_thread()
    handled = [
        number for number in _SIGNALS if may_handle and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in handled:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _mute_closed_terminal() -> None:
    """Or the first message would end the clean-up with an error."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
