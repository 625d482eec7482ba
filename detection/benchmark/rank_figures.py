"""What one of several ranks measured."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass

from detection.benchmark.statistics import Latency
from detection.machine import peak_memory_mb
from detection.runtimes.protocol import RuntimeInfo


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
