"""Copying a Scaled-YOLOv4 checkpoint's tensors into our network, each by name."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from detection.models.yolov4.blocks import BackboneBlock, Bottleneck, ConvBlock, NeckBlock, SPPBlock
from detection.models.yolov4.checkpoints.checkpoint import check_tensors
from detection.models.yolov4.network import Network
from detection.models.yolov4.scaled_yolov4 import ScaledYOLOv4
from detection.utils.errors import InputError

_NOT_WEIGHTS = (".num_batches_tracked", ".anchors", ".anchor_grid")

Targets = dict[str, list[Tensor]]
"""From a stored tensor's name to the tensors of ours that it fills, one after the other."""


@dataclass(frozen=True)
class Numbering:
    """The layer numbers of a network. Stages count from 0, and so do levels, from the finest.

    The list is: the stem; two layers a stage; SPP; five layers a top-down step; the finest
    level's 3x3 head conv block; four layers a bottom-up step, its head conv block last; the 1x1
    heads.
    """

    stages: int
    levels: int

    @classmethod
    def of(cls, names: Collection[str]) -> "Numbering | None":
        """Infers the numbering from the tensor names of SPP and the heads, or returns None."""

        def layer_with(pattern: str) -> int:
            matches = (re.match(rf"model\.([0-9]{{1,3}})\.({pattern})", name) for name in names)
            return min((int(match[1]) for match in matches if match), default=0)

        spp, heads = layer_with(r"cv[67]\.conv\."), layer_with(r"m\.[0-9]\.(weight|bias)$")
        guess = cls((spp - 1) // 2, (heads - spp - 2) // 9 + 1)
        is_possible = 1 <= guess.levels <= guess.stages - 2 <= 5
        return guess if is_possible and (guess.spp, guess.heads) == (spp, heads) else None

    def down(self, stage: int) -> int:
        """Returns the stage's downsampling layer. The stage's block follows it."""
        return 1 + 2 * stage

    @property
    def spp(self) -> int:
        return self.down(self.stages)

    def top_down(self, level: int) -> int:
        """Returns the first of: 1x1 conv block, upsampling, lateral conv block, concat, block."""
        return self.spp + 1 + 5 * (self.levels - 2 - level)

    def widen(self, level: int) -> int:
        """Returns the level's 3x3 head conv block, after: stride-2 conv block, concat, block."""
        return self.top_down(0) + 5 + 4 * level

    @property
    def heads(self) -> int:
        return self.widen(self.levels - 1) + 1

    def level_name(self, level: int) -> str:
        return f"p{self.stages - self.levels + level + 1}"

    def sources(self) -> dict[int, list[int]]:
        """For each layer that does not just read the one before it, the layers that it reads."""
        sources = {self.heads: [self.widen(level) for level in range(self.levels)]}
        for level in range(self.levels - 1):
            first, stage = self.top_down(level), self.stages - self.levels + level
            sources[first + 2] = [self.down(stage) + 1]
            sources[first + 3] = [first + 2, first + 1]
            down = self.widen(level) + 1
            sources[down] = [down - 2]
            sources[down + 1] = [down, first - 1]
        return sources


@torch.no_grad()
def load_tensors(
    network: Network, path: Path, tensors: dict[str, Tensor], layers: Numbering
) -> None:
    if not (
        isinstance(network, ScaledYOLOv4)
        and (len(network.table.stage_widths), len(network.heads)) == (layers.stages, layers.levels)
    ):
        raise InputError(
            f"{path} defines its own architecture. Leave out the config keys that change it."
        )
    stored = {name: tensor for name, tensor in tensors.items() if not name.endswith(_NOT_WEIGHTS)}
    targets: Targets = {}
    for number, module in _numbered_modules(network, layers):
        targets |= _targets(module, f"model.{number}", stored)
    needed = {
        name: (sum(len(part) for part in parts), *parts[0].shape[1:])
        for name, parts in targets.items()
    }
    check_tensors(path, stored, needed)
    for name, parts in targets.items():
        for part, values in zip(
            parts, stored[name].split([len(part) for part in parts]), strict=True
        ):
            part.copy_(values)

    # The original joins [input, pool 5, 9, 13], and we join them the other way, as Darknet does.
    kernel = network.get_parameter("neck.spp.after.0.conv.weight")
    kernel.copy_(torch.cat(kernel.chunk(4, dim=1)[::-1], dim=1))


def _numbered_modules(network: Network, layers: Numbering) -> Iterator[tuple[int | str, nn.Module]]:
    get = network.get_submodule
    yield 0, get("backbone.stem")
    for stage in range(layers.stages):
        yield layers.down(stage), get(f"backbone.stage{stage + 1}.down")
        block = get(f"backbone.stage{stage + 1}.block")
        is_lone_bottleneck = isinstance(block, nn.Sequential) and len(block) == 1
        yield layers.down(stage) + 1, block.get_submodule("0") if is_lone_bottleneck else block
    yield layers.spp, get("neck.spp")
    for level in range(layers.levels):
        name, first, widen = layers.level_name(level), layers.top_down(level), layers.widen(level)
        if level < layers.levels - 1:
            yield first, get(f"neck.top_down.{name}.reduce")
            yield first + 2, get(f"neck.top_down.{name}.lateral")
            yield first + 4, get(f"neck.top_down.{name}.block")
        if level > 0:
            yield widen - 3, get(f"neck.bottom_up.{name}.down")
            yield widen - 1, get(f"neck.bottom_up.{name}.block")
        yield widen, get(f"head.{name}.widen")
        yield f"{layers.heads}.m.{level}", get(f"head.{name}.predict.conv")


# From the original's name for a part of a block to ours. `bn` is over [long, short].
_PARTS: dict[type[nn.Module], dict[str, str]] = {
    Bottleneck: {"cv1": "first", "cv2": "second"},
    BackboneBlock: {
        "cv1": "enter", "m": "pairs", "cv3": "leave.conv", "cv2": "short.conv", "cv4": "out",
        "bn": "leave.norm short.norm",
    },
    NeckBlock: {
        "cv1": "enter", "m": "pairs", "cv2": "short.conv", "cv3": "out",
        "bn": "long_end.norm short.norm",
    },
    SPPBlock: {
        "cv1": "before.0", "cv3": "before.1", "cv4": "before.2", "cv5": "after.0",
        "cv6": "after.1", "cv2": "short.conv", "cv7": "out", "bn": "long_end.norm short.norm",
    },
}  # fmt: skip


def _targets(module: nn.Module, prefix: str, stored: dict[str, Tensor]) -> Targets:
    if isinstance(module, ConvBlock):
        return _conv_block_targets(module, prefix, stored)
    if isinstance(module, nn.Sequential):
        parts = {name: name for name, _ in module.named_children()}
    elif (parts := _PARTS.get(type(module), {})) == {}:
        state = module.state_dict().items()
        return {
            f"{prefix}.{name}": [tensor] for name, tensor in state if tensor.is_floating_point()
        }
    children = dict(module.named_modules())
    targets: Targets = {}
    for stored_name, module_names in parts.items():
        for child in (children[name] for name in module_names.split() if name in children):
            for name, tensors in _targets(child, f"{prefix}.{stored_name}", stored).items():
                targets.setdefault(name, []).extend(tensors)
    return targets


def _conv_block_targets(block: ConvBlock, prefix: str, stored: dict[str, Tensor]) -> Targets:
    targets = _targets(block.conv, f"{prefix}.conv", stored)
    norm = _targets(block.norm, f"{prefix}.bn", stored)
    has_norm = any(name in stored for name in norm)
    is_folded = f"{prefix}.conv.bias" in stored or "model.0.bn.weight" not in stored
    if has_norm or not is_folded or not isinstance(block.norm, nn.BatchNorm2d):
        return targets | norm
    # A fused conv block is loaded as one whose batch norm only adds the bias.
    block.norm.reset_parameters()
    block.norm.get_buffer("running_var").sub_(block.norm.eps)
    return targets | {f"{prefix}.conv.bias": [block.norm.bias]}
