"""The twelve COCO metrics, and metrics for each class."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset, Id
from detection.evaluation.bootstrap import Interval, ap_interval
from detection.evaluation.caps import STANDARD_CAP, scoring_cap
from detection.evaluation.coco_api import OWN_EVALUATOR, CocoApi, evaluator_for
from detection.evaluation.matches import Matches, accumulate
from detection.evaluation.matching import Matching
from detection.evaluation.operating_points import (
    Goal,
    OperatingPoint,
    UnreachableError,
    best_f1,
    operating_point,
    score_cut_note,
)
from detection.evaluation.results import Results
from detection.utils.errors import listing

_FEWEST_STRAYS = 10
_IOU_50, _IOU_75 = 0, 5  # positions along the libraries' axis of IoU thresholds
_ALL, _SMALL, _MEDIUM, _LARGE = range(4)  # and along that of areas


@dataclass(frozen=True)
class ClassAccuracy:
    """Precision, recall and F1 are at IoU 0.5, for detections that score `threshold` or more.

    That threshold is the one with the best F1; there is none without a true positive.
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
    """The COCO metrics, from 0 to 1. A metric is None if the dataset has no object for it."""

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
    ar_max: float | None  # at max_detections, as AP and the ARs by size are
    images: int
    max_detections: int
    per_class: list[ClassAccuracy]
    ap_interval: Interval | None = None  # 95 %, for a subset
    operating_point: OperatingPoint | None = None  # absent from the records of release 0.1.0
    operating_point_note: str | None = None  # why there is none, or what distorts it
    federated: bool = False  # scored by LVIS's rules, under which max_detections is per image


@dataclass(frozen=True)
class Agreement(Accuracy):
    """The same metrics against a reference model's detections. They say nothing of the truth.

    Precision and recall are those of the operating point.
    """

    precision: float | None = None
    recall: float | None = None


def evaluate(
    dataset: Dataset,
    results: Results,
    categories: Collection[int],
    backend: str = "hotcoco",
    cap: int | str = "auto",
) -> Accuracy:
    """Scores the categories with these indices, on as many detections as `scoring_cap` gives."""
    return evaluate_with_matches(dataset, results, categories, backend, cap)[0]


def evaluate_with_matches(
    dataset: Dataset,
    results: Results,
    categories: Collection[int],
    backend: str,
    cap: int | str,
    goal: Goal | None = None,
) -> tuple[Accuracy, Matches]:
    """Scores as `evaluate` does, with the operating point for `goal`, and returns the matches."""
    cap = scoring_cap(dataset, cap)
    caps = sorted({1, 10, STANDARD_CAP, cap})
    matching = deepest = Matching(dataset, results, categories, cap)
    if cap < STANDARD_CAP and not dataset.is_federated:  # AR10 and AR100 keep their meaning
        deepest = Matching(dataset, results, categories, STANDARD_CAP)
    scored, matches = matching.categories, Matches.of(matching)
    if evaluator_for(backend, dataset) == OWN_EVALUATOR:
        precision, recall = accumulate(deepest, cap, caps)
    else:
        precision, recall = CocoApi(dataset, scored, backend).arrays(deepest.results, cap, caps)
    at_cap, objects = recall[..., caps.index(cap)], Counter(matches.objects[:, 1].tolist())
    per_class = [
        ClassAccuracy(
            name=dataset.categories[index].name,
            category_id=dataset.categories[index].id,
            objects=objects[index],
            ap=_mean(precision[:, :, position, _ALL]),
            ap50=_mean(precision[_IOU_50, :, position, _ALL]),
            **best_f1(matches.outcomes_at_iou_50(index)[:, 1:], objects[index]),
        )
        for position, index in enumerate(scored)
    ]
    try:
        point = operating_point(matches, goal or Goal())
        may_be_lower = not (point.threshold_interval and point.threshold_interval[0])
        cut = score_cut_note(matches) if may_be_lower else None
        strays = _note_on_unlabelled_classes(dataset, matches, point)
        note = " ".join(filter(None, [cut, strays])) or None
    except UnreachableError as error:
        point, note = None, str(error)
        note = note.replace("Label about", "Use about") if dataset.reference else note
    accuracy = Accuracy(
        ap=_mean(precision[..., _ALL]),
        ap50=_mean(precision[_IOU_50, ..., _ALL]),
        ap75=_mean(precision[_IOU_75, ..., _ALL]),
        ap_small=_mean(precision[..., _SMALL]),
        ap_medium=_mean(precision[..., _MEDIUM]),
        ap_large=_mean(precision[..., _LARGE]),
        ar1=_mean(recall[..., _ALL, caps.index(1)]),
        ar10=_mean(recall[..., _ALL, caps.index(10)]),
        ar100=_mean(recall[..., _ALL, caps.index(STANDARD_CAP)]),
        ar_small=_mean(at_cap[..., _SMALL]),
        ar_medium=_mean(at_cap[..., _MEDIUM]),
        ar_large=_mean(at_cap[..., _LARGE]),
        ar_max=_mean(at_cap[..., _ALL]),
        images=len(dataset.samples),
        max_detections=cap,
        per_class=per_class,
        ap_interval=ap_interval(matches) if dataset.other_image_ids or dataset.reference else None,
        operating_point=point,
        operating_point_note=note,
        federated=dataset.is_federated,
    )
    if dataset.reference:
        agreement = Agreement(**vars(accuracy))
        if point:
            agreement = replace(agreement, precision=point.precision, recall=point.recall)
        return agreement, matches
    return accuracy, matches


def _note_on_unlabelled_classes(
    dataset: Dataset, matches: Matches, point: OperatingPoint
) -> str | None:
    """AP leaves out a class without objects, but each detection of it is a false positive."""
    kept = matches.category[matches.score >= point.threshold]
    strays = Counter(kept[~np.isin(kept, list(dataset.used_categories))].tolist())
    if dataset.reference or strays.total() < max(_FEWEST_STRAYS, point.false_positives / 5):
        return None
    names = listing([dataset.categories[index].name for index, _ in strays.most_common()], 3)
    return (
        f"{strays.total()} of the {point.false_positives} false positives are of classes that the "
        f"dataset never labels ({names}). If those classes were not annotated, leave each out with "
        "`--class-map NAME=`."
    )


def _mean(values: NDArray[np.float64]) -> float | None:
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else None
