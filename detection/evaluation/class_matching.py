"""Which of a dataset's categories each of a model's classes stands for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from detection.class_names import ASSUMING_COCO, coco_names, plain_name
from detection.data.dataset import Dataset
from detection.errors import InputError, listing, notices


@dataclass(frozen=True)
class ClassMatch:
    categories: dict[int, int]  # from a class to an index into the dataset's categories
    method: str


def match_classes(names: Sequence[str] | None, classes: int, dataset: Dataset) -> ClassMatch:
    """By name. A model without names is taken for a COCO model if it can be, else goes by order."""
    if names is None:
        return _match_unnamed(classes, dataset)
    matched = _by_name(names, dataset)
    theirs = [category.name for category in dataset.categories]
    if not matched:
        raise InputError(
            f"The model and the dataset have no class name in common. The model's: "
            f"{listing(names, 12)}. The dataset's: {listing(theirs, 12)}. If they are the same "
            "classes under other names, list the dataset's names in the model's order and give "
            "that file as --class-name-path. For latency alone, use --no-eval."
        )
    if missing := dataset.unmatched(matched.values()):
        notices.warning(
            f"The model has no class for {listing(missing)}: "
            "those objects are left out of the scores."
        )
    return ClassMatch(matched, "by name")


def _match_unnamed(classes: int, dataset: Dataset) -> ClassMatch:
    coco = coco_names()
    matched = _by_name(coco, dataset) if classes == len(coco) else {}
    if matched and not dataset.unmatched(matched.values()):
        notices.warning(ASSUMING_COCO)
        return ClassMatch(matched, "by name, assuming COCO's classes")
    if classes != len(dataset.categories):
        raise InputError(
            f"The model does not name its {classes} classes, and the dataset has "
            f"{len(dataset.categories)} ({listing([entry.name for entry in dataset.categories])}). "
            "Give the model's names with --class-name-path, or use --no-eval."
        )
    notices.warning(
        "The model does not name its classes, so they are matched to the dataset's categories in "
        "the order of their ids. If that is wrong, so are the scores: give --class-name-path."
    )
    return ClassMatch({index: index for index in range(classes)}, "by order")


def _by_name(names: Sequence[str], dataset: Dataset) -> dict[int, int]:
    ours = [plain_name(name) for name in names]
    theirs = [plain_name(category.name) for category in dataset.categories]
    shared = set(ours) & set(theirs)
    for owner, plain in (("model", ours), ("dataset", theirs)):
        repeated = [name for name, count in Counter(plain).items() if count > 1 and name in shared]
        if repeated:
            raise InputError(
                f"The {owner} has several classes named {listing(repeated)}, so classes cannot be "
                "matched by name. Rename all but one."
            )
    index = {name: position for position, name in enumerate(theirs)}
    return {label: index[name] for label, name in enumerate(ours) if name in shared}
