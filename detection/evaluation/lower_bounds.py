"""One-sided lower confidence bounds for precision and recall, at many thresholds at once.

Detections of one image succeed and fail together, so images are the independent samples. The bound
is Wilson's, for the effective sample size of survey statistics: the number of trials divided by the
design effect. benchmarks/held_out_thresholds.py measures how often it holds.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from detection.evaluation.bootstrap import t_over_z
from detection.utils.arrays import Array

_RISK = 0.05
_ENOUGH_IMAGES = 149  # to show, with that risk, every kind of image that makes up 2 % of the data


@dataclass(frozen=True)
class Proportion:
    """Precision or recall, with the evidence for it. Each array has one value per threshold.

    Attributes:
        value: The measured fraction of successes.
        trials: The number of independent trials that would be as informative.
        images: The number of images that vouch for the figure. It limits the bound.
        z: The normal quantile of the confidence level.
    """

    value: Array
    trials: Array
    images: Array
    z: float

    @classmethod
    def of(
        cls,
        image: Array,
        successes: Array,
        trials: Array,
        ends: Array,
        labelled: int,
        confidence: float = 0.95,
    ) -> "Proportion":
        """Pools the first `ends[i]` rows for each i.

        Args:
            image: The image of each row, to which the row adds its `successes` and `trials`.
            labelled: The number of images that have objects.
        """
        z = round(NormalDist().inv_cdf(confidence), 3)
        hits, count = _running_totals(image, successes), _running_totals(image, trials)
        hits_before, count_before = hits - successes, count - trials

        def total(steps: Array) -> Array:
            return steps.cumsum()[ends - 1]

        size, images = total(trials), total((count > 0) & (count_before == 0))
        value = total(successes) / size
        # The sum over images of (hits - value * count) ** 2, expanded so that it can accumulate.
        scatter = (
            total(hits**2 - hits_before**2)
            - 2 * value * total(hits * count - hits_before * count_before)
            + value**2 * total(count**2 - count_before**2)
        )
        freedom = np.maximum(images - 1, 1)
        variance = scatter * images / freedom * t_over_z(freedom, z) ** 2
        binomial = size * value * (1 - value)
        design_effect = np.divide(variance, binomial, np.ones(len(ends)), where=binomial > 0)
        # At worst, all trials of an image have the same outcome.
        worst = total(count**2 - count_before**2) / size
        # A labelled image without a detection has no false positive either, which is some evidence.
        vouching = np.maximum(images, np.minimum(labelled, 2 * images))
        return cls(value, size / design_effect.clip(1, worst), vouching, z)

    @property
    def bound(self) -> Array:
        """The value that new images reach on average, at the confidence level."""
        p, n, z = self.value, self.trials, self.z
        margin = z * np.sqrt(p * (1 - p) / n + (z / (2 * n)) ** 2)
        wilson = (p + z**2 / (2 * n) - margin) / (1 + z**2 / n)
        # A kind of image that fails wholly may be absent from few images, and leave no scatter.
        unseen = np.where(self.images < _ENOUGH_IMAGES, _RISK ** (1 / self.images), 1)
        return np.minimum(wilson, unseen)

    def growth_to_reach(self, minimum: float) -> Array:
        """Returns how many times as much data would lift the bound to `minimum`, or infinity."""
        if not minimum:
            return np.zeros(len(self.value))
        growth, can = np.full(len(self.value), np.inf), self.value > minimum
        if can.any():
            trials = self.z**2 * minimum * (1 - minimum) / (self.value[can] - minimum) ** 2
            images = min(math.log(_RISK) / math.log(minimum), _ENOUGH_IMAGES)
            growth[can] = np.maximum(trials / self.trials[can], images / self.images[can])
        return growth


def _running_totals(image: Array, counts: Array) -> Array:
    """Returns the sum of `counts` over each row and the earlier rows of the same image."""
    order = image.argsort(kind="stable")
    sums, totals = counts[order].cumsum(), np.empty(len(image), np.int64)
    totals[order] = sums - np.append(0, sums)[np.searchsorted(image[order], image[order])]
    return totals
