"""The weights that training starts from: random ones, or those of another network."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detection.models.yolov4.blocks import ConvBlock
from detection.models.yolov4.network import Network, head_rows
from detection.structures import Size

_OBJECTS_PER_IMAGE, _CLASS_PRIOR = 8, 0.6
_UNCERTAINTY_LOGIT = -4.0  # a fresh [Gaussian_yolo] then scores almost as a [yolo] does


@torch.no_grad()
def initialize(network: Network, size: Size, seed: int) -> None:
    """Initialises the weights at random.

    The heads' biases start out expecting few objects, which avoids a huge loss in the first steps.
    """
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.GroupNorm):
                module.reset_parameters()
    for head, block in zip(network.heads, network.output_units(), strict=True):
        bias = block.norm.bias if isinstance(block.norm, nn.BatchNorm2d) else block.conv.bias
        if bias is not None:
            rows, cells = (
                bias.view(len(head.anchors), -1),
                size.width * size.height / head.stride**2,
            )
            order, uncertainties = head_rows(block, network.classes)
            rows[:, uncertainties] = _UNCERTAINTY_LOGIT
            rows[:, order[4]] = math.log(min(_OBJECTS_PER_IMAGE / cells, 0.5))
            rows[:, order[5:]] = math.log(_CLASS_PRIOR / (network.classes - 0.99))


@torch.no_grad()
def take_over(network: Network, source: Network, old_classes: Sequence[int | None]) -> None:
    """Copies the weights of `source`, which may have other classes or folded batch norms.

    `old_classes` gives each class's number in the source, or None. A head keeps its weights for
    boxes, objectness and those classes. Only the bias of a folded batch norm can be recovered, so
    call `settle_norms` afterwards.
    """
    source_state = source.state_dict()
    for name, block in source.named_modules():
        if _lost_its_norm(block, network.get_submodule(name)):
            source_state[f"{name}.norm.bias"] = source_state.pop(f"{name}.conv.bias")

    anchors = dict(zip(network.output_unit_names(), network.heads, strict=True))
    for name, tensor in network.state_dict().items():
        head = anchors.get(name.rsplit(".", 2)[0])
        if name in source_state and head and tensor.ndim:
            by_anchor = (len(head.anchors), -1)
            old = source_state[name].unflatten(0, by_anchor)
            first_class = len(old[0]) - source.classes  # 5, or 9 for a [Gaussian_yolo]
            new_rows, old_rows = _kept_rows(first_class, old_classes)
            tensor.unflatten(0, by_anchor)[:, new_rows] = old[:, old_rows]
        elif name in source_state:
            tensor.copy_(source_state[name])


def _kept_rows(first_class: int, old_classes: Sequence[int | None]) -> tuple[list[int], list[int]]:
    """Returns the rows that an anchor keeps: where they go, and where they come from."""
    known = {new: old for new, old in enumerate(old_classes) if old is not None}
    return (
        [*range(first_class), *(first_class + new for new in known)],
        [*range(first_class), *(first_class + old for old in known.values())],
    )


def unfolded_units(network: Network, source: Network) -> list[ConvBlock]:
    """Returns the network's conv blocks whose batch norms are folded in `source`."""
    return [
        block
        for name, block in network.named_modules()
        if isinstance(block, ConvBlock) and _lost_its_norm(source.get_submodule(name), block)
    ]


def _lost_its_norm(source_block: nn.Module, block: nn.Module) -> bool:
    return (
        isinstance(source_block, ConvBlock)
        and isinstance(source_block.norm, nn.Identity)
        and isinstance(block.norm, nn.BatchNorm2d)
    )


@torch.no_grad()
def settle_norms(network: Network, units: Sequence[ConvBlock], images: Tensor) -> None:
    """Sets the conv blocks' batch norms to these images' statistics, and cancels them out.

    The network then computes what the folded one did, in training as in evaluation.
    """

    def settle(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        assert isinstance(norm, nn.BatchNorm2d)
        variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3), correction=0)
        norm.get_buffer("running_mean").copy_(mean)
        norm.get_buffer("running_var").copy_(variance)
        norm.weight.copy_((variance + norm.eps).sqrt())
        norm.bias.add_(mean)

    hooks = [block.norm.register_forward_pre_hook(settle) for block in units]
    network.eval()(images)
    for hook in hooks:
        hook.remove()
