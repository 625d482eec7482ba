"""Running batches through a detector, and timing each stage."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from detection.benchmark.statistics import Latency
from detection.data.loader import Batch
from detection.detector import Detector
from detection.structures import Detections

STAGES = ("preprocess", "network", "postprocess", "total")


@dataclass(frozen=True)
class Outcome:
    """Of one batch."""

    indices: Sequence[int] = ()  # of the images that were run
    found: Sequence[Detections] = ()
    seconds: Sequence[float] = ()  # preprocess, network, postprocess
    skipped: dict[int, str] = field(default_factory=dict)  # images that were not run, and why


@dataclass
class Measurement:
    detector: Detector
    found: dict[int, Detections] = field(default_factory=dict)  # by the index of the image
    skipped: dict[int, str] = field(default_factory=dict)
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

    def run(self, batch: Batch) -> Outcome:
        self._prepare(batch)
        start = time.perf_counter()
        maps = self.detector.runtime(batch.images)
        middle = time.perf_counter()
        found = self.detector.postprocess(maps, batch.placements)
        network = self.detector.runtime.device_seconds or middle - start
        stages = batch.preprocess_seconds, network, time.perf_counter() - middle
        return Outcome(batch.indices, found, stages)

    def add(self, outcome: Outcome) -> None:
        self.skipped |= outcome.skipped
        if outcome.indices:
            for name, seconds in zip(STAGES, (*outcome.seconds, sum(outcome.seconds)), strict=True):
                self.seconds[name].append(seconds)
            self.batch_sizes.append(len(outcome.indices))
            self.found.update(zip(outcome.indices, outcome.found, strict=True))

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
