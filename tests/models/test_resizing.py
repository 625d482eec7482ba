"""A file that was exported for one size, at others. The answer is the torch model at that size."""

import csv
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from detection import Detector, InputError
from detection.models.onnx import resizing
from detection.structures import Size
from tests.support import small_yolos
from tests.support.checks import assert_same_candidates, noise
from tests.support.small_yolos import FAMILIES, Yolo, assert_same_detections

NAMES = ["a", "b", "c"]


def load(yolo, path="model.onnx", **options):
    return Detector.load(path, family=FAMILIES[yolo.kind], class_names=NAMES, **options)


def assert_detects_as_torch(detector, yolo, image):
    confidence = yolo.threshold(image, 12)
    assert_same_detections(
        detector(image, confidence=confidence), yolo.detections(image, confidence)
    )


@pytest.mark.usefixtures("built_engine")
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_head_at_another_size_on_every_runtime(kind):
    (yolo := Yolo(kind)).write(opset=12 if kind == "anchors" else 17)
    for runtime, size in (
        ("native", (192, 96)),
        ("onnxruntime", (64, 160)),
        ("openvino", (96, 64)),
    ):
        detector = load(yolo, runtime=runtime, precision="fp32", image_size=size)
        assert_detects_as_torch(detector, yolo, noise(*size[::-1], 3))


@pytest.mark.usefixtures("built_engine")
@pytest.mark.parametrize("kind", FAMILIES)
def test_only_the_engine_replaces_the_head_at_the_files_own_size(kind):
    (yolo := Yolo(kind)).write()
    native, plain = (load(yolo, runtime=runtime) for runtime in ("native", "onnxruntime"))
    for detector in (native, plain):
        assert_detects_as_torch(detector, yolo, noise(128, 128, 3))
    assert plain.runtime._source.load() is plain.exported.file.view.model
    assert {"sparse", "native_time"} <= native.runtime.info.details.keys()
    assert native.runtime.info.details["native_time"].startswith("100 %")


def test_rect_gives_each_image_its_own_size():
    (yolo := Yolo("dfl")).write()
    detector, image = load(yolo, resize="rect"), noise(40, 128, 3)
    padded = np.pad(image, ((12, 12), (16, 16), (0, 0)), constant_values=114)
    boxes, scores, labels = yolo.detections(padded, confidence := yolo.threshold(padded, 9))
    boxes = (boxes - [16, 12, 16, 12]).clip(0, [128, 40, 128, 40])
    assert_same_detections(detector(image, confidence=confidence), (boxes, scores, labels))


def test_a_one_to_one_head_gives_no_more_than_the_file_would():
    (yolo := Yolo("end2end")).write()
    assert len(load(yolo, image_size=192)(noise(192, 192, 3))) == 40
    model = onnx.load("model.onnx")
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "rows"
    onnx.save(model, "model.onnx")
    assert len(load(yolo, image_size=192)(noise(192, 192, 3))) == 40


@pytest.mark.parametrize("order", [[1, 0, 3, 2, 4, 5], [0, 1, 2, 3, 5, 4]])
def test_a_known_head_shows_the_columns_of_its_list_without_any_labels(order):
    (yolo := Yolo("end2end")).write(change=lambda table: table[..., order])
    detector = Detector.load("model.onnx", runtime="onnxruntime", class_names=NAMES)
    assert_detects_as_torch(detector, yolo, noise(128, 128, 3))


def test_a_fixed_batch_stays_fixed():
    (yolo := Yolo("dfl")).write(batch=2)
    images = list(noise(3, 64, 96, 3))
    confidence = yolo.threshold(images[2], 9)
    found = load(yolo, image_size=(96, 64))(images, confidence=confidence)
    assert_same_detections(found[2], yolo.detections(images[2], confidence))


OTHER_DECODINGS = {
    "boxes moved by half a pixel": lambda x: x + torch.eye(7)[0, :, None] / 2,
    "scores that are rescaled": lambda x: torch.cat([x[:, :4], x[:, 4:] ** 1.05], 1),
    "only the last level differs": lambda x: torch.cat([x[..., :320], x[..., 320:] * 0.99], 2),
    "a threshold inside": lambda x: torch.cat([x[:, :4], x[:, 4:] * (x[:, 4:] > 0.01)], 1),
    "a class that is switched off": lambda x: x * (1 - torch.eye(7)[5, :, None]),
    "classes in another order": lambda x: x[:, [0, 1, 2, 3, 4, 6, 5]],
}


@pytest.mark.usefixtures("built_engine")
@pytest.mark.parametrize("change", OTHER_DECODINGS)
def test_a_head_that_decodes_otherwise_is_run_as_it_is_and_not_resized(change):
    (yolo := Yolo("dfl")).write(change=OTHER_DECODINGS[change])
    native, plain = (
        load(yolo, runtime=x)(noise(128, 128, 3), confidence=0.6) for x in ("native", "onnxruntime")
    )
    assert_same_detections(native, (plain.boxes, plain.scores, plain.labels))
    with pytest.raises(
        InputError, match=r"only takes 128 x 128, not 64 x 64.*not that of a known YOLO"
    ):
        load(yolo, image_size=64)


class Fixed(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


TIED_TO_THE_SIZE = {
    "a position embedding": lambda x: x + torch.linspace(0, 1, 16).view(4, 4),
    "a crop": lambda x: x[:, :, :4, :4].flip(1),
    "windows": lambda x: x.view(1, 32, 2, 2, 2, 2).softmax(3).view(1, 32, 4, 4),
    "a pool of the whole map": lambda x: x * nn.functional.avg_pool2d(x, 4),
}


@pytest.mark.parametrize("name", TIED_TO_THE_SIZE)
def test_a_network_that_is_tied_to_its_size_is_refused(cli, name):
    (yolo := Yolo("dfl")).p5.append(Fixed(TIED_TO_THE_SIZE[name]))
    result = cli(yolo.write(), "--family", "ultralytics", "--resize", "rect", "--print-summary")
    assert (result.status, "It cannot be resized, since" in result.err) == (2, True)
    assert "Use --resize letterbox" in result.err


def test_a_rewriting_that_changes_the_result_is_not_trusted(monkeypatch):
    def faulty(*arguments, rewritten=resizing._rewritten):
        model = rewritten(*arguments)
        next(x for x in model.graph.node if x.op_type == "Softmax").op_type = "LogSoftmax"
        return model

    monkeypatch.setattr(resizing, "_rewritten", faulty)
    (yolo := Yolo("dfl", seed=7)).write()
    with pytest.raises(InputError, match="gives other results than the original"):
        load(yolo, image_size=64)


def test_the_size_must_be_a_multiple_of_the_stride():
    (yolo := Yolo("yolox")).write()
    with pytest.raises(InputError, match=r"multiples of 32\. Use --image-size 96"):
        load(yolo, image_size=100)
    with pytest.raises(InputError, match="Use --image-size 640x384"):
        load(yolo, image_size=(640, 360))


def test_the_summary_and_the_profile_are_for_the_new_size(cli):
    path, size = Yolo("dfl").write(), Size(64, 96)
    words = "--imgsz", "64x96", "--outputs", "decoded", "--output", "small.onnx"
    assert cli("export", path, *words).status == 0
    assert "Shape" not in {node.op_type for node in onnx.load("small.onnx").graph.node}
    for detector in (Detector.load(path, image_size=size), Detector.load("small.onnx")):
        assert detector.model.summarize(size)[0].flops == 2 * 32 * 48 * 16 * 27
    assert (
        cli(path, "--imgsz", 64, "--benchmark", "--iterations", 2, "--profile-dir", "p").status == 0
    )
    rows = [
        row
        for row in csv.reader(Path("p/layers.csv").read_text().splitlines())
        if "sparse" in row[1]
    ]
    assert (len(rows), {row[-1] for row in rows}) == (9, {""})


@pytest.mark.parametrize(
    ("kind", "outputs", "opset"),
    [
        ("dfl", "decoded", 12),
        ("end2end", "nms", 19),
        ("darknet", "nms", 13),
        ("yolox", "decoded", 11),
        ("yolox", "raw", 17),
    ],
)
def test_an_export_at_another_size(cli, kind, outputs, opset):
    (yolo := Yolo(kind)).write(opset=opset)
    words = "--family", FAMILIES[kind], "--imgsz", "96x64", "--outputs", outputs
    result = cli("export", "model.onnx", *words, "--output", "small.onnx")
    assert result.status == 0, result.err
    assert [
        x.dim_value for x in onnx.load("small.onnx").graph.input[0].type.tensor_type.shape.dim
    ] == [1, 3, 64, 96]
    assert_detects_as_torch(Detector.load("small.onnx", class_names=NAMES), yolo, noise(64, 96, 3))


@pytest.mark.parametrize("outputs", ["raw", "decoded"])
def test_our_own_export_can_be_resized_and_exported_again(cli, outputs):
    (yolo := Yolo("dfl")).write("0.onnx")
    for number, side in enumerate((96, 160)):
        words = "--imgsz", side, "--outputs", outputs, "--output", f"{number + 1}.onnx"
        assert cli("export", f"{number}.onnx", *words).status == 0
    assert_detects_as_torch(Detector.load("2.onnx", image_size=(64, 96)), yolo, noise(96, 64, 3))


def test_our_own_export_with_nms_can_be_resized_and_keeps_its_threshold(cli):
    path, image = Yolo("dfl").write(), noise(96, 64, 3)
    assert cli("export", path, "--conf", 0.6, "--output", "nms.onnx").status == 0
    assert cli("export", "nms.onnx", "--imgsz", "64x96", "--output", "small.onnx").status == 0
    expected = Detector.load(path, image_size=(64, 96))(image, confidence=0.6)
    assert len(expected)
    for detector in (Detector.load("nms.onnx", image_size=(64, 96)), Detector.load("small.onnx")):
        np.testing.assert_allclose(detector(image).scores, expected.scores, atol=1e-4)


def test_what_an_export_cannot_be_given(cli):
    Yolo("dfl").write()
    result = cli("export", "model.onnx", "--dynamic-batch", "--output", "b.onnx")
    assert (result.status, "takes only batches of 1" in result.err) == (2, True)


def test_a_run_at_another_size_repeats_from_its_config(cli, squares):
    path = Yolo("dfl").write()
    words = "--num-classes", small_yolos.CLASSES, "--benchmark", "--iterations", 2
    first = cli(path, "--imgsz", 64, *words)
    assert first.status == 0, first.err
    again = cli(first.folder)
    assert [x.record["protocol"]["image_size"] for x in (first, again)] == [[64, 64]] * 2


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["yolov8n", "yolo11n_balls", "yolov5n", "yolo26n_3class"])
def test_a_resized_export_agrees_with_its_checkpoint(reference, cli, name):
    source = reference / f"ultralytics/{name}.pt"
    assert cli("export", source, "--imgsz", 640, "--output", "fixed.onnx").status == 0
    images = noise(1, 224, 352, 3)
    found, expected = (
        Detector.load(x, image_size=(352, 224)).candidates(images) for x in ("fixed.onnx", source)
    )
    assert_same_candidates(found, expected)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("words", "ap"), [(["--imgsz", 320], 0.3089), (["--resize", "rect"], 0.3916)]
)
def test_a_published_file_at_other_sizes(reference, cli, words, ap):
    result = cli(reference / "detectors/yolov8n.onnx", "--data", reference / "coco", *words)
    assert result.record["accuracy"]["ap"] == pytest.approx(ap, abs=0.002)
