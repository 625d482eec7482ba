"""Timing, against a clock that only the stages under test move."""

import time
from types import SimpleNamespace

import pytest

from detection.benchmark.passes import Budget, run_once, run_repeatedly
from detection.benchmark.statistics import Latency
from detection.data.dataset import Sample
from detection.data.resizing import Resizer
from detection.structures import Size
from tests.support.checks import noise


@pytest.fixture
def staged(monkeypatch):
    """Reading takes 100 s, resizing 1, the network 10 (50 at first), NMS 2, a new shape 7."""
    clock = SimpleNamespace(now=0.0, shapes=set(), calls=0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)

    def spend(seconds, result=None):
        clock.now += seconds
        return result

    class SlowResizer(Resizer):
        def __call__(self, image):
            return spend(1, super().__call__(image))

    class Runtime:
        device_seconds = None

        def announce(self, images):
            pass

        def prepare(self, shape):
            spend(0 if shape in clock.shapes else 7)
            clock.shapes.add(shape)

        def __call__(self, images):
            clock.calls += 1
            return spend(50 if clock.calls == 1 else 10)

    detector = SimpleNamespace(
        resizer=SlowResizer("letterbox", Size(32, 32), 32),
        runtime=Runtime(),
        postprocess=lambda maps, placements: spend(2, list(placements)),
    )
    samples = [Sample(i, "", Size(8, 8), (), lambda: spend(100, noise(8, 8, 3))) for i in range(5)]
    return detector, samples


def test_stages_exclude_reading_compiling_and_warm_up(staged):
    measurement = run_once(*staged, batch_size=2, workers=0)
    assert measurement.seconds == {
        "preprocess": [2, 2, 1],
        "network": [10, 10, 10],
        "postprocess": [2, 2, 2],
        "total": [14, 14, 13],
    }
    assert (measurement.compile_seconds, measurement.warmup_seconds) == (14, 52)
    assert (measurement.batch_sizes, measurement.images_per_second) == ([2, 2, 1], 5 / 41)


@pytest.mark.parametrize(
    ("budget", "batches"),
    [
        (Budget(2, None, 130), 10),
        (Budget(2, None, 1), 5),
        (Budget(3, 2, 130), 2),
        (Budget(1, 40, 1), 40),
    ],
)
def test_benchmark_measures_full_batches_to_a_count_or_a_budget(staged, budget, batches):
    measurement = run_repeatedly(*staged, batch_size=2, budget=budget)
    assert measurement.latency["total"].samples == [14_000] * batches
    assert (measurement.batch_sizes, measurement.warmup_batches) == ([2] * batches, budget.warmup)


def test_statistics_of_known_samples():
    latency = Latency.of([milliseconds / 1000 for milliseconds in range(101, 0, -1)])
    figures = latency.count, latency.min, latency.mean, latency.p50, latency.p90, latency.p99
    assert (*figures, latency.max) == (101, 1, 51, 51, 91, 100, 101)


@pytest.mark.parametrize(
    ("count", "supported"), [(1, 0), (2, 1), (9, 1), (10, 2), (99, 2), (100, 3)]
)
def test_a_percentile_needs_a_sample_beyond_it(count, supported):
    latency = Latency.of([0.001] * count)
    assert [latency.p50, latency.p90, latency.p99] == [1] * supported + [None] * (3 - supported)
