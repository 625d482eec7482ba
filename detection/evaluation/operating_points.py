"""Precision and recall at the score threshold with the best F1, at IoU 0.5.

The evaluators' precision arrays cannot give these: they are interpolated, and sampled.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset
from detection.evaluation.coco_api import CocoApi
from detection.evaluation.results import Results


def outcomes_at_iou_50(
    dataset: Dataset, results: Results, api: CocoApi, cap: int
) -> NDArray[np.float64]:
    """A row per detection that counts: index of the category, score, and 1 if it is right."""
    images = len(dataset.samples)
    cells = results[:, 6].astype(int) * images + results[:, 0].astype(int)
    within_cap = _are_within_cap(cells, results[:, 5], cap)
    occupied = [
        annotation.category * images + index
        for index, sample in enumerate(dataset.samples)
        for annotation in sample.annotations
    ]
    # Most detections are of a class that their image lacks. Only the others need matching.
    contested = np.isin(cells, occupied)
    wrong = results[within_cap & ~contested]
    tables = [np.column_stack([wrong[:, 6], wrong[:, 5], np.zeros(len(wrong))])]
    evaluation = api.match(
        results[within_cap & contested],
        iouThrs=[0.5],
        areaRng=[[0, 1e10]],
        areaRngLbl=["all"],
        maxDets=[cap],
    )
    rows = [
        (cell["category_id"] - 1, score, match > 0)
        for cell in filter(None, evaluation.evalImgs)
        for score, match, ignored in zip(
            cell["dtScores"], cell["dtMatches"][0], cell["dtIgnore"][0], strict=True
        )
        if not ignored
    ]
    return np.concatenate([*tables, np.reshape(rows, (-1, 3))])


def _are_within_cap(
    cells: NDArray[np.int64], scores: NDArray[np.float64], cap: int
) -> NDArray[np.bool_]:
    """Whether each detection is among the best `cap` of its image and category."""
    distinct, counts = np.unique(cells, return_counts=True)
    crowded = np.flatnonzero(np.isin(cells, distinct[counts > cap]))
    crowded = crowded[np.lexsort((-scores[crowded], cells[crowded]))]
    within = np.ones(len(cells), bool)
    within[crowded] = (
        np.arange(len(crowded)) - np.searchsorted(cells[crowded], cells[crowded]) < cap
    )
    return within


def best_f1(outcomes: NDArray[np.float64], objects: int) -> dict[str, Any]:
    """`outcomes` are the scores and verdicts of one category."""
    if not outcomes[:, 1].any():
        return {"recall": 0.0, "f1": 0.0} if objects else {}
    scores, right = outcomes[np.argsort(-outcomes[:, 0])].T
    # A threshold keeps all detections of equal score, or none.
    kept = np.flatnonzero(np.append(scores[:-1] > scores[1:], True)) + 1
    hits = right.cumsum()[kept - 1]
    f1 = 2 * hits / (kept + objects)
    best = f1.argmax()
    return {
        "precision": float(hits[best] / kept[best]),
        "recall": float(hits[best] / objects),
        "f1": float(f1[best]),
        "threshold": float(scores[kept[best] - 1]),
    }
