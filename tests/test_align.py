"""The align command, and the same comparison on each type of block."""

import pytest
import torch

from detection.alignment import backward
from detection.alignment.backward import REFERENCE, TorchSetting, compare, take_steps
from detection.alignment.boxes import match_detections
from detection.models import blocks
from detection.models.scaled_yolov4 import BottomUp, TopDown
from detection.postprocess.nms import Thresholds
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
    ("theirs", "ours"),
    [
        ("model.6.m.1.cv2.conv", "backbone.stage3.block.pairs.1.second"),
        ("model.21.cv2", "neck.top_down.p3.block.short"),
        ("model.31.m.1", "head.p4.predict"),
    ],
)
def test_a_disturbed_layer_is_named(cli, built_engine, model, name, theirs, ours):
    model.get_submodule(theirs).weight.data[1, 2] += 0.02
    plain_scaled.save(dict(model=model), "disturbed.pt")
    result = cli(*MODEL, "--runtime", name, "--against", "weights=disturbed.pt")
    assert result.status == 1
    assert f"First layer past the tolerance: {ours}," in result.out


def test_the_tolerance_follows_the_precision(cli, model):
    words = [*MODEL, "--runtime", "eager", "--precision", "half"]
    assert (cli(*words).status, cli(*words, "--tolerance", 1e-4).status) == (0, 1)


def test_a_tie_is_not_a_difference():
    def candidates(*rows):
        return torch.tensor([[x, 50, 40, 40, score, 1] for x, score in rows])

    ours = candidates((50, 0.8), (52, 0.79999), (150, 0.5), (250, 0.10001), (350, 0.9))
    theirs = candidates((50, 0.79999), (52, 0.8), (150, 0.5), (250, 0.09999), (350, 0.6))
    counts = match_detections(ours, theirs, Thresholds(score=0.1), 1e-3)
    assert counts == {"same": 2, "tied": 3, "different": 2}


def test_backward_passes_and_names_a_disturbed_parameter(cli, model):
    words = [*MODEL, "--backward", "--steps", 2]
    result = cli(*words)
    assert (result.status, "recomputation;" in result.out) == (0, True), result.out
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
    assert (result.status, message in result.err) == (2, True)


STYLE = blocks.Style(join_norm=True)
BLOCKS = {
    "unit": (lambda: STYLE.unit(8, 6, 3, 2), [(8, 16)]),
    "group norm": (lambda: blocks.Style("swish", "group").unit(8, 6, 3), [(8, 16)]),
    "pair": (lambda: blocks.Pair(8, 4, STYLE, residual=True), [(8, 16)]),
    "backbone block": (lambda: blocks.BackboneBlock(8, 2, STYLE), [(8, 16)]),
    "spp": (lambda: blocks.SPPBlock(8, 4, STYLE), [(8, 16)]),
    "neck block": (lambda: blocks.NeckBlock(4, 2, STYLE), [(8, 16)]),
    "top down": (lambda: TopDown(8, 6, 4, 1, STYLE), [(8, 8), (6, 16)]),
    "bottom up": (lambda: BottomUp(8, 4, 1, STYLE), [(8, 16), (4, 8)]),
}


def furthest(name, setting):
    make, shapes = BLOCKS[name]
    block, inputs = make(), [torch.randn(2, channels, side, side) for channels, side in shapes]
    result = compare(*(take_steps(block, inputs, each, 2) for each in (setting, REFERENCE)))
    assert len(result["gradients"]) == len(list(block.parameters()))
    return {kind: max(each.relative for each in own.values()) for kind, own in result.items()}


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
