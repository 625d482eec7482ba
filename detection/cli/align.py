"""The align command: do two ways to run one network agree?"""

import argparse
from pathlib import Path

from detection.alignment import backward
from detection.builder.dataset import dataset_from_settings
from detection.builder.idle import refuse_idle
from detection.builder.setup import Setup
from detection.cli.arguments import COMMAND_LINE, flag_value, key_value_pairs
from detection.config.values import positive, whole
from detection.errors import GateError, printable
from detection.reporting.alignment import format_alignment, format_backward
from detection.runner.aligning import align_backward, align_forward
from detection.runner.alignment_sides import resolve_sides
from detection.structures import Image

_IMAGES, _TRAINING_IMAGES, _STEPS = 4, 2, 3


def run(args: argparse.Namespace) -> None:
    overrides = args.overrides | key_value_pairs(args.words)
    overrides.setdefault("dataset.limit", _TRAINING_IMAGES if args.backward else _IMAGES)
    subject, reference = resolve_sides(
        args.config,
        overrides,
        args.against or "",
        COMMAND_LINE,
        download=bool(args.download),
        backward=bool(args.backward),
    )
    refuse_idle("align", args.typed, subject, reference)
    dataset = dataset_from_settings(subject.settings, download=bool(args.download))
    images = [sample.read() for sample in dataset.samples if not sample.fault]
    source = "generated scenes" if dataset.format == "generated" else dataset.source
    print(f"Images     {len(images)} of {source}")
    passes = (_backward if args.backward else _forward)(subject, reference, images, args)
    print("\nThey agree." if passes else "\nThey do not agree.")
    if not passes:
        raise GateError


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
        print(f"\n{side.setting}; tolerance {side.tolerance:g}, relative\n")
        print(format_backward(side.differences, side.tolerance, all_tensors=is_verbose))
        passes &= side.passes
    return passes
