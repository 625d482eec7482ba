"""Fitting class names to a model's labels, which may have gaps or a background class."""

from collections.abc import Sequence
from typing import Literal

from detection.config.settings import Settings
from detection.data.class_names import (
    UNUSED,
    by_coco_ids,
    coco_ids,
    coco_names,
    is_placeholder,
    plain_name,
)
from detection.utils.errors import InputError, counted, notify

Background = Literal["first", "last"] | None
_COCO_CLASSES, _COCO_LABELS = 80, 91  # in order, and by category id


def fitted_classes(
    settings: Settings,
    own_names: Sequence[str] | None,
    own_count: int | None,
    background: Background = None,
) -> tuple[int, tuple[str, ...] | None]:
    """Returns the number of labels, and a name for each if the user or the model gives them.

    Args:
        settings: The user's settings. Their names overrule the model's.
        own_names: The names that the model holds.
        own_count: The number of labels, if the model shows it.
        background: Where its family may have a label that a list of names leaves out.
    """
    count = settings.model.n_classes if "model.n_classes" in settings.given else None
    names = settings.model.class_names or own_names
    if count and own_count and count != own_count:
        raise InputError(
            f"model.n_classes is {count}, but the model has {own_count}. Leave out --num-classes. "
            "If the number is from a run's config.yaml, the weights have changed since that run."
        )
    count = own_count or count
    if not names:
        return count or (_COCO_LABELS if background == "first" else _COCO_CLASSES), None
    if count in (None, _COCO_LABELS) and (count or background):
        names = _at_coco_ids(names) or names
    if are_coco_classes(names, count):
        names = by_coco_ids(names)
    lacks_one = count == len(names) + 1 if count else not is_placeholder(names[0])
    if lacks_one and background == "first":
        if not count:
            notify(
                f"The model's label 0 is the background, so the first class name, {names[0]}, is "
                f"used for label 1. If that name means the background, replace it with {UNUSED}."
            )
        names = [UNUSED, *names]
    elif lacks_one and background == "last" and count:
        notify(
            f"The model has {count} labels and {counted(len(names), 'class name')}, so its last "
            "label is assumed to be the background. If a different label is the background, "
            f"insert {UNUSED} at that position in the names."
        )
        names = [*names, UNUSED]
    if count and count != len(names):
        raise InputError(
            f"{settings.model.class_name_path or 'model.class_names'} has "
            f"{counted(len(names), 'class name')}, but the model has "
            f"{counted(count, 'class', 'classes')}. Give one name for each class, and {UNUSED} for "
            "a label that is not used."
        )
    # A class of that name is only a placeholder in a family that has one.
    return len(names), tuple(UNUSED if background and is_placeholder(x) else x for x in names)


def are_coco_classes(names: Sequence[str], labels: int | None) -> bool:
    """Tells that names, in any language, are COCO's 80 for a model that gives its category ids."""
    fits = (len(names), labels) == (_COCO_CLASSES, _COCO_LABELS)
    return fits and not any(map(is_placeholder, names))


def _at_coco_ids(names: Sequence[str]) -> list[str] | None:
    """A name for each id from 0, if these are COCO's: in order, or by id from 0 or from 1."""
    if len(names) == _COCO_CLASSES:
        spread = by_coco_ids(names)
    elif len(names) in (_COCO_LABELS - 1, _COCO_LABELS):
        spread = [UNUSED, *names[1 - _COCO_LABELS :]]
    else:
        return None
    is_coco = [plain_name(spread[x]) for x in coco_ids()] == list(map(plain_name, coco_names()))
    return spread if is_coco else None
