"""Merging the categories that a class map gives to one class."""

from collections.abc import Mapping
from dataclasses import replace

from detection.data.class_names import name_key
from detection.data.dataset import Dataset


def with_merged_categories(dataset: Dataset, class_map: Mapping[str, str]) -> Dataset:
    """For `crate=item,barrel=item`, moves all objects into one of the two categories."""
    names = [category.name for category in dataset.categories]
    key = name_key(names, class_map)
    wanted = {key(name): key(to) for name, to in class_map.items() if to}
    # A category that already has the class's name joins in, unless it is mapped elsewhere.
    left_out = {key(name) for name, to in class_map.items() if not to}
    first, moves = dict[str, int](), {}
    for index in sorted(dataset.used_categories):
        name = key(names[index])
        if name not in left_out and (target := wanted.get(name, name)) in wanted.values():
            moves[index] = first.setdefault(target, index)
    if not (moves := {index: to for index, to in moves.items() if index != to}):
        return dataset
    samples = (
        replace(
            x,
            annotations=tuple(
                replace(y, category=moves.get(y.category, y.category)) for y in x.annotations
            ),
        )
        for x in dataset.samples
    )
    merged = {
        to: [names[to], *(names[x] for x in moves if moves[x] == to)] for to in moves.values()
    }
    layout = "; ".join(
        filter(
            None,
            [
                dataset.layout,
                *(f"{' and '.join(x)} are scored as one class, {x[0]}" for x in merged.values()),
            ],
        )
    )
    used = dataset.used_categories - moves.keys()
    return replace(dataset, samples=tuple(samples), used_categories=frozenset(used), layout=layout)
