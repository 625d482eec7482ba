"""The align command: where do two ways to run one network part ways?"""

import argparse
from typing import Any

from detection.alignment import backward
from detection.builder.dataset import dataset_from_settings
from detection.builder.setup import Setup, resolve_setup
from detection.cli.arguments import COMMAND_LINE, flag_value, key_value_pairs
from detection.config.options import OPTIONS
from detection.config.values import name_pairs, pairs_as_map, positive, whole
from detection.errors import GateError, InputError, suggestion
from detection.reporting.alignment import format_alignment, format_backward
from detection.runner.aligning import align_backward, align_forward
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
    dataset = dataset_from_settings(subject.settings, download=bool(args.download))
    images = [sample.read() for sample in dataset.samples if not sample.fault]
    source = "generated scenes" if dataset.format == "generated" else dataset.source
    print(f"Images     {len(images)} of {source}")
    passes = (_backward if args.backward else _forward)(subject, reference, images, args)
    print("\nThey agree." if passes else "\nThey do not agree.")
    if not passes:
        raise GateError


def _against(text: str, subject: Setup) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    words = [word if "=" in word else f"runtime={word}" for word in text.split(",") if word]
    for key, value in pairs_as_map(name_pairs(words)).items():
        if key not in _SHORT_KEYS and key not in OPTIONS:
            hint = suggestion(key, [*_SHORT_KEYS, *OPTIONS]) or f" Use {', '.join(_SHORT_KEYS)}."
            raise InputError(f"--against has no setting {key}.{hint}")
        is_switch = key == "recomputation" and value.lower() in ("true", "false")
        listed = subject.settings["model.recomputation_ckpts"] if value.lower() == "true" else []
        settings[_SHORT_KEYS.get(key, key)] = listed if is_switch else value
    return settings


def _forward(
    subject: Setup, reference: Setup, images: list[Image], args: argparse.Namespace
) -> bool:
    tolerance = flag_value(args, "tolerance", positive)
    result, runtimes = align_forward(subject, reference, images, tolerance)
    sides = zip(("Subject", "Reference"), runtimes, (subject, reference), strict=True)
    for title, runtime, setup in sides:
        fusion = "" if setup.settings["model.fuse_batch_norm"] else ", unfused"
        print(f"{title:<10} {runtime}{fusion}")
    print(f"Tolerance  {result.tolerance:g}, relative\n")
    print(format_alignment(result, all_layers=subject.settings["eval.verbose"]))
    return result.passes


def _backward(
    subject: Setup, reference: Setup, images: list[Image], args: argparse.Namespace
) -> bool:
    steps, tolerance = (
        flag_value(args, "steps", whole(1), _STEPS),
        flag_value(args, "tolerance", positive),
    )
    print(f"Reference  {backward.REFERENCE}; {steps} steps of SGD")
    passes, is_verbose = True, subject.settings["eval.verbose"]
    for side in align_backward(subject, reference, images, steps, tolerance):
        print(f"\n{str(side.setting).capitalize()}; tolerance {side.tolerance:g}, relative\n")
        print(format_backward(side.differences, side.tolerance, all_tensors=is_verbose))
        passes &= side.passes
    return passes
