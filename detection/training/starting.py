"""The weights that training starts from: fresh ones, and what another network can hand on."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detection.models.blocks import ConvBlock
from detection.models.network import Network, head_rows
from detection.structures import Size

_OBJECTS_PER_IMAGE, _CLASS_PRIOR = 8, 0.6
_UNCERTAINTY_LOGIT = -4.0  # a fresh [Gaussian_yolo] then scores almost as a [yolo] does


@torch.no_grad()
def initialize(network: Network, size: Size, seed: int) -> None:
    """The heads start out expecting few objects, which spares the first steps a huge loss."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.GroupNorm):
                module.reset_parameters()
    for head, unit in zip(network.heads, network.output_units(), strict=True):
        bias = unit.norm.bias if isinstance(unit.norm, nn.BatchNorm2d) else unit.conv.bias
        if bias is not None:
            rows, cells = (
                bias.view(len(head.anchors), -1),
                size.width * size.height / head.stride**2,
            )
            order, uncertainties = head_rows(unit, network.classes)
            rows[:, uncertainties] = _UNCERTAINTY_LOGIT
            rows[:, order[4]] = math.log(min(_OBJECTS_PER_IMAGE / cells, 0.5))
            rows[:, order[5:]] = math.log(_CLASS_PRIOR / (network.classes - 0.99))


@torch.no_grad()
def take_over(network: Network, source: Network, old_classes: Sequence[int | None]) -> None:
    """Copies a network that differs at most in its classes, and in having its norms folded.

    `old_classes` gives each class's number in the source, or None. A head keeps what it knows of
    boxes, of objectness and of those classes. Of a folded norm only the bias can be had back: call
    `settle_norms` then.
    """
    theirs = source.state_dict()
    for name, unit in source.named_modules():
        if _lost_its_norm(unit, network.get_submodule(name)):
            theirs[f"{name}.norm.bias"] = theirs.pop(f"{name}.conv.bias")

    anchors = dict(zip(network.output_unit_names(), network.heads, strict=True))
    for name, ours in network.state_dict().items():
        head = anchors.get(name.rsplit(".", 2)[0])
        if name in theirs and head and ours.ndim:
            by_anchor = (len(head.anchors), -1)
            old = theirs[name].unflatten(0, by_anchor)
            first_class = len(old[0]) - source.classes  # 5, or 9 for a [Gaussian_yolo]
            new_rows, old_rows = _kept_rows(first_class, old_classes)
            ours.unflatten(0, by_anchor)[:, new_rows] = old[:, old_rows]
        elif name in theirs:
            ours.copy_(theirs[name])


def _kept_rows(first_class: int, old_classes: Sequence[int | None]) -> tuple[list[int], list[int]]:
    """Returns the rows that an anchor keeps: where they go, and where they come from."""
    known = {new: old for new, old in enumerate(old_classes) if old is not None}
    return (
        [*range(first_class), *(first_class + new for new in known)],
        [*range(first_class), *(first_class + old for old in known.values())],
    )


def unfolded_units(network: Network, source: Network) -> list[ConvBlock]:
    """The network's, whose norms the source has folded."""
    return [
        unit
        for name, unit in network.named_modules()
        if isinstance(unit, ConvBlock) and _lost_its_norm(source.get_submodule(name), unit)
    ]


def _lost_its_norm(theirs: nn.Module, ours: nn.Module) -> bool:
    return (
        isinstance(theirs, ConvBlock)
        and isinstance(theirs.norm, nn.Identity)
        and isinstance(ours.norm, nn.BatchNorm2d)
    )


@torch.no_grad()
def settle_norms(network: Network, units: Sequence[ConvBlock], images: Tensor) -> None:
    """Gives the units' norms the statistics of these images, and scales that undo them.

    The network then computes what the folded one did, in training as in evaluation.
    """

    def settle(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        assert isinstance(norm, nn.BatchNorm2d)
        variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3), correction=0)
        norm.get_buffer("running_mean").copy_(mean)
        norm.get_buffer("running_var").copy_(variance)
        norm.weight.copy_((variance + norm.eps).sqrt())
        norm.bias.add_(mean)

    hooks = [unit.norm.register_forward_pre_hook(settle) for unit in units]
    network.eval()(images)
    for hook in hooks:
        hook.remove()
