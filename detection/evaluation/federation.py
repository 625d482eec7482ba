"""LVIS's federated rules (Gupta et al., 2019): an image is checked for only some categories."""

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset
from detection.evaluation.overlaps import Boxes, cells


def are_checked(dataset: Dataset, found: Boxes) -> NDArray[np.bool_]:
    """Tells for each detection whether its category was looked for in its image.

    Only those detections are scored.
    """
    checked = [
        (index, category)
        for index, sample in enumerate(dataset.samples)
        if sample.coverage
        for category in sample.coverage.negative.union(x.category for x in sample.annotations)
    ]
    is_complete = np.array([sample.coverage is None for sample in dataset.samples], bool)
    return is_complete[found.image] | _are_among(found, checked)


def are_partly_labelled(dataset: Dataset, found: Boxes) -> NDArray[np.bool_]:
    """Tells for each detection whether its image may have unlabelled objects of its category.

    Such a detection is no false positive if it matches nothing.
    """
    partly = [
        (index, category)
        for index, sample in enumerate(dataset.samples)
        if sample.coverage
        for category in sample.coverage.not_exhaustive
    ]
    return _are_among(found, partly)


def _are_among(found: Boxes, pairs: list[tuple[int, int]]) -> NDArray[np.bool_]:
    listed = cells(*np.array(pairs, np.int64).reshape(-1, 2).T)
    return np.isin(cells(found.image, found.category), listed)
