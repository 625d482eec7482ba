"""The align command: where do two ways to run one network part ways?"""

import argparse
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from detection.alignment import backward, forward
from detection.builder.dataset import build_dataset
from detection.builder.network import build_network
from detection.builder.parts import build_parts, build_resizer, use_threads
from detection.builder.setup import Setup, resolve_setup
from detection.cli.arguments import COMMAND_LINE, key_value_pairs
from detection.config.options import OPTIONS
from detection.config.values import name_pairs, pairs_as_map, positive, whole
from detection.detector import Detector
from detection.errors import GateError, InputError, suggestion
from detection.reporting.alignment import format_alignment, format_backward
from detection.reporting.terminal import format_runtime
from detection.runtimes.selection import torch_device
from detection.structures import Image

_IMAGES, _TRAINING_IMAGES, _STEPS = 4, 2, 3
_SHORT_KEYS = {
    "runtime": "system.runtime", "precision": "model.precision", "device": "system.device",
    "fused": "model.fuse_batch_norm", "weights": "model.weights", "provider": "system.provider",
    "recomputation": "model.recomputation_ckpts",
}  # fmt: skip
_PLAIN = {
    "system.runtime": "eager", "model.precision": "single", "system.device": "cpu",
    "system.provider": "auto", "system.hint": "latency", "system.instruction_set": "auto",
    "model.recomputation_ckpts": [],
}  # fmt: skip


def run(args: argparse.Namespace) -> None:
    overrides = args.overrides | key_value_pairs(args.words)
    overrides.setdefault("dataset.limit", _TRAINING_IMAGES if args.backward else _IMAGES)
    if args.backward:
        overrides["model.fuse_batch_norm"] = False
    subject = resolve_setup(args.config, overrides, COMMAND_LINE, download=bool(args.download))
    other = overrides | _PLAIN | _against(args.against or "", subject)
    reference = resolve_setup(args.config, other, "--against")
    dataset = build_dataset(subject.config, download=bool(args.download))
    images = [sample.read() for sample in dataset.samples if not sample.fault]
    source = "generated scenes" if dataset.format == "generated" else dataset.source
    print(f"Images     {len(images)} of {source}")
    passes = (_backward if args.backward else _forward)(subject, reference, images, args)
    print("\nThey agree." if passes else "\nThey do not agree.")
    if not passes:
        raise GateError


def _checked(flag: str, value: Any, parse: Any) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{flag} must be {error}, not {value}.") from None


def _against(text: str, subject: Setup) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    words = [word if "=" in word else f"runtime={word}" for word in text.split(",") if word]
    for key, value in pairs_as_map(name_pairs(words)).items():
        if key not in _SHORT_KEYS and key not in OPTIONS:
            hint = suggestion(key, [*_SHORT_KEYS, *OPTIONS]) or f" Use {', '.join(_SHORT_KEYS)}."
            raise InputError(f"--against has no setting {key}.{hint}")
        is_switch = key == "recomputation" and value.lower() in ("true", "false")
        listed = list(subject.config.model.recomputation_ckpts) * (value.lower() == "true")
        settings[_SHORT_KEYS.get(key, key)] = listed if is_switch else value
    return settings


def _tolerance(
    args: argparse.Namespace, defaults: dict[str, float], precisions: list[str]
) -> float:
    if args.tolerance:
        return _checked("--tolerance", args.tolerance, positive)
    return max(defaults[precision] for precision in precisions)


def _forward(
    subject: Setup, reference: Setup, images: list[Image], args: argparse.Namespace
) -> bool:
    sides = [Detector(build_parts(setup)) for setup in (subject, reference)]
    tolerance = _tolerance(
        args, forward.TOLERANCES, [each.runtime.info.precision for each in sides]
    )
    result = forward.align(sides[0], sides[1], images, tolerance)
    for title, side, setup in zip(
        ("Subject", "Reference"), sides, (subject, reference), strict=True
    ):
        fusion = "" if setup.config.model.fuse_batch_norm else ", unfused"
        print(f"{title:<10} {format_runtime(side.runtime.info)}{fusion}")
    print(f"Tolerance  {tolerance:g}, relative\n")
    print(format_alignment(result, all_layers=subject.config.eval.verbose))
    return result.passes


def _torch_setting(setup: Setup) -> backward.TorchSetting:
    system, model = setup.config.system, setup.config.model
    precision = "single" if model.precision == "auto" else model.precision
    if system.runtime not in ("auto", "eager", "compile") or precision not in backward.TOLERANCES:
        raise InputError("--backward compares torch settings: eager or compile, and not int8.")
    device = str(torch_device(system.device))
    return backward.TorchSetting(
        device, precision, system.runtime == "compile", model.recomputation_ckpts
    )


def _backward(
    subject: Setup, reference: Setup, images: list[Image], args: argparse.Namespace
) -> bool:
    steps = _checked("--steps", args.steps or _STEPS, whole(1))
    settings = [_torch_setting(setup) for setup in (subject, reference)]
    use_threads(subject.config)
    ours, theirs = (build_network(setup, recomputing=False) for setup in (subject, reference))
    resizer = replace(build_resizer(reference.config, theirs), mode="stretch")
    inputs = [
        torch.from_numpy(np.stack([resizer(each)[0] for each in images])).permute(0, 3, 1, 2) / 255
    ]
    print(f"Reference  {backward.REFERENCE}; {steps} steps of SGD")
    exact = backward.take_steps(theirs, inputs, backward.REFERENCE, steps)

    passes = True
    for network, setting in zip((ours, theirs), settings, strict=True):
        tolerance = _tolerance(args, backward.TOLERANCES, [setting.precision])
        result = backward.compare(backward.take_steps(network, inputs, setting, steps), exact)
        print(f"\n{str(setting).capitalize()}; tolerance {tolerance:g}, relative\n")
        print(format_backward(result, tolerance, all_tensors=subject.config.eval.verbose))
        passes &= all(
            each.relative <= tolerance for own in result.values() for each in own.values()
        )
    return passes
