"""The torch modules behind Darknet's layers, where torch has none of its own."""

import math
from functools import reduce
from itertools import product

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
        width = self.channels[0]
        for other, channels in zip(others, self.channels[1:], strict=True):
            if channels == width:
                x = x + other
            elif channels > width:
                x = x + other[:, :width]
            else:
                x = torch.cat([x[:, :channels] + other, x[:, channels:width]], dim=1)
        return self.activation(x)


class Product(nn.Module):
    """[sam] and [scale_channels]: the product of two layers, broadcast where one is smaller."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.activation(reduce(torch.mul, inputs))


class _Pool(nn.Module):
    """A window whose padding may be uneven: the smaller half comes first."""

    def __init__(self, size: int, stride: tuple[int, int], padding: int) -> None:
        super().__init__()
        self.size = size
        self.stride = stride
        self.before, self.after = padding // 2, padding - padding // 2


class MaxPool(_Pool):
    """Takes the maximum of each window."""

    def forward(self, x: Tensor) -> Tensor:
        if self.before == self.after and self.before <= self.size // 2:
            return F.max_pool2d(x, self.size, self.stride, self.before)
        if not self.before and self.stride == (self.after + 1,) * 2 and self.after < self.size:
            return F.max_pool2d(x, self.size, self.stride, ceil_mode=True)  # without a padded copy
        padded = F.pad(x, (self.before, self.after) * 2, value=-math.inf)
        return F.max_pool2d(padded, self.size, self.stride)


class LocalAvgPool(_Pool):
    """Averages the cells of each window that lie inside the map."""

    def forward(self, x: Tensor) -> Tensor:
        # Torch leaves padding out of an average only where it is the same on both sides.
        inside = x.new_ones(1, 1, *x.shape[2:])
        return self._padded_average(x) / self._padded_average(inside)

    def _padded_average(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(x, (self.before, self.after) * 2), self.size, self.stride)

    def extra_repr(self) -> str:
        return f"size={self.size}, stride={self.stride}, padding={self.before + self.after}"


class SpaceToDepth(nn.Module):
    """Moves each square of `size` x `size` cells into the channels, as [reorg3d] does.

    The new channels are ordered by row, column and old channel. That is the order of ONNX's
    SpaceToDepth, and not that of torch's `pixel_unshuffle`.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        offsets = product(range(self.size), repeat=2)
        parts = [x[:, :, row :: self.size, column :: self.size] for row, column in offsets]
        return torch.cat(parts, dim=1)

    def extra_repr(self) -> str:
        return f"size={self.size}"
