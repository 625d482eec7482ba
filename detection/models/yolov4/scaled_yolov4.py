"""Scaled-YOLOv4 (arXiv 2011.08036): backbone, neck and head, built from a stage table."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from detection.models.yolov4.blocks import (
    BackboneBlock,
    ConvBlock,
    NeckBlock,
    SPPBlock,
    Style,
    pairs,
)
from detection.models.yolov4.network import Network
from detection.structures import Head


@dataclass(frozen=True)
class StageTable:
    stem_width: int
    stage_widths: tuple[int, ...]
    stage_repeats: tuple[int, ...]
    neck_widths: tuple[int, ...]  # a level each, fine to coarse
    neck_repeats: int
    head_widths: tuple[int, ...]
    plain_first_stage: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        """Each stage halves the map, and the levels are the last stages."""
        stages = range(1, len(self.stage_widths) + 1)
        return tuple(2**stage for stage in stages[-len(self.neck_widths) :])

    def scaled(self, width_multiple: float, depth_multiple: float) -> "StageTable":
        def width(channels: int) -> int:
            return channels if width_multiple == 1 else math.ceil(channels * width_multiple / 8) * 8

        def depth(repeats: int) -> int:
            return max(round(repeats * depth_multiple), 1) if repeats > 1 else repeats

        return replace(
            self,
            stem_width=width(self.stem_width),
            stage_widths=tuple(map(width, self.stage_widths)),
            stage_repeats=tuple(map(depth, self.stage_repeats)),
            neck_widths=tuple(map(width, self.neck_widths)),
            neck_repeats=depth(self.neck_repeats),
            head_widths=tuple(map(width, self.head_widths)),
        )


def level_names(table: StageTable) -> list[str]:
    """Names the feature levels: p3 has stride 2^3, and so on."""
    return [f"p{stride.bit_length() - 1}" for stride in table.strides]


class Backbone(nn.Module):
    """`stem`, then `stage1`, `stage2`, ... Returns the stages that the neck reads."""

    def __init__(self, input_channels: int, table: StageTable, style: Style) -> None:
        super().__init__()
        self.levels = len(table.neck_widths)
        self.stem = style.unit(input_channels, table.stem_width, 3)
        inputs = table.stem_width
        for index, width in enumerate(table.stage_widths):
            down = style.unit(inputs, width, 3, stride=2)
            repeats = table.stage_repeats[index]
            block: nn.Module
            if index == 0 and table.plain_first_stage:
                block = pairs(repeats, width, width // 2, style, residual=True)
            else:
                block = BackboneBlock(width, repeats, style)
            self.add_module(f"stage{index + 1}", nn.Sequential(OrderedDict(down=down, block=block)))
            inputs = width

    def forward(self, x: Tensor) -> list[Tensor]:
        stages = list(self.children())
        features = []
        for index, stage in enumerate(stages):
            x = stage(x)
            if index >= len(stages) - self.levels:
                features.append(x)
        return features


class TopDown(nn.Module):
    """Brings a coarser level up to a backbone stage and mixes the two."""

    def __init__(self, coarser: int, stage: int, width: int, repeats: int, style: Style) -> None:
        super().__init__()
        self.reduce = style.unit(coarser, width)
        self.upsample = nn.Upsample(scale_factor=2)
        self.lateral = style.unit(stage, width)
        self.block = NeckBlock(width, repeats, style)

    def forward(self, coarser: Tensor, stage: Tensor) -> Tensor:
        upsampled = self.upsample(self.reduce(coarser))
        return self.block(torch.cat([self.lateral(stage), upsampled], dim=1))


class BottomUp(nn.Module):
    """Brings a finer level down to this level's top-down map and mixes the two."""

    def __init__(self, finer: int, width: int, repeats: int, style: Style) -> None:
        super().__init__()
        self.down = style.unit(finer, width, 3, stride=2)
        self.block = NeckBlock(width, repeats, style)

    def forward(self, finer: Tensor, top_down: Tensor) -> Tensor:
        return self.block(torch.cat([self.down(finer), top_down], dim=1))


class Neck(nn.Module):
    """`spp`, then `top_down.pN` from coarse to fine, then `bottom_up.pN` from fine to coarse."""

    def __init__(self, table: StageTable, style: Style) -> None:
        super().__init__()
        names, widths, repeats = level_names(table), table.neck_widths, table.neck_repeats
        stages = table.stage_widths[-len(widths) :]
        self.spp = SPPBlock(stages[-1], widths[-1], style)
        self.top_down = nn.ModuleDict()
        for level in reversed(range(len(widths) - 1)):
            step = TopDown(widths[level + 1], stages[level], widths[level], repeats, style)
            self.top_down[names[level]] = step
        self.bottom_up = nn.ModuleDict()
        for level in range(1, len(widths)):
            self.bottom_up[names[level]] = BottomUp(
                widths[level - 1], widths[level], repeats, style
            )

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        coarse_first = [self.spp(features[-1])]
        for step, stage in zip(self.top_down.values(), reversed(features[:-1]), strict=True):
            coarse_first.append(step(coarse_first[-1], stage))
        levels = [coarse_first.pop()]
        for step in self.bottom_up.values():
            levels.append(step(levels[-1], coarse_first.pop()))
        return levels


class DetectionHead(nn.Module):
    """Per level `pN`: a 3x3 conv block, then a 1x1 conv to anchors x (5 + classes) channels."""

    def __init__(self, table: StageTable, outputs: Sequence[int], style: Style) -> None:
        super().__init__()
        for level, name in enumerate(level_names(table)):
            width = table.head_widths[level]
            widen = style.unit(table.neck_widths[level], width, 3)
            predict = ConvBlock(nn.Conv2d(width, outputs[level], 1), nn.Identity(), nn.Identity())
            self.add_module(name, nn.Sequential(OrderedDict(widen=widen, predict=predict)))

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        return [head(level) for head, level in zip(self.children(), levels, strict=True)]


class ScaledYOLOv4(Network):
    def __init__(
        self,
        table: StageTable,
        anchors: Sequence[Sequence[tuple[float, float]]],
        classes: int,
        input_channels: int,
        style: Style,
    ) -> None:
        super().__init__()
        self.table = table
        self.classes = classes
        self.input_channels = input_channels
        self.coarsest_stride = table.strides[-1]
        self.heads = tuple(
            Head(tuple(level), stride) for level, stride in zip(anchors, table.strides, strict=True)
        )
        self.backbone = Backbone(input_channels, table, style)
        self.neck = Neck(table, style)
        self.head = DetectionHead(table, [len(level) * (5 + classes) for level in anchors], style)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.head(self.neck(self.backbone(images)))

    def output_units(self) -> list[ConvBlock]:
        return [_conv_blocks(level)[-1] for level in self.head.children()]

    def darknet_order(self) -> list[ConvBlock]:
        if not self.table.plain_first_stage:
            return super().darknet_order()
        # YOLOv4-CSP's cfg has each head right after its level, where the others have them last.
        heads = list(self.head.children())
        parts = [self.backbone, self.neck.spp, self.neck.top_down, heads[0]]
        for step, head in zip(self.neck.bottom_up.values(), heads[1:], strict=True):
            parts += [step, head]
        return [block for part in parts for block in _conv_blocks(part)]


def _conv_blocks(part: nn.Module) -> list[ConvBlock]:
    return [module for module in part.modules() if isinstance(module, ConvBlock)]
