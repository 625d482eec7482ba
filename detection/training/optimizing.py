"""The optimiser, its parameter groups, and the learning rate and momentum schedules."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn

from detection.models.yolov4.network import Network

_BANDS = 10  # of layers, for layer-wise decay
_NOMINAL_BATCH = 64


@dataclass(frozen=True)
class Recipe:
    """The optimiser's hyperparameters. See the config keys. Lengths are in optimiser steps."""

    optimizer: str = "sgd"
    initial_lr: float = 0.01
    final_lr_share: float = 0.05
    momentum: float = 0.937
    weight_decay: float = 0.0005
    layer_decay: float = 1.0
    warmup_momentum: float = 0.9
    warmup_bias_lr: float = 0.1
    warmup_steps: int = 0
    total_steps: int = 1
    images_per_step: int = _NOMINAL_BATCH

    def rate(self, step: int, kind: str = "kernels") -> float:
        if step < self.warmup_steps:
            is_eager = kind == "biases" and self.optimizer == "sgd"
            return self._warmed(step, self.warmup_bias_lr * is_eager, self.initial_lr)
        done = (step - self.warmup_steps) / max(self.total_steps - 1 - self.warmup_steps, 1)
        falling = (1 + math.cos(math.pi * min(done, 1))) / 2
        return self.initial_lr * (self.final_lr_share + (1 - self.final_lr_share) * falling)

    def momentum_at(self, step: int) -> float:
        return self._warmed(step, min(self.warmup_momentum, self.momentum), self.momentum)

    def _warmed(self, step: int, start: float, end: float) -> float:
        return start + (end - start) * step / self.warmup_steps if step < self.warmup_steps else end


def build_optimizer(network: Network, own: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Builds the optimiser for the unfrozen parameters of `own`, the network or one stage."""
    wanted = {tensor for tensor in own.parameters() if tensor.requires_grad}
    heads = {part for block in network.output_units() for part in block.modules()}
    layers = [module for module in network.modules() if list(module.parameters(recurse=False))]
    groups = defaultdict(list)
    for position, layer in enumerate(layers):
        depth = 0 if layer in heads else _BANDS - 1 - position * _BANDS // len(layers)
        for name, parameter in layer.named_parameters(recurse=False):
            weights = "kernels" if isinstance(layer, nn.Conv2d) else "norm weights"
            if parameter in wanted:
                kind = "biases" if name == "bias" else weights
                groups[kind, recipe.layer_decay**depth].append(parameter)

    # The loss grows with the batch, and SGD's decay must keep up. AdamW's is decoupled from it.
    growth = recipe.images_per_step / _NOMINAL_BATCH if recipe.optimizer == "sgd" else 1
    decays = {"kernels": recipe.weight_decay * growth}
    described = [
        {"params": members, "kind": kind, "share": share, "weight_decay": decays.get(kind, 0.0)}
        for (kind, share), members in (groups or {("biases", 1.0): []}).items()
    ]
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(described, foreach=True)
    return torch.optim.SGD(
        described, momentum=recipe.momentum, nesterov=recipe.momentum > 0, foreach=True
    )


def apply_schedule(optimizer: torch.optim.Optimizer, recipe: Recipe, step: int) -> None:
    """Sets each parameter group's learning rate and momentum for this step."""
    for group in optimizer.param_groups:
        group["lr"] = recipe.rate(step, group["kind"]) * group["share"]
        if "betas" in group:
            group["betas"] = recipe.momentum_at(step), group["betas"][1]
        else:
            group["momentum"] = recipe.momentum_at(step)
