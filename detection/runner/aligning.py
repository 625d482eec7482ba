"""Comparing two ways to run one network: forward, or through some optimiser steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from detection.alignment import backward, forward
from detection.alignment.difference import Difference
from detection.builder.network import build_network
from detection.builder.parts import build_resizer, using_threads
from detection.builder.setup import Setup
from detection.errors import InputError
from detection.runner.loading import load_detector
from detection.runtimes.network_selection import torch_device
from detection.runtimes.protocol import RuntimeInfo
from detection.structures import Image


@dataclass(frozen=True)
class BackwardAlignment:
    """How far one torch setting's outputs, gradients and steps are from FP64."""

    setting: backward.TorchSetting
    tolerance: float
    differences: Mapping[str, Mapping[str, Difference]]

    @property
    def passes(self) -> bool:
        groups = self.differences.values()
        return all(
            difference.relative <= self.tolerance
            for group in groups
            for difference in group.values()
        )


def align_forward(
    subject: Setup, reference: Setup, images: Sequence[Image], tolerance: float | None
) -> tuple[forward.Alignment, list[RuntimeInfo]]:
    """Compares outputs, detections and layers. Also returns what really ran on each side.

    The default tolerance is what the coarser precision explains.
    """
    sides = [load_detector(setup) for setup in (subject, reference)]
    explained = max(forward.TOLERANCES[side.runtime.info.precision] for side in sides)
    with sides[0].running():
        result = forward.align(sides[0], sides[1], images, tolerance or explained)
    return result, [side.runtime.info for side in sides]


def align_backward(
    subject: Setup, reference: Setup, images: Sequence[Image], steps: int, tolerance: float | None
) -> Iterator[BackwardAlignment]:
    """Compares each side in turn with the reference's weights in FP64."""
    settings = [_torch_setting(setup) for setup in (subject, reference)]
    with using_threads(subject):
        networks = [build_network(setup, recomputing=False) for setup in (subject, reference)]
        resizer = replace(build_resizer(reference.config, networks[1]), mode="stretch")
        batch = torch.from_numpy(np.stack([resizer(image)[0] for image in images]))
        inputs = [batch.permute(0, 3, 1, 2) / 255]
        exact = backward.take_steps(networks[1], inputs, backward.REFERENCE, steps)
        for network, setting in zip(networks, settings, strict=True):
            taken = backward.take_steps(network, inputs, setting, steps)
            allowed = tolerance or backward.TOLERANCES[setting.precision]
            yield BackwardAlignment(setting, allowed, backward.compare(taken, exact))


def _torch_setting(setup: Setup) -> backward.TorchSetting:
    settings = setup.settings
    runtime, precision = settings["system.runtime"], settings["model.precision"]
    precision = "single" if precision == "auto" else precision
    if runtime not in ("auto", "eager", "compile") or precision not in backward.TOLERANCES:
        raise InputError("--backward compares torch settings: eager or compile, in floating point.")
    device = str(torch_device(settings["system.device"]))
    return backward.TorchSetting(
        device, precision, runtime == "compile", settings["model.recomputation_ckpts"]
    )
