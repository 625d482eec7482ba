"""Which of a dataset's categories each of a model's classes stands for."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from detection.data.class_names import (
    UNUSED,
    assuming_coco,
    coco_names,
    display_names,
    labels_in_use,
    name_key,
    plain_name,
)
from detection.data.dataset import Dataset
from detection.utils.errors import InputError, counted, listing, notify, suggestion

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
    wanted: Collection[int] | None = None,
) -> ClassMatch:
    """Matches a model's classes to a dataset's categories, by name where possible.

    A model without names is assumed to have COCO's classes if they fit. Otherwise its classes are
    matched by order.

    `class_map` leads from a category's name to a class's. An empty class leaves the category out.
    Only the `wanted` labels are matched, if there are any.
    """
    match = _match(names, classes, dataset, class_map, wanted)
    kept = {x: index for x, index in match.categories.items() if not wanted or x in wanted}
    return ClassMatch(kept, match.method)


def _match(
    names: Sequence[str] | None,
    classes: int,
    dataset: Dataset,
    class_map: Mapping[str, str] | None,
    wanted: Collection[int] | None,
) -> ClassMatch:
    if not dataset.names_classes:
        if any((class_map or {}).values()):
            raise InputError("--class-map needs a dataset that names its classes: give data.yaml.")
        notify("The dataset does not name its classes, so its class indices are the model's.")
        labels = labels_in_use(names, classes)
        if unused := classes - len(labels):
            notify(
                "The model's class indices are renumbered to skip its "
                f"{counted(unused, 'unused label')}."
            )
        kept = set(categories_to_score(dataset, class_map) if class_map else range(len(labels)))
        return ClassMatch({x: index for index, x in enumerate(labels) if index in kept}, "by order")
    if names is not None:
        return ClassMatch(_by_name(names, dataset, class_map or {}, wanted), "by name")

    coco, assumed = coco_names(), display_names(None, classes)
    dataset_names = {plain_name(category.name) for category in dataset.categories}
    shared = len(dataset_names & set(map(plain_name, coco)))
    if assumed and (class_map or 2 * shared >= min(len(dataset_names), len(coco))):
        notify(assuming_coco(classes))
        matched = _by_name(assumed, dataset, class_map or {}, wanted)
        return ClassMatch(matched, "by name, assuming COCO's classes")
    if class_map:
        raise InputError(
            "--class-map needs a model that names its classes: give --class-name-path."
        )
    return ClassMatch(_by_order(classes, dataset), "by order")


def categories_to_score(dataset: Dataset, class_map: Mapping[str, str]) -> list[int]:
    """Returns the categories that a class map keeps, for detections that use the dataset's own."""
    left_out = {name: "" for name, to in class_map.items() if not to and name != _THE_REST}
    if _THE_REST in class_map:
        notify("--class-map *= has no effect, since COCO results do not list the model's classes.")
    names = [category.name for category in dataset.categories]
    kept_as_named = {name: name for name, to in class_map.items() if to and name != _THE_REST}
    keys = _mapped(names, dataset, kept_as_named | left_out, name_key(names, names))
    kept = [index for index, key in enumerate(keys) if key is not None]
    if not dataset.used_categories.intersection(kept):
        raise InputError("--class-map leaves out every labelled class. Keep at least one.")
    return kept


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
        f"the order of their ids ({order}). --class-name-path gives it names."
    )
    return {index: index + first for index in range(classes)}


def _by_name(
    names: Sequence[str],
    dataset: Dataset,
    class_map: Mapping[str, str],
    wanted: Collection[int] | None,
) -> dict[int, int]:
    key = name_key(names, [category.name for category in dataset.categories])
    model_keys, dataset_keys = list(map(key, names)), _mapped(names, dataset, class_map, key)
    with_objects = [dataset_keys[index] for index in dataset.used_categories]
    for owner, keys, other in (
        ("model", model_keys, set(dataset_keys)),
        ("dataset", with_objects, set(model_keys)),
    ):
        if repeated := [
            name for name, count in Counter(keys).items() if count > 1 and name in other
        ]:
            raise InputError(
                f"The {owner} has several classes named {listing(repeated)}, so classes cannot be "
                "matched by name. Rename all but one."
            )
    # Of two categories with one name, the one with objects comes last and stays.
    order = sorted(range(len(dataset_keys)), key=dataset.used_categories.__contains__)
    index = {dataset_keys[position]: position for position in order}
    matched = {label: index[name] for label, name in enumerate(model_keys) if name in index}

    left_out = sorted(dataset.used_categories - set(matched.values()))
    unexplained = [dataset.categories[i].name for i in left_out if dataset_keys[i] is not None]
    labels = sorted(wanted or range(len(names)))
    spare = [names[label] for label in labels if label not in matched and names[label] != UNUSED]
    # With names left over on both sides, one may be the other's, and its objects would be lost.
    if matched.keys().isdisjoint(labels) or (unexplained and spare and _THE_REST not in class_map):
        others = unexplained or [category.name for category in dataset.categories]
        raise InputError(
            f"Some class names cannot be matched. The model's: {listing(spare, 80)}. The "
            f"dataset's: {listing(others, 80)}. Map them as DATASET_NAME=MODEL_NAME, for example "
            f"--class-map '{listing(others[:1])}={spare[0]}'. Separate several with commas. "
            "`NAME=` leaves a category out of the scores, and `*=` leaves out all unmatched "
            "categories."
        )
    if unexplained and not wanted:
        notify(
            f"The model has no class for {listing(unexplained)}: those objects are left out of the "
            "scores."
        )
    return matched


def _mapped(
    names: Sequence[str], dataset: Dataset, class_map: Mapping[str, str], key: Callable[[str], str]
) -> list[str | None]:
    """For each category, the key of the class that it asks for; None if it is left out."""
    dataset_names = [category.name for category in dataset.categories]
    for owner, given, known in (
        ("dataset", set(class_map) - {_THE_REST}, dataset_names),
        ("model", set(class_map.values()), names),
    ):
        known_keys = set(map(key, known))
        for name in sorted(given - {""}):
            if key(name) not in known_keys:
                other = class_map.get(name, "") if owner == "dataset" else ""
                is_reversed = key(other) in known_keys and key(name) in map(key, names)
                hint = f" Did you mean {other}={name}?" if is_reversed else suggestion(name, known)
                raise InputError(
                    f"--class-map: the {owner} has no class {name}.{hint} Write each entry as "
                    "DATASET_NAME=MODEL_NAME."
                )
    if class_map.get(_THE_REST):
        raise InputError(
            "--class-map: * cannot be mapped to a class. Write `*=` to leave out all unmatched "
            "categories."
        )
    wanted = {key(category): key(name) if name else None for category, name in class_map.items()}
    return [wanted.get(name, name) for name in map(key, dataset_names)]
