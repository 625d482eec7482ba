"""YOLO's text labels: a line per object, `class x y width height` in fractions of the image."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from detection.data.dataset import Annotation
from detection.data.formats.box_formats import Box, BoxFormat, to_xywh
from detection.data.formats.unread_formats import CONVERT, line_format
from detection.utils.errors import InputError, notify
from detection.utils.files import read_text

_SAMPLED_FILES = 200
_NEARLY_ALL, _MOST, _SOME = 0.9, 0.5, 0.2
_REACH = 0.75  # of keypoints from their box's centre, in its sides
_LARGEST_FRACTION = 2.0  # a box may overhang its image, but not by a whole side
_MOST_CLASSES = 100_000


def are_keypoints(files: Sequence[Path], shape: Any) -> bool:
    """Tells whether long lines are a box with keypoints, and not a polygon.

    `shape` is a data.yaml's `kpt_shape`, if any. Raises InputError if the lines could be either.
    """
    rows = _long_rows(files)
    if not rows:
        return bool(shape)
    is_shape = isinstance(shape, list) and all(type(side) is int for side in shape)
    expected = 4 + math.prod(shape) if shape and is_shape else None
    lengths = {len(row) for row in rows}
    if shape and (expected is None or lengths == {expected}):
        return True
    verdict = _look_like_keypoints(rows)
    lines = f"lines with {min(lengths - {expected}) + 1} values in {files[0].parent}"
    if verdict:
        notify(f"Label {lines} are read as a box with keypoints, which is what the values fit.")
    elif verdict is None or expected:
        stated = f" kpt_shape {shape} needs {expected + 1} values per line." if expected else ""
        raise InputError(
            f"Label {lines} may be a polygon, or a box with keypoints.{stated} Set "
            "`dataset.long_labels polygons` or `dataset.long_labels keypoints`."
        )
    return verdict


def _look_like_keypoints(rows: Sequence[Sequence[float]]) -> bool | None:
    """Judges by the values alone. Returns None if they fit a polygon and keypoints alike."""
    # Every object has the same number of keypoints. Boxes in pixels are refused later.
    if len({len(row) for row in rows}) != 1 or not max(rows[0][:4]) <= 2:
        return False
    length, flags = len(rows[0]), {flag for row in rows for flag in row[6::3]}
    has_flags = length % 3 == 1 and flags <= {0, 1, 2}  # of visibility
    steps = [step for step in (3, 2) if (length - 4) % step == 0]  # values per keypoint
    in_box = {step: fmean(_is_box_around_points(row, step) for row in rows) for step in steps}
    boxed = {step for step in steps if in_box[step] >= _NEARLY_ALL}
    stray = {s for s in steps if fmean(_has_stray_second_point(r, s) for r in rows) >= _SOME}
    if length % 2:  # which no polygon has
        return has_flags or bool(boxed)
    if (has_flags and (2 in flags or 3 in boxed)) or boxed & stray:
        return True
    if all(map(_is_rotated_box, rows)):
        return False
    return None if boxed or any(in_box[step] >= _MOST for step in stray) else False


def _is_rotated_box(row: Sequence[float]) -> bool:
    """Tells four corners whose diagonals bisect each other, as a rectangle's do."""
    return len(row) == 8 and all(
        abs(row[axis] + row[axis + 4] - row[axis + 2] - row[axis + 6]) < 0.005 for axis in (0, 1)
    )


def _long_rows(files: Sequence[Path]) -> list[list[float]]:
    """The values after the class, in a sample of the lines that hold more than a box."""
    rows = []
    for path in files[:: max(len(files) // _SAMPLED_FILES, 1)]:
        for _, _, fields in label_lines(path):
            with suppress(ValueError):  # reading the file reports it
                rows += [list(map(float, fields[1:]))] if len(fields) > 6 else []
    return rows


def _keypoints(row: Sequence[float], step: int) -> list[tuple[float, float]]:
    """Returns the labelled keypoints. Unlabelled ones are at (0, 0) or (-1, -1)."""
    return [point for point in zip(row[4::step], row[5::step], strict=True) if max(point) > 0]


def _is_box_around_points(row: Sequence[float], step: int) -> bool:
    x, y, width, height = row[:4]
    is_in_image = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.52
    return is_in_image and all(
        abs(across - x) <= _REACH * width and abs(down - y) <= _REACH * height
        for across, down in _keypoints(row, step)
    )


def _has_stray_second_point(row: Sequence[float], step: int) -> bool:
    """Read as a point of a polygon, a box's width and height lie far from the other points."""
    others = [(row[0], row[1]), *_keypoints(row, step)]
    extent = max(math.dist(a, b) for a in others for b in others)
    return min(math.dist(row[2:4], point) for point in others) > 1.5 * extent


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
