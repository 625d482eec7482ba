"""--classes. The answer is the whole model's, with the other classes taken away afterwards."""

import json
from functools import partial

import numpy as np
import onnx
import pytest

from detection import Detector, InputError, evaluate, score
from detection.data.scenes import scene_images
from detection.processing import anchor_heads
from tests.support.checks import noise
from tests.support.small_yolos import FAMILIES, Yolo, assert_same_detections

NAMES = ["person", "traffic light", "car"]
IMAGE = noise(128, 128, 3)


def only(detections, labels):
    boxes, scores, found = detections
    kept = np.isin(found, labels)
    return boxes[kept], scores[kept], found[kept]


def with_most_classes(yolo):
    """A threshold, torch's detections, and all classes but the one with the most of those."""
    expected = yolo.detections(IMAGE, confidence := yolo.threshold(IMAGE, 30))
    present = np.unique(expected[2]).tolist()
    left_out = present[0] if len(present) > 1 else (present[0] + 1) % 3
    return confidence, expected, [x for x in range(3) if x != left_out]


@pytest.mark.usefixtures("built_engine")
@pytest.mark.parametrize("runtime", ["native", "onnxruntime"])
@pytest.mark.parametrize("kind", ["dfl", "end2end", "anchors", "yolox"])
def test_only_those_classes_are_detected_under_their_own_labels(kind, runtime):
    (yolo := Yolo(kind)).write()
    confidence, expected, labels = with_most_classes(yolo)
    options = {"family": FAMILIES[kind], "class_names": NAMES, "runtime": runtime}
    detector = Detector.load("model.onnx", classes=[NAMES[x].upper() for x in labels], **options)
    assert_same_detections(detector(IMAGE, confidence=confidence), only(expected, labels))
    for label in range(3):  # the other classes do not use up the limit either
        found = Detector.load("model.onnx", classes=[label], max_detections=2, **options)(IMAGE)
        assert found.labels.tolist() == [label] * 2 or (kind, runtime) == ("end2end", "onnxruntime")


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_darknet_head(monkeypatch, is_compiled):
    if not is_compiled:
        monkeypatch.setattr(anchor_heads, "compiled", None)
    image = scene_images(1, 3)[0]
    whole = Detector.load("demo.yaml")(image, confidence=0.01)
    found = Detector.load("demo.yaml", classes=[whole.names[-1]])(image, confidence=0.01)
    assert len(found) < len(whole)
    assert_same_detections(found, only((whole.boxes, whole.scores, whole.labels), whole.labels[-1]))


def test_they_alone_are_scored_and_decide_the_threshold(cli):
    words = "demo.yaml", "--limit", 12
    whole = cli(*words)
    row = whole.record["accuracy"]["per_class"][1]
    run = cli(*words, "--classes", row["name"])
    rescored = cli("score", whole.folder, "--classes", row["name"])
    for result in (run, cli(run.folder), rescored, cli("score", run.folder)):
        accuracy = result.record["accuracy"]
        assert [x["name"] for x in accuracy["per_class"]] == [row["name"]]
        assert accuracy["ap"] == pytest.approx(row["ap"], abs=1e-4)
        assert accuracy["operating_point"]["threshold"] == pytest.approx(
            run.record["accuracy"]["operating_point"]["threshold"]
        )
    found = json.loads((run.folder / "detections.json").read_text())
    assert {x["category_id"] for x in found} == {row["category_id"]}
    assert run.record["fingerprint"] != whole.record["fingerprint"]


def test_in_python_a_call_can_narrow_them_but_not_widen_them(squares):
    load = partial(Detector.load, squares.cfg, squares.weights, class_names=squares.names)
    detector = load()
    wrapped = Detector.from_callable(detector, detector.class_names)
    for subject in (detector, wrapped):
        run = evaluate(subject, squares.data, classes=["green"])
        assert [row["name"] for row in run.per_class()] == ["green"]
    assert detector.decoder.labels is None
    with pytest.raises(InputError, match="loaded for only some"):
        evaluate(load(classes=["red"]), squares.data, classes=["green"])
    results = {path.name: detector(path) for path in squares.images.glob("*.png")}
    assert len(score(results, squares.data, classes=["red"]).per_class()) == 1


def test_other_classes_need_not_match_the_datasets(cli, squares):
    squares.names.write_text("red\nlime\n")
    words = squares.words
    assert "cannot be matched" in cli(*words).err
    assert cli(*words, "--classes", "red").record["accuracy"]["ap"] == 1
    assert "--class-map 'green=lime'" in cli(*words, "--classes", "lime").err
    assert "--class-map 'green=lime'" in cli(*words, "--classes", "red,lime").err


def test_bad_names(cli, squares):
    assert "no class gren. Did you mean green" in cli(*squares.words, "--classes", "gren").err
    assert (
        "no class 2. It has red, green"
        in cli("detect", squares.images, *squares.model, "--classes", 2).err
    )
    assert "no effect on train" in cli("train", *squares.words, "inference.classes", "red").err


@pytest.mark.parametrize(
    ("kind", "outputs"),
    [("dfl", "decoded"), ("end2end", "nms"), ("anchors", "raw"), ("yolox", "nms")],
)
def test_an_export_has_no_channels_for_the_others(cli, kind, outputs):
    (yolo := Yolo(kind)).write()
    confidence, expected, labels = with_most_classes(yolo)
    words = "--family", FAMILIES[kind], "--outputs", outputs, "model.class_names", ",".join(NAMES)
    result = cli(
        "export",
        "model.onnx",
        "--output",
        "few.onnx",
        "--classes",
        f"{labels[1]},{labels[0]}",
        *words,
    )
    assert f"0 {NAMES[labels[0]]}, 1 {NAMES[labels[1]]}" in result.out, result.err
    boxes, scores, found = only(expected, labels)
    detector = Detector.load("few.onnx")
    assert_same_detections(
        detector(IMAGE, confidence=confidence), (boxes, scores, np.searchsorted(labels, found))
    )
    widths = {x.dims[0] for x in onnx.load("few.onnx").graph.initializer if len(x.dims) == 4}
    assert {"anchors": 21}.get(kind, 2) in widths


def test_a_runs_export_finds_what_the_run_did(cli, squares):
    run = cli(*squares.words, "--classes", "green")
    assert cli("export", run.folder, "--outputs", "nms", "--output", "green.onnx").status == 0
    again = cli("green.onnx", "--data", squares.data).record["accuracy"]
    assert (again["ap"], again["per_class"][0]["name"]) == (run.record["accuracy"]["ap"], "green")
