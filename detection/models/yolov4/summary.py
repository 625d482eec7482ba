"""A network's layers, with their shapes, parameters and arithmetic."""

from functools import partial

import torch
from torch import Tensor, nn

from detection.models.yolov4.blocks import ConvBlock
from detection.models.yolov4.network import Network
from detection.structures import LayerSummary, Size


def summarize(network: Network, size: Size) -> list[LayerSummary]:
    """Lists each layer's output shape, parameters and FLOPs for one image, in execution order."""
    rows: list[LayerSummary] = []

    def record(name: str, module: nn.Module, _: object, output: Tensor) -> None:
        parameters = sum(parameter.numel() for parameter in module.parameters())
        shape = output.shape[1:]
        weights = module.conv.weight.numel() if isinstance(module, ConvBlock) else 0
        flops = 2 * shape[1:].numel() * weights
        rows.append(LayerSummary(name, _kind(module), tuple(shape), parameters, flops))

    hooks = [
        module.register_forward_hook(partial(record, name)) for name, module in _layers(network)
    ]
    try:
        head_sizes(network, size)
    finally:
        for hook in hooks:
            hook.remove()
    return rows


@torch.no_grad()
def head_sizes(network: Network, size: Size) -> list[Size]:
    """Works out the columns and rows of each head's map, by running a batch of no images.

    On torch's meta device that would import its compiler, which takes seconds and 200 MB.
    """
    stand_ins = {
        name: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        for name, tensor in network.named_parameters()
    }
    # Batch norms write to their buffers in training mode.
    stand_ins |= {name: torch.ones(x.shape, dtype=x.dtype) for name, x in network.named_buffers()}
    images = torch.empty(0, network.input_channels, size.height, size.width)
    maps = torch.func.functional_call(network, stand_ins, images)
    return [Size(raw.shape[3], raw.shape[2]) for raw in maps]


def _layers(parent: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    found = []
    for name, module in parent.named_children():
        if not isinstance(module, ConvBlock) and any(True for _ in module.children()):
            found += _layers(module, f"{prefix}{name}.")
        elif not isinstance(module, nn.Identity):
            found.append((f"{prefix}{name}", module))
    return found


def _kind(module: nn.Module) -> str:
    if not isinstance(module, ConvBlock):
        return type(module).__name__
    conv = module.conv
    kind = "Conv {}x{}".format(*conv.kernel_size)
    kind += f" /{max(conv.stride)}" if max(conv.stride) > 1 else ""
    kind += f" groups {conv.groups}" if conv.groups > 1 else ""
    rest = [part for part in (module.norm, module.activation) if not isinstance(part, nn.Identity)]
    return ", ".join([kind, *(type(part).__name__.removesuffix("2d") for part in rest)])
