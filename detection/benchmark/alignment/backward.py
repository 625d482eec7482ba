"""Comparing gradients and optimiser steps with those in double precision on the CPU."""

import copy
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detection.benchmark.alignment.difference import Difference
from detection.config.options import precision_name
from detection.models.yolov4.recomputation import recompute_in_backward
from detection.runtimes.torch_network import DTYPES, on_device

TOLERANCES = {"single": 2e-2, "mixed": 0.3, "half": 0.3, "bfloat16": 0.7}
_RATE, _MOMENTUM = 1e-2, 0.9
_LOSS_SCALE = 1024  # keeps FP16 gradients from vanishing
_FLOOR = 1e-2  # of the median gradient: some are zero in exact arithmetic, and only noise is left
_LEAST_CHANGE = 1e-4  # of a weight: a smaller change is mostly lost to the weight's own rounding


@dataclass(frozen=True)
class TorchSetting:
    device: str = "cpu"
    precision: str = "single"  # or "double". The lower ones are autocast, as training has them
    compiled: bool = False
    recomputation: Sequence[str] = ()

    def __str__(self) -> str:
        extras = {"compiled": self.compiled, "recomputation": self.recomputation}
        precision = "FP64" if self.precision == "double" else precision_name(self.precision)
        return ", ".join(
            [precision, self.device, *(name for name, is_on in extras.items() if is_on)]
        )


@dataclass(frozen=True)
class Trajectory:
    outputs: dict[str, Tensor]  # of the first step
    gradients: dict[str, Tensor]  # of the first step
    changes: dict[str, Tensor]  # of the weights and running statistics, over all steps
    start: dict[str, Tensor]


REFERENCE = TorchSetting(precision="double")


def take_steps(
    source: nn.Module, inputs: Sequence[Tensor], setting: TorchSetting, steps: int
) -> Trajectory:
    """SGD on a copy in training mode. The loss is cross-entropy against seeded targets."""
    device = torch.device(setting.device)
    dtype = torch.float64 if setting.precision == "double" else torch.float32
    is_autocast = setting.precision not in ("single", "double")
    module = copy.deepcopy(source).to(device, dtype).train().requires_grad_()
    recompute_in_backward(module, setting.recomputation)
    start = {
        name: tensor.clone()
        for name, tensor in module.state_dict().items()
        if tensor.is_floating_point()
    }
    forward = torch.compile(module) if setting.compiled else module
    optimiser = torch.optim.SGD(module.parameters(), _RATE / _LOSS_SCALE, _MOMENTUM)

    outputs, gradients = {}, {}
    for step in range(steps):
        with on_device(device, len(inputs[0])):
            with torch.autocast(device.type, DTYPES.get(setting.precision), enabled=is_autocast):
                result = forward(*(tensor.to(device, dtype) for tensor in inputs))
            maps = [raw.to(dtype) for raw in ([result] if isinstance(result, Tensor) else result)]
            optimiser.zero_grad()
            (_LOSS_SCALE * _loss(maps)).backward()
        if step == 0:
            outputs = {f"output {index}": raw.detach() for index, raw in enumerate(maps)}
            named = module.named_parameters()
            gradients = {
                name: parameter.grad / _LOSS_SCALE
                for name, parameter in named
                if parameter.grad is not None
            }
        optimiser.step()
    state = module.state_dict()
    return Trajectory(
        outputs, gradients, {name: state[name] - start[name] for name in start}, start
    )


def _loss(maps: list[Tensor]) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    targets = [torch.rand(raw.shape, generator=generator).to(raw) for raw in maps]
    return torch.stack(list(map(F.binary_cross_entropy_with_logits, maps, targets))).sum()


def _size(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt())


def compare(actual: Trajectory, reference: Trajectory) -> dict[str, dict[str, Difference]]:
    """For outputs, gradients and changes, the difference of each tensor."""
    result = {}
    for kind in ("outputs", "gradients", "changes"):
        tensors, expected = getattr(actual, kind), getattr(reference, kind)
        floors = dict.fromkeys(expected, _FLOOR * statistics.median(map(_size, expected.values())))
        if kind == "changes":
            floors = {n: max(floors[n], _LEAST_CHANGE * _size(reference.start[n])) for n in floors}
        result[kind] = {
            name: Difference.between(tensors[name], expected[name], floors[name])
            for name in expected
        }
    return result
