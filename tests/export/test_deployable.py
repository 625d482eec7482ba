"""The file that is shipped: from any model, in `Detector.load`, and in the script that is printed."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

from detection import Detector, Run
from detection.export import onnx_model
from detection.export.agreement import EXACT, Agreement
from detection.processing.nms import Thresholds
from detection.structures import Detections
from detection.utils.extras import optional
from tests.models.test_onnx_families import BLACK, CASES, PHOTO
from tests.support import onnx_graphs as graphs
from tests.support.checks import noise
from tests.support.onnx_graphs import Planted, assert_finds, load
from tests.support.small_yolos import Yolo

KINDS = [
    "v8", "v8 in FP16", "v8 segment", "26", "nms", "their older RT-DETR", "v5",
    "v5, one class, without metadata", "v7 --end2end", "YOLOX", "YOLOX legacy decoded", "RT-DETR",
    "DEIMv2-S", "Hugging Face RT-DETR", "RF-DETR", "Faster R-CNN", "RetinaNet", "tianxiaomo",
]  # fmt: skip


def exported(cli, *words, target="out.onnx"):
    result = cli("export", *words, "--output", target)
    assert result.status == 0, result.err
    return result


def run_script(printed, image, in_openvino=False):
    """Runs the printed script, or with OpenVINO what its comments offer."""
    lines = printed[printed.index("import cv2") :].splitlines()
    assert len(lines) <= 20
    if in_openvino:
        lines = [
            f"{x.split(' = ')[0]} = {x.split('# or: ')[1]}" if "# or: " in x else x for x in lines
        ]
    Path("photo.jpg").write_bytes(cv2.imencode(".png", image[..., ::-1])[1].tobytes())
    values = {"openvino": optional("openvino")} if in_openvino else {}
    if in_openvino:  # it would choose BF16 where the processor has it
        lines = [
            x.replace(".onnx')", ".onnx', 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'})")
            for x in lines
        ]
    exec("\n".join(lines), values)
    return Detections(values["boxes"], values["scores"], values["labels"])[: values["count"]]


def planted_file(name):
    write, feed, _, has_nms, classes, options = CASES[name]
    planted = Planted(feed(PHOTO), classes)
    words = [
        write("m.onnx", planted),
        *(x for item in options.items() for x in (f"--{item[0]}", item[1])),
    ]
    return words, planted, has_nms


def assert_same(found, expected):
    assert len(found) == len(expected) > 0
    np.testing.assert_array_equal(found.labels, expected.labels)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.05)


@pytest.mark.parametrize("name", KINDS)
def test_any_family_gives_its_planted_objects_with_and_without_yolometer(cli, name):
    words, planted, has_nms = planted_file(name)
    printed = exported(cli, *words, "--conf", 0.3).out
    detector = load("out.onnx")
    assert (detector.model.family, detector.classes) == ("yolometer-nms", planted.classes)
    assert_finds(detector(PHOTO), planted, has_nms)
    assert len(detector(BLACK)) == len(load(words[0], **CASES[name][5])(BLACK, confidence=0.3))
    assert_finds(run_script(printed, PHOTO), planted, has_nms)


@pytest.mark.parametrize("name", ["v8", "nms", "RT-DETR", "Faster R-CNN"])
def test_classes_and_threshold_are_built_in_and_it_runs_in_openvino(cli, name):
    words, planted, _ = planted_file(name)
    printed = exported(cli, *words, "--classes", 1, "--conf", 0.65).out
    for found in (load("out.onnx")(PHOTO), run_script(printed, PHOTO, in_openvino=True)):
        assert found.labels.tolist() == [0]  # the others are of class 2, or score 0.6
        np.testing.assert_allclose(found.boxes, planted.boxes[:1], atol=0.1)


@pytest.mark.parametrize("mask", [None, (64, 64), (None, None)])
def test_a_detr_with_a_softmax_and_a_mask_keeps_its_varying_size(cli, mask):
    planted = Planted(graphs.untouched(PHOTO), 91)
    path = graphs.hugging_face("m.onnx", planted, has_background=True, mask=mask)
    printed = exported(cli, path, "--conf", 0.3, "--imgsz", 96).out
    for image in (PHOTO, graphs.photo(70, 200)):
        expected = load(path, image_size=96)(image, confidence=0.3)
        assert_same(load("out.onnx")(image), expected)
        assert_same(run_script(printed, image), expected)


@pytest.mark.usefixtures("built_engine")
@pytest.mark.parametrize("form", ["float32", "uint8", "uint8-bgr"])
@pytest.mark.parametrize("kind", ["dfl", "end2end", "anchors", "yolox"])
def test_a_yolo_stays_sparse_on_the_engine_and_every_runtime_agrees_with_torch(cli, kind, form):
    yolo, image = Yolo(kind), noise(96, 160, 3)
    scores = np.sort(np.asarray(yolo.detections(image, 0.001)[1]))[::-1]
    confidence = float(scores[9:11].mean())
    words = yolo.write(), "--imgsz", "160x96", "--conf", confidence, "--input", form
    printed = exported(cli, *words).out
    expected = Detections(*map(np.asarray, yolo.detections(image, confidence)))
    on_engine = Detector.load("out.onnx", runtime="native", threads=1)
    for found in (on_engine(image), load("out.onnx")(image), run_script(printed, image)):
        assert_same(found, expected)
    assert_same(run_script(printed, image, in_openvino=True), expected)
    assert_same(on_engine(image, confidence=0.001), expected)  # as in any other runtime
    assert f"threshold {confidence:g}" in on_engine.runtime.info.details["sparse"]
    (port,) = onnx.load("out.onnx").graph.input
    shape = [axis.dim_value for axis in port.type.tensor_type.shape.dim]
    assert shape == ([1, 3, 96, 160] if form == "float32" else [1, 96, 160, 3])


def test_rect_makes_the_size_dynamic_and_the_script_pads_alike(cli):
    printed = exported(cli, path := Yolo("dfl").write(), "--resize", "rect", "--conf", 0.5).out
    for image in (noise(60, 200, 3), noise(150, 90, 3)):
        expected = load(path, resize="rect")(image, confidence=0.5)
        assert_same(load("out.onnx")(image), expected)
        assert_same(run_script(printed, image), expected)


@pytest.mark.usefixtures("built_engine")
def test_a_run_gives_its_threshold_classes_and_precision(cli, squares):
    run = cli(*squares.words, "--classes", "green", "--precision", "int16", "--output", "run")
    (command,) = (x.split()[2:] for x in run.out.splitlines() if "yolometer export" in x)
    result = cli("export", *command)
    assert "Checked against the run's own detections on 5 images" in result.out
    detector = Detector.load("run/deploy.onnx")
    assert detector(squares.images / "1.png").names == ["green"]
    assert detector.model.postprocessing.score == Run.open("run").operating_point().threshold
    assert (detector.runtime.info.name, detector.runtime.info.precision) == ("native", "int16")
    assert Detector.load("run/deploy.onnx", precision="fp32").runtime.info.precision == "single"
    assert load("run/deploy.onnx").runtime.info.precision == "single"
    again = cli("run/deploy.onnx", "--data", squares.data, "--precision", "fp32").folder
    assert cli(again).record["runtime"]["precision"] == "single"


def test_a_threshold_is_not_carried_over_to_other_settings(cli, squares):
    folder = cli(*squares.words).folder
    for words in (["--imgsz", 64], ["--iou", 0.3], ["--classes", "red"]):
        result = cli("export", folder, *words, "--output", "out.onnx")
        assert (result.status, "does not hold for another" in result.err) == (2, True)
    assert "run's own" not in exported(cli, folder, "--imgsz", 64, "--conf", 0.5).out
    missed = cli(*squares.words, "--min-precision", 0.99).folder
    assert "has no threshold" in cli("export", missed, "--output", "other.onnx").err


def test_a_file_that_differs_from_its_run_is_not_kept(cli, squares):
    folder = cli(*squares.words).folder
    stored = json.loads((folder / "detections.json").read_text())
    (folder / "detections.json").write_text(
        json.dumps([x | {"bbox": [1, 2, 9, 9]} for x in stored])
    )
    result = cli("export", folder, "--output", "out.onnx")
    assert (result.status, "does not agree with the run" in result.err) == (2, True)
    assert not list(Path().glob("*out*"))
    shutil.rmtree(squares.images)
    assert "NOT checked on the run's images" in exported(cli, folder).out


def test_wrong_nodes_around_a_table_are_caught_even_if_no_score_passes(cli, monkeypatch):
    add = onnx_model.add_layout

    def shifted(graph, *arguments):
        corners, scores = add(graph, *arguments)
        return graph.node("Add", corners, 5.0), scores

    monkeypatch.setattr(onnx_model, "add_layout", shifted)
    result = cli("export", *planted_file("RT-DETR")[0], "--conf", 0.95, "--output", "out.onnx")
    assert (result.status, "does not agree" in result.err, Path("out.onnx").exists()) == (
        2,
        True,
        False,
    )


def test_detect_keeps_a_files_own_low_threshold(cli):
    planted = Planted(graphs.letterboxed(PHOTO), scores=(0.9, 0.2, 0.05))
    exported(cli, graphs.ultralytics("m.onnx", planted), "--conf", 0.1)
    cv2.imwrite("a.png", PHOTO[..., ::-1])
    listed = json.loads((cli("detect", "out.onnx", "a.png").folder / "detections.json").read_text())
    assert (listed["threshold"], len(listed["files"][0]["detections"])) == (0.1, 2)


def test_names_and_paths_stay_text_in_the_script(cli):
    Path("names.txt").write_text("a'); raise SystemExit #\nb\\\nü\"", encoding="utf-8")
    words, planted, _ = planted_file("v8")
    printed = exported(cli, *words, "--class-name-path", "names.txt", target="it's.onnx").out
    assert_finds(run_script(printed, PHOTO), planted)


@pytest.mark.parametrize(
    ("name", "words", "cause"),
    [
        ("RT-DETR", ["--outputs", "decoded"], "only with its final detections"),
        ("v8", ["--dynamic-size"], "Leave out --dynamic-size"),
        ("Faster R-CNN", ["--dynamic-batch"], "only batches of 1"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(cli, name, words, cause):
    result = cli("export", *planted_file(name)[0], *words, "--output", "out.onnx")
    assert (result.status, cause in result.err) == (2, True), result.err


def test_agreement_excuses_only_what_rounding_can_do():
    def missed(scores, boxes=((0, 0, 50, 50),), labels=(0,)):
        agreement = Agreement(Thresholds(score=0.5), EXACT)
        agreement.add(
            Detections([[0, 0, 50, 50]], [scores[0]], [0]),
            Detections(list(boxes), list(scores[1:]), list(labels)),
        )
        return agreement.missed

    assert missed([0.9, 0.901]) == missed([0.501], (), ()) == 0
    assert missed([0.9], (), ()) == 1
    assert (
        missed([0.9, 0.8])
        == missed([0.9, 0.9], labels=[1])
        == missed([0.9, 0.9], [(3, 0, 53, 50)])
        == 2
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "model",
    [
        "detectors/deimv2_atto.onnx", "detectors/yolo26n.onnx", "detectors/yolov5n_fp16.onnx",
        "detectors/yolov8n_int8.onnx", "detectors/yolox_nano.onnx", "ultralytics/yolov8n.pt",
        "darknet/yolo-fastest-1.1.weights",
    ],
)  # fmt: skip
def test_a_trained_models_export_has_its_runs_precision_and_recall(cli, reference, model):
    data = "--data", reference / "coco", "--limit", 24
    folder = cli(reference / model, *data).folder
    exported(cli, folder)
    point, matches = (
        Run.open(folder).operating_point(),
        Run.open(cli("out.onnx", *data).folder).matches,
    )
    hits = matches.outcomes_at_iou_50()[:, 2]
    figures = hits.mean(), hits.sum() / len(matches.objects)
    assert figures == pytest.approx((point.precision, point.recall), abs=0.002)


@pytest.mark.thorough
def test_an_int8_run_with_some_classes_is_quantised_again_without_the_others(cli, reference):
    words = "--data", reference / "coco", "--limit", 16, "--imgsz", 192, "--classes", "person,car"
    calibration = "--calibration", reference / "coco/calibration", "int8.images", 16
    run = cli(reference / "ultralytics/yolov8n.pt", *words, "--precision", "int8", *calibration)
    assert "Checked against the run's own" in exported(cli, run.folder).out
    detector = Detector.load("out.onnx")
    assert (detector.class_names, detector.runtime.info.precision) == (("person", "car"), "int8")
