"""What every network offers to the rest of the program."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from detection.models.yolov4.blocks import ConvBlock
from detection.models.yolov4.gaussian_head import GaussianHead
from detection.structures import Head


class Network(nn.Module, ABC):
    """Maps images (batch, channels, height, width), scaled to 0..1, to one raw map per head."""

    heads: tuple[Head, ...]
    input_channels: int
    classes: int
    coarsest_stride: int

    @abstractmethod
    def forward(self, images: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def output_units(self) -> list[ConvBlock]:
        """Returns the conv block that produces each head's map."""

    def output_unit_names(self) -> list[str]:
        names = {module: name for name, module in self.named_modules()}
        return [names[block] for block in self.output_units()]

    @property
    def head_channels(self) -> list[int]:
        return [len(head.anchors) * (5 + self.classes) for head in self.heads]

    def darknet_order(self) -> list[ConvBlock]:
        """Returns all conv blocks, in the order in which a Darknet weights file holds them."""
        return [module for module in self.modules() if isinstance(module, ConvBlock)]


def head_rows(unit: ConvBlock, classes: int) -> tuple[list[int], list[int]]:
    """Says what each of an anchor's rows is in the convolution of an output conv block.

    Returns:
        The rows of x, y, width, height, objectness and the classes, in that order, and the rows
        of the uncertainties, which only a [Gaussian_yolo] has.
    """
    if not isinstance(head := unit.activation, GaussianHead):
        return list(range(5 + classes)), []
    return [*head.BOX, *range(head.OBJECTNESS, head.channels_per_anchor)], [*head.UNCERTAINTIES]
