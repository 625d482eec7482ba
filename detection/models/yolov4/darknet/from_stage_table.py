"""Spelling out a Scaled-YOLOv4 network as a Darknet cfg, layer for layer as the published ones."""

from typing import Any

from torch import nn

from detection.models.yolov4.blocks import ACTIVATIONS, SPP_POOLS, ConvBlock
from detection.models.yolov4.darknet.sections import IMAGE
from detection.models.yolov4.scaled_yolov4 import ScaledYOLOv4
from detection.structures import Size

_ACTIVATION_NAMES = {type(make()): name for name, make in ACTIVATIONS.items()}


def spell_out(network: ScaledYOLOv4, size: Size) -> tuple[str, list[ConvBlock]]:
    """Returns a cfg, and the conv block of each [convolutional]. Group norms are not supported."""
    cfg = _CfgWriter(network, size)
    backbone: Any = network.backbone
    stem, *stages = backbone.children()
    x, features = cfg.convolve(IMAGE, stem), []
    for stage in stages:
        x = cfg.convolve(x, stage.down)
        is_plain = isinstance(stage.block, nn.Sequential)
        x = cfg.bottlenecks(x, stage.block) if is_plain else cfg.backbone_block(x, stage.block)
        features.append(x)

    neck: Any = network.neck
    coarse_first = [cfg.spp_block(features.pop(), neck.spp)]
    for step in neck.top_down.values():
        upsampled = cfg.add("upsample", cfg.convolve(coarse_first[-1], step.reduce), stride=2)
        lateral = cfg.convolve(features.pop(), step.lateral)
        coarse_first.append(cfg.neck_block(cfg.route(lateral, upsampled), step.block))

    # YOLOv4-CSP's cfg has each head right after its level, where the others have them last.
    has_early_heads = network.table.plain_first_stage
    levels = [coarse_first.pop()]
    for number, step in enumerate(neck.bottom_up.values()):
        if has_early_heads:
            cfg.head(levels[number], number)
        down = cfg.convolve(levels[number], step.down)
        levels.append(cfg.neck_block(cfg.route(down, coarse_first.pop()), step.block))
    for number in range(len(levels) - 1 if has_early_heads else 0, len(levels)):
        cfg.head(levels[number], number)
    return "\n".join(cfg.sections), cfg.conv_blocks


class _CfgWriter:
    """Collects sections. Its methods take the index of the layer to read, and return their own."""

    def __init__(self, network: ScaledYOLOv4, size: Size) -> None:
        self.network = network
        self.conv_blocks: list[ConvBlock] = []
        self.sections: list[str] = []
        channels = network.input_channels
        self._append("net", batch=1, subdivisions=1, **size._asdict(), channels=channels)

    @property
    def last(self) -> int:
        return len(self.sections) - 2  # [net] is not a layer

    def add(self, kind: str, x: int, **options: object) -> int:
        if x != self.last:
            self.route(x)
        return self._append(kind, **options)

    def route(self, *layers: int) -> int:
        offsets = [layer - (self.last + 1) for layer in layers]
        return self._append("route", layers=",".join(map(str, offsets)))

    def convolve(self, x: int, *blocks: ConvBlock, activation: str | None = None) -> int:
        for block in blocks:
            conv = block.conv
            options: dict[str, object] = {"batch_normalize": 1} if conv.bias is None else {}
            options |= {"filters": conv.out_channels, "size": conv.kernel_size[0]}
            options |= {"groups": conv.groups} if conv.groups > 1 else {}
            name = activation or _ACTIVATION_NAMES[type(block.activation)]
            x = self.add(
                "convolutional", x, **options, stride=conv.stride[0], pad=1, activation=name
            )
            self.conv_blocks.append(block)
        return x

    def bottlenecks(self, x: int, bottlenecks: Any) -> int:
        for bottleneck in bottlenecks:
            y = self.convolve(x, bottleneck.first, bottleneck.second)
            if bottleneck.residual:
                y = self.add("shortcut", y, **{"from": x - (y + 1)}, activation="linear")
            x = y
        return x

    def backbone_block(self, x: int, block: Any) -> int:
        short = self.convolve(x, block.short)
        long = self.convolve(
            self.bottlenecks(self.convolve(x, block.enter), block.pairs), block.leave
        )
        return self.convolve(self.route(long, short), block.out)

    def spp_block(self, x: int, block: Any) -> int:
        short = self.convolve(x, block.short)
        long = self.convolve(x, *block.before)
        pools = {size: self.add("maxpool", long, stride=1, size=size) for size in sorted(SPP_POOLS)}
        pyramid = self.route(*(pools[size] for size in SPP_POOLS), long)
        return self._join(self.convolve(pyramid, *block.after), short, block)

    def neck_block(self, x: int, block: Any) -> int:
        x = self.convolve(x, block.enter)
        short = self.convolve(x, block.short)
        return self._join(self.bottlenecks(x, block.pairs), short, block)

    def head(self, x: int, number: int) -> None:
        heads = self.network.heads
        modules: Any = list(self.network.head.children())[number]
        x = self.convolve(self.convolve(x, modules.widen), modules.predict, activation="logistic")
        anchors = [anchor for head in heads for anchor in head.anchors]
        first = sum(len(head.anchors) for head in heads[:number])
        self.add(
            "yolo",
            x,
            mask=",".join(map(str, range(first, first + len(heads[number].anchors)))),
            anchors=", ".join(",".join(map(_in_full, anchor)) for anchor in anchors),
            classes=self.network.classes,
            num=len(anchors),
            scale_x_y=_in_full(heads[number].scale_xy),
            new_coords=1,
        )

    def _join(self, long: int, short: int, block: Any) -> int:
        if not isinstance(end := block.long_end, nn.Identity):
            long = self.convolve(long, _as_conv_block(end.norm, end.activation))
        return self.convolve(self.route(long, short), block.out)

    def _append(self, kind: str, **options: object) -> int:
        lines = [f"[{kind}]", *(f"{key}={value}" for key, value in options.items())]
        self.sections.append("\n".join(lines) + "\n")
        return self.last


def _as_conv_block(norm: nn.BatchNorm2d, activation: nn.Module) -> ConvBlock:
    """Puts a convolution that changes nothing before a batch norm, as OpenCV 4 needs one."""
    width = norm.num_features
    conv = nn.utils.skip_init(nn.Conv2d, width, width, 1, groups=width, bias=False)
    nn.init.ones_(conv.weight)
    return ConvBlock(conv, norm, activation)


def _in_full(number: float) -> str:
    return repr(float(number)).removesuffix(".0")
