"""Keeping this machine's folders out of the reports that people send on."""

import os
import re
from pathlib import Path

from detection.utils.files import user_path

_QUOTE = "'\"'\"'"  # an apostrophe, as a shell command has it
_START = re.compile(r"(?:(?<![^\s'\"(=,])|(?<=\bhf:))(?:/|[A-Za-z]:[/\\])(?=[^\s/])")
_SEPARATOR = re.compile(r"[/\\]")
_REST = re.compile(r"(?:[/\\][^\s/\\'\"]*[^\s/\\'\",;:.)])*")


def without_local_paths(text: str) -> str:
    """Shortens the absolute paths in a text.

    One within the working folder becomes relative, so a command still runs there. Any other keeps
    only its last name, as in `.../coco`, or its run's, as in `.../int8/config.yaml`.
    """
    parts, done = [], 0
    for start in (match.start() for match in _START.finditer(text)):
        if start >= done and (end := _end_of_path(text, start)):
            written = text[start:end]
            short = _shortened(Path(written.replace(_QUOTE, "'")))
            parts += [text[done:start], short.replace("'", _QUOTE) if _QUOTE in written else short]
            done = end
    return "".join([*parts, text[done:]])


def _end_of_path(text: str, start: int) -> int | None:
    """Names may hold spaces, so it looks for the folder. A class named /m/0bt9lr is no path."""
    ends = (match.start() for match in _SEPARATOR.finditer(text, start + 3))
    folders = [end for end in ends if os.path.isdir(text[start:end].replace(_QUOTE, "'"))]  # noqa: PTH112
    rest = _REST.match(text, folders[-1]) if folders else None
    return rest.end() if rest else None


def _shortened(path: Path) -> str:
    here, home = Path.cwd(), user_path("~")
    if path.is_relative_to(here) and here not in home.parents:  # from /, it would tell as much
        return str(path.relative_to(here))
    if path == home:
        return "~"
    is_in_run = os.path.isfile(path.parent / "result.json")  # noqa: PTH113
    return str(Path("...", *path.parts[-2 if is_in_run else -1 :]))
