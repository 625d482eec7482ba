"""Running batches through a detector, and timing each stage."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from detection.benchmark.conditions import Conditions, Watch
from detection.benchmark.energy import Energy, open_meters
from detection.benchmark.loadgen_log import ScenarioResult
from detection.benchmark.statistics import Latency, RankFigures
from detection.data.image_statistics import ImageStatistics
from detection.detector import Detector, Outcome
from detection.processing.preprocessing import Batch
from detection.structures import Detections, Image
from detection.utils.distributed import Group
from detection.utils.machine import usable_cores

STAGES = ("preprocess", "network", "postprocess", "total")


@dataclass
class Measurement:
    detector: Detector
    found: dict[int, Detections] = field(default_factory=dict)  # by the index of the image
    skipped: dict[int, str] = field(default_factory=dict)
    image_statistics: dict[int, ImageStatistics] = field(default_factory=dict)
    batch_sizes: list[int] = field(default_factory=list)
    seconds: dict[str, list[float]] = field(default_factory=dict)  # by stage
    compile_seconds: float = 0.0
    warmup_seconds: float = 0.0
    warmup_batches: int = 0
    warmup_settled: bool | None = None
    conditions: Conditions | None = None
    energy: list[Energy] | None = None
    ranks: list[RankFigures] = field(default_factory=list)  # empty for one process
    _watch: Watch | None = None
    _unwatched: int = 0  # batches from a journal

    def __post_init__(self) -> None:
        stages = STAGES[-1:] if self.detector.runtime.is_whole_detector else STAGES
        self.seconds = self.seconds or {name: [] for name in stages}

    def afresh(self) -> "Measurement":
        """Returns a new measurement with the same warm-up figures, and no batches."""
        kept = "compile_seconds", "warmup_seconds", "warmup_batches", "warmup_settled"
        return Measurement(self.detector, **{name: getattr(self, name) for name in kept})

    def begin(self) -> None:
        """Starts to watch the machine."""
        self._watch = Watch(open_meters(self.detector.runtime.info.device))
        self._unwatched = len(self.batch_sizes)

    def end(self, *, streams: int = 1, batches_are_alike: bool = True) -> None:
        if self._watch:
            network = self.seconds.get("network", self.seconds["total"])
            times = network[self._unwatched :] if batches_are_alike else []
            threads = streams * (self.detector.runtime.info.threads or usable_cores())
            self.energy = self._watch.energy()
            self.conditions, self._watch = self._watch.conditions(times, threads), None

    def warm_up(self, batch: Batch) -> float:
        """Runs a batch that does not count: a first run touches memory and fills caches."""
        self._prepare(batch)
        start = time.perf_counter()
        self.detector.run(batch)
        seconds = time.perf_counter() - start
        self.warmup_seconds += seconds
        self.warmup_batches += 1
        return seconds

    def run(self, batch: Batch) -> Outcome:
        """Runs a batch. The time to compile for its shape counts apart."""
        self._prepare(batch)
        return self.detector.run(batch)

    def look_at(self, index: int, image: Image) -> None:
        """Notes what slices need of an image, while it is in memory."""
        self.image_statistics[index] = ImageStatistics.of(image)

    def add(self, outcome: Outcome) -> None:
        self.skipped |= outcome.skipped
        if outcome.indices:
            self.add_times(outcome)
            self.found.update(zip(outcome.indices, outcome.found, strict=True))

    def add_times(self, outcome: Outcome) -> None:
        stages = outcome.seconds if "network" in self.seconds else ()
        for samples, seconds in zip(
            self.seconds.values(), (*stages, sum(outcome.seconds)), strict=True
        ):
            samples.append(seconds)
        self.batch_sizes.append(len(outcome.indices))
        if self._watch:
            self._watch.count(len(outcome.indices))

    def join(self, replicas: Group, own: Sequence[Outcome]) -> None:
        """Gathers each replica's figures. Load and energy are per machine, so they are dropped."""
        if len(replicas) == 1:
            return
        runs = [(len(batch.indices), sum(batch.seconds)) for batch in own if batch.indices]
        rank = replicas.ranks[replicas.place]
        figures = RankFigures.of(rank, self.detector.runtime.info, runs) if runs else None
        self.ranks = list(filter(None, replicas.gather(figures)))
        self.conditions = self.energy = None

    def _prepare(self, batch: Batch) -> None:
        shapes, start = self.detector.input_shapes(batch), time.perf_counter()
        for shape in shapes:
            self.detector.runtime.prepare(shape)
        self.compile_seconds += time.perf_counter() - start

    @property
    def latency(self) -> dict[str, Latency]:
        return {name: Latency.of(seconds) for name, seconds in self.seconds.items()}

    @property
    def images_per_second(self) -> float:
        if self.ranks:  # they work at once, and the job lasts as long as the slowest
            return sum(rank.images for rank in self.ranks) / max(x.seconds for x in self.ranks)
        return sum(self.batch_sizes) / sum(self.seconds["total"])


@dataclass(frozen=True)
class Timing:
    """The times of a run, with LoadGen's verdict if it issued the queries."""

    measurement: Measurement
    scenario: ScenarioResult | None = None
