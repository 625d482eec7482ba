"""Signals, crashes, scarce memory and other people's files: nothing hangs, and nothing is lost."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
import torch

from detection import Detector, InputError, evaluate
from detection.benchmark.passes import accuracy_pass
from detection.data.scenes import generated_scenes
from detection.utils import machine
from tests.conftest import ROOT
from tests.support.checks import noise
from tests.support.exports import write

OUT = Path("out")
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")


@pytest.mark.parametrize("name", ["config.yaml", "classes.csv", "result.json", "report.html"])
def test_force_spares_files_that_are_no_runs(cli, squares, name):
    users_file = write(OUT / name, '{"images": "mine"}')
    result = cli(*squares.words, "--output", OUT, "--force", "report.html", "true")
    assert result.status == 2
    assert f"holds {name}, which yolometer did not write" in result.err
    assert users_file.read_text() == '{"images": "mine"}'


@pytest.mark.parametrize(
    ("name", "force"), [("best.safetensors", ["--force"]), ("epoch0001.safetensors", [])]
)
def test_training_spares_weights_that_it_did_not_write(cli, squares, name, force):
    users_file = write(OUT / name, "mine")
    assert cli("train", *squares.words, "--epochs", 1, "--output", OUT, *force).status == 2
    assert users_file.read_text() == "mine"


def test_a_profile_replaces_only_an_earlier_one(cli, squares):
    users_file = write(OUT / "layers.csv", "mine")
    assert cli(*squares.words, "--profile-dir", OUT).status == 2
    assert users_file.read_text() == "mine"
    users_file.unlink()
    assert [cli(*squares.words, "--profile-dir", OUT).status for _ in range(2)] == [0, 0]


def stop_when(is_ready, words, number):
    """Signals the command's whole process group, as a scheduler does. Returns its stderr."""
    command = [sys.executable, ROOT / "run.py", *map(str, words), "--output", OUT]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # nohup would have it ignored
    ) as process:
        while process.poll() is None and not is_ready(psutil.Process(process.pid)):
            time.sleep(0.005)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        message = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number, message
    assert "Traceback" not in message
    assert psutil.wait_procs(children, timeout=10)[1] == []
    assert [path.name for path in OUT.rglob(".*") if path.name != ".yolometer-files"] == []
    return message


@needs_signals
def test_detect_keeps_what_it_found_on_sigterm(squares):
    words = ["detect", "copies", *squares.model]
    Path("copies").mkdir()
    for number in range(3000):
        Path(f"copies/{number:04}.png").hardlink_to(squares.images / "2.png")
    stop_when(lambda _: (OUT / "0002.png").exists(), words, signal.SIGTERM)
    found = json.loads((OUT / "detections.json").read_text())
    assert 3 <= len(found["files"]) < 3000
    assert all(len(entry["detections"]) == 1 for entry in found["files"])
    assert "stopped after" in found["failures"][0]


@needs_signals
@pytest.mark.thorough
def test_a_run_is_resumed_after_sighup(cli):
    journal = OUT / "journal.jsonl"
    words = ["--config", "demo.yaml", "dataset.scenes", 150, "--no-report"]
    message = stop_when(
        lambda _: journal.exists() and journal.read_text().count("\n") > 3, words, signal.SIGHUP
    )
    assert "To resume: yolometer --resume out" in message
    assert cli("--resume", OUT).record["accuracy"]["images"] == 150


@needs_signals
def test_training_ends_with_its_workers_on_sigterm(squares):
    words = ["train", *squares.words, "--epochs", 9999, "--num-workers", 1]
    message = stop_when(
        lambda process: (OUT / "last.safetensors").exists() and process.children(),
        words,
        signal.SIGTERM,
    )
    assert "To resume: yolometer train --resume out" in message


@pytest.mark.parametrize("kept", [1, 0.5])
@pytest.mark.parametrize("name", ["clip.avi", "clip.mkv"])
def test_a_video_that_is_cut_short_fails_and_keeps_its_frames(cli, squares, name, kept):
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*"MJPG"), 10, (128, 128))
    for frame in noise(30, 128, 128, 3):
        writer.write(frame)
    writer.release()
    os.truncate(name, int(kept * Path(name).stat().st_size))
    result = cli("detect", name, *squares.model)
    found = json.loads((result.folder / "detections.json").read_text())
    assert len(found["files"][0]["frames"]) == pytest.approx(30 * kept, abs=2)
    assert (result.status, len(found["failures"])) == ((0, 0) if kept == 1 else (2, 1))


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (ZeroDivisionError("oops"), 70, "Traceback"),
        (SystemExit(1), 70, "Traceback"),
        (MemoryError(), 2, "Out of memory"),
        (OSError(28, "No space left on device"), 2, "No space left"),
    ],
)
def test_only_a_gate_ends_with_one(cli, monkeypatch, error, status, words):
    def fail(_):
        raise error

    monkeypatch.setattr("detection.cli.measure.run", fail)
    result = cli("--config", "demo.yaml")
    assert result.status == status
    assert words in result.err


@pytest.fixture
def no_shared_memory(monkeypatch):
    """Forked workers inherit this. A full /dev/shm fails in the same call."""

    def refuse(*_):
        os._exit(1)  # an exception there would hang the loader, and so the test

    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        monkeypatch.setattr(torch.UntypedStorage, name, refuse)


@pytest.mark.parametrize("command", [[], ["train", "--epochs", 1]])
def test_no_batch_passes_through_shared_memory(cli, squares, no_shared_memory, command):
    assert cli(*command, *squares.words, "--num-workers", 2, "--micro-batch-size", 2).status == 0


def test_no_image_is_loaded_while_the_network_has_every_core(monkeypatch):
    detector = Detector.load("demo.yaml", threads=os.cpu_count(), image_size=64)
    is_running, clashes, reads = threading.Event(), [], []
    run = type(detector.runtime).__call__

    def slowly(self, images):
        is_running.set()
        time.sleep(0.002)
        is_running.clear()
        return run(self, images)

    def read():
        reads.append(1)
        time.sleep(0.001)
        clashes.append(is_running.is_set())
        return np.zeros((*scene.size[::-1], 3), np.uint8)

    monkeypatch.setattr(type(detector.runtime), "__call__", slowly)
    scene = generated_scenes(1, 0).samples[0]
    accuracy_pass(detector, [replace(scene, read=read)] * 300, batch_size=1, workers=1)
    assert len(reads) == 300
    assert sum(clashes) == 0


@pytest.mark.parametrize("command", [[], ["--benchmark"], ["train", "--data", "generated"]])
def test_a_size_that_cannot_fit_is_refused_with_one_that_does(cli, command):
    words = [*command, "--config", "demo.yaml", "system.memory_mb", 150]
    result = cli(*words, "--image-size", 16000)
    assert result.status == 2
    size = re.search(r"Use --image-size (\d+)", result.err)[1]
    brief = ["--epochs", 1] if "train" in command else ["--seconds", 0.01] if command else []
    assert cli(*words, "--image-size", size, "--limit", 2, *brief).status == 0


def test_a_batch_that_cannot_fit_is_refused_unless_the_dataset_is_smaller():
    detector = Detector.load("demo.yaml", settings={"system.memory_mb": 100})
    with pytest.raises(InputError, match=r"A batch of 200 .* Use --batch-size \d+"):
        evaluate(detector, batch_size=200)
    assert evaluate(detector, batch_size=200, limit=2).ap > 0


@pytest.mark.parametrize(
    "files",
    [
        {
            "job/memory.max": "3000",
            "job/memory.stat": "anon 1000\nfile 1500",
            "job/a/memory.max": "max",
        },
        {"memory/memory.limit_in_bytes": "3000", "memory/memory.stat": "cache 9\ntotal_rss 1000"},
    ],
)
def test_a_containers_memory_limit(tmp_path, files):
    write(tmp_path / "proc/self/cgroup", "0::/job/a\n")
    for name, text in files.items():
        write(tmp_path / "sys/fs/cgroup" / name, text)
    assert machine.available_memory(tmp_path) == 2000


def test_a_pipeline_is_refused_on_a_torch_that_would_hang(cli, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    for name, value in dict(RANK=0, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=1).items():
        monkeypatch.setenv(name, str(value))
    result = cli("--config", "demo.yaml", "model.pipeline_splits", "[neck]")
    assert result.status == 2
    assert "Upgrade to torch 2.12" in result.err
