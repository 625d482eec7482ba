"""Chains of convolutions that run in strips of rows."""

import copy

import pytest
import torch
from torch import nn

from detection.engine import graph as ops
from detection.engine.specializing import fuse_strips, specialize
from tests.support.checks import assert_same_maps, noise, on_engine

pytestmark = pytest.mark.usefixtures("built_engine")


def conv(inputs, outputs, size=1, stride=1, *, groups=1, dilation=1):
    padding = dilation * (size // 2)
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding, dilation, groups), nn.LeakyReLU(0.1)
    )


class InvertedResiduals(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv(3, 20, 3, 2), conv(20, 20, 3, groups=20), conv(20, 34))
        self.block = nn.Sequential(conv(34, 70), conv(70, 70, 5, groups=70), nn.Conv2d(70, 34, 1))
        self.down = nn.Sequential(conv(34, 64), conv(64, 64, 3, 2, groups=64), conv(64, 7))
        self.skips_rows = nn.Sequential(conv(7, 9, 1, 2), conv(9, 9, 3, groups=9, dilation=2))

    def forward(self, x):
        x = self.stem(x)
        x = self.down(x + self.block(x))
        return [x, self.skips_rows(x)]


def chain_lengths(runtime, images, threads):
    graph, _ = fuse_strips(*specialize(runtime._frontend.graph(images.shape)), threads)
    return [len(x.operation.chain) for x in graph.steps if isinstance(x.operation, ops.Strips)]


@pytest.mark.parametrize("threads", [1, 3])
def test_strips_give_torchs_result(instruction_set, threads):
    network, images = InvertedResiduals().eval(), noise(2, 187, 45, 3)
    runtime = on_engine(copy.deepcopy(network), instruction_set, threads=threads)
    assert chain_lengths(runtime, images, threads) == [2, 3, 3, 2]  # the first layer reads bytes
    with torch.no_grad():
        assert_same_maps(
            runtime(images), network(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
        )


@pytest.mark.parametrize("precision", ["single", "int16"])
def test_strips_change_no_bit(instruction_set, precision):
    network, images = InvertedResiduals().eval(), noise(1, 187, 45, 3)
    in_strips = on_engine(copy.deepcopy(network), instruction_set, precision, 1)(images)
    # Too many threads for any strip to have two rows.
    by_layer = on_engine(network, instruction_set, precision, 48)
    assert chain_lengths(by_layer, images, 48) == []
    assert_same_maps(by_layer(images), in_strips, tolerance=0)
