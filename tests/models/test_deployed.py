"""TFLite files and OpenVINO models, and the deployed formats that cannot run here."""

import json
from pathlib import Path

import numpy as np
import openvino
import pytest
import yaml

from detection import Detector, InputError
from detection.data.class_names import coco_names, read_class_names
from detection.models.labels import are_coco_classes
from detection.models.onnx.sessions import openvino_core
from tests.models.test_readings import ap, is_perfect, swapped
from tests.support import cells, tflite_files

IMAGE = np.full((64, 64, 3), (204, 153, 102), np.uint8)
DESCRIPTION = {"author": "Ultralytics", "task": "detect", "names": {0: "r", 1: "g", 2: "b"}}


@pytest.mark.parametrize(
    ("dtype", "members"),
    [
        ("int8", {"metadata.json": json.dumps(DESCRIPTION)}),
        ("uint8", {"temp_meta.txt": repr(DESCRIPTION)}),
        ("float32", {"metadata.json": json.dumps(DESCRIPTION)}),
    ],
)
def test_ultralytics_tflite_with_quantised_inputs_and_outputs(dtype, members):
    detector = Detector.load(tflite_files.ultralytics("model", dtype, members), threads=1)
    assert (detector.runtime.info.name, detector.model.family) == ("litert", "ultralytics")
    first, second = detector([IMAGE, IMAGE[..., ::-1]])
    assert (first.names, second.names) == (["r", "g", "b"], ["b", "g", "r"])
    np.testing.assert_allclose(first.scores, [0.8, 0.6, 0.4], atol=0.003)
    np.testing.assert_allclose(first.boxes, [[16, 24, 48, 40]] * 3, atol=0.01)


@pytest.mark.parametrize(
    ("options", "label_file"),
    [
        (dict(levels=(1 / 128, 128)), "???\r\ncat\r\ndog\r\n"),
        (dict(order=(2, 0, 3, 1)), "cat\ndog"),
        ({}, "0  cat\n1  dog\n"),
        (dict(members={"labelmap.txt": "cat\ndog\n"}), "another\nmodel's"),
    ],
)
def test_the_detection_postprocess_with_its_label_file(options, label_file):
    Path("labelmap.txt").write_text(label_file, newline="")
    detector = Detector.load(tflite_files.ssd("detect.tflite", **options))
    found = detector(IMAGE.repeat(2, axis=1))
    assert found.names == ["cat", "dog"]
    np.testing.assert_allclose(found.scores, [0.8, 0.4], atol=0.004)
    np.testing.assert_allclose(found.boxes, [[32, 8, 96, 24], [16, 32, 48, 64]], atol=0.01)
    assert detector.model.postprocessing.max_detections == 5


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("0: a\n1: b\n2: c\n3: d\n4: e\n6: 7 up", ["a", "b", "c", "d", "e", "N/A", "7 up"]),
        ("0 degrees\n90 turned", ["0 degrees", "90 turned"]),
        ("1 euro\n2 euros", ["1 euro", "2 euros"]),
        ("0 stars\n1 star\n2 stars", ["0 stars", "1 star", "2 stars"]),
    ],
)
def test_numbers_in_a_label_file_are_places_only_if_they_count_the_lines(text, names):
    Path("labels.txt").write_text(text)
    assert read_class_names(Path("labels.txt")) == names


def test_a_label_file_that_does_not_fit_is_named_and_not_used():
    Path("labels.txt").write_text("a\nb\nc\nd\ne")
    detector = Detector.load(tflite_files.ssd("detect.tflite"))
    assert detector.class_names is None
    assert "labels.txt is not used: it has 5 names, and the model 2 classes." in detector.notices
    assert not are_coco_classes(["unlabeled", *coco_names()[:79]], 91)


def test_detect_finds_a_folder_that_is_a_model_among_its_words(cli, squares):
    run, image = cli(*squares.words).folder, squares.images / "0.png"
    assert "red" in cli("detect", run, image).out
    folder = write_ir("renamed")
    for model in (folder, folder / "m.bin"):
        assert cli("detect", image, model).status == 0


def test_every_command_takes_a_tflite_file(cli, squares):
    path, data = tflite_files.ssd("m.tflite"), ["--data", squares.data]
    Path("m.txt").write_text("red\ngreen")
    result = cli(path, *data, "--benchmark", "--with-accuracy", "--iterations", 3, "--threads", 1)
    assert (result.record["runtime"]["name"], result.record["runtime"]["threads"]) == ("litert", 1)
    again = cli(result.folder, "--profile-dir", "profile")
    assert again.record["fingerprint"] == result.record["fingerprint"]
    assert cli("compare", result.folder, again.folder).status == 0
    assert "red" in cli("detect", path, squares.images / "0.png", "--conf", 0.05).out
    for words, cause in (
        (["--runtime", "native"], "runs only on litert"),
        (["--precision", "int16"], "as it is stored"),
        (["--imgsz", 32], "only takes 64 x 64"),
    ):
        assert cause in cli(path, *data, *words).err


def write_ir(folder="m_openvino_model", **options):
    Path(folder).mkdir()
    model = openvino_core().read_model(cells.write("m.onnx", metadata=None, **options))
    openvino.save_model(model, f"{folder}/m.xml")  # with its weights in FP16
    Path(folder, "metadata.yaml").write_text(yaml.dump(cells.SIGNED))
    return Path(folder)


def test_an_openvino_model_by_its_folder_or_either_file(cli):
    data, folder = cells.write_dataset(), write_ir(to_rgb=lambda x: swapped(x) / 255)
    for path in (folder, folder / "m.xml", folder / "m.bin"):
        assert is_perfect(Detector.load(path))
    result = cli(folder, "--data", data, "--threads", 1)
    assert (ap(result), result.record["runtime"]["name"]) == (1, "openvino")
    assert "bgr, preprocess.scale 1 (from its graph)" in result.record["model"]["reading"]
    assert (
        cli("--weights", folder, "--config", result.folder / "config.yaml").record["fingerprint"]
        == result.record["fingerprint"]
    )
    assert "not quantised" in cli(folder, "--data", data, "--precision", "int8").err
    assert (
        "They agree"
        in cli(
            "align", folder, "--data", data, "--tolerance", 0.01, "--against", "weights=m.onnx"
        ).out
    )
    (folder / "m.bin").unlink()
    assert "m.bin, which holds its weights" in cli(folder, "--data", data).err


@pytest.mark.parametrize("name", ["m.tflite", "m_openvino_model/m.xml", "m_openvino_model/m.bin"])
def test_a_truncated_file_is_refused(cli, name):
    path, file = tflite_files.ssd(name) if "tflite" in name else write_ir(), Path(name)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    result = cli(path, "--benchmark")
    assert (result.status, "truncated or damaged" in result.err) == (2, True), result.err


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["tflite", "xml"])
def test_a_mutated_file_is_refused_or_runs_and_never_crashes(kind):
    path = tflite_files.ssd("m.tflite") if kind == "tflite" else write_ir() / "m.xml"
    content, random, refused = (
        np.frombuffer(path.read_bytes(), np.uint8),
        np.random.default_rng(0),
        0,
    )
    is_digit = (content >= ord("0")) & (content <= ord("9"))
    places = np.flatnonzero(is_digit if kind == "xml" else content)
    for _ in range(8):
        mutated, chosen = content.copy(), random.choice(places[places > 40], 3)
        mutated[chosen] = random.integers(*((48, 58) if kind == "xml" else (0, 256)), 3)
        path.write_bytes(mutated.tobytes())
        try:
            assert Detector.load(path)(IMAGE).scores.max(initial=0) <= 1
        except InputError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("m_edgetpu.tflite", b"\x18\0\0\0TFL3 edgetpu-custom-op", "an Edge TPU"),
        ("model.bin", b"ftrt\0\0\0\0", "a TensorRT engine"),
        ("best.engine", b"\x10\x05\0\0" + b'{"description": "x"}', "a TensorRT engine"),
        ("best.mlmodel", b"\x08\x04\x12\x10" + bytes(30), "a Core ML model"),
        ("best.mlpackage/Manifest.json", b"{}", "a Core ML model"),
        ("m.ncnn.param", b"7767517\n80 100\n", "an ncnn model"),
        ("best_ncnn_model/model.ncnn.param", b"7767517\n80 100\n", "an ncnn model"),
    ],
)
def test_a_format_that_cannot_run_here_is_named_with_what_to_give(cli, name, content, kind):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    for words in ([path.parts[0]], ["--weights", path.parts[0]]):
        result = cli(*words)
        assert (result.status, kind in result.err, "Give the" in result.err) == (2, True, True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "words", "expected", "tolerance"),
    [
        ("yolov8n_full_integer_quant.tflite", [], 0.365855, 0.01),
        ("ssd_mobilenet_v1_quant.tflite", [], 0.192483, 0.005),
        ("yolo11n_int8_openvino_model", [], 0.404841, 0.005),
        ("yolo26_320_qdq_person.onnx", ["--class-map", "person=item,*="], 0.310927, 0.005),
    ],
)
def test_deployed_files_score_their_ap(reference, cli, name, words, expected, tolerance):
    result = cli(
        reference / "deployed" / name, "--data", reference / "coco", "--threads", 1, *words
    )
    assert result.record["accuracy"]["ap"] == pytest.approx(expected, abs=tolerance)
