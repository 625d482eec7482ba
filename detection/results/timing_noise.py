"""How much the machine alone can move a latency, and whether times are within a limit.

A confidence interval covers only the noise between a run's batches, which is the lesser part.
benchmarks/slowdown_gate.py measures how often a model then fails against itself.
"""

from dataclasses import dataclass

from detection.benchmark.statistics import level_range, median_ratio
from detection.results.run import Run
from detection.utils.errors import counted

NOISE_BETWEEN_RUNS = 0.1
_SHORT_SECONDS = 1.0  # a shorter run sees one state of the clock speed and of the caches
_DISTURBED = 1.5  # how much that state, or other work's use of caches and memory, can cost
_CROWDED = 1.25  # a run has lost a fifth of its time in waiting for cores
_UNEVEN = 2.0  # how far runs that waited alike can differ, since their threads wait for each other
FEWEST_FOR_P90 = 10
_BEYOND_DOUBT = 2.0  # times that cannot be trusted still decide if they are this far from a limit
_MOST_NOISE = 1.5  # of the allowed slowdown, so that twice that slowdown can fail
_LEAST_NOISE = 0.03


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


@dataclass(frozen=True)
class Doubt:
    """Why times cannot be held to a limit, and how to measure so that they can."""

    cause: str
    fix: str


def p90_is_within(run: Run, limit_ms: float) -> bool | Doubt:
    """Holds a timed run's p90 latency to a limit."""
    record, p90 = run.record, run.p90_ms
    assert record.latency_ms is not None
    assert p90 is not None
    count = len(record.batch_sizes)
    if record.scenario and record.scenario.name != "offline":  # as in `Run.p90_ms`
        count = record.scenario.queries
    if p90 <= limit_ms / _BEYOND_DOUBT:
        return True
    if record.latency_ms["total"].min > limit_ms * _BEYOND_DOUBT:
        return False
    if count < FEWEST_FOR_P90:
        return Doubt(
            f"a p90 needs {FEWEST_FOR_P90} timed batches, and the run has {count}",
            "Measure for longer, with --benchmark --seconds 20.",
        )
    if p90 > limit_ms and was_busy(run):
        return Doubt("the machine was busy", "Measure again when it is idle.")
    return p90 <= limit_ms


def slowdown_is_within(baseline: Run, run: Run, limit: float, noise: float) -> bool | Doubt:
    """Holds the ratio of two runs' median latencies to a limit. Only a significant one fails.

    Args:
        limit: The highest ratio. Below 1, it asks for a speed-up.
        noise: How much the latency varies between identical runs on an idle machine.
    """
    value, interval = median_ratio(baseline.ms_per_image(), run.ms_per_image())
    longer = "Measure both runs again with --benchmark --seconds 20 or more"
    if value <= limit:
        if value * handicap(baseline, run) <= limit:
            return True
        cause = "other work slowed the baseline, which may hide a slowdown"
        return Doubt(cause, f"{longer}, when the machine is idle.")
    if interval is None:
        fewest = min(len(x.record.batch_sizes) for x in (baseline, run))
        return Doubt(
            f"a run has only {counted(fewest, 'timed batch', 'timed batches')}", f"{longer}."
        )
    machine = TimingNoise.of(baseline, run)
    if interval[0] > min(limit, 1) * machine.ratio(noise):
        return False
    if machine.is_busy:
        return Doubt("the machine was busy", f"{longer}, when the machine is idle.")
    if interval[0] > min(limit, 1) * machine.ratio(0) and interval[0] > limit:
        return Doubt(
            f"identical runs can differ by {100 * noise:g} %",
            "Measure both runs again. If this machine is steadier, give compare a lower --noise.",
        )
    return Doubt("the runs were too short, or the machine's speed was unsteady", f"{longer}.")


def default_noise(limit: float) -> float:
    """Returns the noise to allow for. A tight limit is only of use on a machine with less."""
    if limit <= 1:
        return NOISE_BETWEEN_RUNS
    return min(NOISE_BETWEEN_RUNS, max(round(_MOST_NOISE * (limit - 1), 4), _LEAST_NOISE))
