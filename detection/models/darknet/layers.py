"""The torch modules behind Darknet's layers, where torch has none of its own."""

import math
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Route(nn.Module):
    """Joins its inputs, or a slice of the channels of each."""

    def __init__(self, slices: list[tuple[int, int]] | None) -> None:
        super().__init__()
        self.slices = slices

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = list(inputs)
        if self.slices is not None:
            parts = [x[:, start:stop] for x, (start, stop) in zip(parts, self.slices, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class Shortcut(nn.Module):
    """Adds earlier layers to the one before, over the leading channels that both have."""

    def __init__(self, channels: list[int], activation: nn.Module) -> None:
        super().__init__()
        self.channels = channels
        self.activation = activation

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        own = self.channels[0]
        for other, channels in zip(others, self.channels[1:], strict=True):
            if channels == own:
                x = x + other
            elif channels > own:
                x = x + other[:, :own]
            else:
                x = torch.cat([x[:, :channels] + other, x[:, channels:own]], dim=1)
        return self.activation(x)


class Product(nn.Module):
    """[sam] and [scale_channels]: the product of two layers, broadcast where one is smaller."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.activation(reduce(torch.mul, inputs))


class MaxPool(nn.Module):
    """A maximum whose padding may be uneven: the smaller half comes first."""

    def __init__(self, size: int, stride: tuple[int, int], padding: int) -> None:
        super().__init__()
        self.size = size
        self.stride = stride
        self.before, self.after = padding // 2, padding - padding // 2

    def forward(self, x: Tensor) -> Tensor:
        if self.before == self.after and self.before <= self.size // 2:
            return F.max_pool2d(x, self.size, self.stride, self.before)
        if not self.before and self.stride == (self.after + 1,) * 2 and self.after < self.size:
            return F.max_pool2d(x, self.size, self.stride, ceil_mode=True)  # without a padded copy
        padded = F.pad(x, (self.before, self.after) * 2, value=-math.inf)
        return F.max_pool2d(padded, self.size, self.stride)
