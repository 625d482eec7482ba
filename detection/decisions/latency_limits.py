"""Whether measured times are within a limit, past it, or cannot tell."""

from dataclasses import dataclass

from detection.benchmark.statistics import median_ratio
from detection.decisions.timing_noise import NOISE_BETWEEN_RUNS, TimingNoise, handicap, was_busy
from detection.errors import counted
from detection.runs.run import Run

FEWEST_FOR_P90 = 10
_BEYOND_DOUBT = 2.0  # times that cannot be trusted still decide if they are this far from a limit
_MOST_NOISE = 1.5  # of the allowed slowdown, so that twice that slowdown can fail
_LEAST_NOISE = 0.03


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
