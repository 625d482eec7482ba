"""The blocks of Scaled-YOLOv4. Children are declared in the order of Darknet's weights files."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky": partial(nn.LeakyReLU, 0.1),
    "mish": nn.Mish,
    "swish": nn.SiLU,
    "logistic": nn.Sigmoid,
}
SPP_POOLS = (13, 9, 5)


class ConvBlock(nn.Sequential):
    """Convolution, normalisation, activation."""

    conv: nn.Conv2d
    norm: nn.Module
    activation: nn.Module

    def __init__(self, conv: nn.Conv2d, norm: nn.Module, activation: nn.Module) -> None:
        super().__init__(OrderedDict(conv=conv, norm=norm, activation=activation))


@dataclass(frozen=True)
class Style:
    """What all the conv blocks of one network have in common."""

    activation: str = "mish"
    normalization: str = "batch"
    epsilon: float = 1e-5
    join_norm: bool = False

    def unit(
        self, inputs: int, outputs: int, size: int = 1, stride: int = 1, *, joins: bool = False
    ) -> ConvBlock:
        """Builds a conv block.

        `joins` marks one whose batch norm is, in Scaled-YOLOv4, half of a batch norm over a
        concatenation.
        """
        conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
        return ConvBlock(conv, self._norm(outputs, joins), ACTIVATIONS[self.activation]())

    def long_branch_end(self, width: int) -> nn.Module:
        """Builds the other half of that batch norm, for a branch that ends in a conv block."""
        if not self.join_norm:
            return nn.Identity()
        norm, activation = self._norm(width, joins=True), ACTIVATIONS[self.activation]()
        return nn.Sequential(OrderedDict(norm=norm, activation=activation))

    def _norm(self, width: int, joins: bool) -> nn.Module:
        if self.normalization == "batch":
            return nn.BatchNorm2d(width, eps=self.epsilon, momentum=0.03)
        # Two groups over a join are one group over each of its halves.
        return nn.GroupNorm(1 if joins and self.join_norm else 2, width, eps=1e-3)


class Bottleneck(nn.Module):
    """A 1x1 and a 3x3 conv block, with or without a residual connection."""

    def __init__(self, width: int, hidden: int, style: Style, *, residual: bool) -> None:
        super().__init__()
        self.first = style.unit(width, hidden)
        self.second = style.unit(hidden, width, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        return y + x if self.residual else y


def pairs(count: int, width: int, hidden: int, style: Style, *, residual: bool) -> nn.Sequential:
    return nn.Sequential(
        *(Bottleneck(width, hidden, style, residual=residual) for _ in range(count))
    )


class BackboneBlock(nn.Module):
    """A cross-stage partial block: residual bottlenecks on half of the channels."""

    def __init__(self, width: int, repeats: int, style: Style) -> None:
        super().__init__()
        half = width // 2
        self.short = style.unit(width, half, joins=True)
        self.enter = style.unit(width, half)
        self.pairs = pairs(repeats, half, half, style, residual=True)
        self.leave = style.unit(half, half, joins=True)
        self.out = style.unit(2 * half, width)

    def forward(self, x: Tensor) -> Tensor:
        short = self.short(x)
        long = self.leave(self.pairs(self.enter(x)))
        return self.out(torch.cat([long, short], dim=1))


class SPPBlock(nn.Module):
    """A cross-stage partial block around spatial pyramid pooling."""

    def __init__(self, inputs: int, width: int, style: Style) -> None:
        super().__init__()
        self.short = style.unit(inputs, width, joins=True)
        self.before = nn.Sequential(
            style.unit(inputs, width), style.unit(width, width, 3), style.unit(width, width)
        )
        self.pools = nn.ModuleList(nn.MaxPool2d(size, 1, size // 2) for size in SPP_POOLS)
        self.after = nn.Sequential(style.unit(4 * width, width), style.unit(width, width, 3))
        self.long_end = style.long_branch_end(width)
        self.out = style.unit(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        short = self.short(x)
        long = self.before(x)
        pyramid = torch.cat([*(pool(long) for pool in self.pools), long], dim=1)
        long = self.long_end(self.after(pyramid))
        return self.out(torch.cat([long, short], dim=1))


class NeckBlock(nn.Module):
    """A cross-stage partial block that mixes two joined maps of `width` channels each."""

    def __init__(self, width: int, repeats: int, style: Style) -> None:
        super().__init__()
        self.enter = style.unit(2 * width, width)
        self.short = style.unit(width, width, joins=True)
        self.pairs = pairs(repeats, width, width, style, residual=False)
        self.long_end = style.long_branch_end(width)
        self.out = style.unit(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        short = self.short(x)
        long = self.long_end(self.pairs(x))
        return self.out(torch.cat([long, short], dim=1))
