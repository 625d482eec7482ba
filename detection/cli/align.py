"""The align command: where do two ways to run one network part ways?"""

import argparse
from pathlib import Path
from typing import Any

from detection.alignment import backward
from detection.builder.dataset import dataset_from_settings
from detection.builder.setup import Setup, resolve_setup
from detection.checkpoints.first_bytes import is_onnx
from detection.cli.arguments import COMMAND_LINE, flag_value, key_value_pairs
from detection.config.options import OPTIONS, PREPROCESS_KEYS
from detection.config.values import name_pairs, pairs_as_map, positive, whole
from detection.errors import GateError, InputError, printable, suggestion
from detection.reporting.alignment import format_alignment, format_backward
from detection.runner.aligning import align_backward, align_forward
from detection.structures import Image

_IMAGES, _TRAINING_IMAGES, _STEPS = 4, 2, 3
_SHORT_KEYS = {
    "runtime": "system.runtime", "precision": "model.precision", "device": "system.device",
    "fused": "model.fuse_batch_norm", "weights": "model.weights", "provider": "system.provider",
    "recomputation": "model.recomputation_ckpts", "config": "config", "model": "model.source",
    "family": "model.family",
}  # fmt: skip
_PLAIN = {
    "system.runtime": "eager", "model.precision": "single", "system.device": "cpu",
    "system.provider": "auto", "system.hint": "latency", "system.instruction_set": "auto",
    "model.recomputation_ckpts": [],
}  # fmt: skip
_PLAIN_ONNX = {"system.runtime": "onnxruntime", "model.precision": "auto", "model.source": ""}


def run(args: argparse.Namespace) -> None:
    overrides = args.overrides | key_value_pairs(args.words)
    overrides.setdefault("dataset.limit", _TRAINING_IMAGES if args.backward else _IMAGES)
    subject, reference = _sides(args, overrides)
    if args.backward:
        if packaged := subject.packaged or reference.packaged:
            raise InputError(
                f"--backward only applies to a YOLOv4 network, which yolometer can train, and "
                f"{packaged.info.name} brings its own. Leave out --backward."
            )
        subject, reference = _sides(args, overrides | {"model.fuse_batch_norm": False})
    dataset = dataset_from_settings(subject.settings, download=bool(args.download))
    images = [sample.read() for sample in dataset.samples if not sample.fault]
    source = "generated scenes" if dataset.format == "generated" else dataset.source
    print(f"Images     {len(images)} of {source}")
    passes = (_backward if args.backward else _forward)(subject, reference, images, args)
    print("\nThey agree." if passes else "\nThey do not agree.")
    if not passes:
        raise GateError


def _sides(args: argparse.Namespace, overrides: dict[str, Any]) -> tuple[Setup, Setup]:
    download = bool(args.download)
    subject = resolve_setup(args.config, overrides, COMMAND_LINE, download=download)
    against = _against(args.against or "", subject)
    config = against.pop("config", args.config)
    if "model.source" in against:
        against.setdefault("model.weights", "")
    weights = Path((subject.settings | against)["model.weights"]).expanduser()
    if weights.is_file() and is_onnx(weights):
        plain = _PLAIN | _PLAIN_ONNX
    elif (subject.settings | against)["model.source"]:
        plain = _PLAIN | {"model.family": "auto"}
    else:
        plain = _PLAIN | dict.fromkeys(("model.family", *PREPROCESS_KEYS), "auto")
    other = overrides | plain | against
    return subject, resolve_setup(config, other, "--against", download=download)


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
        if _model_of(subject) != _model_of(reference):
            print(f"{'':<10} {printable(_model_of(setup))}")
    print(f"Tolerance  {result.tolerance:g}, relative\n")
    print(format_alignment(result, all_layers=subject.settings["eval.verbose"]))
    return result.passes


def _model_of(setup: Setup) -> str:
    """Names a side's model, and how it is fed if the two sides could differ in that."""
    settings = setup.settings
    parts = [settings["model.source"] or Path(settings["model.weights"]).name]
    how = setup.packaged.info.preprocessing if setup.packaged else None
    return ", ".join([*parts, f"{how.resize}, {how}" if how else settings["inference.resize"]])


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
