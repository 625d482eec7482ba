"""Fields that some tools add to an object, and that change what its box means."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from detection.errors import notify, suggestion

_IGNORING = frozenset(
    {"ignore", "ignored", "ignore_flag", "difficult", "uncertain", "is_group_of", "IsGroupOf"}
)
_TURNING = frozenset({"rotation", "angle"})
_KNOWN = _IGNORING | _TURNING


def is_set(value: Any) -> bool:
    """Tells whether a flag is true or an angle is non-zero, however a tool has written it."""
    text = str(value or 0).strip().lower()
    try:
        return float(text) % 360 != 0
    except ValueError:
        return text in ("true", "yes")


def unread(fields: Mapping[str, Any], ignore_field: str) -> list[str]:
    """Returns the names of an object's fields that are set but have no effect on scoring."""
    return [
        name for name in fields.keys() & _KNOWN if name != ignore_field and is_set(fields[name])
    ]


def warn_of_unread(source: object, counts: Counter[str], unit: str) -> None:
    """Warns about each field that `unread` returned. `unit` names what was counted."""
    for name, count in sorted(counts.items()):
        effect = (
            "The angle is not used: each box is scored as an axis-aligned box."
            if name in _TURNING
            else "Such objects are scored like any other, as pycocotools does. To ignore them, set "
            f"`dataset.ignore_field {name}`."
        )
        notify(f"{source}: `{name}` is set in {count} of the {unit}, but has no effect. {effect}")


def warn_of_absent_field(source: object, ignore_field: str, present: Collection[str]) -> None:
    """Warns if `ignore_field` is given but is not among the fields that the objects have."""
    if ignore_field and ignore_field not in present:
        notify(
            f"{source}: no object has the field `{ignore_field}`, so `dataset.ignore_field` has "
            f"no effect.{suggestion(ignore_field, sorted(present))}"
        )


def as_xywh(box: Sequence[float], mode: Any) -> tuple[float, float, float, float]:
    """Converts a box by Detectron2's `bbox_mode`. None is COCO's own."""
    x, y, third, fourth = box
    name = str(mode).upper().removeprefix("BOXMODE.")
    if name in ("0", "XYXY", "XYXY_ABS"):
        return x, y, third - x, fourth - y
    if name in ("NONE", "1", "XYWH", "XYWH_ABS"):
        return x, y, third, fourth
    raise ValueError(
        f"bbox_mode {str(mode)[:20]} is not supported: write x, y, width, height in pixels"
    )
