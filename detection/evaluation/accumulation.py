"""COCO's precision and recall arrays, from our own matching."""

from collections.abc import Sequence

import numpy as np

from detection.evaluation.matching import ANY_AREA, BITS, Matching
from detection.evaluation.overlaps import Array

RECALLS = np.linspace(0, 1, 101)
_SIZES = ((0.0, 32.0**2), (32.0**2, 96.0**2), (96.0**2, ANY_AREA[1]))  # small, medium and large


def accumulate(matching: Matching, cap: int, caps: Sequence[int]) -> tuple[Array, Array]:
    """Computes precision (IoU, recall, class, area) at `cap`, and recall (IoU, class, area, cap).

    Both are -1 where a class has no object of that size, as in the COCO libraries.
    """
    by_area = [matching.overall, *map(matching.outcomes, _SIZES)]
    categories, found = matching.categories, matching.found.category
    precision = np.full((len(BITS), len(RECALLS), len(categories), len(by_area)), -1.0)
    recall = np.full((len(BITS), len(categories), len(by_area), len(caps)), -1.0)
    for area, outcomes in enumerate(by_area):
        wanted = matching.labels.boxes.category[outcomes.is_wanted]
        for category, objects in zip(*np.unique(wanted, return_counts=True), strict=True):
            at = np.searchsorted(categories, category)
            span = slice(*np.searchsorted(found, [category, category + 1]))
            rank, is_right = matching.rank[span], outcomes.right[span] & BITS[:, None] > 0
            is_counted = (outcomes.ignored[span] & BITS[:, None] == 0) & (rank < cap)
            for level, (hits, counted) in enumerate(zip(is_right, is_counted, strict=True)):
                precision[level, :, at, area] = interpolated_precision(hits[counted], objects)
            for index, limit in enumerate(caps):
                recall[:, at, area, index] = is_right[:, rank < limit].sum(axis=1) / objects
    return precision, recall


def interpolated_precision(is_right: Array, objects: int) -> Array:
    """Computes the best precision at or beyond each of RECALLS, for detections best first."""
    kept = np.flatnonzero(is_right) + 1
    hits = np.arange(1, len(kept) + 1)
    precision = hits / (kept + np.spacing(1))  # which rounds as the libraries do
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(hits / max(objects, 1), RECALLS)]
