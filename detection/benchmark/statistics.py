"""Statistics of latency samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Latency:
    """In milliseconds per batch. No sample is dropped."""

    count: int
    min: float
    mean: float
    p50: float | None
    p90: float | None
    p99: float | None
    max: float
    samples: list[float]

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
        )


def _percentile(samples: list[float], percent: int) -> float | None:
    """None unless a whole sample lies beyond it: p50 needs 2 samples, p90 10 and p99 100."""
    if len(samples) * (100 - percent) < 100:
        return None
    return float(np.percentile(samples, percent))
