"""A job's latency benchmark: the plain one, or one of LoadGen's scenarios."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from detection import manifest
from detection.benchmark.loadgen_log import ScenarioResult
from detection.benchmark.measurement import Measurement
from detection.benchmark.passes import latency_pass
from detection.distributed import world
from detection.extras import require
from detection.runner.job import Job

GiveUp = Callable[[Exception], NoReturn]
"""Ends a child process with an error's message: LoadGen cannot be stopped from within."""

LOGS = "loadgen"
_LOG_FILES = f"{LOGS}/**/mlperf_log_*"


@dataclass(frozen=True)
class Timing:
    """The times of a run, with LoadGen's verdict if it issued the queries."""

    measurement: Measurement
    scenario: ScenarioResult | None = None


def run_benchmark(job: Job, folder: Path | None, give_up: GiveUp | None) -> Timing:
    """Warms up, and measures full batches. Only a scenario needs `folder` and `give_up`."""
    wanted, batch_size, samples = job.options.benchmark, job.options.batch_size, job.dataset.samples
    if wanted is None:
        raise ValueError("the job is not a benchmark")
    if wanted.scenario is None:
        with job.detector.being_timed(batch_size):
            return Timing(
                latency_pass(job.detector, samples, batch_size, wanted.budget, world().replicas)
            )
    if folder is None or give_up is None or job.load_another is None:
        raise ValueError("a scenario needs a folder for its logs, and a process of its own")
    require("--scenario", "mlperf_loadgen")
    from detection.benchmark.scenarios import Scenario, run_scenario

    for earlier in folder.glob(_LOG_FILES):  # of an attempt that was killed
        earlier.unlink()
    scenario = Scenario(wanted.scenario, wanted.rate, wanted.latency_bound_ms, wanted.seed)
    detectors = [job.detector, *(job.load_another() for _ in range(wanted.streams - 1))]
    with job.detector.being_timed(batch_size):
        measurement, result = run_scenario(
            scenario, detectors, samples, batch_size, wanted.budget, folder / LOGS, give_up
        )
    manifest.record(folder, (x.relative_to(folder).as_posix() for x in folder.glob(_LOG_FILES)))
    return Timing(measurement, result)
