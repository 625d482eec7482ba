"""TIDE's types of error (Bolya et al., 2020), and the AP50 that each costs."""

from dataclasses import dataclass

import numpy as np

from detection.evaluation.matches import interpolated_precision
from detection.evaluation.matching import UNMATCHED, Matching
from detection.evaluation.overlaps import Overlaps
from detection.utils.arrays import Array

_CLASS, _LOCALISATION, _BOTH, _DUPLICATE, _BACKGROUND, _MISSED = _KINDS = (
    "class", "place", "class and place", "duplicate", "background", "missed",
)  # fmt: skip
_NEAR, _ON = 0.1, 0.5  # IoUs


@dataclass(frozen=True)
class ErrorCost:
    """One type of error, under the word that analysis.json stores."""

    kind: str
    count: int
    ap50: float  # the AP50 that fixing only these would gain


def losses(matching: Matching) -> list[ErrorCost]:
    """Sorts the errors at IoU 0.5 by type, and measures what fixing each type would gain.

    Of the classification and localisation errors at a missed object, the best becomes a true
    positive. Any other false positive is fixed by dropping it, and a miss by dropping its object.
    """
    outcomes, categories = matching.overall, matching.labels.boxes.category
    rows = np.flatnonzero(outcomes.ignored & 1 == 0)
    scores, found = matching.results[rows, 5], matching.found.category[rows]
    is_right = outcomes.right[rows] & 1 == 1
    is_missed = outcomes.is_wanted.copy()
    is_missed[outcomes.label[rows[is_right]]] = False

    kinds, targets = np.full(len(rows), -1), np.full(len(rows), UNMATCHED)
    kinds[~is_right], targets[~is_right] = _classify(matching, rows[~is_right])
    aimed = np.flatnonzero(np.append(is_missed, False)[targets])
    aimed = aimed[np.argsort(-scores[aimed], kind="stable")]
    recovered, firsts = np.unique(targets[aimed], return_index=True)
    is_missed[recovered] = False

    wanted = categories[outcomes.is_wanted]
    objects = np.bincount(wanted)
    by_score = np.argsort(-scores, kind="stable")

    def ap50(is_kept: Array, promoted: Array, objects_left: Array = objects) -> float:
        category, is_hit, is_kept = found.copy(), is_right.copy(), is_kept.copy()
        category[promoted] = categories[targets[promoted]]
        is_hit[promoted] = is_kept[promoted] = True
        order = by_score[is_kept[by_score]]
        order = order[np.argsort(category[order].astype(np.int32), kind="stable")]
        bounds = np.searchsorted(category[order], np.arange(len(objects) + 1))
        aps = [
            interpolated_precision(is_hit[order[bounds[n] : bounds[n + 1]]], objects_left[n]).mean()
            for n in np.flatnonzero(objects)
        ]
        return float(np.mean(aps)) if aps else 0.0

    winners, everything = aimed[firsts], np.ones(len(rows), bool)
    actual, result = ap50(everything, winners[:0]), []
    for number, kind in enumerate(_KINDS[:-1]):
        fixed = ap50(kinds != number, winners[kinds[winners] == number])
        result.append(ErrorCost(kind, int((kinds == number).sum()), fixed - actual))
    missed = np.bincount(categories[is_missed], minlength=len(objects))
    fixed = ap50(everything, winners[:0], objects - missed)
    return [*result, ErrorCost(_MISSED, int(missed.sum()), fixed - actual)]


def _classify(matching: Matching, rows: Array) -> tuple[Array, Array]:
    """Returns each false positive's index into _KINDS, and the label that it was meant for."""
    labels = matching.labels
    is_scored = np.isin(labels.boxes.category, matching.categories)
    # The nearest label of another class, and then that of its own.
    iou, nearest = np.zeros((2, len(rows))), np.full((2, len(rows)), UNMATCHED)
    for part in Overlaps.parts(matching.found[rows], labels.boxes):
        is_crowd, side = labels.is_crowd[part.second], part.is_same_class.astype(int)
        overlap = np.where(is_crowd, part.inside * side, part.iou) * is_scored[part.second]
        np.maximum.at(iou, (side, part.first), overlap)
        best = overlap == iou[side, part.first]
        nearest[side[best], part.first[best]] = part.second[best]
    other, own = iou
    tests = {
        _LOCALISATION: (own >= _NEAR) & (own <= _ON),
        _CLASS: other >= _ON,
        _DUPLICATE: own >= _ON,
        _BACKGROUND: other <= _NEAR,
    }
    kinds = np.select([*tests.values()], [*map(_KINDS.index, tests)], _KINDS.index(_BOTH))
    return kinds, np.select([tests[_LOCALISATION], tests[_CLASS]], [*nearest[::-1]], UNMATCHED)
