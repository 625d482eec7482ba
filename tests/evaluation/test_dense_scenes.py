"""Images with more objects than the standard limits on detections."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from detection import Detector, Run, evaluate
from tests.support.exports import write

SIDE, CELLS = 640, 20


@pytest.fixture
def shelf(squares):
    """One image of 400 red squares, which the square detector finds exactly."""
    Path("shelf").mkdir()
    cv2.imwrite("shelf/shelf.png", np.full((SIDE, SIDE, 3), (0, 0, 255), np.uint8))
    boxes = [[32 * (n % CELLS), 32 * (n // CELLS), 32, 32] for n in range(CELLS**2)]
    content = dict(
        images=[dict(id=1, file_name="shelf.png", width=SIDE, height=SIDE)],
        categories=[dict(id=1, name="red"), dict(id=2, name="green")],
        annotations=[dict(image_id=1, category_id=1, bbox=box) for box in boxes],
    )
    return write(Path("shelf/labels.json"), content)


@pytest.fixture
def words(squares, shelf):
    return [*squares.words, "--data", shelf, "--image-size", SIDE]


def limits(record):
    return record["accuracy"]["max_detections"], record["protocol"]["nms_max_detections"]


def test_both_limits_fit_the_labels_and_are_recorded(cli, squares, words):
    run = cli(*words)
    assert run.record["accuracy"]["ap"] == pytest.approx(1)
    assert limits(run.record) == (800, 800)
    assert cli("--resume", run.folder).status == 0
    assert cli("--config", run.folder / "config.yaml").record["accuracy"] == run.record["accuracy"]
    assert cli("score", run.folder).record["accuracy"] == run.record["accuracy"]
    assert limits(cli(*squares.words).record) == (100, 300)


def test_the_users_own_limits_win(cli, words):
    few_kept = cli(*words, "--nms-max-detections", 300)
    assert few_kept.record["accuracy"]["ar_max"] == 0.75
    assert "an image has 400 objects" in few_kept.err
    few_scored = cli(*words, "--eval-max-detections", 100)
    assert few_scored.record["accuracy"]["ar_max"] == 0.25
    assert cli("compare", few_kept.folder, few_scored.folder, "--max-ap-drop", 0.1).status == 2


def test_a_loaded_detector_is_fitted_for_the_call_only(squares, shelf):
    options = dict(class_names=squares.names, image_size=SIDE)
    detector = Detector.load(squares.cfg, squares.weights, **options)
    assert evaluate(detector, shelf).ap == pytest.approx(1)
    assert detector.thresholds.max_detections == len(detector("shelf/shelf.png")) == 300
    limited = Detector.load(squares.cfg, squares.weights, max_detections=300, **options)
    assert evaluate(limited, shelf).record.accuracy.ar_max == 0.75


def test_a_sweep_fits_the_limits(cli, squares, shelf):
    flags = ["--data", shelf, "--image-size", SIDE, "--iterations", 1, "--no-report"]
    cli(
        "sweep", "--models", squares.weights, *flags, "benchmark.settle_seconds", 0, "--output", "s"
    )
    (case,) = Path("s/cases").glob("*/result.json")
    assert Run.open(case).ap == pytest.approx(1)


def test_a_trainings_validation_fits_the_limits(cli, squares, words):
    flags = ["--train-data", squares.data, "--epochs", 1, "--num-workers", 0, "--output", "t"]
    run = cli("train", *words, *flags)
    assert json.loads(Path("t/history.json").read_text())["starting_ap"] == pytest.approx(1)
    assert limits(run.record) == (800, 800)
