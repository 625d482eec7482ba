"""Checkpoints of PyTorch ports of Darknet, against such a port's own arithmetic."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from detection import Detector, InputError
from tests.support.checks import noise

CFG = """[net]
width=32
height=32
[convolutional]
batch_normalize=1
filters=4
size=16
stride=16
activation=leaky
[convolutional]
filters=7
size=1
activation=linear
[yolo]
mask=0
anchors=10,14
classes=2
num=1
scale_x_y=1.05
"""
IMAGE = noise(1, 32, 32, 3)


def save_port(conv="Conv2d", norm="BatchNorm2d", epsilon=1e-4):
    """Returns the raw head: (4 cells, 7)."""
    parts = {conv.format(0): nn.Conv2d(3, 4, 16, 16, bias=False)}
    parts |= {norm.format(0): nn.BatchNorm2d(4, epsilon), "activation": nn.LeakyReLU(0.1)}
    parts[norm.format(0)].running_var.fill_(2e-4)  # small enough for the epsilon to matter
    parts[norm.format(0)].weight.data.fill_(0.05)
    last = OrderedDict({conv.format(1): nn.Conv2d(4, 7, 1)})
    layers = nn.Sequential(nn.Sequential(OrderedDict(parts)), nn.Sequential(last)).eval()
    state = {f"module_list.{name}": tensor for name, tensor in layers.state_dict().items()}
    torch.save({"epoch": 3, "model": state}, "best.pt")
    Path("net.cfg").write_text(CFG)
    with torch.no_grad():
        return layers(torch.from_numpy(IMAGE).permute(0, 3, 1, 2) / 255)[0].flatten(1).T


@pytest.mark.parametrize("names", [(), ("conv_{}", "batch_norm_{}", 1e-5)])
@pytest.mark.parametrize("decoding", ["scaled-yolov4", "yolov3"])
def test_boxes_are_decoded_as_the_port_does(cli, names, decoding):
    raw = save_port(*names)
    cells, s = torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]]), raw.sigmoid()
    if decoding == "yolov3":
        centres, sizes = s[:, :2] + cells, raw[:, 2:4].exp()
    else:
        centres, sizes = 2 * s[:, :2] - 0.5 + cells, (2 * s[:, 2:4]) ** 2
    expected = torch.cat([16 * centres, sizes * torch.tensor([10, 14]), s[:, 4:]], dim=1)
    detector = Detector.load("net.cfg", "best.pt", settings={"model.box_decoding": decoding})
    np.testing.assert_allclose(detector.candidates(IMAGE)[0], expected, atol=2e-3, rtol=1e-3)

    words = "--config", "net.cfg", "--weights", "best.pt", "--box-decoding", decoding
    assert cli("export", *words, "--output", "out.safetensors").status == 0
    exported = Detector.load(weights="out.safetensors")
    np.testing.assert_allclose(exported.candidates(IMAGE)[0], expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("config", "message"),
    [("net.cfg", "--box-decoding scaled-yolov4"), (None, "Give --config the cfg")],
)
def test_what_the_file_cannot_tell_is_asked_for(config, message):
    save_port()
    with pytest.raises(InputError, match=message):
        Detector.load(config, "best.pt")


def test_ssdlite_is_not_taken_for_a_port():
    torch.save({"head.classification_head.module_list.0.1.weight": torch.ones(2)}, "ssd.pth")
    with pytest.raises(InputError, match="torchvision's SSD"):
        Detector.load(weights="ssd.pth")


def test_the_reference_case(cli, reference):
    case = reference / "cases" / "csp-branch-checkpoint"
    words = "--config", case / "as_trained.cfg", "--data", case / "set"
    for weights in ("best.pt", "converted.weights"):
        result = cli(*words, "--weights", case / weights, "--box-decoding", "scaled-yolov4")
        assert result.record["accuracy"]["ap"] == pytest.approx(1)
