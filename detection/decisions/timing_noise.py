"""How far apart the machine alone can put the latencies of two runs of one model.

A confidence interval covers only the noise between a run's batches, which is the lesser part.
benchmarks/slowdown_gate.py measures how often a model then fails against itself.
"""

from dataclasses import dataclass

from detection.benchmark.statistics import level_range
from detection.runs.run import Run

NOISE_BETWEEN_RUNS = 0.1
_SHORT_SECONDS = 1.0  # a shorter run sees one state of the clock speed and of the caches
_DISTURBED = 1.5  # how much that state, or other work's use of caches and memory, can cost
_CROWDED = 1.25  # a run has lost a fifth of its time in waiting for cores
_UNEVEN = 2.0  # how far runs that waited alike can differ, since their threads wait for each other


@dataclass(frozen=True)
class TimingNoise:
    """How many times as long as another a run can take, for reasons other than its model.

    Attributes:
        disturbance: By other work, and by chance in a short run. The usual noise comes on top.
        wandering: By the changes of level that were seen within the two runs.
        is_busy: Whether other work disturbed the slower run.
    """

    disturbance: float = 1.0
    wandering: float = 1.0
    is_busy: bool = False

    @classmethod
    def of(cls, faster: Run, slower: Run, stage: str = "total") -> "TimingNoise":
        is_busy = was_busy(slower)
        is_short = any(
            x.record.conditions and _seconds(x) < _SHORT_SECONDS for x in (faster, slower)
        )
        highest = level_range(faster.ms_per_image(stage))[1]
        lowest = level_range(slower.ms_per_image(stage))[0]
        chance = _DISTURBED if is_busy or is_short else 1.0
        if _crowding(slower) > _CROWDED:
            chance = _UNEVEN
        return cls(
            disturbance=max(chance * _crowding(slower) / _crowding(faster), 1.0),
            wandering=highest / lowest,
            is_busy=is_busy,
        )

    def ratio(self, noise: float) -> float:
        """Returns the largest ratio that is no real change, given the `noise` between runs."""
        return max((1 + noise) * self.disturbance, self.wandering)


def was_busy(run: Run) -> bool:
    """Tests whether other work took cores that the run needed, however short it was."""
    return bool(run.record.conditions and run.record.conditions.busy) or _crowding(run) > _CROWDED


def handicap(baseline: Run, run: Run) -> float:
    """Returns how much more the baseline was measurably slowed by waiting for cores, or else 1."""
    is_measured = all(
        x.record.conditions and x.record.conditions.waited is not None for x in (baseline, run)
    )
    ratio = _crowding(baseline) / _crowding(run)
    return ratio if is_measured and ratio > _CROWDED else 1.0


def _seconds(run: Run) -> float:
    streams = run.record.scenario.streams if run.record.scenario else 1
    return sum(run.record.latency_samples["total"]) / 1000 / streams


def _crowding(run: Run) -> float:
    conditions, cores = run.record.conditions, run.record.environment.get("usable_cores", 1)
    return conditions.crowding(_seconds(run), cores) if conditions else 1.0
