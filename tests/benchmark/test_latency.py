"""Timing, against a clock that only the stages under test move."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from detection.benchmark import conditions, energy
from detection.benchmark.conditions import Watch, drift_of
from detection.benchmark.passes import Budget, accuracy_pass, latency_pass, warm_up
from detection.benchmark.statistics import Latency, median_interval
from detection.data.dataset import Sample
from detection.detector import Detector
from detection.processing.preprocessing import Resizer
from detection.runtimes.eager import EagerRuntime
from detection.runtimes.protocol import RuntimeInfo
from detection.structures import Size
from tests.support.checks import narrow_p5, noise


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
        device_seconds, is_whole_detector, has_own_threads = None, False, False
        info = RuntimeInfo("staged", "single", "cpu", 1)

        def announce(self, images):
            pass

        def prepare(self, shape):
            spend(0 if shape in clock.shapes else 7)
            clock.shapes.add(shape)

        def __call__(self, images):
            clock.calls += 1
            return spend(50 if clock.calls == 1 else 10)

    detector = Detector.from_callable(print, ["a"])
    detector.preprocessor, detector.runtime = SlowResizer("letterbox", Size(32, 32), 32), Runtime()
    detector.decoder = lambda maps, placements: spend(2, list(placements))
    samples = [Sample(i, "", Size(8, 8), (), lambda: spend(100, noise(8, 8, 3))) for i in range(5)]
    return detector, samples


def test_stages_exclude_reading_compiling_and_warm_up(staged):
    measurement = accuracy_pass(*staged, batch_size=2, workers=0)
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
    measurement = latency_pass(*staged, batch_size=2, budget=budget)
    assert measurement.latency["total"].samples == [14_000] * batches
    assert (measurement.batch_sizes, measurement.warmup_batches) == ([2] * batches, budget.warmup)


@pytest.mark.parametrize("has_own_clock", [False, True])
def test_percentiles_of_a_device_that_works_after_the_call_returns(
    staged, monkeypatch, has_own_clock
):
    """Its launch takes no time. Batch n takes n seconds, which pass only when it is waited for."""
    detector, samples = staged
    clock, queued, delays = SimpleNamespace(now=0.0), [], iter([500, *range(101, 0, -1)])
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)

    def synchronize(*_):
        if queued and has_own_clock:
            runtime.device_seconds = queued[0]
            clock.now += 0.5  # the host wakes late
        clock.now += queued.pop() if queued else 0

    def postprocess(maps, placements):
        synchronize()  # reading the maps waits for them
        clock.now += 2
        return list(placements)

    runtime = EagerRuntime(narrow_p5(), "single", torch.device("meta"))
    runtime._network = lambda images: queued.append(next(delays))
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    detector.runtime, detector.decoder = runtime, postprocess
    latency = latency_pass(detector, samples, 1, Budget(1, 101, 1)).latency
    figures = {name: (x.min, x.p50, x.p90, x.p99, x.max) for name, x in latency.items()}
    assert figures["network"] == (1000, 51_000, 91_000, 100_000, 101_000)
    assert figures["postprocess"] == (2000,) * 5
    assert figures["total"] == (3000, 53_000, 93_000, 102_000, 103_000)


@pytest.mark.parametrize(
    ("times", "seconds", "outcome"),
    [
        ([9, 4, 4, 4, 2, 2, 2, 2, 2, 2, 7], 99, (True, 1)),
        ([9, 8, 8, 8, 4, 4, 4, 2, 2, 2, 1, 1], 34, (False, 2)),
        ([9, 8, 8], 1, (None, 0)),
    ],
)
def test_warming_up_ends_when_times_settle(times, seconds, outcome):
    left = iter(times)
    assert (warm_up(left.__next__, 2, seconds), len(list(left))) == outcome


@pytest.mark.parametrize(("count", "spell"), [(6, 1), (40, 1), (600, 1), (600, 20)])
def test_the_medians_interval_covers_it_also_when_slow_batches_come_in_spells(count, spell):
    draws = np.random.default_rng(0).lognormal(size=(400, count // spell)).repeat(spell, axis=1)
    intervals = np.array([median_interval(draw.tolist()) for draw in draws])
    assert 0.92 <= np.mean((intervals[:, 0] <= 1) & (intervals[:, 1] >= 1)) <= 0.99


def test_drift_is_told_from_scatter():
    scatter = np.random.default_rng(0).uniform(1, 2, 90)
    assert not drift_of(scatter.tolist())[1]
    drift, is_large = drift_of((scatter * np.linspace(1, 2, 90)).tolist())
    assert is_large
    assert drift == pytest.approx(0.55, abs=0.2)


@pytest.mark.parametrize(("others", "is_busy"), [(1.0, False), (9.0, True)])
def test_other_work_on_the_machine_is_noticed(monkeypatch, others, is_busy):
    clock, busy = iter([0.0, 10.0]), iter([50.0, 50.0 + others])
    monkeypatch.setattr(Watch, "_others_seconds", lambda _: next(busy))
    monkeypatch.setattr(conditions, "time", SimpleNamespace(monotonic=clock.__next__))
    watch = Watch()
    watch._cores = [0, 1]
    seen = watch.conditions([], threads=2)
    assert (seen.other_load, len(seen.warnings())) == (others / 10, is_busy)


@pytest.mark.parametrize(("others", "crowding"), [(0.5, 2), (0.0, 1)])
def test_waiting_for_a_core_counts_only_if_other_work_held_it(monkeypatch, others, crowding):
    clock, busy = iter([0.0, 0.5]), iter([50.0, 50.0 + others])
    # Each of two threads runs for half of the time, and waits for the other half.
    threads = iter([{"1": [7.0, 3.0]}, {"1": [7.25, 3.25], "2": [0.25, 0.25]}])
    monkeypatch.setattr(Watch, "_others_seconds", lambda _: next(busy))
    monkeypatch.setattr(conditions, "time", SimpleNamespace(monotonic=clock.__next__))
    monkeypatch.setattr(conditions, "_thread_seconds", threads.__next__)
    assert Watch().conditions([], threads=2).crowding(0.5, cores=2) == crowding


def test_energy_counts_packages_once_and_across_a_wrap(monkeypatch, tmp_path):
    def write(readings):
        for (zone, name), joules in zip(zones.items(), readings, strict=True):
            (tmp_path / zone).mkdir(exist_ok=True)
            for file, text in dict(
                name=name, energy_uj=joules * 10**6, max_energy_range_uj=10**8
            ).items():
                (tmp_path / zone / file).write_text(f"{text}\n")

    zones = {"intel-rapl_0": "package-0", "intel-rapl_0_0": "core", "intel-rapl_1": "package-1"}
    zones = {zone.replace("_", ":"): name for zone, name in zones.items()}
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)
    assert energy.open_meters("cpu") == []
    write([10, 5, 90])
    monkeypatch.setattr(energy, "time", SimpleNamespace(monotonic=iter([0.0, 4.0]).__next__))
    (meter,) = energy.open_meters("cpu")
    write([40, 25, 20])
    assert meter.energy(images=6) == energy.Energy("rapl", 10.0, 15.0)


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
