"""The entry point: picks the command and turns its outcome into an exit status."""

import atexit
import contextlib
import difflib
import gc
import io
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from detection.cli import parsers
from detection.utils.errors import (
    ChildCrashError,
    GateError,
    InputError,
    LimitError,
    collected_notices,
    printable,
    printed_notices,
)
from detection.utils.extras import TORCH, not_installed
from detection.utils.progress import logging_progress

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_CLEAN_UP = 10
GATE_FAILED = 1
BAD_INPUT = 2
CRASHED = 70
SIGNALLED = 128  # plus the signal's number
INTERRUPTED = 130
BROKEN_PIPE = 141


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


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours, and collecting torch's modules at exit takes a second
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not fail in an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    with signals_as_interruptions():
        return _status_of(list(sys.argv[1:] if argv is None else argv))


def _status_of(argv: list[str]) -> int:
    try:
        _dispatch(argv)
        sys.stdout.flush()
    except GateError:
        return GATE_FAILED
    except InputError as error:
        _tell(f"error: {error}", error)
        if isinstance(error, LimitError):
            return GATE_FAILED
        return CRASHED if isinstance(error, ChildCrashError) else BAD_INPUT
    except Terminated as stop:
        _tell(f"\nStopped by {stop.signal.name}.", stop)
        return SIGNALLED + stop.signal
    except KeyboardInterrupt as interruption:
        _tell("\nInterrupted.", interruption)
        return INTERRUPTED
    except BrokenPipeError:  # as in `--print-summary | head`
        _discard_output()
        return BROKEN_PIPE
    except (Exception, SystemExit) as error:  # left to Python, these would give a gate's status
        if isinstance(error, SystemExit) and not error.code:  # --help
            raise
        return _report_unexpected(error)
    return 0


def _report_unexpected(error: BaseException) -> int:
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):  # torch's words
        _tell("error: Out of memory. Use a smaller --image-size or --batch-size.", error)
        return BAD_INPUT
    if isinstance(error, ModuleNotFoundError) and error.name in TORCH:
        _tell(f"error: {not_installed('This job', TORCH)}", error)
        return BAD_INPUT
    if isinstance(error, OSError) and error.errno:  # a full disk, or a missing permission
        _tell(f"error: The system refused an operation: {error}.", error)
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return BAD_INPUT
    traceback.print_exception(error)
    print("This is a bug in yolometer. Please report it with the lines above.", file=sys.stderr)
    return CRASHED


def _tell(message: str, cause: BaseException) -> None:
    lines = " ".join([message, *getattr(cause, "__notes__", ())]).split("\n")
    with contextlib.suppress(OSError):  # the status must still be the right one
        print(*map(printable, lines), sep="\n", file=sys.stderr)


def _discard_output() -> None:
    """What could not be written would fail again as Python exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(argv: list[str]) -> None:
    """A command's module is slow to import, so it is loaded only after its flags are parsed."""
    command = argv[0] if argv and argv[0] in parsers.COMMANDS else None
    if not command and argv[1:] and argv[1] in parsers.COMMANDS and os.path.lexists(argv[0]):
        raise InputError(f"The command comes first: yolometer {argv[1]} {argv[0]} ...")
    if not command and argv and argv[0].isalpha() and not os.path.lexists(argv[0]):
        for near in difflib.get_close_matches(argv[0], parsers.COMMANDS, n=1, cutoff=0.75):
            raise InputError(f"There is no command {argv[0]}. Did you mean {near}?")
    parser = parsers.COMMANDS.get(command or "", parsers.measure_parser)()
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # its failures get our own messages
    with logging_progress(), printed_notices(), collected_notices() as notices:
        args = parser.parse(argv[1:] if command else argv)
        args.argv, args.notices = argv, notices
        import_module(f"detection.cli.{command or 'measure'}").run(args)
