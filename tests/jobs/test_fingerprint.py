"""One meaning of "the same run", and one job to a folder.

The tests of commands use nothing but the command line, so they also run against earlier releases.
"""

import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from detection.detector import Detector
from detection.jobs.job import Job, Subject
from detection.models.opening import open_model
from tests.conftest import ROOT
from tests.jobs.test_resuming import replace_in
from tests.support.checks import NARROW_WORDS

SWEEP = "settings: {iterations: 2, benchmark.settle_seconds: 0, report.html: false}\n"


def other_weights(squares):
    replace_in(squares.weights, b"\x20\xc1", b"\x21\xc1")


def test_an_int8_case_is_run_again_when_its_calibration_images_change(cli, squares):
    pytest.importorskip("nncf")
    shutil.copytree(squares.images, "calibration")
    Path("mine.yaml").write_text(SWEEP + "cases: [{precision: int8, calibration: calibration}]")
    words = ["sweep", "mine.yaml", *squares.words, "--output", "out"]
    assert cli(*words).status == 0
    assert "done before" in cli(*words).err
    shutil.copy("calibration/1.png", "calibration/0.png")
    assert "done before" not in cli(*words, "--time-limit", 0.01).err


def test_weights_replaced_during_a_sweep_never_share_a_table(cli, squares, monkeypatch):
    Path("mine.yaml").write_text(SWEEP + "matrix: {image_size: [128, 64]}")
    original, wait = squares.weights.read_bytes(), subprocess.Popen.wait

    def wait_and_replace(process, *arguments, **options):
        status = wait(process, *arguments, **options)
        if list(Path("out").glob("cases/*/result.json")):
            other_weights(squares)
        return status

    words = ["sweep", "mine.yaml", *squares.words, "--output", "out", "--no-report"]
    with monkeypatch.context() as patch:
        patch.setattr(subprocess.Popen, "wait", wait_and_replace)
        result = cli(*words)
    assert result.status == 2
    assert "size 64: Failed: Its files changed after the sweep began: the weights'" in result.out
    assert len(list(Path("out").glob("cases/*/result.json"))) == 1

    squares.weights.write_bytes(original)
    again = cli(*words)
    assert again.status == 0
    assert again.err.count("done before") == 1


def renamed_copy(squares):
    shutil.copy(squares.weights, "other.weights")
    replace_in(Path("other.weights"), b"\x20\xc1", b"\x21\xc1")
    return ["--weights", "other.weights"]


@pytest.mark.parametrize("has_fingerprint", [True, False], ids=["ours", "as released"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (renamed_copy, "the weights' SHA-256"),
        (other_weights, "the weights' SHA-256"),
        (lambda s: ["--image-size", 64], "model.image_size was 128 and is 64"),
        (lambda s: ["--limit", 2], "dataset.limit was 0 and is 2"),
        (lambda s: ["--benchmark"], "model.mode was test"),
        (lambda s: ["--runtime", "openvino"], "system.runtime was auto"),
        (lambda s: ["--eval-max-detections", 5], "eval.max_detections"),
        (lambda s: ["--config", shutil.copy("other.cfg", "c.cfg"), *s.words[2:]], "the cfg's SHA-256"),
        (lambda s: replace_in(s.annotations, b"[0, 0,", b"[0, 1,"), "the annotations' SHA-256"),
        (lambda s: shutil.copy(s.images / "0.png", s.images / "4.png") and None, "the images' SHA-256"),
    ],
)  # fmt: skip
def test_a_finished_run_does_not_pass_a_gate_for_another_job(
    cli, squares, change, message, has_fingerprint
):
    Path("other.cfg").write_text(squares.cfg.read_text().replace("32,32", "30,32"))
    record = cli(*squares.words, "--output", "run").record
    if not has_fingerprint:
        record.pop("fingerprint", None)
        Path("run/result.json").write_text(json.dumps(record))
    result = cli("--resume", "run", "--min-ap", 0.01, *(change(squares) or ()))
    assert result.status == 2
    assert message in result.err
    assert "PASS" not in result.out


def test_a_finished_run_is_still_itself_when_its_files_move_or_go(cli, squares):
    threads = cli(*squares.words, "--output", "run").record["runtime"]["threads"]
    gate = ["--resume", "run", "--min-ap", 0.9]
    assert "PASS" in cli(*squares.words, "--output", "run", *gate).out
    moved = "--data", squares.data.rename("moved"), "--weights", squares.weights.rename("w")
    assert "PASS" in cli(*gate, *moved, "--threads", threads, "--num-workers", 0, "--verbose").out
    gone = cli(*gate)
    assert "PASS" in gone.out
    assert "Cannot check whether the run's input files have changed" in gone.err


def test_other_weights_are_refused_for_a_scored_run_and_a_training(cli, squares):
    shutil.copytree(ROOT / "tests/stored/first_release", "old")
    for words in (
        ["--resume", "old/scored"],
        ["--resume", "old/trained"],
        ["train", "--resume", "old/trained"],
    ):
        result = cli(*words, "--weights", squares.weights)
        assert result.status == 2
        assert "old/" in result.err


@contextmanager
def paused_in(folder, *words):
    """A command in another process, stopped as soon as it has touched its folder."""
    command = [sys.executable, ROOT / "run.py", *map(str, words), "--output", folder]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not list(Path(folder).glob("*")):
            time.sleep(0.002)
        time.sleep(0.02)
        process.send_signal(signal.SIGSTOP)
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_second_job_is_refused_while_a_folder_is_in_use(cli, squares):
    results = cli(*squares.words).folder / "detections.json"
    Path("mine.yaml").write_text(SWEEP + "matrix: {threads: [1]}")
    first = [
        *NARROW_WORDS,
        "--benchmark",
        "--seconds",
        1,
        "benchmark.settle_seconds",
        0,
        "--no-report",
    ]
    with paused_in("out", *first) as process:
        for words in (
            [*squares.words, "--force"],
            [*squares.words, "--benchmark", "--iterations", 1, "--force"],
            ["score", results, "--data", squares.data, "--force"],
            ["detect", squares.images, *squares.model],
            ["sweep", "mine.yaml", *squares.words],
            ["train", *squares.words, "--epochs", 1, "--force"],
        ):
            result = cli(*words, "--output", "out")
            assert result.status == 2
            assert "still running in another process" in result.err
    assert process.returncode == 0
    assert json.loads(Path("out/result.json").read_text())["model"]["name"] == "yolov4_p5"
    assert sorted(x.name for x in Path("out").iterdir()) == [
        ".yolometer-files",
        "config.yaml",
        "detections.json",
        "result.json",
    ]


def test_two_jobs_of_one_process_do_not_share_a_folder(squares):
    from detection import Detector, InputError, evaluate

    detector = Detector.load(squares.cfg, squares.weights)
    second = Detector.from_callable(
        lambda _: evaluate(detector, squares.data, output="out"), ["red", "green"]
    )
    with pytest.raises(InputError, match="still running in this process"):
        evaluate(second, squares.data, output="out")
    assert evaluate(detector, squares.data, output="out").folder == Path("out")


def test_weights_replaced_while_they_are_loaded_are_refused(squares):
    from detection import InputError

    model = open_model(squares.cfg, {"model.weights": str(squares.weights)}, "test")
    Path(shutil.copy(squares.weights, "new")).replace(squares.weights)
    with pytest.raises(InputError, match="changed while it was being read"):
        Detector(model)


def test_the_labels_that_the_release_stored_are_all_still_compared(cli):
    from safetensors import safe_open

    def labels(folder):
        with safe_open(f"{folder}/last.safetensors", "pt") as file:
            return json.loads(file.metadata()["yolometer_training"])["facts"].keys()

    from detection.jobs.resuming import journal_header

    shutil.copytree(ROOT / "tests/stored/first_release", ".", dirs_exist_ok=True)
    released = json.loads(Path("interrupted/journal.jsonl").read_text().splitlines()[0])[1][
        "identity"
    ]
    now = journal_header(
        Job.prepare(Subject.of_model(open_model("interrupted/config.yaml", {}, "test")))
    )
    assert now["facts"].keys() >= released["facts"].keys()
    assert cli("train", "--resume", "training").status == 0
    assert labels("training") >= labels("trained")
