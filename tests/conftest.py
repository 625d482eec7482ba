import functools
import gc
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from detection.cli.main import main
from detection.config.keys import OPTIONS
from detection.data import scenes
from detection.engine.extension import usable_instruction_sets
from detection.utils import locations
from detection.utils.process_state import without_garbage_collection
from tests.support import plain_darknet
from tests.support.checks import noise
from tests.support.squares import write_square_detector

ROOT = Path(__file__).resolve().parent.parent
REFERENCE = Path(os.environ.get("YOLOMETER_REFERENCE", ROOT.parent / "shared")).resolve()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the imported modules from the garbage collector, which needs half a second for them."""
    with without_garbage_collection():
        result = yield
        gc.freeze()
    return result


@pytest.fixture(scope="session", autouse=True)
def _cached_scenes():
    """Draws each generated scene once: a thousand tests ask for the same few."""
    draw = functools.lru_cache(256)(scenes._draw)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            scenes, "_draw", functools.wraps(scenes._draw)(lambda *key: draw(*key).copy())
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def _visible_gpus():
    """Hides the GPUs from subprocesses, and gives the value that shows them again."""
    torch.cuda.is_available()  # CUDA reads the variable once, so this process keeps its GPUs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        yield visible


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch, _visible_gpus):
    """Keeps the developer's own data, weights and GPU out of the tests, and the tests out of runs/."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    elif _visible_gpus is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", _visible_gpus)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(locations, "_ROOT", tmp_path)
    monkeypatch.setenv("YOLOMETER_HOME", str(tmp_path))
    threads = torch.get_num_threads()
    if (
        "reference" in request.fixturenames
    ):  # long runs, whose threads would wait for the other worker
        torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def reference():
    if not (REFERENCE / "golden").is_dir():
        pytest.skip(f"no reference data in {REFERENCE}: set YOLOMETER_REFERENCE")
    return REFERENCE


@pytest.fixture(scope="session")
def golden_weights(reference, tmp_path_factory):
    """Writes the full-size weights with which Darknet computed a golden output."""
    folder = tmp_path_factory.mktemp("golden")

    @functools.cache
    def write(name):
        path = folder / f"{name}.weights"
        tool = reference / "tools" / "seeded_weights.py"
        subprocess.run([sys.executable, tool, name, path], check=True)
        return path

    yield write
    for path in folder.iterdir():
        path.unlink()


@pytest.fixture(scope="session")
def built_engine():
    if not usable_instruction_sets():
        pytest.skip("the native engine was not built")


@pytest.fixture(params=["eager", "native"])
def runtime(request):
    if request.param == "native":
        request.getfixturevalue("built_engine")
    return request.param


@pytest.fixture
def squares(tmp_path):
    return write_square_detector(tmp_path)


@pytest.fixture
def darknet_files(tmp_path):
    """Writes a network's cfg and weights, and returns them with an image and its right answer."""

    def write(layers, channels=3):
        image = noise(24, 40, channels)
        weights, expected = plain_darknet.run(layers, image)
        (tmp_path / "net.cfg").write_text(plain_darknet.cfg_text(layers, 40, 24, channels))
        (tmp_path / "net.weights").write_bytes(weights)
        return tmp_path / "net.cfg", tmp_path / "net.weights", image[None], expected[None]

    return write


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process. `record` is the result.json of a finished run."""

    for key, value in {"report.html": False, "benchmark.settle_seconds": 0.0}.items():  # for speed
        monkeypatch.setitem(OPTIONS, key, replace(OPTIONS[key], default=value))

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        result = SimpleNamespace(status=status, out=out, err=err, folder=None, record=None)
        for line in out.splitlines():
            if line.startswith("Results are in "):
                result.folder = Path(line.removeprefix("Results are in "))
                if (result.folder / "result.json").exists():
                    result.record = json.loads((result.folder / "result.json").read_text())
        return result

    return run
