"""YOLO's text labels: a line per object, `class x y width height` in fractions of the image."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from detection.data.dataset import Annotation
from detection.data.formats.unread_formats import CONVERT, line_format
from detection.errors import InputError, notify
from detection.files import read_text

_LARGEST_FRACTION = 2.0  # a box may overhang its image, but not by a whole side
_MOST_CLASSES = 100_000
_SAMPLED_FILES = 200
_NEARLY_ALL, _SOME = 0.9, 0.2


def read_yolo_labels(path: Path, *, has_keypoints: bool = False) -> list[Annotation]:
    """In fractions. A polygon, `class x1 y1 x2 y2 ...`, becomes the box around it."""
    annotations = []
    for number, line, fields in _lines(path):
        try:
            annotations.append(_annotation(fields[:5] if has_keypoints else fields))
        except ValueError as error:
            kind = line_format(line)
            cause = f"this looks like {kind}, which is not read. {CONVERT}" if kind else error
            raise InputError(f"{path}, line {number}: {cause}") from None
    return annotations


def are_yolo_labels(path: Path) -> bool:
    """Tells a label file with objects from any other text file."""
    try:
        return bool(read_yolo_labels(path, has_keypoints=True))
    except InputError:
        return False


def guess_keypoints(files: Sequence[Path]) -> bool:
    """Tells whether long lines are a box with keypoints, and not a polygon. Says so if in doubt."""
    rows = []
    for path in files[:: max(len(files) // _SAMPLED_FILES, 1)]:
        for _, _, fields in _lines(path):
            with suppress(ValueError):  # reading the file reports it
                rows += [list(map(_number, fields[1:]))] if len(fields) > 6 else []
    # Every object has the same number of keypoints. Boxes in pixels are refused later.
    if len({len(row) for row in rows}) != 1 or max(rows[0][:4]) > _LARGEST_FRACTION:
        return False
    flags = {flag for row in rows for flag in row[6::3]}
    has_flags = len(rows[0]) % 3 == 1 and flags <= {0, 1, 2}
    if has_flags and (2 in flags or len(rows[0]) % 2):
        is_certain = True
    else:
        step = 3 if has_flags else 2
        if len(rows[0]) % 2 or fmean(_is_box_around_points(r, step) for r in rows) < _NEARLY_ALL:
            return False
        is_certain = has_flags or fmean(map(_has_stray_second_point, rows)) >= _SOME
    readings = ["a box with keypoints", "a polygon"]
    taken, other = readings if is_certain else readings[::-1]
    notify(
        f"Lines of {len(rows[0]) + 1} values, as in {files[0].parent}, are read as {taken}. If "
        f"each is {other}, set `dataset.long_labels {'polygons' if is_certain else 'keypoints'}`."
    )
    return is_certain


def _is_box_around_points(row: Sequence[float], step: int) -> bool:
    x, y, width, height = row[:4]
    points = [p for p in zip(row[4::step], row[5::step], strict=False) if p != (0, 0)]  # unlabelled
    is_in_image = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.52
    return is_in_image and all(
        abs(across - x) <= 0.6 * width and abs(down - y) <= 0.6 * height for across, down in points
    )


def _has_stray_second_point(row: Sequence[float]) -> bool:
    """Read as a point of a polygon, a box's width and height lie far from the other points."""
    first, second, *rest = zip(row[::2], row[1::2], strict=True)
    others = [first, *(point for point in rest if point != (0, 0))]
    extent = max(math.dist(a, b) for a in others for b in others)
    return min(math.dist(second, point) for point in others) > 1.5 * extent


def _lines(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        line = line.partition("#")[0].replace("\ufeff", "")
        if fields := _fields(line):
            yield number, line, fields


def _fields(line: str) -> list[str]:
    """Commas are decimal commas where white space alone separates enough fields."""
    fields = line.split()
    if len(fields) < 5 or any(field.endswith((",", ";")) for field in fields):
        fields = re.split(r"[\s;]+" if ";" in line else r"[\s,]+", line)
    return [field.replace(",", ".") for field in fields if field]


def _annotation(fields: list[str]) -> Annotation:
    label, *values = map(_number, fields)
    if not (label.is_integer() and 0 <= label < _MOST_CLASSES):
        raise ValueError(f"the first value must be a class's number, from 0, not {fields[0]}.")
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        cause = " With a score, this is a detection and not a label." * (len(values) == 5)
        raise ValueError(
            f"it has {len(fields)} values. Write `class x y width height`, or `class x1 y1 x2 y2 "
            f"...` for a polygon.{cause}"
        )
    if (largest := max(map(abs, values))) > _LARGEST_FRACTION:
        raise ValueError(
            f"{largest:g} is not a fraction of the image: these look like pixels. "
            "Divide x and width by the image's width, and y and height by its height."
        )
    if len(values) > 4:
        return Annotation.of_corners(values[::2], values[1::2], int(label))
    x, y, width, height = values
    return Annotation((x - width / 2, y - height / 2, width, height), int(label), width * height)


def _number(field: str) -> float:
    try:
        if math.isfinite(value := float(field)):
            return value
    except ValueError:
        pass
    raise ValueError(f"'{field[:40]}' is not a number. Write `class x y width height` in numbers.")
