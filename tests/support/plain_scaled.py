"""A tiny network with the names and structure of Scaled-YOLOv4's checkpoints, to save and to run.

It shares no code with the product. `save` pickles it under module names that cannot be imported
afterwards, as the owners of such files find.
"""

import sys
import types
from unittest import mock

import numpy as np
import torch
from torch import nn

from tests.support.checks import noise

NAMES = ["kite", "größe", "3"]
ANCHORS = [[(9, 12), (20, 14)], [(30, 41), (52.5, 33)], [(70, 90), (120, 100)]]
STRIDES = (8, 16, 32)


class Mish(nn.Module):
    def forward(self, x):
        return x * nn.functional.softplus(x).tanh()


def batch_norm(width):
    return affine(nn.BatchNorm2d(width, eps=1e-3, momentum=1.0))


def group_norm(width):
    return affine(nn.GroupNorm(2, width, eps=1e-3))


def affine(norm):
    norm.weight.data.uniform_(0.4, 0.8), norm.bias.data.uniform_(0.1, 0.7)
    return norm


class Conv(nn.Module):
    def __init__(self, style, inputs, outputs, size=1, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.bn, self.act = style.norm(outputs), style.act()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))

    def fold(self):
        self.conv = nn.utils.fuse_conv_bn_eval(self.conv, self.bn)
        self.bn = None


class Bottleneck(nn.Module):
    def __init__(self, style, width, add):
        super().__init__()
        self.cv1, self.cv2, self.add = Conv(style, width, width), Conv(style, width, width, 3), add

    def forward(self, x):
        return self.cv2(self.cv1(x)) + (x if self.add else 0)


class Joining(nn.Module):
    def __init__(self, style, inputs, half):
        super().__init__()
        self.cv2 = nn.Conv2d(inputs, half, 1, bias=False)
        self.bn, self.act = style.norm(2 * half), style.act()

    def join(self, long, x):
        return self.act(self.bn(torch.cat([long, self.cv2(x)], 1)))


class BottleneckCSP(Joining):
    def __init__(self, style, width, repeats):
        half = width // 2
        super().__init__(style, width, half)
        self.cv1, self.cv4 = Conv(style, width, half), Conv(style, width, width)
        self.cv3 = nn.Conv2d(half, half, 1, bias=False)
        self.m = nn.Sequential(*(Bottleneck(style, half, True) for _ in range(repeats)))

    def forward(self, x):
        return self.cv4(self.join(self.cv3(self.m(self.cv1(x))), x))


class BottleneckCSP2(Joining):
    def __init__(self, style, width):
        super().__init__(style, width, width)
        self.cv1, self.cv3 = Conv(style, 2 * width, width), Conv(style, 2 * width, width)
        self.m = nn.Sequential(Bottleneck(style, width, False))

    def forward(self, x):
        x = self.cv1(x)
        return self.cv3(self.join(self.m(x), x))


class SPPCSP(Joining):
    def __init__(self, style, inputs, width):
        super().__init__(style, inputs, width)
        self.cv1, self.cv3 = Conv(style, inputs, width), Conv(style, width, width, 3)
        self.cv4, self.cv5 = Conv(style, width, width), Conv(style, 4 * width, width)
        self.cv6, self.cv7 = Conv(style, width, width, 3), Conv(style, 2 * width, width)
        self.m = nn.ModuleList(nn.MaxPool2d(size, 1, size // 2) for size in (5, 9, 13))

    def forward(self, x):
        y = self.cv4(self.cv3(self.cv1(x)))
        y = self.cv6(self.cv5(torch.cat([y, *(pool(y) for pool in self.m)], 1)))
        return self.cv7(self.join(y, x))


class Concat(nn.Module):
    def forward(self, parts):
        return torch.cat(parts, 1)


class Detect(nn.Module):
    def __init__(self, widths):
        super().__init__()
        pixels = torch.tensor(ANCHORS)
        self.register_buffer("anchors", pixels / torch.tensor(STRIDES).view(3, 1, 1))
        self.register_buffer("anchor_grid", pixels.view(3, 1, 2, 1, 1, 2))
        self.m = nn.ModuleList(nn.Conv2d(width, 2 * (5 + len(NAMES)), 1) for width in widths)

    def forward(self, levels):
        rows = []
        for level, conv, anchors, stride in zip(levels, self.m, ANCHORS, STRIDES, strict=True):
            for block, anchor in zip(conv(level)[0].sigmoid().chunk(2), anchors, strict=True):
                for row, column in np.ndindex(block.shape[1:]):
                    s = block[:, row, column].numpy()
                    centre = (2 * s[:2] - 0.5 + (column, row)) * stride
                    rows.append([*centre, *(4 * s[2:4] ** 2 * anchor), *s[4:]])
        return np.array([rows])


class Model(nn.Module):
    def __init__(self, norm=batch_norm, act=Mish):
        super().__init__()
        style = types.SimpleNamespace(norm=norm, act=act)
        layers = [Conv(style, 3, 6, 3)]
        for inputs, width, repeats in [
            (6, 8, 1),
            (8, 12, 1),
            (12, 16, 2),
            (16, 24, 1),
            (24, 32, 1),
        ]:
            layers += [Conv(style, inputs, width, 3, 2), BottleneckCSP(style, width, repeats)]
        layers.append(SPPCSP(style, 32, 20))
        for coarser, stage, width in [(20, 24, 12), (12, 16, 8)]:
            layers += [Conv(style, coarser, width), nn.Upsample(scale_factor=2)]
            layers += [Conv(style, stage, width), Concat(), BottleneckCSP2(style, width)]
        layers.append(Conv(style, 8, 16, 3))
        for finer, width, head in [(8, 12, 24), (12, 20, 28)]:
            layers += [Conv(style, finer, width, 3, 2), Concat(), BottleneckCSP2(style, width)]
            layers.append(Conv(style, width, head, 3))
        self.model = nn.Sequential(*layers, Detect([16, 24, 28]))
        sources = {
            14: 8, 15: [-1, -2], 19: 6, 20: [-1, -2], 23: -2, 24: [-1, 16], 27: -2, 28: [-1, 11],
            31: [22, 26, 30],
        }  # fmt: skip
        for index, layer in enumerate(self.model):
            layer.f = sources.get(index, -1)
        self.names = NAMES
        self.class_weights = np.ones(3)
        self.candidates(noise(2, 96, 96, 3))  # measured statistics keep the signal alive
        self.half().float().eval()  # values that half precision holds exactly

    @torch.no_grad()
    def candidates(self, batch):
        outputs = [torch.tensor(batch).permute(0, 3, 1, 2) / 255]
        for layer in self.model:
            read = [outputs[f if f < 0 else f + 1] for f in np.ravel(layer.f)]
            outputs.append(layer(read if isinstance(layer.f, list) else read[0]))
        return outputs[-1]

    def folded(self):
        for module in list(self.modules()):
            if isinstance(module, Conv):
                module.fold()
        return self


def save(content, path, *, stream=False):
    homes = {"models.yolo": [Model, Detect], "mish_cuda": [Mish]}
    homes["models.common"] = [Conv, Bottleneck, BottleneckCSP, BottleneckCSP2, SPPCSP, Concat]
    modules = {name: types.ModuleType(name) for name in ("models", *homes)}
    for name, classes in homes.items():
        for kind in classes:
            kind.__module__ = name
            setattr(modules[name], kind.__name__, kind)
    with mock.patch.dict(sys.modules, modules):
        torch.save(content, path, _use_new_zipfile_serialization=not stream)
    return path
