"""INT8: what it keeps of the accuracy, and what it says of itself."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

from detection.utils.extras import optional

XL_AP = 0.198584


@pytest.fixture
def deeper(squares):
    """The square detector behind a 1x1 convolution that changes nothing, and can be quantised."""
    identity = "[convolutional]\nfilters=3\nsize=1\nactivation=relu\n\n[convolutional]"
    squares.cfg.write_text(squares.cfg.read_text().replace("[convolutional]", identity))
    data = squares.weights.read_bytes()
    values = np.concatenate([np.zeros(3), np.eye(3).ravel()]).astype("<f4")
    squares.weights.write_bytes(data[:20] + values.tobytes() + data[20:])
    return squares


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_a_run_records_its_int8_convolutions(cli, deeper, name):
    result = cli(
        *deeper.words, "--runtime", name, "--precision", "int8", "--calibration", deeper.images
    )
    assert result.record["accuracy"]["ap"] == pytest.approx(1)
    assert result.record["runtime"]["precision"] == "int8"
    assert result.record["runtime"]["details"]["int8"].endswith("of 2 convolutions in int8")


def test_the_export_is_quantised_but_for_its_head(cli, deeper):
    words = ["--precision", "int8", "--calibration", deeper.images, "--outputs", "nms"]
    result = cli("export", *deeper.model, "--output", "a.onnx", *words)
    assert "AP50 against the original model's detections is 1.0000" in result.out
    graph = onnx.load("a.onnx").graph
    makers = {name: node.op_type for node in graph.node for name in node.output}
    assert [makers.get(node.input[1]) for node in graph.node if node.op_type == "Conv"] == [
        "DequantizeLinear",
        None,
    ]


def test_the_advice_for_an_int8_file_on_tensorrt_works(cli, deeper, monkeypatch):
    quantise = ["--precision", "int8", "--calibration", deeper.images]
    model = ["--config", deeper.cfg, "--weights", deeper.weights]
    assert cli("export", *model, *quantise, "--output", "int8.onnx").status == 0
    providers = [f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU")]
    monkeypatch.setattr(optional("onnxruntime"), "get_available_providers", lambda: providers)
    words = ["--weights", "int8.onnx", "--data", deeper.data, "--runtime", "onnxruntime"]
    error = " ".join(cli(*words, "--provider", "tensorrt").err.split())
    assert "with --cpu and without --provider" in error
    assert "--precision" not in error
    assert cli(*words, "--cpu").status == 0


def test_a_layer_that_int8_ruins_is_kept_in_floating_point(cli, deeper, monkeypatch):
    data = bytearray(deeper.weights.read_bytes())
    values = np.frombuffer(data, "<f4", offset=20)
    undoing = values[19:].reshape(7, 3, -1).copy()
    undoing[:, 2] -= 400 * undoing[:, 0]
    values[3:6] = 1, 0, 400  # 256 levels cannot show red beside this much blue
    deeper.weights.write_bytes(data[:20] + values[:19].tobytes() + undoing.tobytes())
    other = shutil.copytree(deeper.data, "other")
    for path in Path(other).rglob("*.png"):  # the scored images themselves would be refused
        cv2.imwrite(path, cv2.imread(path) ^ 1)
    words = [*deeper.words, "--runtime", "onnxruntime", "--precision", "int8"]
    words += ["--calibration", other]
    assert cli(*words).record["accuracy"]["ap"] < 0.7
    result = cli(*words, "--int8-max-loss", 0.01)
    assert result.record["accuracy"]["ap"] > 0.99
    assert "within the allowed loss of 1.0%" in result.err

    nncf = optional("nncf")

    def quantize_everything(model, calibration_dataset, ignored_scope, **_):
        return nncf.quantize(model, calibration_dataset, ignored_scope=ignored_scope)

    monkeypatch.setattr(nncf, "quantize_with_accuracy_control", quantize_everything)
    result = cli(*words, "--int8-max-loss", 0.02)
    assert (result.status, result.record) == (1, None)
    assert "more than the allowed loss of 2.0%" in result.err


@pytest.mark.thorough
def test_the_trained_detector_keeps_97_percent_of_its_ap(cli, reference):
    model = reference / "darknet" / "yolo-fastest-1.1-xl"
    words = [
        "--config",
        f"{model}.cfg",
        "--weights",
        f"{model}.weights",
        "--data",
        reference / "coco",
    ]
    words += ["--precision", "int8", "--calibration", reference / "coco" / "calibration"]
    # ONNX Runtime has integer kernels only for the convolutions without an activation.
    for name, in_int8 in (("onnxruntime", 15), ("openvino", 75)):
        result = cli(*words, "--runtime", name)
        assert result.record["accuracy"]["ap"] >= 0.97 * XL_AP
        assert int(result.record["runtime"]["details"]["int8"].split()[0]) > in_int8
        assert "calibration set includes" not in result.err
