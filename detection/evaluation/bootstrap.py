"""Bootstrap confidence intervals for AP, from resampling the images with replacement.

An image counts as often as it is drawn. Taking each drawn image once, as a list of image ids given
to a COCO evaluator does, makes confidence intervals about a fifth too narrow.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.evaluation.matches import RECALLS as RECALLS
from detection.evaluation.matches import Matches
from detection.evaluation.weighted_ap import Array as Array
from detection.evaluation.weighted_ap import class_ap as class_ap
from detection.evaluation.weighted_ap import precision_curve as precision_curve

Interval = tuple[float, float]
RESAMPLES = 1000
FEWEST_IMAGES = 20  # with objects. With fewer, the resamples say little about other images
_EXCESS_PER_HALVING = 3


def draw_weights(images: int, resamples: int = RESAMPLES, seed: int = 0) -> NDArray[np.uint8]:
    """Returns how often each image is drawn in each bootstrap resample: (images, resamples)."""
    random = np.random.RandomState(seed)
    weights = np.empty((images, resamples), np.uint8)
    for column in weights.T:
        column[:] = np.bincount(random.randint(images, size=images), minlength=images)
    return weights


def mean_ap(per_class: dict[int, Array]) -> Array:
    table = np.array(list(per_class.values()))
    with np.errstate(invalid="ignore"):
        return np.nansum(table, axis=0) / np.isfinite(table).sum(axis=0)


def resampling_weights(images: int, resamples: int = RESAMPLES) -> NDArray[np.uint8]:
    """Returns image weights for estimating uncertainty: (images, 1 + resamples).

    The first column is the full sample. Half of the others are bootstrap resamples, and the rest
    are random halves of the images.
    """
    count, half = resamples // 2, np.arange(images) < images // 2
    halves = np.random.default_rng(0).permuted(np.tile(half[:, None], count), axis=0)
    return np.hstack([np.ones((images, 1), bool), draw_weights(images, count), halves])


def t_over_z(freedom: Any, z: float) -> Any:
    """Approximates Student's quantile over the normal one, by Fisher's expansion."""
    return 1 + (z**2 + 1) / (4 * freedom) + (5 * z**4 + 16 * z**2 + 3) / (96 * freedom**2)


def interval_of(values: Array, *, runs_high: bool = False, blocks: Array | None = None) -> Interval:
    """Returns the 95 % confidence interval of a metric, from its `resampling_weights` values.

    Where most classes have one or two objects, draws with replacement vary too little, and halves
    vary as much as new samples do. AP on a small subset is also biased upward, by about three times
    what halving the subset adds, and `runs_high` extends the interval downward by that much.
    benchmarks/coverage_of_intervals.py measures both. `blocks` of images may be so few that
    their spread is itself uncertain.
    """
    estimate, (drawn, halves) = float(values[0]), np.split(values[1:], 2)
    margin = 1.96 * float(max(np.nanstd(drawn, ddof=1), np.nanstd(halves, ddof=1)))
    margin *= 1 if blocks is None else t_over_z(max(len(np.unique(blocks)) - 1, 1), 1.96)
    bias = max(float(np.nanmean(halves)) - estimate, 0.0) if runs_high else 0.0
    excess = _EXCESS_PER_HALVING * bias
    return estimate - margin - excess, estimate + margin


def resampled_ap(matches: Matches, resamples: int = RESAMPLES) -> Array:
    """Compute the mean AP under each column of `resampling_weights`.

    Runs on the same images get the same columns, so `interval_of` the difference between two
    results is the confidence interval that `paired_change` gives.
    """
    matches = matches.independent
    return mean_ap(class_ap(matches, resampling_weights(matches.images, resamples)))


def ap_interval(matches: Matches, resamples: int = RESAMPLES) -> Interval | None:
    """Returns the 95 % confidence interval of AP, or None with too few labelled images."""
    if len(np.unique(matches.objects[:, 0])) < FEWEST_IMAGES:
        return None
    values = resampled_ap(matches, resamples)
    low, high = interval_of(values, runs_high=True, blocks=matches.blocks)
    return max(low, 0.0), min(high, 1.0)


@dataclass(frozen=True)
class Change:
    """The second AP minus the first."""

    value: float
    interval: Interval | None

    @property
    def is_significant(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)


def paired_change(
    first: Matches, second: Matches, resamples: int = RESAMPLES
) -> tuple[Change, dict[int, Change]]:
    """Returns the change in AP, overall and per category, by a paired bootstrap over images."""
    weights = resampling_weights(first.independent.images, resamples)
    before, after = class_ap(first.independent, weights), class_ap(second.independent, weights)

    def change(differences: Array, images: int) -> Change:
        interval = (
            interval_of(differences, blocks=first.blocks) if images >= FEWEST_IMAGES else None
        )
        return Change(float(differences[0]), interval)

    def images_with(category: int) -> int:
        return len(np.unique(first.objects[first.objects[:, 1] == category, 0]))

    per_class = {
        index: change(after[index] - before[index], images_with(index)) for index in before
    }
    labelled = len(np.unique(first.objects[:, 0]))
    return change(mean_ap(after) - mean_ap(before), labelled), per_class
