"""`tune`: what it tries, what it chooses, and what it leaves."""

import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from detection import Detector, InputError, Run, evaluate, tune
from detection.config.settings import Settings
from detection.data.dataset import Sample
from detection.data.scenes import scene_images
from detection.evaluation.matches import Matches
from detection.evaluation.operating_points import Goal, resampled_recall
from detection.jobs.child import serve_request
from detection.jobs.sweep import job as sweep_job
from detection.jobs.tune import space, trials
from detection.jobs.tune.job import questions_for
from detection.jobs.tune.standings import Standings
from detection.structures import Size
from detection.utils import extras
from tests.conftest import ROOT
from tests.support import tflite_files

BRIEF = {"benchmark.iterations": 12, "benchmark.settle_seconds": 0, "system.threads": 1}
SCENES = {"dataset.path": "generated", "dataset.scenes": 40}


def words(settings):
    return [x for pair in settings.items() for x in pair]


@pytest.fixture
def demo(cli):
    assert (
        cli("export", "--config", "demo.yaml", "--imgsz", 256, "--output", "demo.onnx").status == 0
    )
    return "demo.onnx"


@pytest.fixture
def timed(monkeypatch):
    """Cases run in this process, and a call takes 1 ms per 1,000 pixels. Lists what was timed."""
    canvases, run = [], Detector.run

    def on_a_clock(detector, batch, decoder=None):
        canvas = batch.placements[0].canvas
        canvases.append(canvas)
        cost = 1 if detector.runtime.info.name == "native" else 2
        seconds = 0.0, cost * canvas.width * canvas.height / 1e6, 0.0
        return replace(run(detector, batch, decoder), seconds=seconds)

    monkeypatch.setattr(Detector, "run", on_a_clock)
    monkeypatch.setattr(
        sweep_job, "run_in_child", lambda request, *_: serve_request(request, [], None)
    )
    monkeypatch.setattr("detection.results.timing_noise.was_busy", lambda _: False)
    monkeypatch.setattr(space, "int8_backend", lambda _: None)
    monkeypatch.setattr(space, "has_bfloat16", lambda: False)
    monkeypatch.setattr(trials, "_TIMED_SECONDS", 0)
    monkeypatch.setattr(trials, "_TIMED_BATCHES", 3)
    return canvases


@pytest.mark.usefixtures("built_engine")
def test_under_a_speed_limit_the_shipped_file_is_the_most_accurate_that_fits(cli, demo, timed):
    name = Detector.load(demo).class_names[1]
    goal = "--under-ms", 45, "--classes", name, "--resize", "letterbox", "--output", "shop"
    result = cli("tune", demo, *goal, *words(BRIEF | SCENES), "--no-report")
    assert result.status == 0, result.err
    choice = Run.open("shop/choice")
    fitting = [side for side in range(96, 257, 32) if side * side * 1.15 <= 45_000]
    aps = [
        evaluate(Detector.load(demo, image_size=side, classes=[name], settings=SCENES)).ap
        for side in fitting
    ]
    assert choice.record.protocol.image_size.width == fitting[np.argmax(aps)]
    assert choice.ap == pytest.approx(max(aps), abs=0.005)
    threshold = choice.operating_point().threshold
    assert choice.record.protocol.timed_threshold == threshold
    assert choice.record.protocol.class_conf_threshold == 0.001

    source = Detector.load("shop/choice", confidence=threshold)
    shipped, images = Detector.load("shop"), scene_images(6, 1)
    assert {x for found in shipped(images) for x in found.names} == {name}
    for found, expected in zip(shipped(images), source(images), strict=True):
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
    assert "over demo as given: p90 65.5 -> " in result.out
    assert "the time in ONNX Runtime" in result.out
    cv2.imwrite("scene.png", images[0][..., ::-1])
    command = [sys.executable, "deploy.py", "../scene.png"]
    printed = subprocess.run(command, cwd="shop", capture_output=True, text=True, check=True).stdout
    assert [line.split(" [")[0] for line in printed.splitlines()] == [
        f"{name} {score:.3f}" for score in shipped(images[0]).scores
    ]
    assert "Detector.load('shop/deploy.onnx', threads=1)" in result.out
    assert f"Recommended: {choice.label}" in cli("report", "shop").out

    timed.clear()  # run again, it measures nothing. It only checks its export.
    assert (
        cli("tune", demo, *goal, *words(BRIEF | SCENES), "--no-report", "--minutes", 0.001).out
        == result.out
    )
    assert len(timed) <= 16

    before = Path("shop/deploy.onnx").read_bytes()
    missed = cli("tune", demo, *goal[2:], "--under-ms", 1, *words(BRIEF | SCENES), "--no-report")
    assert (missed.status, "The nearest is demo, 96" in missed.err) == (1, True), missed.err
    assert "it is for an earlier goal" in missed.err
    assert Path("shop/deploy.onnx").read_bytes() == before
    assert Run.open("shop/choice").label == choice.label


@pytest.mark.usefixtures("built_engine", "timed")
def test_with_only_an_accuracy_limit_it_is_the_fastest_that_meets_it(demo):
    settings = BRIEF | SCENES | {"inference.resize": "letterbox", "report.html": False}
    sides = 96, 128, 160, 192, 224, 256
    aps = [evaluate(Detector.load(demo, image_size=x, settings=SCENES)).ap for x in sides]
    least = (aps[2] + aps[3]) / 2
    assert max(aps[:3]) < least
    tuning = tune(demo, min_ap=least, output="shop", settings=settings)
    assert tuning.run.record.protocol.image_size == (192, 192)
    assert (tuning.path, tuning.as_given.ap) == (Path("shop/deploy.onnx"), pytest.approx(aps[-1]))
    assert str(tuning).startswith("Ship shop/deploy.onnx: demo at 192 x 192")


@pytest.mark.usefixtures("timed")
def test_a_tflite_file_is_kept_with_its_settings_beside_it(cli, squares):
    tflite_files.ssd("m.tflite")
    Path("m.txt").write_text("red\ngreen")
    labels = json.loads(squares.annotations.read_text())
    found = Detector.load("m.tflite")(squares.images / "0.png")
    x, y, right, bottom = found.boxes[0].tolist()
    labels["annotations"][0] |= {"bbox": [x, y, right - x, bottom - y], "category_id": 8}
    squares.annotations.write_text(json.dumps(labels))
    result = cli(
        "tune",
        "m.tflite",
        "--data",
        squares.data,
        "--classes",
        "red",
        "--output",
        "shop",
        *words(BRIEF),
        "--no-report",
    )
    assert result.status == 0, result.err
    assert "Pareto frontier" in result.out
    Path("m.tflite").unlink()
    Path("shop").rename("moved")
    detector = Detector.load("moved/deploy.yaml")
    assert detector.thresholds.score == Run.open("moved/choice").operating_point().threshold
    assert detector(squares.images / "0.png").names == ["red"]


@pytest.mark.usefixtures("timed")
def test_an_interrupted_search_leaves_the_earlier_one_whole(cli, squares, monkeypatch):
    request = "tune", squares.weights, "--data", squares.data, "--output", "shop", *words(BRIEF)
    assert cli(*request, "--runtime", "native").status == 0
    before = {x: x.read_bytes() for x in Path("shop").iterdir() if x.is_file()}

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(trials, "_time_briefly", interrupt)
    assert cli(*request, "--runtime", "onnxruntime").status == 130
    assert {x: x.read_bytes() for x in before} == before
    assert Path("shop/report.html") in before


@pytest.mark.usefixtures("timed")
def test_what_is_not_installed_is_left_out_and_named(cli, squares, monkeypatch):
    cli("export", *squares.words[:-2], "--output", "m.onnx")
    optional = extras.optional

    def without(name):
        if name in ("torch", "openvino"):
            raise ImportError(name)
        return optional(name)

    monkeypatch.setattr(extras, "optional", without)
    result = cli(
        "tune", "m.onnx", squares.weights, "--data", squares.data, *words(BRIEF), "--no-report"
    )
    assert result.status == 0, result.err
    assert "is left out. A YOLOv4 network" in result.err
    assert "pip install torch torchvision" in result.err
    assert "OpenVINO is not tried" in result.err


def test_bad_requests_are_refused_before_anything_runs(cli, squares):
    model, data = squares.weights, ("--data", squares.data)
    Path("mine").mkdir()
    Path("mine/deploy.py").write_text("my own")
    for request, cause in (
        ([*data], "Give tune a model"),
        ([model, "typo.onnx", *data], "typo.onnx"),
        ([model, *data, "--fps", 10, "--under-ms", 5], "the same limit"),
        ([model, *data, "--fps", 0], "--fps must be"),
        ([model, *data, "--classes", "gren"], "Did you mean green"),
        ([model, *data, "--fsp", 30], "Did you mean --fps"),
        ([model], "cannot measure it"),
        ([model, *data, "model.micro_batch_size", 2], "one image at a time"),
        ([model, *data, "--output", "mine"], "deploy.py"),
    ):
        result = cli("tune", *request)
        assert (result.status, cause in result.err) == (2, True), result.err
    assert not list(Path().glob("**/cases"))
    assert "Did you mean tune?" in cli("tnue", model).err
    with pytest.raises(InputError, match="a callable cannot be exported"):
        tune(Detector.from_callable(lambda _: None, ["a"]), squares.data)


def contender(sizes, size=640, resize="letterbox", fixed=()):
    from detection.models.model import Form

    samples = [Sample(n, str(n), Size(*x), (), None) for n, x in enumerate(sizes)]
    settings = Settings.of({"model.image_size": size, "inference.resize": resize})
    subject = SimpleNamespace(settings=settings, source=SimpleNamespace(forms=Form.GRAPH))
    return SimpleNamespace(
        scoring=SimpleNamespace(suggested_tile=None),
        subject=subject,
        dataset=SimpleNamespace(samples=samples),
        fixes=lambda key: key in fixed,
    )


def test_the_shapes_follow_the_images(monkeypatch):
    monkeypatch.setattr(space, "_model", lambda x: x.subject.source)

    def first(*arguments, side=640, **options):
        return space.lines_of(contender(*arguments, **options), {})[0].at(side)[0]

    assert first([(1920, 1080)] * 10) == {space.SIZE: [640, 384]}
    assert len(space.lines_of(contender([(1920, 1080)]), {})) == 1  # a square is only more padding
    assert first([(1080, 1920)] * 10, side=320) == {space.SIZE: [192, 320]}
    assert first([(640, 480), (480, 640)]) == {space.RESIZE: "rect"}
    assert first([(640, 480), (480, 640)], resize="stretch") == first([(500, 500)]) == {}
    assert first([(1920, 1080)], fixed=[space.RESIZE]) == {}
    assert space.Line(contender([(640, 480)]), {}).sides() == list(range(192, 641, 64))
    assert space.Line(contender([(1920, 1080)]), {}).sides()[-3:] == [800, 960, 1280]
    assert space.Line(contender([(1920, 1080)], fixed=[space.SIZE]), {}).sides() == [640]


def matches_of(is_hit, images):
    """One object and one detection in each image. The earlier images score higher."""
    numbers = np.arange(images, dtype=np.int32)
    right = np.where(is_hit, 1023, 0).astype(np.uint16)[:images]
    objects = np.column_stack([numbers, 0 * numbers])
    return Matches(
        numbers,
        0 * numbers,
        1 - numbers / 1000,
        right,
        0 * right,
        objects,
        np.zeros(1, np.int32),
        images,
    )


class MadeUp(trials.Trial):
    def matches(self, images):
        return matches_of(self.changes["hits"], images)


def made_up(name, ms, found):
    owner = SimpleNamespace(label=name, shuffled=range(100), labelled=lambda images: images)
    return MadeUp(owner, {"hits": np.arange(100) % 10 < found}, [name], [ms] * 4)


def test_only_clear_losers_are_dropped():
    field = [
        made_up(*x)
        for x in [
            ("tiny", 5, 2),
            ("small", 10, 7),
            ("bad", 15, 3),
            ("good", 20, 8),
            ("slow", 60, 10),
        ]
    ]

    def survivors(**goal):
        limits = dict(fps=None, under_ms=None, min_ap=None, keep_ap=None) | goal
        standings = Standings(field, 30, questions_for({}, **limits), Goal(), (field[-1], 0.9))
        return [trial.contender.label for trial in standings.survivors()]

    assert survivors(under_ms=30) == ["good", "small"]
    assert survivors()[:2] == ["slow", "tiny"]
    assert set(survivors()) == {"tiny", "small", "good", "slow"}
    assert survivors(keep_ap=0.5)[0] == "small"
    assert "tiny" not in survivors(min_ap=0.5)
    small, good = (trial.ap(30)[0] for trial in field[1::2])
    assert good - 0.1 > small - 0.05  # the anchor shows that AP is 0.1 too high on these images
    assert survivors(min_ap=small - 0.05)[0] == "good"


def test_the_recall_at_a_precision_against_counting():
    is_hit = np.random.default_rng(0).random(60) < np.linspace(1, 0.3, 60)
    best = max(is_hit[:n].sum() for n in range(61) if is_hit[:n].sum() >= 0.8 * n) / 60
    recalls = resampled_recall(matches_of(is_hit, 60), 0.8, 100)
    assert 0 < recalls[0] == best < is_hit.mean()
    assert recalls[1:].std() > 0.02


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_killed_and_run_again_it_resumes(cli, demo):
    def stamps():
        kept = [*Path("shop").glob("cases/*/result.json")]
        return {path: path.stat().st_mtime_ns for path in kept}

    request = [
        "tune",
        demo,
        "--keep-ap",
        0.8,
        "--output",
        "shop",
        *words(BRIEF | SCENES),
        "--precision",
        "fp32",
    ]
    with subprocess.Popen([sys.executable, ROOT / "run.py", *map(str, request)]) as process:
        while process.poll() is None and len(list(Path("shop").glob("trials/*.npz"))) < 4:
            time.sleep(0.01)
        process.kill()
    before = stamps()
    assert (process.returncode, len(before)) == (-signal.SIGKILL, 1)
    next(Path("shop/trials").glob("*.npz")).write_bytes(b"PK")
    result = cli(*request)
    assert result.status == 0, result.err
    assert before.items() < stamps().items()
    assert Path("shop/report.html").is_file()
    assert Path("shop/choice/report.html").is_file()
    assert len(Detector.load("shop/deploy.onnx")(scene_images(1, 0)[0]))
