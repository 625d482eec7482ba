"""LoadGen's scenarios."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from detection import Detector
from detection.benchmark import streams
from detection.benchmark.passes import Budget
from detection.data.scenes import generated_scenes

pytest.importorskip("mlperf_loadgen")


@pytest.fixture
def play(squares, monkeypatch):
    from detection.benchmark.scenarios import Scenario, run_scenario

    monkeypatch.setattr(streams, "_PACE_SECONDS", 0.02)

    def run(*scenario, copies=1, batch=1, queries=12):
        detectors = [Detector.load(squares.cfg, squares.weights, "eager") for _ in range(copies)]
        samples, budget = generated_scenes(3, 0).samples, Budget(1, queries, 1)
        return run_scenario(
            Scenario(*scenario), detectors, samples, batch, budget, Path("logs"), print
        )

    return run


@pytest.mark.parametrize(
    ("scenario", "options", "queries", "images"),
    [
        (["single-stream"], {}, 12, 12),
        (["multi-stream"], dict(batch=3), 12, 96),
        (["offline"], dict(copies=2, batch=5), 1, 12),
        (["server", 200, 5000], dict(copies=2), 12, 12),
    ],
)
def test_every_image_that_is_asked_for_is_answered(play, scenario, options, queries, images):
    measurement, result = play(*scenario, **options)
    assert (result.queries, sum(measurement.batch_sizes)) == (queries, images)
    assert f"Result is : {result.verdict}" in Path("logs/mlperf_log_summary.txt").read_text()
    assert (result.verdict == "INVALID") == bool(result.reasons)
    assert "the rules require 600" in result.rule_gaps[0]
    assert result.query_ms["p99"] >= measurement.latency["network"].min


def test_the_search_closes_in_on_the_highest_rate_that_holds(monkeypatch):
    from detection.benchmark import scenarios

    def trial(scenario, *_):
        figures = dict(rate=scenario.rate, holds=scenario.rate <= 37)
        return None, scenarios.ScenarioResult("server", "", [], [], 1, 1, {"p99": 1}, **figures)

    monkeypatch.setattr(scenarios, "_test", trial)
    able = SimpleNamespace(images_per_second=128)
    result = scenarios._search(scenarios.Scenario("server"), able, None, Path())[1]
    assert ([trial.rate for trial in result.trials], result.rate) == ([64, 32, 48, 40, 36, 38], 36)


def test_the_command_runs_a_child_and_labels_a_short_run(cli, squares):
    words = ["--benchmark", "--scenario", "server", "--rate", 100, "--latency-bound-ms", 0.001]
    result = cli(
        *squares.words, *words, "--iterations", 8, "--no-report", "benchmark.settle_seconds", 0
    )
    assert result.status == 1
    assert "and the bound is 0.001 ms" in result.out
    assert result.record["scenario"]["holds"] is False
    assert "LoadGen's verdict: INVALID" in result.out
    assert "does not meet MLPerf's rules" in result.out
    assert (result.folder / "loadgen" / "mlperf_log_detail.txt").exists()


def test_an_error_in_a_callback_is_handed_over_and_never_reaches_loadgen(squares):
    detector, errors = Detector.load(squares.cfg, squares.weights, "eager"), []
    samples = generated_scenes(1, 0).samples
    with streams.Streams(
        [detector], samples, 1, Budget(1, 1, 1), print, errors.append, False
    ) as started:
        started.begin()
        started.issue([SimpleNamespace(index=5)])
    assert [type(error) for error in errors] == [IndexError]
