"""Matching a dict from file names to detections with a dataset's images and categories."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from detection.data.dataset import Dataset
from detection.evaluation.class_matching import ClassMatch, match_classes
from detection.evaluation.image_names import ImageNames, is_whole, parts_of
from detection.evaluation.result_boxes import read_boxes
from detection.evaluation.result_ids import Conventions
from detection.evaluation.results import Results, tabulate_results
from detection.evaluation.results_file import describe_gaps, refuse_absurd_numbers
from detection.processing.predictions import as_detections
from detection.structures import Detections
from detection.utils.errors import InputError, listing

_ORIGIN = "The results"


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
    class_names: Sequence[str] | None,
    class_map: Mapping[str, str],
    conventions: Conventions,
) -> tuple[Results, ClassMatch]:
    """Makes the table that is scored. Images that a subset leaves out are dropped.

    Labels are matched as a model's classes are: by name, or without names by order.
    """
    classes = len(class_names or ()) or len(dataset.categories) - dataset.has_spare_category
    match = match_classes(class_names, classes, dataset, class_map)
    found, mapped = {}, list(match.categories)
    for index, name in sorted(_keys_by_image(list(predictions), dataset, conventions).items()):
        subject = f"The results for {name} are invalid:"
        checked = as_detections(predictions[name], classes, subject, are_corners=False)
        if index < len(dataset.samples):
            found[index] = checked[np.isin(checked.labels, mapped)]
    results = tabulate_results(found, match.categories)
    results[:, 1:5] = np.vstack([np.zeros((0, 4)), *(image.boxes for image in found.values())])
    refuse_absurd_numbers(_ORIGIN, results)
    boxes = read_boxes(_ORIGIN, results, dataset, conventions.boxes, "xyxy")
    if len(flat := results[(boxes[:, 2:] < 0).any(axis=1)]):
        box = ", ".join(f"{side:g}" for side in flat[0, 1:5])
        raise InputError(
            f"The results for {dataset.samples[int(flat[0, 0])].name} are invalid: the box ({box}) "
            'has a negative size. If it is x, y, width, height, pass box_format="xywh".'
        )
    results[:, 1:5] = boxes.round(3)
    describe_gaps(_ORIGIN, results, dataset)
    return results, match


def _keys_by_image(
    keys: Sequence[Any], dataset: Dataset, conventions: Conventions
) -> dict[int, Any]:
    """Finds each key's image. A key may have more or fewer leading folders than its name."""
    known, taken = ImageNames(dataset), dict[int, Any]()
    for key in keys:
        is_path = isinstance(key, str | os.PathLike)
        fitting = sorted(known.candidates(os.fspath(key), by_stem=False) if is_path else ())
        if not fitting:
            raise InputError(
                f"{dataset.source} has no image {key}. The keys must be the dataset's file names: "
                f"{listing(known.names, 3)}."
            )
        if len(fitting) > 1:
            choices = listing([known.names[index] for index in fitting], 3)
            raise InputError(f"{key} could be any of {choices}. Include its folder in the key.")
        if (other := taken.setdefault(fitting[0], key)) != key:
            raise InputError(f"{other} and {key} are the same image of the dataset. Remove one.")
    matched = {os.fspath(key): index for index, key in taken.items()}
    foreign = known.of_other_folders(matched)
    for name, index in matched.items() if conventions.images == "auto" else ():
        if parts_of(name)[:-1] in foreign or (
            not is_whole(name) and known.contradicts(name, index)
        ):
            raise InputError(
                f"{name} is another image than {known.names[index]} of {dataset.source}. If they "
                'show the same scene, pass image_ids="names".'
            )
    return taken
