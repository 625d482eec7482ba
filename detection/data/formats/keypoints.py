"""Tells YOLO pose labels (a box, then keypoints) from polygons of the same length."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from detection.data.formats.yolo_labels import label_lines
from detection.errors import notify

_SAMPLED_FILES = 200
_NEARLY_ALL, _SOME = 0.9, 0.2
_REACH = 0.75  # of keypoints from their box's centre, in its sides


def guess_keypoints(files: Sequence[Path]) -> bool:
    """Tells whether long lines are a box with keypoints, and not a polygon. Says so if in doubt."""
    rows = _long_rows(files)
    # Every object has the same number of keypoints. Boxes in pixels are refused later.
    if len({len(row) for row in rows}) != 1 or not max(rows[0][:4]) <= 2:
        return False
    length, flags = len(rows[0]), {flag for row in rows for flag in row[6::3]}
    has_flags = length % 3 == 1 and flags <= {0, 1, 2}  # of visibility
    steps = [step for step in (3, 2) if (length - 4) % step == 0]  # values per keypoint
    boxed = [s for s in steps if fmean(_is_box_around_points(r, s) for r in rows) >= _NEARLY_ALL]
    stray = [s for s in steps if fmean(_has_stray_second_point(r, s) for r in rows) >= _SOME]
    if length % 2:  # which no polygon has
        is_certain = has_flags or bool(boxed)
    else:
        is_certain = (has_flags and (2 in flags or 3 in boxed)) or bool({*boxed} & {*stray})
    if not is_certain and (length % 2 or not (boxed or stray)):
        return False
    readings = ["a box with keypoints", "a polygon"]
    taken, other = readings if is_certain else readings[::-1]
    notify(
        f"Label lines with {len(rows[0]) + 1} values in {files[0].parent} are read as {taken}. If "
        f"each is {other}, set `dataset.long_labels {'polygons' if is_certain else 'keypoints'}`."
    )
    return is_certain


def check_keypoints(files: Sequence[Path], shape: Any) -> None:
    """Warns if the labels do not have the keypoints that a data.yaml's `kpt_shape` states."""
    if not (isinstance(shape, list) and all(type(side) is int for side in shape)):
        return
    expected = 5 + math.prod(shape)
    if others := sorted({len(row) + 1 for row in _long_rows(files)} - {expected}):
        notify(
            f"kpt_shape {shape} needs {expected} values per line, but labels in {files[0].parent} "
            f"have {others[0]}. Each is read as a box with keypoints. If they are polygons, set "
            "`dataset.long_labels polygons`."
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
