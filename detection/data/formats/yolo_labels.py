"""YOLO's text labels: a line per object, `class x y width height` in fractions of the image."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from detection.data.dataset import Annotation
from detection.data.formats.unread_formats import CONVERT, line_format
from detection.errors import InputError
from detection.files import read_text

_LARGEST_FRACTION = 2.0  # a box may overhang its image, but not by a whole side
_MOST_CLASSES = 100_000


def read_yolo_labels(path: Path, *, has_keypoints: bool = False) -> list[Annotation]:
    """In fractions. A polygon, `class x1 y1 x2 y2 ...`, becomes the box around it."""
    annotations = []
    for number, line, fields in label_lines(path):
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


def label_lines(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    """Yields the number, text and fields of each line that has any."""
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
        cause = " Pose labels need `dataset.long_labels keypoints`." if len(values) > 5 else ""
        if len(values) == 5:
            cause = " With a score, this is a detection and not a label. An angle is not read."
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
