"""Any function as a detector."""

import time
from pathlib import Path

import numpy as np
import pytest
import torch

from detection import Detections, Detector, InputError, compare, evaluate, measure_latency
from tests.support.checks import noise
from tests.support.squares import COLOURS

NAMES = list(COLOURS)
BOX = [[1, 2, 30, 40]]


def find_squares(image):
    """Perfect on the squares, except where two of one colour would need telling apart."""
    import cv2

    rows = []
    for label, colour in enumerate(COLOURS.values()):
        mask = (image == colour).all(axis=2).astype(np.uint8)
        for x, y, width, height, _ in cv2.connectedComponentsWithStats(mask)[2][1:]:
            rows.append(([x, y, x + width, y + height], 0.9, label))
    image[:] = 0  # as a function does that draws on its input
    return tuple(zip(*rows, strict=True)) or ([], [], [])


def test_a_function_that_shares_no_code_with_ours_is_scored(squares):
    run = evaluate(Detector.from_callable(find_squares, NAMES), squares.data)
    assert run.ap == pytest.approx(1)
    assert run.record.model.name == "find_squares"


@pytest.mark.parametrize(
    "form",
    [
        lambda found: found,
        lambda found: (found.boxes.tolist(), found.scores.tolist(), found.labels.astype(float)),
        lambda found: dict(
            boxes=torch.tensor(found.boxes, requires_grad=True),
            scores=torch.tensor(found.scores),
            labels=torch.tensor(found.labels),
        ),
    ],
    ids=["Detections", "lists", "tensors"],
)
def test_a_wrapped_detector_scores_the_same(form):
    detector = Detector.load("demo.yaml")
    wrapped = Detector.from_callable(lambda image: form(detector(image)), detector.class_names)
    options = dict(limit=8, settings={"dataset.scenes": 20})
    expected, actual = (evaluate(side, "generated", **options) for side in (detector, wrapped))
    assert 0.3 < expected.ap < 1
    assert actual.to_dict()["accuracy"] == expected.to_dict()["accuracy"]


def test_it_is_timed_as_one_stage_and_says_so(cli, squares, monkeypatch):
    now = [0.0]

    def function(image):
        now[0] += 0.25
        return find_squares(image)

    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: now[0])
        detector = Detector.from_callable(function, NAMES)
        timed = measure_latency(detector, seconds=2, settings={"benchmark.settle_seconds": 0})
    assert timed.record.latency_samples == {"total": [250] * 8}
    record = timed.to_dict()
    assert "one stage" in record["latency_note"]
    assert record["protocol"]["nms"] == "model"
    assert record["model"]["parameters"] is None

    run = evaluate(detector, squares.data, output="function", settings={"report.html": True})
    command = cli(*squares.words, "--output", "ours")
    assert list(compare(command.folder, run).latency) == ["total"]
    assert "does its own resizing and NMS" in cli("compare", "ours", "function").out
    assert cli("report", "ours", "function", "--output", "both.html").status == 0
    for page in ("both.html", "function/report.html"):
        assert "timed as one stage" in Path(page).read_text()
    assert "can only be repeated from Python" in cli("--config", "function/config.yaml").err
    assert "To repeat the run" not in Path("function/report.html").read_text()


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "returned None"),
        (np.zeros((3, 6)), "an object of type ndarray"),
        ((BOX, [0.5]), "a sequence of length 2"),
        ({"boxes": BOX, "scores": [0.5]}, "a dict without labels"),
        (([BOX], [[0.5]], [[0]]), r"the shapes \(1, 1, 4\), \(1, 1\) and \(1, 1\)"),
        ((BOX, [0.5, 0.4], [0, 0]), r"the shapes \(1, 4\), \(2,\)"),
        (([[1, 2, 3, 4], [1]], [0.5, 0.4], [0, 0]), "boxes whose rows differ"),
        ((BOX, [0.5], ["red"]), "labels that are not numbers"),
        ((BOX, [np.nan], [0]), "scores that are not finite"),
        ((BOX, [1], [0.5]), "the label 0.5"),
        ((BOX, [0.5], [2]), "the label 2, but the classes are 0 to 1"),
        ((BOX, [0.5], [-1]), "the label -1"),
        ((BOX, [87.0], [0]), "the score 87"),
        (([[50, 60, 10, 10]], [0.5], [0]), "may be x, y, width, height"),
    ],
)
def test_a_malformed_result_names_the_image_and_what_was_expected(squares, returned, message):
    detector = Detector.from_callable(
        lambda image: returned if image.shape[0] == 384 else find_squares(image), NAMES
    )
    for call in (evaluate, measure_latency, lambda d, _: d(sorted(squares.images.iterdir()))):
        with pytest.raises(InputError, match=rf"{message}.*Expected Detections or.*2\.png"):
            call(detector, squares.data)


def test_its_own_exception_passes_through_with_the_images_name(squares):
    with pytest.raises(ZeroDivisionError) as caught:
        evaluate(Detector.from_callable(lambda image: 1 // 0, NAMES), squares.data, output="run")
    assert caught.value.__notes__ == ["This happened on 0.png."]
    assert not Path("run").exists()


def test_boxes_in_fractions_and_a_high_threshold_are_noticed(squares):
    fractions = Detector.from_callable(lambda _: ([[0, 0, 0.25, 0.25]], [0.5], [0]), NAMES)
    with pytest.raises(InputError, match="seem to be normalised"):
        evaluate(fractions, squares.data)
    confident = Detector.from_callable(lambda _: (BOX * 10, [0.5] * 10, [0] * 10), NAMES)
    assert "no score is below 0.50" in evaluate(confident, squares.data).notices[0]


def test_boxes_in_another_convention_and_no_boxes_are_noticed():
    detector = Detector.load("demo.yaml")

    def y_first(image):
        found = detector(image)
        return found.boxes[:, [1, 0, 3, 2]], found.scores, found.labels

    with pytest.raises(InputError, match="corners with y first"):
        evaluate(Detector.from_callable(y_first, detector.class_names), "generated", limit=8)
    silent = Detector.from_callable(lambda _: Detections([], [], []), detector.class_names)
    assert "no detections" in evaluate(silent, "generated", limit=8).notices[-1]


def test_a_call_sorts_filters_and_names():
    boxes = [[0, 0, 10, 10], [0, 0, 10, 9], [20, 20, 30, 30]]
    shapes = []

    def function(image):
        shapes.append(image.shape)
        return boxes, [0.6, 0.9, 0.2], [3, 3, 1]

    detector = Detector.from_callable(function, {1: "one", 3: "three"})
    grey = noise(8, 6)
    assert detector(grey).scores == pytest.approx([0.9, 0.6, 0.2])
    assert detector(grey, confidence=0.5).names == ["three", "three"]
    assert detector(grey, iou=0.5).scores == pytest.approx([0.9, 0.2])
    assert set(shapes) == {(8, 6, 3)}


@pytest.mark.parametrize("names", [[], None, [1, 2], {"red", "green"}, {"red": 0}])
def test_class_names_must_have_an_order(names):
    with pytest.raises(InputError, match="class_names must be a list"):
        Detector.from_callable(find_squares, names)


def test_a_bare_module_is_told_what_it_was_given():
    with pytest.raises(TypeError, match="conv2d") as raised:
        Detector.from_callable(torch.nn.Conv2d(3, 6, 1), NAMES)(noise(8, 6))
    assert "a uint8 NumPy array (8, 6, 3)" in raised.value.__notes__[0]


def test_a_batch_is_refused(squares):
    with pytest.raises(InputError, match="one image at a time"):
        evaluate(Detector.from_callable(find_squares, NAMES), squares.data, batch_size=2)
