"""Which runs of a leaderboard cannot be told apart, in AP or in time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from detection.benchmark.statistics import median_ratio
from detection.decisions.comparison import LEAST_AP_CHANGE
from detection.decisions.leaderboard import Point
from detection.decisions.timing_noise import NOISE_BETWEEN_RUNS
from detection.evaluation.bootstrap import FEWEST_IMAGES, Array, Change, interval_of, resampled_ap


@dataclass
class Ties:
    """Tests differences as `compare` does. A run is resampled once, and only when that is needed.

    Where there are too few images or batches for a test, the measured figures decide. Otherwise
    the least accurate model would be tied with the best.
    """

    _resampled: dict[Point, Array | None] = field(default_factory=dict)

    def ap_change(self, a: Point, b: Point) -> Change:
        """Returns b's AP minus a's, with its confidence interval by the paired test."""
        change = (b.ap or 0) - (a.ap or 0)
        if abs(change) < LEAST_AP_CHANGE:
            return Change(change, None)
        before, after = self._aps(a), self._aps(b)
        return Change(
            change, None if before is None or after is None else interval_of(after - before)
        )

    def in_ap(self, a: Point, b: Point) -> bool:
        change = self.ap_change(a, b)
        return not change.is_significant if change.interval else abs(change.value) < LEAST_AP_CHANGE

    def in_time(self, a: Point, b: Point) -> bool:
        # A busy machine widens no tie: the faster case is still the better guess.
        value, interval = median_ratio(a.run.ms_per_image(), b.run.ms_per_image())
        low, high = interval or (value, value)
        return max(low, 1 / high) <= 1 + NOISE_BETWEEN_RUNS

    def groups(self, points: Sequence[Point]) -> list[list[Point]]:
        """Gathers the points that are tied in both with the first of their group."""
        groups: list[list[Point]] = []
        for point in points:
            tied = (x for x in groups if self.in_time(x[0], point) and self.in_ap(x[0], point))
            if group := next(tied, None):
                group.append(point)
            else:
                groups.append([point])
        return [group for group in groups if len(group) > 1]

    def _aps(self, point: Point) -> Array | None:
        """Returns None with too few images. Matches that cannot be had raise InputError."""
        if point not in self._resampled:
            run = point.run
            is_enough = (
                run.record.data.images >= FEWEST_IMAGES
                and len(np.unique(run.matches.objects[:, 0])) >= FEWEST_IMAGES
            )
            self._resampled[point] = resampled_ap(run.matches) if is_enough else None
        return self._resampled[point]
