"""Reading text as people save it, and writing files that are never left half written."""

import csv
import dataclasses
import hashlib
import io
import json
import os
import stat
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from detection.utils.errors import InputError, printable

SETTINGS_LIMIT = 16 << 20  # bytes; the largest real cfg has some 50 kB
_YAML_LIMIT = 2 << 20
_MOST_YAML_VALUES = 1_000_000  # with each alias counted as what it stands for
_JSON_LIMIT = 8 << 30  # COCO's train2017 has 0.5 GB
_ENCODINGS = ["utf_16", "cp1252"]  # with more, short files in Windows-1252 are misread
_Stored = TypeVar("_Stored")


def user_path(name: str | os.PathLike[str]) -> Path:
    """Returns the path that a user typed. As in a shell, `~name` stays if there is no such user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111, since Path.expanduser raises there


def read_bytes(path: Path, what: str) -> bytes:
    """Reads a model's file. `what` names it in the error."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {what}: {error.strerror}. Check the path.") from None


def _read_limited(path: Path, limit: int) -> bytes:
    try:
        status = path.stat()
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise InputError(f"{path} is a pipe or a device. Give a plain file.")
        if status.st_size > limit:
            raise InputError(
                f"{path} is larger than the limit of {limit >> 20:,} MB for a file of its kind. "
                "Is it the right file?"
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_text(path: Path, limit: int = SETTINGS_LIMIT) -> str:
    """Reads UTF-8, UTF-16 with its byte-order mark, or Windows-1252. Lines end in \\n."""
    return _decoded(_read_limited(path, limit), path)


def _decoded(data: bytes, path: Path) -> str:
    try:  # left to guess, the library reads some valid UTF-8 as Windows-1252
        text: str | None = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        import charset_normalizer  # few files need it, and it is slow to import

        match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS).best()
        text = None if match is None else str(match)
    if text is None or "\0" in text:
        raise InputError(
            f"{path} is not a text file in UTF-8, Windows-1252, or UTF-16 with a byte-order mark. "
            "Check the path, or save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, whose first value YAML would drop without a word, and alias bombs."""

    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, {}) > _MOST_YAML_VALUES:
            raise ValueError(f"its aliases stand for more than {_MOST_YAML_VALUES:,} values.")
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            problem = f"the value is no {node.tag.rpartition(':')[2]}"  # as in `!!bool x`
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _expanded_size(node: yaml.Node, known: dict[int, int]) -> int:
    if id(node) not in known:
        inner = node.value if isinstance(node, yaml.CollectionNode) else []
        inner = (
            [part for pair in inner for part in pair]
            if isinstance(node, yaml.MappingNode)
            else inner
        )
        known[id(node)] = 1 + sum(_expanded_size(child, known) for child in inner)
    return known[id(node)]


def parse_yaml(text: str) -> Any:
    """Parses YAML. Bad text raises YAMLError, ValueError or RecursionError, and nothing else."""
    return yaml.load(text, _StrictLoader)


def read_yaml(path: Path) -> Any:
    try:
        return parse_yaml(read_text(path, _YAML_LIMIT))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with plain spaces, and put a space after the colon in `key: value`"
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}. {fix}.") from None
    except RecursionError:
        raise _too_deep(path) from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None


def read_json(path: Path, kind: Any = Any) -> Any:
    """Reads JSON as the type `kind`, or raises msgspec.ValidationError.

    A quoted number is accepted where `kind` has a number.
    """
    data = _read_limited(path, _JSON_LIMIT)
    try:
        try:
            return msgspec.json.decode(data, type=kind, strict=False)
        except (msgspec.DecodeError, UnicodeError) as error:
            if isinstance(error, msgspec.ValidationError) and kind is not Any:
                raise
        # The slower way also takes other encodings, and the NaN that Python writes.
        return msgspec.convert(json.loads(_decoded(data, path)), kind, strict=False)
    except RecursionError:
        raise _too_deep(path) from None
    except msgspec.ValidationError:
        raise
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Is it cut short?") from None


def read_versioned(path: Path, kind: type[_Stored], newest: int, mend: str) -> _Stored:
    """Reads one of yolometer's JSON files, and checks that its `schema` is at most `newest`.

    `mend` is the sentence that tells the user how to fix a damaged file.
    """
    try:
        content = read_json(path)
        if content["schema"] <= newest:
            return msgspec.convert(content, kind)
    except (InputError, msgspec.ValidationError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, or was not written by yolometer ({error}). {mend}"
        ) from None
    raise InputError(f"{path} was written by a later release. Upgrade yolometer.")


def _too_deep(path: Path) -> InputError:
    return InputError(
        f"{path} is nested hundreds of levels deep, or contains itself. Is it the right file?"
    )


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(path: Path) -> tuple[int, ...]:
    """What changes when a file is written or replaced. Empty if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` only if the block succeeds."""
    partial = path.with_name(f".{path.stem[:48]}.{os.getpid()}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("r+b") as written:  # or a power cut could leave the name without content
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Free some disk space, or choose another path."
        ) from None
    finally:
        if partial.exists():
            partial.unlink()


def remove_partial_files(folder: Path, process: int) -> None:
    """Removes what `atomic_path` was writing, in or below a folder, when a process was killed."""
    with suppress(OSError):
        for partial in folder.rglob(f".*.{process}.partial*"):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8. A file name's undecodable bytes become escapes, which JSON reads back."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: object) -> None:
    """Writes dataclasses and plain values as indented JSON."""
    plain = json.dumps(content, default=dataclasses.asdict, indent=2, ensure_ascii=False)
    write_text(path, plain + "\n")


def write_csv(
    path: Path, header: Iterable[str], rows: Iterable[Iterable[str | float | None]]
) -> None:
    """Writes a table. Text that a spreadsheet would run as a formula gets an apostrophe first."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_as_csv, row) for row in rows)
    write_text(path, text.getvalue())


def _as_csv(cell: str | float | None) -> str | float | None:
    if not isinstance(cell, str):
        return round(cell, 9) if isinstance(cell, float) else cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
