"""The fields of an object in a label file: its numbers, and those that change what a box means."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from detection.data.formats.box_formats import Box, to_xywh

NO_IGNORE_FIELD = "none"  # as dataset.ignore_field, it turns every marker off
MOST_PIXELS_ACROSS = 1e7  # a whole-slide scan has some 2e5

# In lower case and without underscores.
_IGNORING = frozenset({"ignore", "ignored", "ignoreflag", "isignored", "difficult", "uncertain"})
_GROUPING = frozenset({"isgroupof", "groupof"})  # Open Images' name for a crowd


def pixels(value: Any, name: str, most: float = MOST_PIXELS_ACROSS) -> float:
    """Reads a coordinate, a side or an area, which may be quoted. Raises ValueError if absurd."""
    try:
        number = float(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ValueError(f"{name} has {reprlib.repr(value)}, which is not a number") from None
    except OverflowError:
        number = math.inf
    if not abs(number) <= most:
        problem = f"beyond the limit of {most:,.0f}" if math.isfinite(number) else "not finite"
        raise ValueError(f"{name} has {reprlib.repr(value)}, which is {problem}")
    return number


def is_set(value: Any) -> bool:
    """Tells whether a flag is true or an angle is non-zero, however a tool has written it."""
    text = str(value or 0).strip().lower()
    try:
        return abs(float(text)) % 360 > 0
    except ValueError:
        return text in ("true", "yes")


def markers(fields: Mapping[str, Any], ignore_field: str) -> tuple[bool, bool]:
    """Returns whether an object's fields mark it as a crowd, and whether as ignored."""
    is_crowd = is_ignored = False
    for name, value in fields.items():
        plain = name.lower().replace("_", "")
        if plain == "iscrowd" or (plain in _GROUPING and ignore_field != NO_IGNORE_FIELD):
            is_crowd |= is_set(value)
        elif (plain in _IGNORING or name == ignore_field) and ignore_field != NO_IGNORE_FIELD:
            is_ignored |= is_set(value)
    return is_crowd, is_ignored


def rotation(attributes: Mapping[str, Any]) -> float:
    """Returns the degrees by which CVAT has turned a box about its centre."""
    degrees = attributes.get("rotation")
    return pixels(degrees, "rotation") if is_set(degrees) else 0.0


def enclosing_rotated(box: Box, degrees: float) -> Box:
    """Returns the axis-aligned box around one that is turned about its centre."""
    angle = math.radians(degrees)
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    x, y, width, height = box
    sides = width * cos + height * sin, width * sin + height * cos
    return to_xywh((x + width / 2, y + height / 2, *sides), "cxcywh")


def refuse_unknown_angle(fields: Mapping[str, Any], usual: str) -> None:
    """Raises ValueError for an angle beside a box, whose unit and pivot differ between tools."""
    for name in ("rotation", "angle"):
        if name in fields and is_set(fields[name]):
            raise ValueError(
                f"`{name}` is set, but rotated boxes are not supported. Write the enclosing box "
                f"and remove `{name}`. If the box is that already, set `dataset.box_format {usual}`"
            )


def as_xywh(box: Sequence[float], mode: Any) -> Box:
    """Converts a box by Detectron2's `bbox_mode`. None is COCO's own."""
    name = str(mode).upper().removeprefix("BOXMODE.")
    if name in ("0", "XYXY", "XYXY_ABS"):
        return to_xywh(box, "xyxy")
    if name in ("NONE", "1", "XYWH", "XYWH_ABS"):
        return to_xywh(box, "xywh")
    raise ValueError(
        f"bbox_mode {str(mode)[:20]} is not supported: write x, y, width, height in pixels"
    )
