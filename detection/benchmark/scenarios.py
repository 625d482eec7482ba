"""MLPerf's four scenarios, with queries issued and judged by MLCommons' LoadGen.

LoadGen aborts the process on Ctrl-C or on an exception in a callback, so run this in a child.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import mlperf_loadgen as loadgen

from detection.benchmark.loadgen_log import ScenarioResult, Trial, read_log
from detection.benchmark.measurement import Measurement
from detection.benchmark.passes import Budget
from detection.benchmark.streams import Streams
from detection.data.dataset import Sample
from detection.detector import Detector

_KINDS = {
    "single-stream": loadgen.TestScenario.SingleStream,
    "multi-stream": loadgen.TestScenario.MultiStream,
    "offline": loadgen.TestScenario.Offline,
    "server": loadgen.TestScenario.Server,
}
_IMAGES_PER_QUERY = 8  # in multi-stream, by MLPerf's rules
_TRIALS = 6  # which narrow the rate down to a 64th of what the streams can do
_LONGEST_QUEUE_SECONDS = 5.0  # beyond the bound. An overloaded test then ends, as a failure


@dataclass(frozen=True)
class Scenario:
    name: str
    rate: float | None = None  # server: queries per second. None searches for the highest
    latency_bound_ms: float | None = None
    seed: int = 0


def run_scenario(
    scenario: Scenario,
    detectors: Sequence[Detector],
    samples: Sequence[Sample],
    batch_size: int,
    budget: Budget,
    logs: Path,
    give_up: Callable[[Exception], NoReturn],
) -> tuple[Measurement, ScenarioResult]:
    """Runs a LoadGen scenario, with one detector for each stream.

    On an error, `give_up` must end the process, because a callback cannot stop a test.
    """
    queued = scenario.name in ("offline", "server")
    with Streams(detectors, samples, batch_size, budget, _complete, give_up, queued) as streams:
        if scenario.name != "server" or scenario.rate:
            return _test(scenario, streams, budget, logs)
        return _search(scenario, streams, budget, logs)


def _complete(queries: Sequence[Any]) -> None:
    loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query.id, 0, 0) for query in queries])


def _search(
    scenario: Scenario, streams: Streams, budget: Budget, logs: Path
) -> tuple[Measurement, ScenarioResult]:
    """Finds the highest query rate that meets the latency bound, by bisection.

    LoadGen's own search counts every test that is too short as a failure.
    """
    low, high = 0.0, streams.images_per_second
    tests = []
    for number in range(1, _TRIALS + 1):
        rate = (low + high) / 2
        tests.append(_test(replace(scenario, rate=rate), streams, budget, logs / f"trial{number}"))
        low, high = (rate, high) if tests[-1][1].holds else (low, rate)
    measurement, best = [tests[-1], *(test for test in tests if test[1].holds)][-1]
    trials = [
        Trial(result.rate or 0, result.query_ms["p99"], bool(result.holds)) for _, result in tests
    ]
    return measurement, replace(best, trials=trials)


def _test(
    scenario: Scenario, streams: Streams, budget: Budget, logs: Path
) -> tuple[Measurement, ScenarioResult]:
    logs.mkdir(parents=True, exist_ok=True)
    log_settings = loadgen.LogSettings()
    log_settings.log_output.outdir = str(logs)
    log_settings.log_output.copy_summary_to_stdout = False
    log_settings.enable_trace = False
    settings = _settings(scenario, streams, budget)
    system = loadgen.ConstructSUT(streams.issue, lambda: None)
    library = loadgen.ConstructQSL(streams.images, streams.images, lambda _: None, lambda _: None)
    streams.begin()
    # By default, an audit.config in the working folder would overrule these settings.
    no_audit = str(logs / "audit.config")
    loadgen.StartTestWithLogSettings(system, library, settings, log_settings, no_audit)
    measurement, seconds = streams.end()
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    result = read_log(logs, scenario.name, sum(measurement.batch_sizes), seconds)
    result = replace(result, streams=streams.count)
    if scenario.name == "server":
        result = replace(result, rate=scenario.rate, latency_bound_ms=scenario.latency_bound_ms)
    return measurement, result


def _settings(scenario: Scenario, streams: Streams, budget: Budget) -> Any:
    settings, speed = loadgen.TestSettings(), streams.images_per_second
    settings.scenario, settings.mode = _KINDS[scenario.name], loadgen.TestMode.PerformanceOnly
    settings.qsl_rng_seed = settings.sample_index_rng_seed = scenario.seed
    settings.schedule_rng_seed = scenario.seed
    settings.min_duration_ms = 0 if budget.iterations else math.ceil(1000 * budget.seconds)
    settings.min_query_count = budget.iterations or budget.fewest
    settings.single_stream_expected_latency_ns = 1e9 / speed
    settings.multi_stream_samples_per_query = _IMAGES_PER_QUERY
    settings.multi_stream_expected_latency_ns = 1e9 * _IMAGES_PER_QUERY / speed
    settings.offline_expected_qps = 1.1 * speed  # too few images would end the test too soon
    if scenario.name == "server" and scenario.rate and scenario.latency_bound_ms:
        settings.server_target_qps = scenario.rate
        settings.server_target_latency_ns = math.ceil(1e6 * scenario.latency_bound_ms)
        longest = scenario.latency_bound_ms / 1000 + _LONGEST_QUEUE_SECONDS
        settings.server_max_async_queries = math.ceil(speed * longest) + 2 * streams.count
    return settings
