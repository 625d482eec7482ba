"""What trials show of the candidates: which are clear losers, and which should become cases."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detection.evaluation.bootstrap import FEWEST_IMAGES, interval_of
from detection.evaluation.operating_points import Goal, UnreachableError, operating_point
from detection.jobs.tune.trials import Trial
from detection.results.leaderboard import Questions
from detection.results.recommendation import has_headroom
from detection.utils.arrays import Array


@dataclass(frozen=True)
class Standings:
    """Compares trials on the same first `images`, by the paired test.

    Attributes:
        anchor: A trial with its AP on all images. AP on a few runs high, and this takes that out.
    """

    trials: Sequence[Trial]
    images: int
    questions: Questions
    goal: Goal
    anchor: tuple[Trial, float] | None

    def is_hopeless(self, trial: Trial) -> bool:
        """Tells that it, and so any smaller input, is clearly too inaccurate to be chosen."""
        if self.questions.maximises == "speed":
            return any(self._is_negative(margin) for margin in self._margins(trial))
        if self.questions.maximises is None:
            return False
        safe = (x for x in self.trials if has_headroom(x.p90_ms, self.questions))
        return any(self.is_worse(trial, other) for other in safe)

    def is_worse(self, trial: Trial, other: Trial) -> bool:
        return self._is_negative(trial.ap(self.images) - other.ap(self.images))

    def survivors(self) -> list[Trial]:
        """Returns those that may yet be chosen, in the order in which they should become cases."""
        trials = sorted((x for x in self.trials if x.fits(self.questions)), key=lambda x: x.ms)
        left = [
            trial
            for place, trial in enumerate(trials)
            if not (self.is_hopeless(trial) or any(self.is_worse(trial, x) for x in trials[:place]))
        ]
        if self.questions.maximises == "speed":
            likely = [x for x in left if self._is_likely(x)]
            faster = left[: left.index(likely[0])] if likely else left
            # The nearest misses may yet pass on all images, and the likely ones may fail.
            unsure = [x for x in faster if not self._is_whole(x)]
            misses = sorted(unsure, key=self._accuracy, reverse=True)
            return [*likely[:1], *misses[: 2 if likely else None], *likely[1:]]
        if self.questions.maximises:
            return sorted(left, key=self._merit, reverse=True)
        best = np.maximum.accumulate([x.ap(self.images)[0] for x in left])
        frontier = [x for x, ap in zip(left, best, strict=True) if x.ap(self.images)[0] >= ap]
        return [*_spread(frontier), *(x for x in reversed(left) if x not in frontier)]

    @property
    def most_accurate(self) -> Trial:
        return max(self.trials, key=lambda x: x.ap(self.images)[0])

    def _accuracy(self, trial: Trial) -> float:
        if self.goal.minimums:
            return float(trial.recall(self.images, self.goal.min_precision)[0])
        return float(trial.ap(self.images)[0])

    def _merit(self, trial: Trial) -> tuple[bool, float, float]:
        ap = float(trial.ap(self.images)[0])
        if self.questions.maximises != "recall":
            return self._is_likely(trial), ap, ap
        recall = self._recall_as_a_case(trial) if self._is_whole(trial) else self._accuracy(trial)
        return self._is_likely(trial), recall, ap

    def _is_likely(self, trial: Trial) -> bool:
        if any(margin[0] < 0 for margin in self._margins(trial)):
            return False
        is_known = self.goal.minimums and self._is_whole(trial)
        return not is_known or self._recall_as_a_case(trial) > 0

    def _margins(self, trial: Trial) -> list[Array]:
        """By how much it exceeds each limit on accuracy, in each resample."""
        ap, questions, margins = trial.ap(self.images), self.questions, []
        if questions.min_ap:
            excess = self.anchor[0].ap(self.images) - self.anchor[1] if self.anchor else 0
            margins.append(ap - excess - questions.min_ap)
        if "keep" in questions.limits:
            margins.append(ap - questions.keep * self.most_accurate.ap(self.images))
        if self.goal.min_recall:
            recall = trial.recall(self.images, self.goal.min_precision)
            margins.append(recall - self.goal.min_recall)
        return margins

    def _recall_as_a_case(self, trial: Trial) -> float:
        try:
            return operating_point(trial.matches(self.images), self.goal).recall
        except UnreachableError:
            return 0.0

    def _is_whole(self, trial: Trial) -> bool:
        return self.images >= len(trial.contender.shuffled)

    def _is_negative(self, differences: Array) -> bool:
        contender = self.trials[0].contender
        is_testable = contender.labelled(self.images) >= FEWEST_IMAGES
        return is_testable and interval_of(differences)[1] < 0


def _spread(frontier: Sequence[Trial]) -> list[Trial]:
    """Orders a frontier so that any first few span it: each is the furthest from those before."""
    ordered = list(frontier[-1:])
    while others := [x for x in frontier if x not in ordered]:
        ordered.append(max(others, key=lambda x: min(abs(np.log(x.ms / y.ms)) for y in ordered)))
    return ordered
