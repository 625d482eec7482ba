"""The engine's own threads, beside those of its subgraphs in ONNX Runtime."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.random_graphs import Builder, native_runtime

pytestmark = [
    pytest.mark.usefixtures("built_engine"),
    pytest.mark.skipif(sys.platform != "linux", reason="threads are found in /proc"),
]
SHAPE = 1, 3, 48, 48
IMAGES = np.random.default_rng(0).random(SHAPE, np.float32)


def model():
    """A matrix product makes the subgraph heavy, so it has threads too."""
    g = Builder(SHAPE)
    x = g.conv("x", 16, (3, 3), pads=[1] * 4)
    return g.model(g.conv(g("MatMul", x, x), 8, (3, 3)))


def threads():
    return {int(path.name) for path in Path("/proc/self/task").iterdir()}


def state(thread):
    return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[0]


def eventually(is_so):
    return any(is_so() or time.sleep(0.05) for _ in range(400))


def test_results_are_identical_on_any_number_of_threads():
    found = [native_runtime(model(), threads=count)(IMAGES)[0] for count in (1, 2, 7)]
    np.testing.assert_array_equal(found[1:], [found[0]] * 2)


def test_the_threads_sleep_when_idle_and_end_with_the_runtime():
    before, runtime = threads(), native_runtime(model(), threads=3)
    runtime(IMAGES)
    started = threads() - before
    assert len(started) == 4  # two help the engine, and two the subgraph
    assert eventually(lambda: {state(thread) for thread in started} == {"S"})
    del runtime
    assert eventually(lambda: not started & threads())


def test_the_threads_stay_on_the_cores_that_the_caller_may_use():
    before, cores = threads(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        runtime = native_runtime(model(), threads=3)
        runtime(IMAGES)
        assert [os.sched_getaffinity(x) for x in threads() - before] == [{min(cores)}] * 4
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize("is_used", [True, False])
def test_a_forked_child_can_use_or_drop_its_parents_runtime(is_used):
    runtimes = [native_runtime(model(), threads=3)]
    expected = runtimes[0](IMAGES)[0].copy()
    runtimes[0](0 * IMAGES)

    def child():
        if is_used:
            np.testing.assert_array_equal(runtimes[0](IMAGES)[0], expected)
            assert len(threads()) == 5
        runtimes.clear()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(timeout=60)
    assert process.exitcode == 0
    np.testing.assert_array_equal(runtimes[0](IMAGES)[0], expected)
