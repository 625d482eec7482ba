"""Reproducible random weights. They detect nothing, but run as fast as trained weights.

Default initialisation would not do: over 160 layers its activations fade to nothing, and its
heads pass every cell or none to NMS. Here each batch norm takes its statistics from sample images,
and each head is scaled until its scores are spread like a trained detector's.
"""

from functools import partial

import torch
from torch import Tensor, nn

from detection.models.yolov4.blocks import ConvBlock
from detection.models.yolov4.network import Network, head_rows

# (mean, standard deviation) of the raw outputs. About 2 % of boxes then pass an objectness of
# 0.001, with a few classes each.
_BOX_LOGITS = (0.0, 0.5)
_OBJECTNESS_LOGITS = (-11.0, 2.0)
_CLASS_LOGITS = (-4.0, 1.5)
_UNCERTAINTY_LOGITS = (-2.0, 0.5)


@torch.no_grad()
def seed_weights(network: Network, images: Tensor, seed: int) -> None:
    """Fills a network with random weights. `images` is a float batch as the network takes it."""
    generator = torch.Generator().manual_seed(seed)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.normal_(0, module.weight[0].numel() ** -0.5, generator=generator)
            if module.bias is not None:
                module.bias.zero_()
        elif isinstance(module, nn.BatchNorm2d | nn.GroupNorm):
            module.reset_parameters()
            # Mostly on the straight part of the activation, where a deep random network does
            # not amplify rounding errors.
            module.weight.uniform_(0.4, 0.8, generator=generator)
            module.bias.uniform_(0.3, 0.9, generator=generator)

    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(_take_statistics) for norm in norms]
    for block in network.output_units():
        hooks.append(
            block.conv.register_forward_hook(partial(_spread_head, network.classes, block))
        )
    network.eval()(images)
    for hook in hooks:
        hook.remove()


def _take_statistics(norm: nn.Module, inputs: tuple[Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3), correction=0)
    norm.get_buffer("running_mean").copy_(mean)
    # The floor keeps a channel that is quiet on these images from being loud on others.
    norm.get_buffer("running_var").copy_(variance + 0.1 * variance.mean() + 1e-6)


def _spread_head(
    classes: int, block: ConvBlock, _: nn.Module, __: tuple[Tensor], output: Tensor
) -> None:
    rows, uncertainties = head_rows(block, classes)
    logits = [_BOX_LOGITS] * 4 + [_OBJECTNESS_LOGITS] + [_CLASS_LOGITS] * classes
    by_row = dict(zip(rows, logits, strict=True)) | dict.fromkeys(
        uncertainties, _UNCERTAINTY_LOGITS
    )
    per_anchor = [by_row[row] for row in sorted(by_row)]
    wanted_mean, wanted_spread = torch.tensor(per_anchor * (output.shape[1] // len(per_anchor))).T
    if isinstance(block.norm, nn.BatchNorm2d):
        block.norm.weight.copy_(wanted_spread)
        block.norm.bias.copy_(wanted_mean)
    elif block.conv.bias is not None:
        spread, mean = torch.std_mean(output, dim=(0, 2, 3), correction=0)
        gain = wanted_spread / spread.clamp(min=1e-3)
        block.conv.weight.mul_(gain[:, None, None, None])
        block.conv.bias.copy_(wanted_mean - gain * mean)
