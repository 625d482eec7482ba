"""The quantised graph gives the same result in every runtime that reads it, or that is said."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from detection import Detector, InputError
from detection.models.onnx import quantization
from detection.models.onnx.sessions import open_session, openvino_core
from detection.utils.locations import cache_folder
from tests.support.checks import noise
from tests.support.darknet_networks import STEM, conv, head, pool, route

CSP_BLOCK = [STEM, conv(16), route(-1, groups=2, group_id=1), conv(8), conv(8), route(-1, -2),
             conv(16, 1), route(-6, -1), pool(2, 2), conv(16), *head()]  # fmt: skip
SPP_BLOCK = [STEM, conv(8, 1, "linear"), pool(3, 1), route(-2), pool(5, 1), route(-1, -3, -4),
             conv(16, 1), *head()]  # fmt: skip
# A depthwise convolution's input is quantised per channel.
DEPTHWISE = [STEM, conv(16, 1, "linear"), conv(16, groups=16), conv(16, stride=2),
             ("upsample", dict(stride=2)), conv(16, groups=16), *head()]  # fmt: skip
BLOCKS = pytest.mark.parametrize(
    "layers", [CSP_BLOCK, SPP_BLOCK, DEPTHWISE], ids=["csp", "spp", "depthwise"]
)
needs_opencv_5 = pytest.mark.skipif(cv2.__version__ < "5", reason="needs OpenCV 5")


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for index in range(4):
        cv2.imwrite(str(folder / f"{index}.png"), noise(24, 40, 3, seed=index))
    return folder


@pytest.fixture
def heads_in(darknet_files, photos):
    def run(layers, runtime, **settings):
        cfg, weights, batch, _ = darknet_files(layers)
        settings |= {"model.precision": "int8", "int8.calibration": str(photos)}
        detector = Detector.load(cfg, weights, runtime, settings=settings)
        return detector.runtime(batch)[0].copy()

    return run


@pytest.fixture
def export_int8(cli, darknet_files, photos, monkeypatch):
    """Exports a network, whose random weights give detections too arbitrary to judge it by."""
    monkeypatch.setattr(quantization, "_CONFIDENT", 2.0)

    def run(layers, *words):
        cfg, weights, batch, _ = darknet_files(layers)
        result = cli(
            "export", "--config", cfg, "--weights", weights, "--output", "a.onnx",
            "--precision", "int8", "--calibration", photos, *words,
        )  # fmt: skip
        assert result.status == 0, result.err
        return result.out, np.ascontiguousarray(batch.transpose(0, 3, 1, 2) / np.float32(255))

    return run


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@BLOCKS
def test_openvino_agrees_with_onnx_runtime(heads_in, layers):
    assert relative_error(heads_in(layers, "openvino"), heads_in(layers, "onnxruntime")) < 0.02


@pytest.mark.parametrize("resize", ["stretch", "rect"])
def test_a_model_that_openvino_compiles_wrongly_is_refused(heads_in, monkeypatch, resize):
    core = openvino_core()
    read_model = core.read_model

    def read_with_a_fault(graph):
        model = read_model(graph)
        for operation in model.get_ops():
            if operation.get_friendly_name() == "Concat_1":
                operation.set_arguments(operation.input_values()[::-1])
        return model

    monkeypatch.setattr(core, "read_model", read_with_a_fault)
    with pytest.raises(InputError, match=r"int8 model wrongly.*--runtime onnxruntime"):
        heads_in(CSP_BLOCK, "openvino", **{"inference.resize": resize})
    assert list(cache_folder().glob("*.blob")) == []


@needs_opencv_5
@BLOCKS
def test_an_export_runs_in_opencv(export_int8, layers):
    out, images = export_int8(layers, "--outputs", "raw")
    reader = cv2.dnn.readNetFromONNX("a.onnx")
    reader.setInput(images)
    (expected,) = open_session(Path("a.onnx").read_bytes()).run(None, {"images": images})
    assert relative_error(reader.forward(), expected) < 0.02
    assert "Checked in OpenCV" in out


@needs_opencv_5
@pytest.mark.parametrize("words", [["--micro-batch-size", 2], ["--outputs", "nms"]])
def test_every_form_of_export_is_checked_in_opencv(export_int8, words):
    assert "Checked in OpenCV" in export_int8(SPP_BLOCK, *words)[0]


@needs_opencv_5
@pytest.mark.parametrize("verdict", ["does NOT run in OpenCV", "gives WRONG results in OpenCV"])
def test_an_export_that_opencv_gets_wrong_says_so(export_int8, monkeypatch, verdict):
    class FaultyReader:
        def setInput(self, images):
            pass

        def forward(self, names):
            if "NOT" in verdict:
                raise cv2.error("error: no such layer")
            return [np.zeros((1, 14, 12, 20), np.float32)]

    monkeypatch.setattr(cv2.dnn, "readNetFromONNX", lambda _: FaultyReader())
    assert verdict in export_int8(SPP_BLOCK)[0]
