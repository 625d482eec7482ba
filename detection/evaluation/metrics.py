"""The twelve COCO figures, and figures for each class."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset, Id
from detection.evaluation.coco_api import CocoApi
from detection.evaluation.results import Results

MAX_DETECTIONS = 100  # per image and class, as COCO's protocol has it
_IOU_50, _IOU_75 = 0, 5  # positions along the libraries' axis of IoU thresholds
_ALL, _SMALL, _MEDIUM, _LARGE = range(4)  # and along that of areas


@dataclass(frozen=True)
class ClassAccuracy:
    """Precision, recall and F1 are at IoU 0.5, for detections that score `threshold` or more.

    That threshold is the one with the best F1; there is none if no detection is right.
    """

    name: str
    category_id: Id
    objects: int
    ap: float | None
    ap50: float | None
    precision: float | None = None
    recall: float | None = None
    f1: float | None = None
    threshold: float | None = None


@dataclass(frozen=True)
class Accuracy:
    """From 0 to 1; None where the dataset has no such object."""

    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    ar1: float | None
    ar10: float | None
    ar100: float | None
    ar_small: float | None
    ar_medium: float | None
    ar_large: float | None
    images: int
    max_detections: int
    per_class: list[ClassAccuracy]


def evaluate(
    dataset: Dataset, results: Results, categories: Collection[int], backend: str = "hotcoco"
) -> Accuracy:
    """Scores the categories with these indices on all of the dataset's samples."""
    scored = sorted(categories)
    api = CocoApi(dataset, results, backend)
    ids = [index + 1 for index in scored]
    arrays = api.evaluate(catIds=ids).eval
    precision = np.asarray(arrays["precision"])[..., -1]  # IoU, recall, class, area
    recall = np.asarray(arrays["recall"])  # IoU, class, area, cap (1, 10, 100)

    objects = Counter(
        annotation.category
        for sample in dataset.samples
        for annotation in sample.annotations
        if not annotation.crowd
    )
    outcomes = _outcomes_at_iou_50(api, ids)
    per_class = [
        ClassAccuracy(
            name=dataset.categories[index].name,
            category_id=dataset.categories[index].id,
            objects=objects[index],
            ap=_mean(precision[:, :, position, _ALL]),
            ap50=_mean(precision[_IOU_50, :, position, _ALL]),
            **_best_f1(np.array(outcomes[index + 1]).reshape(-1, 2), objects[index]),
        )
        for position, index in enumerate(scored)
    ]
    return Accuracy(
        ap=_mean(precision[..., _ALL]),
        ap50=_mean(precision[_IOU_50, ..., _ALL]),
        ap75=_mean(precision[_IOU_75, ..., _ALL]),
        ap_small=_mean(precision[..., _SMALL]),
        ap_medium=_mean(precision[..., _MEDIUM]),
        ap_large=_mean(precision[..., _LARGE]),
        ar1=_mean(recall[..., _ALL, 0]),
        ar10=_mean(recall[..., _ALL, 1]),
        ar100=_mean(recall[..., _ALL, 2]),
        ar_small=_mean(recall[..., _SMALL, 2]),
        ar_medium=_mean(recall[..., _MEDIUM, 2]),
        ar_large=_mean(recall[..., _LARGE, 2]),
        images=len(dataset.samples),
        max_detections=MAX_DETECTIONS,
        per_class=per_class,
    )


def _mean(values: NDArray[np.float64]) -> float | None:
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else None


def _outcomes_at_iou_50(api: CocoApi, ids: list[int]) -> dict[int, list[tuple[float, bool]]]:
    """By category id, each counted detection's score and whether it is right.

    The precision array cannot give these: it is interpolated, and sampled at 101 recalls.
    """
    evaluation = api.evaluate(catIds=ids, iouThrs=[0.5], areaRng=[[0, 1e10]], areaRngLbl=["all"])
    outcomes: dict[int, list[tuple[float, bool]]] = defaultdict(list)
    for cell in filter(None, evaluation.evalImgs):
        detections = zip(cell["dtScores"], cell["dtMatches"][0], cell["dtIgnore"][0], strict=True)
        outcomes[cell["category_id"]] += [
            (score, match > 0) for score, match, ignored in detections if not ignored
        ]
    return outcomes


def _best_f1(outcomes: NDArray[np.float64], objects: int) -> dict[str, Any]:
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
