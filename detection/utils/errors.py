"""How the program tells its user about bad input and about choices made on their behalf."""

import difflib
import logging
import re
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TextIO

from detection.utils.process_state import overridden

notices = logging.getLogger("yolometer")
notices.addHandler(logging.NullHandler())  # a library prints nothing unless it is asked to

# By context, so that calls on other threads and the user's logging setup cannot change a record.
_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("collectors", default=())
_is_muted = ContextVar("is_muted", default=False)
# Control codes, line breaks, marks that reorder a line, and surrogates. Not spaces or joiners.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# People paste passwords that hold / or @. What follows a host's colon is a port, or else one.
_USER_INFO = re.compile(r"(\b(?:https?|ftps?):/+)(?:[^/\s:]*:(?!\d+(?:/|\s|$)).*|[^/\s]*)@", re.I)
_QUERY = re.compile(r"(\b(?:https?|ftps?):/[^\s?]*)\?[^\s'\"]+", re.I)


class InputError(Exception):
    """Raised when an argument, file or dataset is invalid. The message names the cause and fix."""


class ChildCrashError(InputError):
    """A job's process has met a bug, and printed its traceback. A sweep goes on to the next."""


class NotInstalledError(InputError):
    """An optional library is needed. The message has the command that installs it."""


class LimitError(InputError):
    """A limit that the user set cannot be met, so there is no result. The exit status is 1."""


class GateError(Exception):
    """A check that the user asked for has failed, and its result has been printed."""


@contextmanager
def quiet_logger(name: str) -> Iterator[None]:
    """Keeps a library's advice, and that of all its parts, out of our output."""
    existing = list(logging.root.manager.loggerDict)  # another thread may be adding one
    known = [child for child in existing if child.partition(".")[0] == name]
    with ExitStack() as stack:
        for logger in map(logging.getLogger, [name, *known]):
            level = partial(getattr, logger, "level")
            stack.enter_context(overridden(logger, level, logger.setLevel, logging.CRITICAL))
        yield


class ProgressNotice(str):
    """A notice that says what is being done, and nothing about the result."""


def notify(message: str) -> None:
    """Warns the user. The message goes into the run's record, and to the logger `yolometer`."""
    if _is_muted.get():
        return
    lacking = [messages for messages in _collectors.get() if message not in messages]
    if len(lacking) == len(_collectors.get()):
        # A log file cannot hold the stray bytes of a file name that is not in UTF-8.
        notices.warning(printable(message))
    for messages in lacking:
        messages.append(message)


@contextmanager
def collected_notices() -> Iterator[list[str]]:
    """A list that receives the notices given within the block. None is given twice."""
    messages: list[str] = []
    token = _collectors.set((*_collectors.get(), messages))
    try:
        yield messages
    finally:
        _collectors.reset(token)


@contextmanager
def printed_notices() -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_NoticeFormatter())
    notices.addHandler(handler)
    try:
        yield
    finally:
        notices.removeHandler(handler)


class _NoticeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return labelled("note: ", record.getMessage(), sys.stderr)


@contextmanager
def muted_notices() -> Iterator[None]:
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


@contextmanager
def naming_images(names: Sequence[str]) -> Iterator[None]:
    """Adds to any error in the block which images were being run, if they have names."""
    try:
        yield
    except Exception as error:  # a user's own function may raise anything
        where = f"This happened on {listing(names, 3)}."
        if any(names) and isinstance(error, InputError):
            error.args = (f"{error} {where}",)
        elif any(names):
            error.add_note(where)
        raise


def suggestion(word: str, known: Iterable[str], count: int = 1) -> str:
    """A sentence, with a leading space, that offers the nearest known words; or nothing."""
    near = difflib.get_close_matches(word, list(known), n=count, cutoff=0.5)
    return f" Did you mean {' or '.join(near)}?" if near else ""


def counted(number: int, singular: str, plural: str | None = None) -> str:
    """Returns "1 image" or "2 images". `plural` is for words that do not just add an s."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def listing(items: Sequence[object], limit: int = 8) -> str:
    """The first few items, separated by commas, and how many were left out."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def labelled(label: str, text: str, stream: TextIO) -> str:
    """One line in a pipe. In a terminal it breaks between words, and goes on below the text."""
    line = label + printable(text)
    if not stream.isatty():
        return line
    width, indent = shutil.get_terminal_size().columns, " " * len(label)
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def printable(text: str) -> str:
    """Replaces control codes with `?`, and spells out a file name's undecodable bytes."""
    return _UNPRINTABLE.sub(lambda x: _escaped(x[0]) if _is_byte(x[0]) else "?", text)


def shell_command(words: Iterable[object]) -> str:
    """Quotes words as one printable command line, without the credentials of any URL."""
    return " ".join(_quoted(without_credentials(str(word))) for word in words)


def without_credentials(text: str) -> str:
    """Removes the user name, the password and the query (which may be a token) from a URL."""
    return _QUERY.sub(r"\1", _USER_INFO.sub(r"\1", text))


def _quoted(word: str) -> str:
    if not _UNPRINTABLE.search(word):
        return shlex.quote(word)
    word = word.replace("\\", "\\\\").replace("'", "\\'")
    return f"$'{_UNPRINTABLE.sub(lambda x: _escaped(x[0]), word)}'"


def _is_byte(character: str) -> bool:
    return "\udc80" <= character <= "\udcff"  # as os.fsdecode keeps a byte that is not UTF-8


def _escaped(character: str) -> str:
    data = character.encode(errors="surrogateescape" if _is_byte(character) else "surrogatepass")
    return "".join(f"\\x{byte:02x}" for byte in data)
