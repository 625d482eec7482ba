"""Matching a dict from file names to detections with a dataset's images and categories."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from detection.data.dataset import Dataset, Sample
from detection.errors import InputError, listing
from detection.evaluation.class_matching import ClassMatch, match_classes
from detection.evaluation.results import Results, tabulate_results
from detection.evaluation.results_file import check_results
from detection.postprocess.predictions import as_detections
from detection.structures import Detections


def names_in(predictions: Mapping[Any, Any]) -> list[str] | None:
    """The class names that the `Detections` carry, if any do."""
    carried = {
        tuple(found.class_names)
        for found in predictions.values()
        if isinstance(found, Detections) and found.class_names
    }
    if len(carried) > 1:
        raise InputError("The detections have different class names. Score one model at a time.")
    return list(carried.pop()) if carried else None


def tabulate_by_name(
    predictions: Mapping[Any, Any],
    dataset: Dataset,
    whole: Dataset,
    class_names: Sequence[str] | None,
    class_map: Mapping[str, str],
) -> tuple[Results, ClassMatch]:
    """Makes the table that is scored. Images of `whole` that `dataset` leaves out are dropped.

    Labels are matched as a model's classes are: by name, or without names by order.
    """
    classes = len(class_names or ()) or len(dataset.categories) - dataset.has_spare_category
    match = match_classes(class_names, classes, dataset, class_map)
    indices = {sample.id: index for index, sample in enumerate(dataset.samples)}
    found = {}
    for name, sample in _samples_named(list(predictions), whole).items():
        checked = as_detections(predictions[name], classes, f"The results for {name} are invalid:")
        if sample.id in indices:
            found[indices[sample.id]] = checked
    results = tabulate_results(found, match.categories)
    check_results("The results", results, dataset)
    return results, match


def _samples_named(names: Sequence[Any], dataset: Dataset) -> dict[Any, Sample]:
    """Finds each name's sample. A name may have more or fewer leading folders than it."""
    by_file_name: dict[str, list[Sample]] = defaultdict(list)
    for sample in dataset.samples:
        by_file_name[_parts(sample.name)[-1]].append(sample)
    named: dict[Any, Sample] = {}
    taken: dict[Any, Any] = {}
    for name in names:
        parts = _parts(os.fspath(name)) if isinstance(name, str | os.PathLike) else ("",)
        fitting = _best_fitting(parts, by_file_name.get(parts[-1], []))
        if not fitting:
            examples = listing([sample.name for sample in dataset.samples], 3)
            raise InputError(
                f"{dataset.source} has no image {name}. The keys must be the dataset's file names: "
                f"{examples}."
            )
        if len(fitting) > 1:
            choices = listing([sample.name for sample in fitting], 3)
            raise InputError(f"{name} could be any of {choices}. Include its folder in the key.")
        if (other := taken.setdefault(fitting[0].id, name)) != name:
            raise InputError(f"{other} and {name} are the same image. Remove one.")
        named[name] = fitting[0]
    return named


def _best_fitting(parts: tuple[str, ...], namesakes: Sequence[Sample]) -> list[Sample]:
    """Returns the samples whose path shares the longest suffix. An exact match wins."""
    fits = []
    for sample in namesakes:
        known = _parts(sample.name)
        shared = min(len(known), len(parts))
        if known[-shared:] == parts[-shared:]:
            fits.append(((shared, known == parts), sample))
    best = max((fit for fit, _ in fits), default=None)
    return [sample for fit, sample in fits if fit == best]


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(name.replace("\\", "/")).parts or ("",)
