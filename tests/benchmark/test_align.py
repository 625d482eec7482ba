"""The align command, and the same comparison on each type of block."""

from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch

from detection.benchmark.alignment import backward
from detection.benchmark.alignment.backward import REFERENCE, TorchSetting, compare, take_steps
from detection.benchmark.alignment.boxes import Listed, match_detections, match_lists
from detection.benchmark.alignment.forward import Alignment
from detection.models.yolov4 import blocks
from detection.models.yolov4.scaled_yolov4 import BottomUp, TopDown
from detection.processing.nms import Thresholds
from detection.structures import Detections
from tests.support import plain_scaled

MODEL = ["align", "--weights", "best.pt", "--image-size", 96, "--limit", 2]


@pytest.fixture
def model():
    model = plain_scaled.Model()
    plain_scaled.save(dict(model=model), "best.pt")
    return model


@pytest.mark.parametrize("name", ["native", "onnxruntime", "openvino"])
def test_runtimes_agree_with_unfused_eager_layer_by_layer(cli, built_engine, model, name):
    result = cli(*MODEL, "--runtime", name, "--against", "fused=false", "--verbose")
    assert result.status == 0, result.out
    assert "backbone.stage3.block.pairs.1.second" in result.out
    assert ", 0 different" in result.out


@pytest.mark.parametrize("name", ["native", "openvino"])
@pytest.mark.parametrize(
    ("module", "layer"),
    [
        ("model.6.m.1.cv2.conv", "backbone.stage3.block.pairs.1.second"),
        ("model.21.cv2", "neck.top_down.p3.block.short"),
        ("model.31.m.1", "head.p4.predict"),
    ],
)
def test_a_disturbed_layer_is_named(cli, built_engine, model, name, module, layer):
    model.get_submodule(module).weight.data[1, 2] += 0.02
    plain_scaled.save(dict(model=model), "disturbed.pt")
    result = cli(*MODEL, "--runtime", name, "--against", "weights=disturbed.pt")
    assert result.status == 1
    assert f"First layer over the tolerance: {layer}," in result.out


def test_the_tolerance_follows_the_precision(cli, model):
    words = [*MODEL, "--runtime", "eager", "--precision", "half"]
    assert (cli(*words).status, cli(*words, "--tolerance", 1e-4).status) == (0, 1)


def test_a_tie_is_not_a_difference():
    def candidates(*rows):
        return torch.tensor([[x, 50, 40, 40, score, 1] for x, score in rows])

    subject = candidates((50, 0.8), (52, 0.79999), (150, 0.5), (250, 0.10001), (350, 0.9))
    reference = candidates((50, 0.79999), (52, 0.8), (150, 0.5), (250, 0.09999), (350, 0.6))
    counts = match_detections(subject, reference, Thresholds(score=0.1), 1e-3)
    assert counts == {"same": 2, "tied": 3, "different": 2}


def test_lists_match_in_any_order_and_ties_pass():
    def listed(*rows, lowest=0.0, iou=None):
        boxes = [[x, 0, x + 40, 40] for x, _, _ in rows]
        found = Detections(boxes, [row[1] for row in rows], [row[2] for row in rows])
        return Listed(found, found, lowest, iou)

    def counts(subject, reference):
        return +match_lists(subject, reference, 1e-3)

    a, b = (0, 0.8, 0), (100, 0.8, 1)
    assert counts(listed(a, b), listed(b, a)) == {"same": 4}
    assert counts(listed(a), listed((0, 0.8, 1))) == {"different": 2}
    assert counts(listed(a), listed((0, 0.7, 0))) == {"different": 2}
    assert counts(listed(a, (200, 0.3, 0)), listed(a, lowest=0.3)) == {"same": 2, "tied": 1}
    assert counts(listed(a, (200, 0.4, 0)), listed(a, lowest=0.3)) == {"same": 2, "different": 1}
    shifted = (2, 0.8, 0)
    assert counts(listed(a), listed(shifted)) == {"different": 2}
    tied = counts(listed(a, iou=0.5), listed(shifted, iou=0.5))
    assert tied == {"tied": 2}
    assert not Alignment(1e-4, detections=tied).passes


@pytest.fixture
def export(cli, squares):
    def write(outputs, *words):
        assert (
            cli("export", *squares.model, "--outputs", outputs, *words, "--output", "a.onnx").status
            == 0
        )
        return ["align", "--weights", "a.onnx", "--data", squares.data]

    return write


@pytest.mark.parametrize(
    ("outputs", "compared"),
    [("raw", "head 0, stride 32"), ("decoded", "class scores"), ("nms", "only as detections")],
)
@pytest.mark.parametrize("against", ["openvino", "weights=squares.weights,config=squares.cfg"])
def test_an_onnx_file_agrees_with_another_runtime_and_its_source(
    cli, export, outputs, compared, against
):
    words = "--against", against, "--limit", 5
    # The engine would decode the head itself, and have the maps compared with the source's.
    words += () if against == "openvino" else ("--runtime", "onnxruntime")
    result = cli(*export(outputs, "--micro-batch-size", 2), *words)
    assert result.status == 0, result.out + result.err
    assert compared in result.out
    assert "14 the same, 0 tied (kept by one side only), 0 different" in result.out
    assert ("All 1 layers" in result.out) == (against == "openvino")


@pytest.mark.parametrize("outputs", ["decoded", "nms"])
def test_a_disturbed_onnx_file_is_found(cli, export, outputs):
    words, model = export(outputs), onnx.load("a.onnx")
    (convolution,) = [node for node in model.graph.node if node.op_type == "Conv"]
    (bias,) = [tensor for tensor in model.graph.initializer if tensor.name == convolution.input[2]]
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + 0.5, bias.name))
    onnx.save(model, "b.onnx")
    result = cli(*words, "--against", "weights=b.onnx")
    assert result.status == 1
    assert "First layer over the tolerance: layers.0" in result.out
    assert ": 0 the same" in result.out


def test_each_side_is_fed_by_its_own_preprocessing(cli, export):
    result = cli(*export("nms"), "--against", "preprocess.channel_order=bgr")
    assert result.status == 1
    assert "BGR/255" in result.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--backward", "--backward only applies to a YOLOv4 network"),
        (
            "--against weights=squares.weights,config=squares.cfg,model.image_size=64",
            "same --image-size",
        ),
        (
            "--against weights=squares.weights,config=squares.cfg --class-conf-threshold 1",
            "neither found any",
        ),
    ],
)
def test_what_cannot_be_aligned_is_refused(cli, export, words, message):
    result = cli(*export("nms"), "--runtime", "onnxruntime", *words.split())
    assert message in result.err
    assert result.status == 2


@pytest.mark.thorough
def test_a_librarys_model_is_compared_by_its_detections(cli, squares):
    words = ["align", "--model", "torchvision:ssdlite320_mobilenet_v3_large", "--limit", 1]
    result = cli(*words, "--data", squares.data)
    assert result.status == 0, result.err
    assert "600 the same" in result.out
    assert "--backward only applies" in cli(*words, "--backward").err


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["yolov8n", "yolo26n", "deimv2_atto"])
@pytest.mark.parametrize("data", ["coco", "blank"])
def test_makers_files_agree_on_both_runtimes(cli, reference, name, data):
    Path("blank").mkdir()
    cv2.imwrite("blank/0.png", np.zeros((64, 64, 3), np.uint8))
    words = ["--data", reference / data if data == "coco" else data, "--limit", 1]
    result = cli(
        "align", "--weights", reference / f"detectors/{name}.onnx", "--runtime", "openvino", *words
    )
    assert result.status == 0, result.out
    assert "layers are within the tolerance" in result.out


def test_backward_passes_and_names_a_disturbed_parameter(cli, model):
    words = [*MODEL, "--backward", "--steps", 2]
    result = cli(*words)
    assert result.status == 0, result.out
    assert "recomputation;" in result.out, result.out
    model.get_submodule("model.31.m.1").weight.data *= 1.5
    plain_scaled.save(dict(model=model), "disturbed.pt")
    assert cli(*words, "--against", "weights=disturbed.pt").status == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--against precison=half", "Did you mean precision?"),
        ("--against tensorflow", "system.runtime must be one of"),
        ("--tolerance none", "--tolerance must be"),
        ("--backward --runtime openvino", "eager or compile"),
    ],
)
def test_bad_input_is_2_and_not_1(cli, model, words, message):
    result = cli(*MODEL, *words.split())
    assert result.status == 2
    assert message in result.err


STYLE = blocks.Style(join_norm=True)
BLOCKS = {
    "unit": (lambda: STYLE.unit(8, 6, 3, 2), [(8, 16)]),
    "group norm": (lambda: blocks.Style("swish", "group").unit(8, 6, 3), [(8, 16)]),
    "pair": (lambda: blocks.Bottleneck(8, 4, STYLE, residual=True), [(8, 16)]),
    "backbone block": (lambda: blocks.BackboneBlock(8, 2, STYLE), [(8, 16)]),
    "spp": (lambda: blocks.SPPBlock(8, 4, STYLE), [(8, 16)]),
    "neck block": (lambda: blocks.NeckBlock(4, 2, STYLE), [(8, 16)]),
    "top down": (lambda: TopDown(8, 6, 4, 1, STYLE), [(8, 8), (6, 16)]),
    "bottom up": (lambda: BottomUp(8, 4, 1, STYLE), [(8, 16), (4, 8)]),
}


def furthest(name, setting):
    make, shapes = BLOCKS[name]
    block, inputs = make(), [torch.randn(2, channels, side, side) for channels, side in shapes]
    result = compare(*(take_steps(block, inputs, side, 2) for side in (setting, REFERENCE)))
    assert len(result["gradients"]) == len(list(block.parameters()))
    return {
        kind: max(difference.relative for difference in tensors.values())
        for kind, tensors in result.items()
    }


@pytest.mark.parametrize("recomputation", [(), ("*",)], ids=["plain", "recomputed"])
@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_forward_and_backward(name, recomputation):
    errors = furthest(name, TorchSetting(recomputation=recomputation))
    assert 0 < errors["outputs"] < 1e-5
    assert errors["gradients"] < 1e-4
    assert errors["changes"] < backward.TOLERANCES["single"]


def test_the_comparison_sees_a_lower_precision():
    assert (
        1e-3
        < furthest("pair", TorchSetting(precision="bfloat16"))["gradients"]
        < backward.TOLERANCES["bfloat16"]
    )
