"""Fitting class names to a model's labels, which may have gaps or a background class."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from detection.class_names import UNUSED, by_coco_ids, is_placeholder
from detection.errors import InputError, notify

Background = Literal["first", "last"] | None
_COCO_CLASSES, _COCO_LABELS = 80, 91  # in order, and by category id


def fitted_classes(
    given: Mapping[str, Any],
    own_names: Sequence[str] | None,
    own_count: int | None,
    background: Background = None,
) -> tuple[int, tuple[str, ...] | None]:
    """Returns the number of labels, and a name for each if the user or the model gives them.

    Args:
        given: The user's settings. Their names overrule the model's.
        own_names: The names that the model holds.
        own_count: The number of labels, if the model shows it.
        background: Where its family may have a label that a list of names leaves out.
    """
    count, names = given.get("model.n_classes"), given.get("model.class_names") or own_names
    if count and own_count and count != own_count:
        raise InputError(
            f"model.n_classes is {count}, but the model has {own_count}. Leave out --num-classes."
        )
    count = own_count or count
    if not names:
        return count or (_COCO_LABELS if background == "first" else _COCO_CLASSES), None
    if len(names) == _COCO_CLASSES and (count == _COCO_LABELS or (background and not count)):
        spread = by_coco_ids(names)
        if count or spread == by_coco_ids():
            return len(spread), tuple(spread)
    lacks_one = count == len(names) + 1 if count else not is_placeholder(names[0])
    if lacks_one and (background == "first" or count == _COCO_LABELS):
        names = [UNUSED, *names]
    elif lacks_one and background == "last" and count:
        notify(
            f"The model has {count} labels and {len(names)} class names, so its last label is "
            f"taken for the background. If that is another, write {UNUSED} at its place among "
            "the names."
        )
        names = [*names, UNUSED]
    if count and count != len(names):
        raise InputError(
            f"{given.get('model.class_name_path') or 'model.class_names'} has {len(names)} class "
            f"names, but the model has {count} classes. Give one name for each class."
        )
    # A class of that name is only a placeholder in a family that has one.
    return len(names), tuple(UNUSED if background and is_placeholder(x) else x for x in names)
