"""What each section of a cfg means: its module, the layers that it reads and the map it makes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn

from detection.models.yolov4.blocks import ACTIVATIONS, ConvBlock
from detection.models.yolov4.darknet.cfg import Section
from detection.models.yolov4.darknet.layers import (
    LocalAvgPool,
    MaxPool,
    Product,
    Route,
    Shortcut,
    SpaceToDepth,
)
from detection.structures import Size
from detection.utils.errors import suggestion

IMAGE = -1  # the index under which the first layer finds its input
_LARGEST_WINDOW = 255

BOX_CHANNELS = {"yolo": 5, "Gaussian_yolo": 9}
"""The kinds of head, each with the channels that an anchor has before those of the classes."""

_RECURRENT = "It keeps state between video frames, but yolometer runs each image independently."
_REASONS = {
    **dict.fromkeys(["conv_lstm", "crnn", "gru", "history", "lstm", "rnn"], _RECURRENT),
    **dict.fromkeys(["region", "reorg"], "It belongs to YOLOv2; YOLOv3, v4 and v7 are supported."),
}


@dataclass(frozen=True)
class Map:
    channels: int
    size: Size
    stride: float = 1  # input pixels per cell, along the axis that has more


@dataclass(frozen=True)
class Layer:
    module: nn.Module
    inputs: tuple[int, ...]
    output: Map


Maps = dict[int, Map]
"""The outputs so far by layer index, the image included. A head or a loss has none to offer."""


def build_layer(section: Section, index: int, maps: Maps) -> Layer:
    if section.kind not in _BUILDERS:
        known = f"Supported sections: {', '.join([*_BUILDERS, *BOX_CHANNELS, 'contrastive'])}."
        raise section.error(
            f"[{section.kind}] is not implemented, so this network cannot be run here. "
            + _REASONS.get(section.kind, known)
        )
    if section.kind != "route" and index - 1 not in maps:
        raise section.error(
            f"[{section.kind}] cannot read a [yolo] layer or a loss. Put a [route] between."
        )
    return _BUILDERS[section.kind](section, index, maps)


def _convolutional(section: Section, index: int, maps: Maps) -> Layer:
    source = maps[index - 1]
    filters = section.integer("filters", 1, most=1 << 20)
    size = section.integer("size", 1, most=_LARGEST_WINDOW)
    groups = section.integer("groups", 1)
    if source.channels % groups or filters % groups:
        raise section.error(
            f"groups={groups} must divide both the {source.channels} input channels "
            f"and the {filters} filters.",
            "groups",
        )
    padding = section.integer("padding", 0, least=0, most=_LARGEST_WINDOW)
    padding = size // 2 if section.number("pad", 0) else padding
    dilation = section.integer("dilation", 1, most=_LARGEST_WINDOW)
    dilation = dilation if size > 1 else 1
    if dilation > 1 and 2 * padding != size - 1:
        raise section.error("dilation needs an odd size and pad=1.", "dilation")
    stride = _stride(section)
    normalized = any([section.number("batch_normalize", 0), section.number("cbn", 0)])

    conv = nn.Conv2d(
        source.channels, filters, size, stride, padding * dilation, dilation, groups, not normalized
    )
    norm = nn.BatchNorm2d(filters, eps=1e-5, momentum=0.03) if normalized else nn.Identity()
    output = replace(_slide(section, source, size, stride, 2 * padding), channels=filters)
    return Layer(ConvBlock(conv, norm, _activation(section, "logistic")), (index - 1,), output)


def _pool(section: Section, index: int, maps: Maps) -> Layer:
    stride = _stride(section)
    size = section.integer("size", section.integer("stride", 1), most=_LARGEST_WINDOW)
    padding = section.integer("padding", size - 1, least=0, most=2 * (size - 1))
    output = _slide(section, maps[index - 1], size, stride, padding)
    pool = MaxPool if section.kind == "maxpool" else LocalAvgPool
    return Layer(pool(size, stride, padding), (index - 1,), output)


def _avgpool(section: Section, index: int, maps: Maps) -> Layer:
    return Layer(nn.AdaptiveAvgPool2d(1), (index - 1,), replace(maps[index - 1], size=Size(1, 1)))


def _upsample(section: Section, index: int, maps: Maps) -> Layer:
    source = maps[index - 1]
    factor = section.integer("stride", 2, most=64)
    size = Size(source.size.width * factor, source.size.height * factor)
    output = Map(source.channels, size, source.stride / factor)
    return Layer(nn.Upsample(scale_factor=factor), (index - 1,), output)


def _reorg3d(section: Section, index: int, maps: Maps) -> Layer:
    source = maps[index - 1]
    factor = section.integer("stride", 1, most=64)
    if section.number("reverse", 0):
        raise section.error("[reorg3d] with reverse=1 is not implemented.", "reverse")
    if source.size.width % factor or source.size.height % factor:
        raise section.error(
            f"stride={factor} must divide both sides of the layer's input, which is {source.size} "
            f"for a {maps[IMAGE].size} image. "
            "Check that the image size is a multiple of the network's stride.",
            "stride",
        )
    size = Size(source.size.width // factor, source.size.height // factor)
    output = Map(source.channels * factor**2, size, source.stride * factor)
    return Layer(SpaceToDepth(factor), (index - 1,), output)


def _pass_through(section: Section, index: int, maps: Maps) -> Layer:
    return Layer(nn.Identity(), (index - 1,), maps[index - 1])


def _route(section: Section, index: int, maps: Maps) -> Layer:
    inputs = _references(section, "layers", index, maps)
    _require_one_size(section, "layers", inputs, maps)
    groups = section.integer("groups", 1)
    group = section.integer("group_id", 0, least=0, most=groups - 1)
    if any(maps[source].channels % groups for source in inputs):
        raise section.error(f"groups={groups} must divide each layer's channels.", "groups")
    widths = [maps[source].channels // groups for source in inputs]
    slices = [(group * width, (group + 1) * width) for width in widths] if groups > 1 else None
    return Layer(Route(slices), inputs, replace(maps[inputs[0]], channels=sum(widths)))


def _shortcut(section: Section, index: int, maps: Maps) -> Layer:
    inputs = (index - 1, *_references(section, "from", index, maps))
    _require_one_size(section, "from", inputs, maps)
    module = Shortcut([maps[source].channels for source in inputs], _activation(section, "linear"))
    return Layer(module, inputs, maps[index - 1])


def _product(section: Section, index: int, maps: Maps) -> Layer:
    other = _references(section, "from", index, maps)[0]
    factor, scaled = maps[index - 1], maps[other]
    if section.kind == "sam":
        needed = scaled.channels, scaled.size
    elif section.number("scale_wh", 0):
        needed = 1, scaled.size
    else:
        needed = scaled.channels, Size(1, 1)
    if (factor.channels, factor.size) != needed:
        raise section.error(
            f"[{section.kind}] needs {needed[0]} channels of {needed[1]} from the layer before it, "
            f"which has {factor.channels} of {factor.size}. Check from=.",
            "from",
        )
    return Layer(Product(_activation(section, "linear")), (other, index - 1), scaled)


_BUILDERS: dict[str, Callable[[Section, int, Maps], Layer]] = {
    "convolutional": _convolutional,
    "maxpool": _pool,
    "local_avgpool": _pool,
    "avgpool": _avgpool,
    "upsample": _upsample,
    "reorg3d": _reorg3d,
    "route": _route,
    "shortcut": _shortcut,
    "sam": _product,
    "scale_channels": _product,
    "dropout": _pass_through,
    "empty": _pass_through,
}


def _activation(section: Section, default: str) -> nn.Module:
    name = section.word("activation", default)
    name = "swish" if name == "silu" else name  # its name in cfgs written for PyTorch
    if name not in ACTIVATIONS:
        hint = suggestion(name, ACTIVATIONS) or f" Supported activations: {', '.join(ACTIVATIONS)}."
        raise section.error(f"activation={name} is not implemented.{hint}", "activation")
    return ACTIVATIONS[name]()


def _stride(section: Section) -> tuple[int, int]:
    """Returns the vertical and the horizontal stride."""
    both = section.integer("stride", 1, most=64)
    return section.integer("stride_y", both, most=64), section.integer("stride_x", both, most=64)


def _slide(section: Section, source: Map, size: int, stride: tuple[int, int], padding: int) -> Map:
    """The map that a window makes. `padding` is that of both sides together."""
    width = (source.size.width + padding - size) // stride[1] + 1
    height = (source.size.height + padding - size) // stride[0] + 1
    if min(width, height) < 1:
        raise section.error(f"size={size} is larger than its input, {source.size}.", "size")
    return Map(source.channels, Size(width, height), source.stride * max(stride))


def _references(section: Section, key: str, index: int, maps: Maps) -> tuple[int, ...]:
    written = [int(number) for number in section.numbers(key)]
    if not written:
        raise section.error(f"[{section.kind}] needs {key}=.")
    layers = tuple(number + index if number < 0 else number for number in written)
    for number, layer in zip(written, layers, strict=True):
        if layer == IMAGE or layer not in maps:
            what = "a [yolo] layer or a loss" if 0 <= layer < index else "not an earlier layer"
            raise section.error(f"{key}={number} in layer {index} is {what}.", key)
    return layers


def _require_one_size(section: Section, key: str, layers: tuple[int, ...], maps: Maps) -> None:
    if len({maps[layer].size for layer in layers}) > 1:
        sizes = ", ".join(f"layer {layer} is {maps[layer].size}" for layer in layers)
        raise section.error(
            f"[{section.kind}] needs feature maps of the same size, but for a {maps[IMAGE].size} "
            f"image {sizes}. Check {key}=, and that the image size is a multiple of the network's "
            "stride.",
            key,
        )
