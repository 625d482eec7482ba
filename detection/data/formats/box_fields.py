"""Fields that some tools add to an object, and that change what its box means."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from detection.errors import notify

_IGNORING = frozenset(
    {"ignore", "ignored", "ignore_flag", "difficult", "uncertain", "is_group_of", "IsGroupOf"}
)
_TURNING = frozenset({"rotation", "angle"})
_KNOWN = _IGNORING | _TURNING


def is_set(value: Any) -> bool:
    """Reads a flag, or tells an angle from none, however a tool has spelt it."""
    text = str(value or 0).strip().lower()
    try:
        return float(text) % 360 != 0
    except ValueError:
        return text in ("true", "yes")


def unread(fields: Mapping[str, Any], ignore_field: str) -> list[str]:
    """Names an object's fields that are set, and that scoring does not honour."""
    return [
        name for name in fields.keys() & _KNOWN if name != ignore_field and is_set(fields[name])
    ]


def warn_of_unread(source: object, counts: Counter[str], unit: str) -> None:
    """Gives a notice for each name that `unread` gave. `unit` is what was counted."""
    for name, count in sorted(counts.items()):
        effect = (
            "Each box is scored upright, as it is written."
            if name in _TURNING
            else "Such objects are scored like any other, as pycocotools does. To ignore them, set "
            f"`dataset.ignore_field {name}`."
        )
        notify(f"{source}: `{name}` is set in {count} of the {unit}, and is not honoured. {effect}")


def as_xywh(box: Sequence[float], mode: Any) -> tuple[float, float, float, float]:
    """Converts a box by Detectron2's `bbox_mode`. None is COCO's own."""
    x, y, third, fourth = box
    name = str(mode).upper().removeprefix("BOXMODE.")
    if name in ("0", "XYXY", "XYXY_ABS"):
        return x, y, third - x, fourth - y
    if name in ("NONE", "1", "XYWH", "XYWH_ABS"):
        return x, y, third, fourth
    raise ValueError(f"bbox_mode {str(mode)[:20]} is not read: write x, y, width, height in pixels")
