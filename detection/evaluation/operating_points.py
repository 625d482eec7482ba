"""Choosing a confidence threshold, and the precision and recall there, at IoU 0.5.

The evaluators' precision arrays cannot give these: they are interpolated, and sampled.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.config.settings import Settings
from detection.evaluation.bootstrap import FEWEST_IMAGES, Interval, draw_weights, resampling_weights
from detection.evaluation.lower_bounds import Proportion
from detection.evaluation.matches import Matches
from detection.evaluation.results import HIGH_SCORE_CUT
from detection.utils.arrays import Array
from detection.utils.errors import counted

_RESAMPLES, _RESAMPLED_THRESHOLDS = 200, 64
_Z = 1.96


@dataclass(frozen=True)
class OperatingPoint:
    """One confidence threshold for all classes, and how the detector does there at IoU 0.5.

    Attributes:
        threshold: The confidence threshold. It lies between two scores, so `score > threshold`
            and `score >= threshold` keep the same detections.
        precision: The fraction of the kept detections that are true positives.
        recall: The fraction of the labelled objects that are detected.
        f1: The harmonic mean of precision and recall.
        false_positives_per_image: The mean over all images.
        true_positives: The number of kept detections that match an object.
        false_positives: The number of kept detections that match none.
        false_negatives: The number of objects that no kept detection matches.
        precision_interval: The 95 % confidence interval of the precision, as (low, high).
        recall_interval: The 95 % confidence interval of the recall.
        threshold_interval: The range in which the best threshold may lie with more images.
            None with fewer than 20 labelled images.
        min_precision: The minimum precision that was asked for, or None.
        min_recall: The minimum recall that was asked for, or None.
        precision_bound: The one-sided 95 % lower confidence bound of the precision, which
            `min_precision` applies to. None if no minimum was asked for.
        recall_bound: The same for the recall and `min_recall`.
        bound_confidence: The confidence level of those two. It is 0.96 after `tune`.
    """

    threshold: float
    precision: float
    recall: float
    f1: float
    false_positives_per_image: float
    true_positives: int
    false_positives: int
    false_negatives: int
    precision_interval: Interval
    recall_interval: Interval
    threshold_interval: Interval | None
    min_precision: float | None
    min_recall: float | None
    precision_bound: float | None = None
    recall_bound: float | None = None
    bound_confidence: float = 0.95

    @property
    def objects(self) -> int:
        """The number of labelled objects."""
        return self.true_positives + self.false_negatives

    def __str__(self) -> str:
        figures = f"precision {self.precision:.3f} and recall {self.recall:.3f}"
        return f"{self.threshold} gives {self.goal}: {figures}"

    @property
    def goal(self) -> "Goal":
        return Goal(self.min_precision or 0.0, self.min_recall or 0.0, self.bound_confidence)


@dataclass(frozen=True)
class Goal:
    """What a threshold must achieve on new images, with this `confidence`. 0 is no minimum."""

    min_precision: float = 0.0
    min_recall: float = 0.0
    confidence: float = 0.95

    @classmethod
    def of(cls, settings: Settings) -> "Goal":
        """Reads the `eval.` config keys."""
        return cls(
            settings.eval.min_precision, settings.eval.min_recall, settings.eval.bound_confidence
        )

    def __str__(self) -> str:
        wanted = " and ".join(f"{name} >= {x:g}" for name, x in self.minimums.items())
        return f"the best {self.maximised}" + (f" with {wanted}" if wanted else "")

    @property
    def minimums(self) -> dict[str, float]:
        """The minimums that are set, under "precision" and "recall"."""
        both = {"precision": self.min_precision, "recall": self.min_recall}
        return {name: minimum for name, minimum in both.items() if minimum}

    @property
    def wanted(self) -> str:
        """The minimums in words."""
        return " with ".join(f"a {name} of {x:g}" for name, x in self.minimums.items())

    @property
    def maximised(self) -> str:
        """The figure that is left free by the minimums."""
        if bool(self.min_precision) == bool(self.min_recall):
            return "F1"
        return "recall" if self.min_precision else "precision"

    def best(
        self, hits: Array, kept: Array, objects: float, bounds: Sequence[Array] = ()
    ) -> int | None:
        """Chooses among thresholds, given their true positives and their detections.

        The minimums apply to `bounds`, of precision and recall, or else to the measured figures.
        """
        precision, recall = hits / np.maximum(kept, 1), hits / max(objects, 1)
        f1 = 2 * hits / np.maximum(kept + objects, 1)
        least_precision, least_recall = bounds or (precision, recall)
        meets = (least_precision >= self.min_precision) & (least_recall >= self.min_recall)
        meets &= hits > 0
        if not meets.any():
            return None
        figure = {"F1": f1, "recall": recall, "precision": precision}[self.maximised]
        is_best = meets & (figure == figure[meets].max())
        return int(np.where(is_best, f1, -1).argmax())


class UnreachableError(ValueError):
    """No threshold meets the goal. The message says what comes closest."""


def operating_point(matches: Matches, goal: Goal) -> OperatingPoint:
    """Finds the best threshold for a goal, with the classes pooled.

    A minimum applies to the one-sided 95 % lower confidence bound, since a threshold that only just
    meets it on these images would miss it on half of all other samples.

    As in AP, a detection of a crowd or of a difficult object is neither a true nor a false
    positive, and only those within the cap per image and class count.

    Raises:
        UnreachableError: If no threshold meets the goal.
    """
    counts = matches.ignored & 1 == 0
    scores, is_hit = matches.score[counts], (matches.right[counts] & 1).astype(bool)
    objects = len(matches.objects)
    thresholds, hits, kept = _curve(scores, is_hit)
    if not len(hits):
        reason = "No confidence threshold can be recommended: no detection is a true positive."
        raise UnreachableError(" ".join(filter(None, [reason, score_cut_note(matches)])))
    evidence = (
        _proportions(matches.independent, counts, kept, goal.confidence) if goal.minimums else ()
    )
    bounds = [proportion.bound for proportion in evidence]
    if (best := goal.best(hits, kept, objects, bounds)) is None:
        shortfall = _shortfall(goal, matches.images, *evidence)
        cut = score_cut_note(matches) if bounds[1].max() < goal.min_recall else None
        raise UnreachableError(f"{shortfall} {cut}" if cut else shortfall)

    lowest, found, shown = float(thresholds[best]), int(hits[best]), int(kept[best])
    precision, recall = _wilson(found, shown), _wilson(found, objects)
    spread = None
    if len(np.unique(matches.objects[:, 0])) >= FEWEST_IMAGES:
        grid = np.unique(
            [lowest, *np.quantile(thresholds, np.linspace(0, 1, _RESAMPLED_THRESHOLDS))]
        )
        drawn_hits, drawn_kept, drawn_objects = _resample(matches.independent, counts, grid)
        # Objects of one image succeed and fail together, which Wilson's interval does not know.
        at = int(np.searchsorted(grid, lowest))
        precision = _widened(precision, drawn_hits[:, at] / drawn_kept[:, at].clip(min=1))
        recall = _widened(recall, drawn_hits[:, at] / drawn_objects.clip(min=1))
        plausible = _plausible_steps(goal, at, drawn_hits, drawn_kept, drawn_objects)
        low, high = grid[np.clip([min(plausible) - 1, max(plausible) + 1], 0, len(grid) - 1)]
        is_open = low == grid[0] and score_cut_note(matches)  # the best may lie below the cut
        spread = 0.0 if is_open else float(low), float(high)
    threshold = _short_number_below(lowest, scores.max(where=scores < lowest, initial=-np.inf))
    return OperatingPoint(
        threshold=threshold,
        precision=found / shown,
        recall=found / objects,
        f1=2 * found / (shown + objects),
        false_positives_per_image=(shown - found) / matches.images,
        true_positives=found,
        false_positives=shown - found,
        false_negatives=objects - found,
        precision_interval=precision,
        recall_interval=recall,
        threshold_interval=spread and (min(spread[0], threshold), spread[1]),
        min_precision=goal.min_precision or None,
        min_recall=goal.min_recall or None,
        precision_bound=float(bounds[0][best]) if bounds else None,
        recall_bound=float(bounds[1][best]) if bounds else None,
        bound_confidence=goal.confidence,
    )


def score_cut_note(matches: Matches) -> str | None:
    """Says so if weak detections seem to have been dropped, which might have found more objects."""
    has_found_all = np.count_nonzero(matches.right & 1) == len(matches.objects)
    if has_found_all or not len(matches.score) or (lowest := matches.score.min()) < HIGH_SCORE_CUT:
        return None
    return (
        f"No detection scores below {rounded_down(lowest)}, so lower thresholds could not be "
        "tried. If a confidence threshold dropped them, measure again with a threshold of 0.001."
    )


def best_f1(outcomes: NDArray[np.float64], objects: int) -> dict[str, Any]:
    """Finds one category's best F1, from rows of a score and 1 for a true positive."""
    thresholds, hits, kept = _curve(outcomes[:, 0], outcomes[:, 1] > 0)
    if (best := Goal().best(hits, kept, objects)) is None:
        return {"recall": 0.0, "f1": 0.0} if objects else {}
    return {
        "precision": float(hits[best] / kept[best]),
        "recall": float(hits[best] / objects),
        "f1": float(2 * hits[best] / (kept[best] + objects)),
        "threshold": float(thresholds[best]),
    }


def _curve(scores: Array, is_hit: Array) -> tuple[Array, Array, Array]:
    """Returns thresholds, highest first, with the true positives and detections that each keeps.

    Only a true positive's score can be best: a lower threshold adds false positives alone.
    """
    thresholds, new_hits = np.unique(scores[is_hit], return_counts=True)
    misses = np.sort(scores[~is_hit])
    hits = new_hits[::-1].cumsum()
    return thresholds[::-1], hits, hits + len(misses) - np.searchsorted(misses, thresholds[::-1])


def _proportions(
    matches: Matches, counts: Array, kept: Array, confidence: float
) -> tuple[Proportion, Proportion]:
    """Returns the precision and the recall of the best `kept[i]` detections, for each i."""
    rows = np.flatnonzero(counts)
    rows = rows[np.argsort(-matches.score[rows])[: kept[-1]]]
    image, is_hit = matches.image[rows], matches.right[rows] & 1 == 1
    labelled = len(np.unique(matches.objects[:, 0]))
    precision = Proportion.of(image, is_hit, np.ones(len(rows), bool), kept, labelled, confidence)
    # Every object is a trial from the start, and a later row tells that it was found.
    is_object = np.arange(len(matches.objects) + is_hit.sum()) < len(matches.objects)
    ends = len(matches.objects) + is_hit.cumsum()[kept - 1]
    images = np.append(matches.objects[:, 0], image[is_hit])
    return precision, Proportion.of(images, ~is_object, is_object, ends, labelled, confidence)


def _resample(matches: Matches, counts: Array, grid: Array) -> tuple[Array, Array, Array]:
    """Returns true positives and detections (resamples, grid), and objects, in bootstrap draws."""
    rows = np.flatnonzero(counts & (matches.score >= grid[0]))
    steps = np.searchsorted(grid, matches.score[rows], side="right") - 1
    cells = matches.image[rows].astype(np.int64) * len(grid) + steps
    weights = draw_weights(matches.images, _RESAMPLES).T.astype(np.float64)

    def drawn(cells: Array) -> Array:
        by_image = np.bincount(cells, minlength=matches.images * len(grid)).reshape(-1, len(grid))
        return (weights @ by_image)[:, ::-1].cumsum(axis=1)[:, ::-1]

    objects = weights @ np.bincount(matches.objects[:, 0], minlength=matches.images)
    return drawn(cells[matches.right[rows] & 1 == 1]), drawn(cells), objects


def _plausible_steps(
    goal: Goal, chosen: int, hits: Array, kept: Array, objects: Array
) -> list[int]:
    """Returns steps of the grid between which the best threshold for other images would lie."""
    choices = [x for x in map(goal.best, hits, kept, objects) if x is not None] or [chosen]
    steps = [chosen, *np.percentile(choices, [2.5, 97.5], method="nearest").tolist()]
    if not goal.minimums:  # resamples keep the sample's own chance peaks, and so vary too little
        f1 = 2 * hits / (kept + objects[:, None]).clip(min=1)
        losses = f1[:, [chosen]] - f1
        steps += np.flatnonzero(losses.mean(axis=0) <= _Z * losses.std(axis=0)).tolist()
    return steps


def _wilson(successes: int, trials: int) -> Interval:
    """Wilson's 95 % interval, which unlike a bootstrap's has a width where all trials succeed."""
    margin = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4)
    low, high = ((successes + _Z**2 / 2 + x) / (trials + _Z**2) for x in (-margin, margin))
    return max(low, 0.0), 1.0 if successes == trials else high


def _widened(interval: Interval, resampled: Array) -> Interval:
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return min(interval[0], low), max(interval[1], high)


def _short_number_below(score: float, next_score: float) -> float:
    """Returns a number of few decimals between two scores, also in FP32, as detectors compare."""
    for decimals in range(4, 10):
        start = math.floor(score * 10**decimals)
        for number in (start / 10**decimals, (start - 1) / 10**decimals):
            if number >= 0 and np.float32(next_score) < np.float32(number) < np.float32(score):
                return number
    return score


def _shortfall(goal: Goal, images: int, precision: Proportion, recall: Proportion) -> str:
    """Says whether the detector or the amount of data falls short, and by how much."""
    if recall.value.max() < goal.min_recall:
        return (
            f"No confidence threshold reaches a recall of {goal.min_recall:g}. With every "
            f"detection kept, the recall is {rounded_down(recall.value.max())}."
        )
    if (highest := precision.value[recall.value >= goal.min_recall].max()) < goal.min_precision:
        return (
            f"No confidence threshold reaches {goal.wanted}. The highest precision"
            f"{' at that recall' if goal.min_recall else ''} is {rounded_down(highest)}."
        )
    growth = np.maximum(
        precision.growth_to_reach(goal.min_precision), recall.growth_to_reach(goal.min_recall)
    )
    if np.isfinite(growth.min()):
        more = max(math.ceil(images * growth.min()) - images, 1)
        fix = f"Label about {counted(more, 'more image')} like these, or lower the minimum."
    else:
        fix = "The measured figure is no higher than the minimum, so lower the minimum."
    proportions = {"precision": precision, "recall": recall}
    margins = [proportions[name].bound - minimum for name, minimum in goal.minimums.items()]
    closest = np.min(margins, axis=0).argmax()
    shown = " with ".join(
        f"a {name} of {rounded_down(proportions[name].bound[closest])}" for name in goal.minimums
    )
    return (
        f"No confidence threshold reaches {goal.wanted} with 95 % confidence: "
        f"{counted(images, 'image')} can show at most {shown}. {fix}"
    )


def rounded_down(figure: float) -> str:
    """Rounds down, so that the printed value is a minimum that can be reached."""
    return f"{math.floor(figure * 1000) / 1000:.3f}"


def resampled_recall(matches: Matches, min_precision: float, resamples: int) -> Array:
    """Computes the best recall at a measured precision, under each of `resampling_weights`."""
    matches = matches.independent
    rows = np.flatnonzero(matches.ignored & 1 == 0)
    rows = rows[np.argsort(-matches.score[rows], kind="stable")]
    image, is_hit = matches.image[rows], matches.right[rows] & 1 == 1
    recalls = []
    for weights in resampling_weights(matches.images, resamples).T.astype(np.int64):
        kept, hits = weights[image].cumsum(), (weights[image] * is_hit).cumsum()
        found = hits.max(where=hits >= min_precision * kept, initial=0)
        recalls.append(found / max(weights[matches.objects[:, 0]].sum(), 1))
    return np.array(recalls)
