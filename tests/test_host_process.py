"""A library call beside other threads of its process, and in a forked child."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import _device

from detection import Detector
from detection.models.yolov4.blocks import BackboneBlock
from detection.models.yolov4.staging import cut_into_stages
from detection.utils.process_state import environment_with
from tests.support.checks import NARROW, narrow_p5, noise


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def torch_state():
    """What a new thread finds. It also calls a module that is no part of any network."""
    output = nn.Sequential(nn.ReLU())(torch.tensor([-1.0, 2.0])).tolist()
    patchable = nn.Module.__call__, nn.Module.__getattr__, _device.CURRENT_DEVICE
    return output, patchable, torch.get_num_threads()


@pytest.fixture
def watch(monkeypatch):
    """Checks torch's state from another thread whenever a block is built, traced or run."""
    torch.set_num_threads(2)
    expected, seen = on_another_thread(torch_state), []
    for name in ("__init__", "forward"):
        method = getattr(BackboneBlock, name)

        def watched(*args, original=method, **kwargs):
            seen.append(on_another_thread(torch_state))
            return original(*args, **kwargs)

        monkeypatch.setattr(BackboneBlock, name, watched)
    yield
    assert seen
    assert [state for state in seen if state != expected] == []


@pytest.mark.parametrize("name", ["native", "eager", "onnxruntime"])
def test_other_threads_find_torch_unchanged(built_engine, watch, name):
    detector = Detector.load(runtime=name, threads=1, settings=NARROW)
    detector(noise(64, 64, 3))
    detector.runtime.profile(noise(1, 64, 64, 3), 1)


def test_cutting_a_pipeline_leaves_torch_unchanged(watch):
    cut_into_stages(narrow_p5(), ["backbone.stage3.block.leave"])


def test_blocks_on_two_threads_may_end_in_the_order_that_they_began():
    first, second = (environment_with({"A_SWITCH": value}) for value in "12")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert os.environ["A_SWITCH"] == "2"
    second.__exit__(None, None, None)
    assert "A_SWITCH" not in os.environ


def test_only_the_loading_threads_warnings_are_ignored():
    from detection.utils.process_state import without_warnings

    with warnings.catch_warnings(record=True, action="always") as caught:
        before = list(warnings.filters)
        with without_warnings():
            warnings.warn("ours", stacklevel=1)
            on_another_thread(lambda: warnings.warn("theirs", stacklevel=1))
        assert warnings.filters == before
    assert [str(warning.message) for warning in caught] == ["theirs"]


def run_script(text):
    """Runs in a process of its own, since a failure may break torch for good, or hang."""
    Path("script.py").write_text(text)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


TWO_LOADS = """
import threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np, torch
from detection import Detector
from detection.models.yolov4.scaled_yolov4 import Neck

def load(_):
    return Detector.load(settings=SETTINGS).candidates(np.ones((1, 64, 64, 3), np.uint8))

expected, together, forward = load(0), threading.Barrier(2, timeout=60), Neck.forward
Neck.forward = lambda *args: (together.wait(), forward(*args))[1]
with ThreadPoolExecutor(2) as pool:
    for found in pool.map(load, range(2)):
        np.testing.assert_allclose(found, expected, atol=1e-3)
assert torch.nn.ReLU()(torch.ones(1)) == 1
"""


def test_two_loads_at_once():
    run_script(TWO_LOADS.replace("SETTINGS", repr(NARROW)))


FORKING = """
import gc, os, signal, sys, threading
os.environ.update(OMP_NUM_THREADS="2", MKL_NUM_THREADS="2")
import torch

def in_a_child(work):
    sys.stdout.flush()
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0, work.__name__

def load(runtime):
    from detection import Detector
    detector = Detector.load("squares.cfg", "squares.weights", runtime, threads=2)
    assert len(detector("squares/images/val/2.png")) == 1
    return detector

def evaluated(detector):
    from detection import evaluate
    run = evaluate(detector, "squares")
    assert run.ap > 0.99
    return run.record.runtime.threads

def first_import():
    from detection import Detector
    Detector.load("demo.yaml")("squares/images/val/2.png")

def inherited():
    from detection import InputError
    assert evaluated(detectors["eager"]) == 1
    evaluated(detectors["native"])
    detectors.clear(), gc.collect()
    assert evaluated(load("eager")) == 1
    evaluated(load("native")), evaluated(load("onnxruntime"))
    try:
        load("openvino")
    except InputError as error:
        print(error)

torch.ones(1 << 22).exp().sum()
in_a_child(first_import)

detectors = {name: load(name) for name in ("native", "eager", "onnxruntime", "openvino")}
evaluated(detectors["native"])
is_held = threading.Event()

def hold():
    with detectors["native"].being_timed():
        is_held.set(), threading.Event().wait()

threading.Thread(target=hold, daemon=True).start()
is_held.wait()
in_a_child(inherited)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there is forking safe")
def test_a_forked_child_never_waits_for_its_parents_threads(built_engine, squares):
    assert "OpenVINO cannot run in a process that was forked" in run_script(FORKING)


@pytest.mark.parametrize("name", ["native", "eager", "onnxruntime", "openvino"])
def test_more_threads_than_cores_are_lowered(built_engine, cli, squares, monkeypatch, name):
    monkeypatch.setattr("detection.config.settings.usable_cores", lambda: 1)
    result = cli(*squares.words, "--runtime", name, "--threads", 4)
    assert result.record["runtime"]["threads"] == 1
    assert result.err.count("--threads 4 is lowered to 1") == 1
    detector = Detector.load(squares.cfg, squares.weights, name, threads=1000)
    assert detector.runtime.info.threads == 1
