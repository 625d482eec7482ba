"""Running batches through a detector, and timing each stage."""

import time
from dataclasses import dataclass, field

from detection.benchmark.statistics import Latency
from detection.data.loader import Batch
from detection.detector import Detector
from detection.structures import Detections

STAGES = ("preprocess", "network", "postprocess", "total")


@dataclass
class Measurement:
    detector: Detector
    found: dict[int, Detections] = field(default_factory=dict)  # by the index of the image
    batch_sizes: list[int] = field(default_factory=list)
    seconds: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in STAGES})
    compile_seconds: float = 0.0
    warmup_seconds: float = 0.0
    warmup_batches: int = 0

    def warm_up(self, batch: Batch) -> None:
        """Runs a batch that does not count: a first run touches memory and fills caches."""
        self._prepare(batch)
        start = time.perf_counter()
        self.detector.postprocess(self.detector.runtime(batch.images), batch.placements)
        self.warmup_seconds += time.perf_counter() - start
        self.warmup_batches += 1

    def measure(self, batch: Batch) -> None:
        self._prepare(batch)
        start = time.perf_counter()
        maps = self.detector.runtime(batch.images)
        middle = time.perf_counter()
        found = self.detector.postprocess(maps, batch.placements)
        stages = batch.preprocess_seconds, middle - start, time.perf_counter() - middle
        for name, seconds in zip(STAGES, (*stages, sum(stages)), strict=True):
            self.seconds[name].append(seconds)
        self.batch_sizes.append(len(batch.indices))
        self.found.update(zip(batch.indices, found, strict=True))

    def _prepare(self, batch: Batch) -> None:
        start = time.perf_counter()
        self.detector.runtime.prepare(tuple(batch.images.shape))
        self.compile_seconds += time.perf_counter() - start

    @property
    def latency(self) -> dict[str, Latency]:
        return {name: Latency.of(seconds) for name, seconds in self.seconds.items()}

    @property
    def images_per_second(self) -> float:
        return sum(self.batch_sizes) / sum(self.seconds["total"])
