"""A run that is stopped goes on to the same result."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import cv2
import pytest

from detection.benchmark.measurement import Measurement
from tests.conftest import ROOT
from tests.support import plain_scaled
from tests.support.checks import NARROW_WORDS

RUN = Path("run")
JOURNAL = RUN / "journal.jsonl"
SCENES = [*NARROW_WORDS, "--resize", "rect", "--micro-batch-size", 2, "--cpu"]


@pytest.fixture
def stopped(cli, monkeypatch):
    """Runs until Ctrl-C in the third batch."""

    def start(*words):
        def run(self, batch):
            if len(self.batch_sizes) == 2:
                raise KeyboardInterrupt
            return original(self, batch)

        original = Measurement.run
        with monkeypatch.context() as patch:
            patch.setattr(Measurement, "run", run)
            result = cli(*words, "--output", RUN)
        assert result.status == 130
        assert "--resume run" in result.err

    return start


def detections(folder):
    content = (folder / "detections.json").read_bytes()
    assert len(content) > 100
    return content


def test_a_journal_cut_or_damaged_anywhere_gives_the_same_result(cli, stopped, runtime):
    words = [*SCENES, "--limit", 7, "--runtime", runtime]
    whole = cli(*words)
    stopped(*words)
    data, rng = JOURNAL.read_bytes(), random.Random(0)
    for attempt in range(3):
        cut = rng.randrange(data.index(b"\n") + 1, len(data))
        copy = Path(shutil.copytree(RUN, f"copy{attempt}"))
        (copy / JOURNAL.name).write_bytes(data[:cut] + [b"", bytes(99), b"7" + data[cut:]][attempt])
        result = cli("--resume", copy)
        assert detections(copy) == detections(whole.folder)
        assert (result.record["batch_sizes"], result.record["model"]) == (
            whole.record["batch_sizes"],
            whole.record["model"],
        )
        assert not (copy / JOURNAL.name).exists()


def test_finished_batches_are_not_run_again(cli, squares, stopped):
    stopped(*squares.words)
    seconds = json.loads(JOURNAL.read_text().splitlines()[1])[1]["seconds"]
    result = cli(*squares.words, "--output", RUN, "--resume", RUN, "--verbose")
    assert "Resumed after 2 of 5 images" in result.err
    assert result.record["latency_ms"]["network"]["samples"][0] == round(1000 * seconds[1], 4)
    assert result.record["accuracy"]["ap"] == pytest.approx(1)
    assert cli("--resume", RUN).record == result.record


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_after_kill_and_a_full_disk(cli):
    import resource

    words = [*map(str, SCENES), "dataset.scenes", "24"]
    command = [sys.executable, ROOT / "run.py"]
    with subprocess.Popen([*command, *words, "--output", RUN]) as process:
        while process.poll() is None and not (JOURNAL.exists() and JOURNAL.stat().st_size > 30_000):
            time.sleep(0.002)
        process.send_signal(signal.SIGSTOP)
        refused = cli("--resume", RUN)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "still running" in refused.err

    room = JOURNAL.stat().st_size + 20_000
    full = subprocess.run(
        [*command, "--resume", RUN, "--num-workers", "0"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert full.returncode == 2
    assert "Cannot write" in full.stderr
    assert detections(cli("--resume", RUN).folder) == detections(cli(*words).folder)


def replace_in(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: ["--iou-threshold", 0.5], "inference.iou_threshold was 0.65 and is 0.5"),
        (lambda s: ["--threads", 2], "threads was 1 and is 2"),
        (lambda s: replace_in(RUN / "config.yaml", b"image_size: 128", b"image_size: 96"), "image_size was 128"),
        (lambda s: replace_in(s.weights, b"\x20\xc1", b"\x21\xc1"), "the weights' SHA-256"),
        (lambda s: replace_in(s.cfg, b"32,32", b"30,32"), "the cfg's SHA-256"),
        (lambda s: replace_in(s.annotations, b"[0, 0,", b"[0, 1,"), "the annotations' SHA-256"),
        (lambda s: shutil.copy(s.images / "0.png", s.images / "4.png") and None, "the image 4.png"),
        (lambda s: JOURNAL.unlink(), "holds no run that can be resumed"),
        (lambda s: JOURNAL.write_text("{}") and None, "damaged in its first line"),
    ],
)  # fmt: skip
def test_a_change_is_refused(cli, squares, stopped, change, message):
    stopped(*squares.words, "--threads", 1)
    result = cli("--resume", RUN, *(change(squares) or ()))
    assert result.status == 2
    assert not (RUN / "result.json").exists()
    assert message in result.err


def test_files_may_move(cli, squares, stopped):
    stopped(*squares.words)
    words = "--data", squares.data.rename("moved"), "--weights", squares.weights.rename("w")
    assert cli("--resume", RUN, *words).record["accuracy"]["ap"] == pytest.approx(1)


def test_what_overruled_a_checkpoint_still_does(cli, squares, stopped):
    plain_scaled.save(dict(model=plain_scaled.Model()), "best.pt")
    squares.names.write_text("red\ngreen\nblue")
    words = ["--weights", "best.pt", *squares.words[4:], "--image-size", 64, "--activation", "relu"]
    stopped(*words)
    assert detections(cli("--resume", RUN).folder) == detections(cli(*words).folder)


def test_an_earlier_run_is_replaced_only_when_asked(cli, squares, stopped):
    stopped(*squares.words)
    assert "resume it with --resume" in cli(*squares.words, "--output", RUN).err
    cv2.imwrite(RUN / "mine.png", cv2.imread(squares.images / "0.png"))
    assert (
        cli(*squares.words, "--output", RUN, "--force", "--limit", 1).record["data"]["images"] == 1
    )
    assert (RUN / "mine.png").exists()
