"""Statistics of latency samples, in all and for each rank."""

import math
import platform
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detection.runtimes.protocol import RuntimeInfo
from detection.utils.machine import peak_memory_mb

_FEWEST_FOR_INTERVAL = 6  # the median lies between the extremes of 5 samples only 94 % of the time
_STRETCHES, _T_OF_STRETCHES = 6, 2.571  # Student's t at 97.5 % with 5 degrees of freedom


@dataclass(frozen=True)
class Latency:
    """Latency statistics, in milliseconds per batch. No sample is dropped as an outlier."""

    count: int
    min: float
    mean: float
    p50: float | None
    p90: float | None
    p99: float | None
    max: float
    samples: list[float]
    p50_interval: tuple[float, float] | None = None  # the 95 % confidence interval

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency":
        samples = [round(1000 * value, 4) for value in seconds]
        return cls(
            count=len(samples),
            min=min(samples),
            mean=float(np.mean(samples)),
            p50=_percentile(samples, 50),
            p90=_percentile(samples, 90),
            p99=_percentile(samples, 99),
            max=max(samples),
            samples=samples,
            p50_interval=median_interval(samples),
        )


def median_interval(samples: Sequence[float]) -> tuple[float, float] | None:
    """Returns the 95 % confidence interval of the median. `samples` are in run order.

    Its ends are two of the samples. For independent samples, the binomial distribution gives their
    ranks. Consecutive latencies are often correlated, so the interval is widened if the fraction of
    samples below the median varies between parts of the run more than chance explains.
    """
    count = len(samples)
    if count < _FEWEST_FOR_INTERVAL:
        return None
    outside = _binomial_tail(count)
    if count >= 3 * _STRETCHES:
        below = (np.sign(np.median(samples) - np.asarray(samples)) + 1) / 2
        fractions = [stretch.mean() for stretch in np.array_split(below, _STRETCHES)]
        margin = _T_OF_STRETCHES * np.std(fractions, ddof=1) / math.sqrt(_STRETCHES)
        outside = min(outside, max(math.floor(count * (0.5 - margin)), 0))
    ordered = sorted(samples)
    return ordered[outside], ordered[-1 - outside]


def level_range(samples: Sequence[float]) -> tuple[float, float]:
    """Returns the lowest and highest median of a run's parts, as multiples of the whole run's.

    Another run may stay at any level that this one visited, so more samples do not narrow it.
    """
    if len(samples) < 3 * _STRETCHES:
        return 1.0, 1.0
    levels = [np.median(stretch) for stretch in np.array_split(np.asarray(samples), _STRETCHES)]
    return float(min(levels) / np.median(samples)), float(max(levels) / np.median(samples))


def _binomial_tail(count: int) -> int:
    """The largest k with P(X <= k) <= 2.5 %, for X heads in `count` tosses."""
    heads = np.arange(1, count + 1)
    logs = np.append(0, np.log((count + 1 - heads) / heads).cumsum()) - count * math.log(2)
    return int(np.searchsorted(np.exp(logs).cumsum(), 0.025, side="right")) - 1


def median_ratio(
    first: Sequence[float], second: Sequence[float]
) -> tuple[float, tuple[float, float] | None]:
    """Returns the second median divided by the first, with its 95 % confidence interval."""
    before, after = float(np.median(first)), float(np.median(second))
    a, b = median_interval(first), median_interval(second)
    if a is None or b is None:
        return after / before, None
    down = math.hypot(math.log(after / b[0]), math.log(a[1] / before))
    up = math.hypot(math.log(b[1] / after), math.log(before / a[0]))
    return after / before, (after / before * math.exp(-down), after / before * math.exp(up))


def _percentile(samples: list[float], percent: int) -> float | None:
    """Returns a percentile, or None with too few samples: p50 needs 2, p90 10 and p99 100."""
    if len(samples) * (100 - percent) < 100:
        return None
    return float(np.percentile(samples, percent))


@dataclass(frozen=True)
class RankFigures:
    rank: int
    host: str
    device: str
    threads: int | None
    images: int
    seconds: float  # of its batches together
    latency_ms: Latency  # the total of each batch
    peak_memory_mb: float | None

    @classmethod
    def of(
        cls, rank: int, runtime: RuntimeInfo, batches: Sequence[tuple[int, float]]
    ) -> "RankFigures":
        """Summarises a rank's batches, each given as its number of images and its seconds."""
        images, seconds = zip(*batches, strict=True)
        place = platform.node(), runtime.device, runtime.threads
        return cls(rank, *place, sum(images), sum(seconds), Latency.of(seconds), peak_memory_mb())
