"""Which of a dataset's categories each of a model's classes stands for."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from detection.class_names import (
    UNUSED,
    assuming_coco,
    coco_names,
    display_names,
    labels_in_use,
    name_key,
    plain_name,
)
from detection.data.dataset import Dataset
from detection.errors import InputError, listing, notify, suggestion

_THE_REST = "*"


@dataclass(frozen=True)
class ClassMatch:
    categories: dict[int, int]  # from a class to an index into the dataset's categories
    method: str


def match_classes(
    names: Sequence[str] | None,
    classes: int,
    dataset: Dataset,
    class_map: Mapping[str, str] | None = None,
) -> ClassMatch:
    """By name. A model without names is taken for a COCO model if it can be, else goes by order.

    `class_map` leads from a category's name to a class's. An empty class leaves the category out.
    """
    if not dataset.names_classes:
        if class_map:
            raise InputError("--class-map needs a dataset that names its classes: give data.yaml.")
        notify(
            "The dataset does not name its classes, so its class numbers are taken to be the "
            "model's. If they are not, the scores are wrong: give --data a data.yaml with names."
        )
        labels = labels_in_use(names, classes)
        if unused := classes - len(labels):
            notify(f"The model's {unused} labels that stand for no class are not counted in that.")
        return ClassMatch({label: index for index, label in enumerate(labels)}, "by order")
    if names is not None:
        return ClassMatch(_by_name(names, dataset, class_map or {}), "by name")

    coco, assumed = coco_names(), display_names(None, classes)
    theirs = {plain_name(category.name) for category in dataset.categories}
    shared = len(theirs & set(map(plain_name, coco)))
    if assumed and (class_map or 2 * shared >= min(len(theirs), len(coco))):
        notify(assuming_coco(classes))
        matched = _by_name(assumed, dataset, class_map or {})
        return ClassMatch(matched, "by name, assuming COCO's classes")
    if class_map:
        raise InputError(
            "--class-map needs a model that names its classes: give --class-name-path."
        )
    return ClassMatch(_by_order(classes, dataset), "by order")


def _by_order(classes: int, dataset: Dataset) -> dict[int, int]:
    categories = dataset.categories
    # A first category without objects is a background class, or Roboflow's parent of the rest.
    first = int(len(categories) == classes + 1 and 0 not in dataset.used_categories)
    order = listing([category.name for category in categories[first:]])
    if classes != len(categories) - first:
        raise InputError(
            f"The model does not name its {classes} classes, and the dataset has "
            f"{len(categories)} ({order}). Give the model's names with --class-name-path, or use "
            "--no-eval."
        )
    notify(
        "The model does not name its classes, so they are matched to the dataset's categories in "
        f"the order of their ids ({order}). If that is wrong, so are the scores: give "
        "--class-name-path."
    )
    return {index: index + first for index in range(classes)}


def _by_name(
    names: Sequence[str], dataset: Dataset, class_map: Mapping[str, str]
) -> dict[int, int]:
    key = name_key(names, [category.name for category in dataset.categories])
    ours, theirs = list(map(key, names)), _mapped(names, dataset, class_map, key)
    with_objects = [theirs[index] for index in dataset.used_categories]
    for owner, own, other in (("model", ours, theirs), ("dataset", with_objects, ours)):
        if repeated := [
            name for name, count in Counter(own).items() if count > 1 and name in other
        ]:
            raise InputError(
                f"The {owner} has several classes named {listing(repeated)}, so classes cannot be "
                "matched by name. Rename all but one."
            )
    # Of two categories with one name, the one with objects comes last and stays.
    order = sorted(range(len(theirs)), key=dataset.used_categories.__contains__)
    index = {theirs[position]: position for position in order}
    matched = {label: index[name] for label, name in enumerate(ours) if name in index}

    left_out = sorted(dataset.used_categories - set(matched.values()))
    unexplained = [dataset.categories[i].name for i in left_out if theirs[i] is not None]
    spare = [name for label, name in enumerate(names) if label not in matched and name != UNUSED]
    # With names left over on both sides, one may be the other's, and its objects would be lost.
    if not matched or (unexplained and spare and _THE_REST not in class_map):
        others = unexplained or [category.name for category in dataset.categories]
        raise InputError(
            f"Some class names cannot be matched. The model's: {listing(spare, 80)}. "
            f"The dataset's: {listing(others, 80)}. Pair them, the dataset's name first, as in "
            f"--class-map '{listing(others[:1])}={spare[0]}'. Pairs are separated by commas; "
            "`NAME=` leaves a category out of the scores, and `*=` all that remain."
        )
    if left_out:
        notify(
            f"The model has no class for {listing(dataset.unmatched(matched.values()))}: "
            "those objects are left out of the scores."
        )
    return matched


def _mapped(
    names: Sequence[str], dataset: Dataset, class_map: Mapping[str, str], key: Callable[[str], str]
) -> list[str | None]:
    """For each category, the key of the class that it asks for; None if it is left out."""
    theirs = [category.name for category in dataset.categories]
    for owner, given, known in (
        ("dataset", class_map, theirs),
        ("model", class_map.values(), names),
    ):
        for name in set(given) - {"", _THE_REST if owner == "dataset" else ""}:
            if key(name) not in map(key, known):
                raise InputError(
                    f"--class-map: the {owner} has no class {name}.{suggestion(name, known)} "
                    "Each pair is the dataset's name, =, and the model's."
                )
    if class_map.get(_THE_REST):
        raise InputError("--class-map: * can only be left out. Write `*=`.")
    wanted = {key(category): key(name) if name else None for category, name in class_map.items()}
    return [wanted.get(name, name) for name in map(key, theirs)]
