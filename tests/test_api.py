"""The Python interface against the command line, and against answers known by construction."""

import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from detection import (
    Detections,
    Detector,
    InputError,
    Run,
    compare,
    evaluate,
    measure_latency,
    score,
)
from tests.conftest import ROOT
from tests.jobs.test_resuming import replace_in
from tests.support.squares import CATEGORY_IDS

QUICK = {"benchmark.settle_seconds": 0}
TIMES = (
    "created", "latency_ms", "images_per_second", "conditions", "energy", "startup_seconds",
    "peak_memory_mb",
)  # fmt: skip


@pytest.fixture
def detector(squares):
    return Detector.load(squares.cfg, squares.weights, class_names=squares.names)


def without_times(record):
    return {key: value for key, value in record.items() if key not in TIMES}


def files():
    return set(Path().rglob("*"))


def test_evaluate_gives_the_commands_record_and_files(cli):
    words = ["--limit", 12, "--iou-threshold", 0.3, "--micro-batch-size", 5, "--threads", 1]
    expected = cli("--config", "demo.yaml", *words)
    detector = Detector.load("demo.yaml", iou=0.3, threads=1)
    run = evaluate(detector, limit=12, batch_size=5)
    assert 0.3 < run.ap < 1
    assert "AP will be understated" in run.notices[0]
    assert without_times(run.to_dict()) == without_times(expected.record)

    saved = run.save("saved")
    for name in ("detections.json", "config.yaml", "matches.npz"):
        assert (saved / name).read_bytes() == (expected.folder / name).read_bytes()
    assert json.loads((saved / "result.json").read_text()) == run.to_dict()
    assert cli("--config", "saved/config.yaml").record["accuracy"] == run.to_dict()["accuracy"]


def test_the_published_tiny_weights_score_their_figure(cli, reference):
    weights, data = reference / "darknet" / "yolov4-tiny.weights", reference / "coco"
    run = evaluate(Detector.load("yolov4_tiny.yaml", weights), data)
    assert run.ap == pytest.approx(0.249990, abs=5e-5)
    printed = cli("--config", "yolov4_tiny.yaml", "--weights", weights, "--data", data)
    assert run.to_dict()["accuracy"] == printed.record["accuracy"]


def test_a_run_is_saved_opened_copied_and_never_replaced_unasked(detector, squares):
    before = files()
    run = evaluate(detector, squares.data)
    assert files() == before
    rows = {row["name"]: (row["objects"], row["ap"]) for row in run.per_class()}
    assert rows == {"red": (4, pytest.approx(1)), "green": (3, pytest.approx(1))}

    run.save("a")
    assert "Precision and recall" in Path("a/report.html").read_text()
    opened = Run.open("a")
    assert opened.to_dict() == run.to_dict()
    assert opened.save("a") == Path("a")
    opened.save("b")
    assert {x.name: x.read_bytes() for x in Path("a").iterdir()} == {
        x.name: x.read_bytes() for x in Path("b").iterdir()
    }

    other = evaluate(detector, squares.data, limit=2)
    with pytest.raises(InputError, match=r"already holds result\.json"):
        other.save("a")
    other.save("a", force=True)
    assert Run.open("a").record.data.images == 2
    with pytest.raises(InputError, match="no longer holds this run"):
        opened.save("c")
    with pytest.raises(InputError, match="no longer holds this run"):
        compare(opened, run)


def test_a_runs_summary_keeps_names_as_text(detector, squares):
    named = Detector.from_callable(detector, ["red", "green"], name="<script>x</script>")
    run = evaluate(named, squares.data)
    assert "AP 1.0000" in repr(run)
    assert len(repr(run).splitlines()) < 8
    assert "&lt;script&gt;" in run._repr_html_()
    assert "<script>" not in run._repr_html_()


def test_an_interrupted_evaluation_is_resumed_by_either_side(cli, detector, squares, monkeypatch):
    calls, run = iter(range(3)), detector.run

    def until_interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return run(*arguments)

    for folder in ("a", "b"):
        calls = iter(range(3))
        with monkeypatch.context() as patch:
            patch.setattr(detector, "run", until_interrupted)
            with pytest.raises(KeyboardInterrupt):
                evaluate(detector, squares.data, output=folder)
    assert "Resumed after 2 of 5" in cli("--resume", "a").err
    run = evaluate(detector, squares.data, output="b", resume=True)
    assert run.notices == ["Resumed after 2 of 5 images."]
    assert Path("a/detections.json").read_text() == Path("b/detections.json").read_text()
    assert evaluate(detector, squares.data, output="b", resume=True).to_dict() == run.to_dict()
    with pytest.raises(InputError, match="measured with different settings or files"):
        evaluate(detector, squares.data, output="b", resume=True, limit=2)


def test_measure_latency_is_the_benchmark(cli, detector, squares):
    run = measure_latency(detector, squares.data, iterations=7, batch_size=2, settings=QUICK)
    assert run.record.batch_sizes == [2] * 7
    words = ["--benchmark", "--iterations", 7, "--micro-batch-size", 2]
    expected = cli(*squares.words, *words)
    assert without_times(run.to_dict()) == without_times(expected.record)
    assert compare(run, expected.folder).to_dict()["latency"]["comparable"]
    assert len(measure_latency(detector, seconds=0.01, settings=QUICK).record.batch_sizes) >= 5


def test_a_compiled_runtime_never_pads_a_batch_to_an_earlier_size(squares):
    pytest.importorskip("openvino")
    detector = Detector.load(squares.cfg, squares.weights, "openvino", class_names=squares.names)
    detector(sorted(squares.images.iterdir()))
    for size in (4, 1):
        assert evaluate(detector, squares.data, batch_size=size).ap == pytest.approx(1)
        assert [shape[0] for shape in detector.runtime._builds._builds if shape] == [size]


def test_score_takes_a_file_a_list_and_detections_by_name():
    detector = Detector.load("demo.yaml")
    expected = evaluate(detector, limit=6, output="run", settings={"report.html": False})
    entries = json.loads(Path("run/detections.json").read_text())
    with_numpy = [
        entry | {"bbox": np.array(entry["bbox"]), "score": np.float64(entry["score"])}
        for entry in entries
    ]
    by_name = {x.name: detector(x.read()) for x in expected.contents.dataset.samples}
    as_tuples = {name: (x.boxes, x.scores, x.labels) for name, x in by_name.items()}
    for results in ("run/detections.json", entries, with_numpy, by_name, as_tuples):
        run = score(results, "generated", limit=6, settings={"dataset.scenes": 200})
        assert run.to_dict()["accuracy"] == expected.to_dict()["accuracy"]
    assert "matched to the dataset's categories in the order" in run.notices[0]


def test_score_matches_labels_by_name_and_images_by_path(cli, detector, squares):
    found = {path: detector(path) for path in squares.images.iterdir()}
    assert score(found, squares.data).ap == pytest.approx(
        1
    )  # red is label 0, and the second category
    assert score(found, squares.data, limit=2).record.data.images == 2
    bare = {path.name: Detections(x.boxes, x.scores, x.labels) for path, x in found.items()}
    assert score(bare, squares.data).ap == 0
    run = score(bare, squares.data, class_names=["red", "green"], output="scored")
    assert run.ap == pytest.approx(1)
    assert cli(*run.command.split()[1:]).record["accuracy"] == run.to_dict()["accuracy"]


ONE = ([[0, 0, 32, 32]], [0.9], [0])


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (
            {"7.png": ONE},
            r"has no image 7\.png\. The keys must be the dataset's file names: 0\.png",
        ),
        ({100: ONE}, "has no image 100"),
        ({"0.png": ONE, "val/0.png": ONE}, "are the same image"),
        ({"0.png": ([[0, 0, 32, 32]], [0.9], [8])}, r"0\.png are invalid: the label 8"),
        ({"0.png": ([[0, 0, 0.2, 0.2]], [0.9], [0])}, "seem to be normalised"),
        ([dict(image_id=100, category_id=CATEGORY_IDS["red"], score=1)], "bbox"),
        ([Detections(*map(np.array, ONE))], "not a COCO results list"),
        ("absent.json", "Cannot read absent.json"),
    ],
)
def test_invalid_results_are_refused(squares, results, message):
    with pytest.raises(InputError, match=message):
        score(results, squares.data)


def test_compare_says_what_the_command_says(cli):
    full = evaluate(Detector.load("demo.yaml"), limit=30)
    cut = evaluate(Detector.load("demo.yaml", max_detections=2), limit=30)
    result = compare(full, cut).to_dict()
    change = result["accuracy"]["ap"]
    assert change["change"] == pytest.approx(cut.ap - full.ap)
    assert change["interval"][0] < change["change"] < change["interval"][1] < 0
    assert result["protocol_differences"] == ["nms_max_detections 300 and 2"]
    medians = [np.median(run.record.latency_ms["total"].samples) for run in (full, cut)]
    assert result["latency"]["stages"]["total"]["ratio"] == pytest.approx(medians[1] / medians[0])
    printed = cli("compare", full.save("a"), cut.save("b")).out
    assert result["accuracy"]["verdict"] in printed
    assert "{:+.4f} to {:+.4f}".format(*change["interval"]) in printed
    assert "B is significantly less accurate" in repr(compare("a", "b"))
    assert compare(full, evaluate(Detector.load("demo.yaml"), limit=3)).ap is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, s: evaluate(d, "absent"), "no dataset at"),
        (lambda d, s: evaluate(d, s.data, limit=-1), "limit=: dataset.limit must be a whole"),
        (lambda d, s: evaluate(s.weights, s.data), "Expected a Detector"),
        (lambda d, s: evaluate(d, s.data, settings={"model.image_size": 64}), "Pass it to Detector.load"),
        (lambda d, s: evaluate(d, s.data, resume=True), "resume=True needs output="),
        (lambda d, s: measure_latency(d, seconds=1, iterations=2), "Give one of them"),
        (lambda d, s: measure_latency(d, iterations=0), "1 or more"),
        (lambda d, s: measure_latency(d, settings={"benchmark.scenario": "offline"}), "in a separate process"),
        (lambda d, s: score([], s.data, class_names=["red"]), "Leave out class_names"),
        (lambda d, s: Detector("demo.yaml"), "Make a detector with Detector.load"),
        (lambda d, s: d(None), "not None"),
        (lambda d, s: compare(d, d), "runs or their folders"),
    ],
)  # fmt: skip
def test_bad_arguments_raise_and_write_nothing(detector, squares, call, message):
    before = files()
    with pytest.raises(InputError, match=message):
        call(detector, squares)
    assert files() == before


def test_notices_reach_the_record_whatever_the_logging_setup(squares, capsys):
    squares.names.unlink()
    detector = Detector.load(squares.cfg, squares.weights)
    logging.disable(logging.CRITICAL)
    try:
        run = evaluate(detector, squares.data)
    finally:
        logging.disable(logging.NOTSET)
    assert "does not name its classes" in run.notices[0]
    assert capsys.readouterr() == ("", "")
    assert evaluate(detector, squares.data, progress=True).notices == run.notices
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "Detecting" in printed.err
    assert "note: The model does not name" in printed.err


SCRIPT = """
import gc, logging, multiprocessing, os, random, signal, threading
import cv2, numpy, torch
from detection import Detector, compare, evaluate, measure_latency, score

multiprocessing.set_start_method("spawn")  # under which a worker would run this script again

def state():
    return dict(
        torch_threads=torch.get_num_threads(), opencv_threads=cv2.getNumThreads(),
        threads=threading.active_count(), children=multiprocessing.active_children(),
        grad=torch.is_grad_enabled(), cudnn=torch.backends.cudnn.benchmark, gc=gc.isenabled(),
        random=(torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
        logging=[(x.level, x.disabled, [*x.handlers], [*x.filters]) for x in map(logging.getLogger, (None, "yolometer"))],
        signals=[signal.getsignal(x) for x in signal.valid_signals()], environment=dict(os.environ),
        files=sorted(os.listdir()),
    )

torch.set_num_threads(3), cv2.setNumThreads(5)
before = state()
for runtime in ("auto", "eager"):
    detector = Detector.load("squares.cfg", "squares.weights", runtime, threads=1)
    run = evaluate(detector, "squares")
    assert run.record.runtime.threads == 1
    measure_latency(detector, iterations=2, settings={"benchmark.settle_seconds": 0})
    compare(run, score({"0.png": detector("squares/images/val/0.png")}, "squares"))
after = state()
changed = {key: (before[key], after[key]) for key in before if before[key] != after[key]}
assert not changed, changed
"""


def test_a_script_without_a_guard_is_silent_and_leaves_the_process_as_it_was(squares):
    Path("script.py").write_text(SCRIPT)
    clean = {name: value for name, value in os.environ.items() if not name.startswith("TORCH")}
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, env=clean)
    assert (done.stdout, done.stderr) == ("", "")
    assert done.returncode == 0


def test_the_network_runs_on_the_detectors_threads(squares):
    detector, seen = Detector.load(squares.cfg, squares.weights, "eager", threads=1), set()
    detector.runtime._network.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    torch.set_num_threads(2)
    evaluate(detector, squares.data)
    detector(squares.images / "0.png")
    assert seen == {1}


@pytest.mark.thorough
@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_examples_run(page, squares, capsys):
    cv2.imwrite("photo.jpg", cv2.imread(squares.images / "0.png"))
    Path("coco").symlink_to(squares.data)
    replace_in(squares.annotations, b'"red"', b'"person"')
    replace_in(squares.annotations, b'"green"', b'"car"')
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        small = block.replace('"best.pt"', repr(str(ROOT / "weights" / "demo.safetensors")))
        small = small.replace(
            "weights=weights", "weights=None, weights_backbone=None"
        )  # no download
        exec(
            small.replace('"data.yaml"', '"generated"').replace("seconds=10", "seconds=0.1"), names
        )
    assert names["run"].ap > 0.3
    if "ssdlite" in names:
        assert capsys.readouterr().out.count("SSDlite; callable, timed as one stage") == 2


def test_a_finished_run_is_reopened_alike_from_python_and_the_command_line(cli, detector, squares):
    first = evaluate(detector, squares.annotations, output="run")
    other = Detector.load(squares.cfg, squares.weights, iou=0.3)
    squares.annotations.unlink()
    result = cli("--resume", "run")
    assert (result.status, result.record) == (0, first.to_dict())
    assert "Cannot check" in result.err
    assert (
        evaluate(detector, squares.annotations, output="run", resume=True).to_dict()
        == first.to_dict()
    )
    with pytest.raises(InputError, match=r"iou_threshold was 0\.65 and is 0\.3"):
        evaluate(other, squares.annotations, output="run", resume=True)
