"""Darknet's rarer layers through summaries, exports and training, and lists that lack a comma."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from detection import Detector, InputError
from detection.models.yolov4.darknet.cfg import parse_sections
from detection.models.yolov4.darknet.layers import LocalAvgPool, SpaceToDepth
from detection.models.yolov4.darknet.network import DarknetNetwork
from detection.models.yolov4.gaussian_head import GaussianHead
from detection.models.yolov4.staging import cut_into_stages
from detection.models.yolov4.summary import summarize
from detection.models.yolov4.tracing import fingerprint
from detection.structures import Size
from tests.support import plain_darknet
from tests.support.checks import assert_same_candidates
from tests.support.darknet_networks import (
    NETWORKS,
    STEM,
    average,
    conv,
    gaussian_head,
    head,
    reading,
    reorg,
    route,
)

RARE = ["reorg3d", "local average", "contrastive", "gaussian"]


def skeleton(layers):
    sections = parse_sections(plain_darknet.cfg_text(layers, 40, 24), "net.cfg")
    return DarknetNetwork(sections, Size(40, 24))


def test_reorg3d_orders_channels_by_row_then_column_then_old_channel():
    x = torch.tensor([[[[1, 2], [3, 4]], [[5, 6], [7, 8]]]])
    assert SpaceToDepth(2)(x).flatten().tolist() == [1, 5, 2, 6, 3, 7, 4, 8]


def test_local_average_leaves_the_padding_out():
    x = torch.tensor([[[[1.0, 3.0], [5.0, 11.0]]]])
    assert LocalAvgPool(2, (1, 1), 1)(x).flatten().tolist() == [5, 7, 8, 11]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("uncertainty", [-100.0, -3.0, 0.0, 3.0, 100.0])
@pytest.mark.parametrize("objectness", [-100.0, -5.0, 0.0, 5.0, 100.0])
def test_gaussian_score_is_right_and_finite_at_the_extremes(objectness, uncertainty, dtype):
    raw = torch.tensor([0, uncertainty] * 4 + [objectness, 0], dtype=dtype, requires_grad=True)
    logit = GaussianHead(1, 1)(raw.view(1, -1, 1, 1))[0, 4]
    expected = plain_darknet.sigmoid(objectness) * (1 - plain_darknet.sigmoid(uncertainty))
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    assert logit.sigmoid().item() == pytest.approx(expected, abs=tolerance)
    logit.backward()
    assert logit.isfinite().all()
    assert raw.grad.isfinite().all()


@pytest.mark.parametrize("name", RARE)
def test_safetensors_round_trip(cli, darknet_files, name):
    cfg, weights, batch, expected = darknet_files(NETWORKS[name])
    result = cli("export", "--config", cfg, "--weights", weights, "--output", "net.safetensors")
    assert result.status == 0, result.err
    assert_same_candidates(Detector.load(weights="net.safetensors").candidates(batch), expected)


@pytest.mark.parametrize("name", RARE)
def test_onnx_export_with_dynamic_batch_and_size(cli, darknet_files, name):
    cfg, weights, *_ = darknet_files(NETWORKS[name])
    words = ["--config", cfg, "--weights", weights, "--dynamic-batch", "--dynamic-size"]
    result = cli("export", "--output", "net.onnx", *words)  # which checks a second shape
    assert result.status == 0, result.err


@pytest.mark.parametrize("name", RARE)
def test_options_of_the_published_cfgs_give_no_note(darknet_files, caplog, name):
    cfg, weights, *_ = darknet_files(NETWORKS[name])
    Detector.load(cfg, weights, "eager")
    assert not caplog.messages


def test_summary_names_the_layers_and_counts_every_filter(cli, darknet_files):
    layers = [reorg(2), average(stride=2), *gaussian_head([0])]
    rows = summarize(skeleton(layers), Size(40, 24))
    assert [(row.kind, row.shape, row.flops) for row in rows] == [
        ("SpaceToDepth", (12, 12, 20), 0),
        ("LocalAvgPool", (12, 6, 10), 0),
        ("Conv 1x1, GaussianHead", (7, 6, 10), 2 * 12 * 11 * 6 * 10),
    ]
    assert "LocalAvgPool" in cli("--config", darknet_files(layers)[0], "--print-summary").out


def test_fingerprint_tells_pools_apart():
    networks = [skeleton([average(size=3, padding=pad), *head()]) for pad in (2, 2, 1)]
    for network in networks:
        for tensor in network.to_empty(device="cpu").state_dict().values():
            tensor.zero_()
    first, same, other = map(fingerprint, networks)
    assert first == same != other


def test_embeddings_are_not_run_or_trained_but_a_pipeline_keeps_them():
    network = skeleton(NETWORKS["contrastive"])
    assert "layers.5" not in [row.name for row in summarize(network, Size(40, 24))]
    frozen = {name for name, tensor in network.named_parameters() if not tensor.requires_grad}
    assert frozen == {"layers.5.conv.weight", "layers.5.norm.weight", "layers.5.norm.bias"}
    held = [name for stage in cut_into_stages(network, ["layers.1"]) for name in stage.state_dict()]
    assert sorted(held) == sorted(network.state_dict())
    with pytest.raises(InputError, match=r"layers\.5 is never run"):
        cut_into_stages(network, ["layers.5"])


def train(cli, squares, *words):
    words = ["--data", squares.data, "--output", "run", "--image-size", 64, "--epochs", 1, *words]
    result = cli("train", *words, "system.num_workers", 0, "training.auto_anchors", False)
    assert result.status == 0, result.err
    return load_file("run/last.safetensors")


def test_training_learns_through_reorg3d_and_local_avgpool(cli, squares, darknet_files):
    layers = [STEM, reorg(2), average(size=4, stride=2), conv(6), route(2), *head()]
    cfg, weights, *_ = darknet_files(layers)
    cli("export", "--config", cfg, "--weights", weights, "--output", "start.safetensors",
        "model.fuse_batch_norm", False)  # fmt: skip
    start = load_file("start.safetensors")
    trained = train(cli, squares, "--config", cfg, "--weights", weights)
    assert not torch.allclose(trained["layers.0.conv.weight"], start["layers.0.conv.weight"])
    torch.testing.assert_close(trained["layers.3.conv.weight"], start["layers.3.conv.weight"])
    Detector.load(weights="run/last.safetensors")(np.zeros((64, 64, 3), np.uint8))


def test_gaussian_heads_start_training_as_they_are(cli, squares, darknet_files):
    cfg, weights, batch, expected = darknet_files(NETWORKS["gaussian"])
    still = ["--lr", 1e-12, "training.warmup_epochs", 0, "training.frozen_norms", True]
    train(cli, squares, "--config", cfg, "--weights", weights, *still)
    detector = Detector.load(weights="run/last.safetensors", runtime="eager")
    assert_same_candidates(detector.candidates(batch), expected)


def test_gaussian_heads_are_rebuilt_for_other_classes(cli, squares, darknet_files):
    cfg, *_ = darknet_files([STEM, *gaussian_head([0])])
    cfg.write_text(cfg.read_text().replace("classes=2", "classes=3").replace("s=11", "s=12"))
    bias = train(cli, squares, "--config", cfg)["layers.1.conv.bias"]
    assert len(bias) == 9 + 2
    assert bias[[0, 2, 4, 6]].abs().max() < 2  # no prior has landed on a box's row
    assert bias[8] < -3


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([STEM, reorg(3), *head()], r"line 13: stride=3 must divide .* 20 x 12"),
        ([("reorg3d", dict(stride=2, reverse=1)), *head()], r"line 7: .*reverse=1 is not"),
        ([STEM, ("crnn", {}), *head()], r"line 12: \[crnn\] .* between video frames"),
        ([STEM, ("region", {})], r"line 12: \[region\] .* YOLOv2"),
        ([conv(8, xnor=1), *head()], r"xnor=1 .* pad binary layers differently"),
        ([STEM, *gaussian_head(yolo_point="left_top")], r"yolo_point=left_top is not"),
        ([conv(22), gaussian_head()[1]], r"line 10: .* activation must be linear"),
        ([STEM, *gaussian_head(), route(1), *head()], r"layers=1 in layer 3 is a \[yolo\]"),
        ([*NETWORKS["contrastive"], *head()], r"cannot read a \[yolo\] layer or a loss"),
    ],
)
def test_refusals_name_their_cause(layers, message):
    with pytest.raises(InputError, match=message):
        skeleton(layers)


def with_lists(darknet_files, old, new):
    layers = [STEM, conv(12), reading("shortcut", -2, 1), route(-1, -3), *head()]
    cfg, weights, batch, expected = darknet_files(layers)
    assert old in cfg.read_text()
    cfg.write_text(cfg.read_text().replace(old, new))
    return cfg, weights, batch, expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("14.0,23.0", "14   23", r"line 30: anchors .* comma between 14 and 23, .* 1423 there"),
        ("14.0,23.0,27.0,37.5,58.0", "14 23,27 37,58,9,9", "anchors .* comma between 14 and 23"),
        ("27.0,37.5", "27.5\t37.5", "anchors .* comma between 27.5 and 37.5"),
        ("mask=0,2", "mask=0 2", "line 29: mask is missing a comma between 0 and 2"),
        ("layers=-1,-3", "layers = -1 -3", "line 21: layers .* comma between -1 and -3"),
        ("from=-2,1", "from=-2 1", "line 19: from .* comma between -2 and 1, .* -21 there"),
    ],
)
def test_missing_comma_is_pointed_at(darknet_files, old, new, message):
    cfg, weights, *_ = with_lists(darknet_files, old, new)
    with pytest.raises(InputError, match=message):
        Detector.load(cfg, weights)


@pytest.mark.parametrize(
    "new",
    [
        "layers = -1 ,\t-3 ,",
        "layers = - 1, - 3",
        "layers = -1, -3 ###4 5",
        "layers = -1, -3 stem 2",
        "layers = -1, -3\nlayers = 1 2",
        "layers = -1, -3\ncounters_per_class = 1 2",
    ],
)
def test_other_white_space_in_lists_is_harmless(darknet_files, new):
    cfg, weights, batch, expected = with_lists(darknet_files, "layers=-1,-3", new)
    assert_same_candidates(Detector.load(cfg, weights, "eager").candidates(batch), expected)
