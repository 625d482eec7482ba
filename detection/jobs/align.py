"""Comparing two ways to run one network: forward, or through some optimiser steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detection.benchmark.alignment import backward, forward
from detection.benchmark.alignment.difference import Difference
from detection.config.keys import OPTIONS, PREPROCESS_KEYS
from detection.config.settings import Settings
from detection.config.values import name_pairs, pairs_as_map
from detection.detector import Detector
from detection.models.deployed import model_file
from detection.models.model import Form, Model
from detection.models.opening import open_model
from detection.models.weights.first_bytes import is_onnx, is_openvino, is_tflite
from detection.models.weights.torch_file import is_ultralytics
from detection.models.yolov4.model import as_yolov4
from detection.runtimes.protocol import RuntimeInfo
from detection.runtimes.torch_network import torch_device
from detection.structures import Image
from detection.utils.errors import InputError, suggestion
from detection.utils.files import user_path
from detection.utils.threads import using_threads

_SHORT_KEYS = {
    "runtime": "system.runtime", "precision": "model.precision", "device": "system.device",
    "fused": "model.fuse_batch_norm", "weights": "model.weights", "provider": "system.provider",
    "recomputation": "model.recomputation_ckpts", "config": "config", "model": "model.source",
    "family": "model.family", "head": "model.head",
}  # fmt: skip
_PLAIN = {
    "system.runtime": "eager", "model.precision": "single", "system.device": "cpu",
    "system.provider": "auto", "system.hint": "latency", "system.instruction_set": "auto",
    "model.recomputation_ckpts": [],
}  # fmt: skip
_PLAIN_ONNX = {"system.runtime": "onnxruntime", "model.precision": "auto", "model.source": ""}


def open_sides(
    config: str | None,
    overrides: dict[str, Any],
    changes: str,
    origin: str,
    *,
    download: bool,
    backward: bool,
) -> tuple[Model, Model]:
    """Returns the model under test, and the reference: its plainest form, with `changes` applied.

    Args:
        changes: What --against takes.
        origin: Where the overrides came from, for messages.
        backward: Gradients will be compared, so batch norms are not folded.
    """
    subject = open_model(config, overrides, origin, download=download)
    against = _against(changes, subject)
    other_config = against.pop("config", config)
    if "model.source" in against:
        against.setdefault("model.weights", "")
    named = subject.settings.changed(against).model
    weights = model_file(user_path(named.weights)) if named.weights else Path()
    if weights.is_file() and is_onnx(weights):
        plain = _PLAIN | _PLAIN_ONNX | {"model.head": "auto"}
    elif weights.is_file() and is_ultralytics(weights):
        plain = _PLAIN | _PLAIN_ONNX | {"model.family": "auto"}
    elif weights.is_file() and (is_tflite(weights) or is_openvino(weights)):
        plain = _PLAIN | _PLAIN_ONNX | {"system.runtime": "auto", "model.head": "auto"}
    elif named.source:
        plain = _PLAIN | {"model.family": "auto"}
    else:
        plain = _PLAIN | dict.fromkeys(("model.family", *PREPROCESS_KEYS), "auto")
    other = overrides | plain | against
    reference = open_model(other_config, other, "--against", download=download)
    if not backward:
        return subject, reference
    if others := [x.info.name for x in (subject, reference) if Form.NETWORK not in x.forms]:
        raise InputError(
            f"--backward only applies to a YOLOv4 network, which yolometer can train, and "
            f"{others[0]} brings its own. Leave out --backward."
        )
    unfused = overrides | {"model.fuse_batch_norm": False}
    return open_sides(config, unfused, changes, origin, download=download, backward=False)


def _against(text: str, subject: Model) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    words = [word if "=" in word else f"runtime={word}" for word in text.split(",") if word]
    for key, value in pairs_as_map(name_pairs(words)).items():
        if key not in _SHORT_KEYS and key not in OPTIONS:
            hint = suggestion(key, [*_SHORT_KEYS, *OPTIONS]) or f" Use {', '.join(_SHORT_KEYS)}."
            raise InputError(f"--against has no setting {key}.{hint}")
        is_switch = key == "recomputation" and value.lower() in ("true", "false")
        listed = subject.settings.model.recomputation_ckpts if value.lower() == "true" else []
        settings[_SHORT_KEYS.get(key, key)] = listed if is_switch else value
    return settings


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
    subject: Model, reference: Model, images: Sequence[Image], tolerance: float | None
) -> tuple[forward.Alignment, list[RuntimeInfo]]:
    """Compares outputs, detections and layers. Also returns what really ran on each side.

    The default tolerance is what the coarser precision explains.
    """
    sides = [Detector(model) for model in (subject, reference)]
    explained = max(forward.TOLERANCES[side.runtime.info.precision] for side in sides)
    with sides[0].running():
        result = forward.align(sides[0], sides[1], images, tolerance or explained)
    return result, [side.runtime.info for side in sides]


def align_backward(
    subject: Model, reference: Model, images: Sequence[Image], steps: int, tolerance: float | None
) -> Iterator[BackwardAlignment]:
    """Compares each side in turn with the reference's weights in FP64."""
    settings = [_torch_setting(model.settings) for model in (subject, reference)]
    with using_threads(subject.settings.thread_count()):
        networks = [model.network() for model in (subject, reference)]
        resizer = replace(as_yolov4(reference).preprocessor, mode="stretch")
        batch = torch.from_numpy(np.stack([resizer(image)[0] for image in images]))
        inputs = [batch.permute(0, 3, 1, 2) / 255]
        exact = backward.take_steps(networks[1], inputs, backward.REFERENCE, steps)
        for network, setting in zip(networks, settings, strict=True):
            taken = backward.take_steps(network, inputs, setting, steps)
            allowed = tolerance or backward.TOLERANCES[setting.precision]
            yield BackwardAlignment(setting, allowed, backward.compare(taken, exact))


def _torch_setting(settings: Settings) -> backward.TorchSetting:
    runtime, precision = settings.system.runtime, settings.model.precision
    precision = "single" if precision == "auto" else precision
    if runtime not in ("auto", "eager", "compile") or precision not in backward.TOLERANCES:
        raise InputError("--backward compares torch settings: eager or compile, in floating point.")
    device = str(torch_device(settings.system.device))
    return backward.TorchSetting(
        device, precision, runtime == "compile", settings.model.recomputation_ckpts
    )
