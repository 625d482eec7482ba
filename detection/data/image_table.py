"""The user's CSV file of facts on each image, such as its camera or the weather."""

import csv
import io
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from detection.data.dataset import Dataset, Id
from detection.utils.errors import InputError, counted, listing, notify
from detection.utils.files import read_text

_LARGEST_FILE, _LINES_TO_TELL = 1 << 28, 100
_ID_COLUMNS = ("id", "image_id")


def with_fields_from(path: Path, dataset: Dataset) -> Dataset:
    """Adds the table's columns to the fields of the images that its rows name."""
    header, *rows = _read(path)
    key, images = _key_column(path, header, rows, dataset)
    fields: dict[int, dict[str, object]] = {}
    for row, index in zip(rows, images, strict=True):
        if index is None or index >= len(dataset.samples):  # it is not among those that are used
            continue
        values: dict[str, object] = dict(zip(header, row, strict=True))
        del values[header[key]]
        if fields.setdefault(index, values) != values:
            raise InputError(f"{path} has rows for {row[key]} that differ. Keep one of them.")
    if lacking := [x.name for index, x in enumerate(dataset.samples) if index not in fields]:
        notify(f"{path} has no row for {counted(len(lacking), 'image')}: {listing(lacking, 3)}.")
    columns = tuple(name for name in header if name != header[key])
    blank = dict.fromkeys(columns, "")
    samples = (
        replace(sample, fields={**sample.fields, **fields.get(index, blank)})
        for index, sample in enumerate(dataset.samples)
    )
    return replace(dataset, samples=tuple(samples), given_fields=columns)


def _read(path: Path) -> list[list[str]]:
    """Returns the header and the rows, all of one length. Columns without a name are left out."""
    text = read_text(path, _LARGEST_FILE)
    # The delimiter is in the most lines. In a tie, the commas are decimal ones.
    first_lines = [line for line in text.split("\n")[:_LINES_TO_TELL] if line]
    delimiter = max(";\t,", key=lambda mark: sum(mark in line for line in first_lines))
    try:
        lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        table = [[cell.replace("\xa0", " ").strip() for cell in line] for line in lines]
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}.") from None
    table = _from_header(list(filter(any, table)))
    named = [column for column, name in enumerate(table[0]) if name] if table else []
    if len(named) < 2 or len(table) < 2:
        raise InputError(
            f"{path} needs a header such as `file_name,camera`, and then a row for each image."
        )
    if len({table[0][column] for column in named}) < len(named):
        raise InputError(f"{path} has two columns of one name. Rename one.")
    if long := [row for row in table if any(row[len(table[0]) :])]:
        raise InputError(
            f"{path}: the row of {long[0][0]} has more values than the header. Put quotes around a "
            f"value that has `{delimiter}` in it."
        )
    return [[row[column] if column < len(row) else "" for column in named] for row in table]


def _from_header(table: list[list[str]]) -> list[list[str]]:
    """Skips a title and notes, which fill fewer cells. pandas leaves its index column unnamed."""
    filled = [sum(map(bool, row)) for row in table]
    usual = max(statistics.median_low(filled or [0]), 2)
    is_header = (n > 1 and n + (not row[0]) >= usual for n, row in zip(filled, table, strict=True))
    return table[next((place for place, x in enumerate(is_header) if x), len(table)) :]


def _key_column(
    path: Path, header: Sequence[str], rows: Sequence[Sequence[str]], dataset: Dataset
) -> tuple[int, list[int | None]]:
    """Finds the column that names the most images, and returns it with each row's image."""
    names = [str(x.path.absolute()) if x.path else x.name for x in dataset.samples]
    by_name = _finder(path, [*names, *dataset.other_image_names])
    ids: list[Id] = [*(sample.id for sample in dataset.samples), *dataset.other_image_ids]
    by_id = {str(x): index for index, x in enumerate(ids)}
    by_own_name = {sample.name: index for index, sample in enumerate(dataset.samples)}

    def images(column: int) -> list[int | None]:
        cells = [row[column] for row in rows]
        if header[column].lower() in _ID_COLUMNS and by_id.keys() & cells:
            return list(map(by_id.get, cells))
        return [by_own_name[x] if x in by_own_name else by_name(x) for x in cells]

    found = [images(column) for column in range(len(header))]
    key = max(range(len(header)), key=lambda column: len(set(found[column]) - {None}))
    if by_name(header[key]) is not None:
        raise InputError(f"{path} has no header. Add a first line such as `file_name,camera`.")
    if set(found[key]) == {None}:
        raise InputError(
            f"No column of {path} names the dataset's images. Give each row a file name such as "
            f"{dataset.samples[0].name}, or an id under `image_id`."
        )
    return key, found[key]


def _as_path(name: str) -> PurePosixPath:
    """Reads a path as Windows would, where a table's author may have typed it."""
    return PurePosixPath(name.replace("\\", "/").casefold())


def _finder(path: Path, names: Sequence[str]) -> Callable[[str], int | None]:
    """Finds an image by the longest end of its path that a name shares. The suffix is optional."""
    endings: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for index, name in enumerate(names):
        file = _as_path(name)
        for parts in (file.parts, (*file.parts[:-1], file.stem)):
            for start in range(len(parts)):
                endings[parts[start:]].add(index)

    def find(name: str) -> int | None:
        parts = _as_path(name).parts
        found = next((endings[x] for n in range(len(parts)) if (x := parts[n:]) in endings), None)
        if found and len(found) > 1:
            if not PurePosixPath(name).suffix[1:].isalpha():  # such as a camera's number
                return None
            raise InputError(
                f"{path}: {name} fits {len(found)} of the dataset's images. Add their folders to "
                "the names, as in day/1.jpg."
            )
        return min(found) if found else None

    return find
