"""YOLO's text labels: a line per object, `class x y width height` in fractions of the image."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from detection.data.dataset import Annotation
from detection.data.formats.box_formats import Box, BoxFormat, to_xywh
from detection.data.formats.unread_formats import CONVERT, line_format
from detection.errors import InputError
from detection.files import read_text

_LARGEST_FRACTION = 2.0  # a box may overhang its image, but not by a whole side
_MOST_CLASSES = 100_000


class YoloLabel(NamedTuple):
    category: int  # the class's number
    values: list[float]  # a box's four numbers, or a polygon's x1 y1 x2 y2 ...

    @property
    def box(self) -> Box:
        """The box by YOLO's own convention, or around the polygon, as x, y, width, height."""
        if len(self.values) > 4:
            return Annotation.of_corners(self.values[::2], self.values[1::2], self.category).box
        return to_xywh(self.values, "cxcywh")

    def annotation(self, category: int, box_format: BoxFormat) -> Annotation:
        """Converts to an annotation, whose box stays in fractions of the image's sides."""
        box = self.box if len(self.values) > 4 else to_xywh(self.values, box_format)
        return Annotation(box, category, box[2] * box[3])


def read_yolo_labels(path: Path, *, has_keypoints: bool = False) -> list[YoloLabel]:
    labels = []
    for number, line, fields in label_lines(path):
        try:
            labels.append(_label(fields[:5] if has_keypoints else fields))
        except ValueError as error:
            kind = line_format(line)
            cause = f"this looks like {kind}, which is not supported. {CONVERT}" if kind else error
            raise InputError(f"{path}, line {number}: {cause}") from None
    return labels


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
    """Splits a line into fields. If white space gives enough of them, commas are decimal commas."""
    fields = line.split()
    if len(fields) < 5 or any(field.endswith((",", ";")) for field in fields):
        fields = re.split(r"[\s;]+" if ";" in line else r"[\s,]+", line)
    return [field.replace(",", ".") for field in fields if field]


def _label(fields: list[str]) -> YoloLabel:
    label, *values = map(_number, fields)
    if not (label.is_integer() and 0 <= label < _MOST_CLASSES):
        raise ValueError(f"the first value must be a class index (0, 1, 2, ...), not {fields[0]}.")
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        cause = " Pose labels need `dataset.long_labels keypoints`." if len(values) > 5 else ""
        if len(values) == 5:
            cause = (
                " If the sixth value is a score, this is a detection and not a label. If it is an "
                "angle, rotated boxes are not supported."
            )
        raise ValueError(
            f"it has {len(fields)} values. Write `class x y width height`, or `class x1 y1 x2 y2 "
            f"...` for a polygon.{cause}"
        )
    if (largest := max(map(abs, values))) > _LARGEST_FRACTION:
        raise ValueError(
            f"{largest:g} is not a fraction of the image: these look like pixels. "
            "Divide x and width by the image's width, and y and height by its height."
        )
    return YoloLabel(int(label), values)


def _number(field: str) -> float:
    try:
        if math.isfinite(value := float(field)):
            return value
    except ValueError:
        pass
    raise ValueError(f"'{field[:40]}' is not a number. Write `class x y width height` in numbers.")
