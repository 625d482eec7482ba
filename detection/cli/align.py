"""The align command: do two ways to run one network agree?"""

import argparse
from pathlib import Path

from detection.benchmark.alignment import backward
from detection.cli.arguments import COMMAND_LINE, flag_value, model_and_overrides
from detection.config.idle import refuse_idle
from detection.config.values import positive, whole
from detection.data.factory import build_dataset
from detection.jobs.align import align_backward, align_forward, open_sides
from detection.models.model import Model
from detection.reporting.alignment import format_alignment, format_backward
from detection.structures import Image
from detection.utils.errors import GateError, printable

_IMAGES, _TRAINING_IMAGES, _STEPS = 4, 2, 3


def run(args: argparse.Namespace) -> None:
    config, overrides = model_and_overrides(args)
    overrides.setdefault("dataset.limit", _TRAINING_IMAGES if args.backward else _IMAGES)
    subject, reference = open_sides(
        config,
        overrides,
        args.against or "",
        COMMAND_LINE,
        download=bool(args.download),
        backward=bool(args.backward),
    )
    refuse_idle(*(side.usage("align", args.typed) for side in (subject, reference)))
    dataset = build_dataset(subject.settings, download=bool(args.download))
    images = [sample.read() for sample in dataset.samples if not sample.fault]
    source = "generated scenes" if dataset.format == "generated" else dataset.source
    print(f"Images     {len(images)} of {source}")
    passes = (_backward if args.backward else _forward)(subject, reference, images, args)
    print("\nThey agree." if passes else "\nThey do not agree.")
    if not passes:
        raise GateError


def _forward(
    subject: Model, reference: Model, images: list[Image], args: argparse.Namespace
) -> bool:
    tolerance = flag_value(args, "tolerance", positive)
    result, runtimes = align_forward(subject, reference, images, tolerance)
    sides = zip(("Subject", "Reference"), runtimes, (subject, reference), strict=True)
    for title, runtime, model in sides:
        fusion = "" if model.settings.model.fuse_batch_norm else ", unfused"
        print(f"{title:<10} {runtime}{fusion}")
        if _model_of(subject) != _model_of(reference):
            print(f"{'':<10} {printable(_model_of(model))}")
    print(f"Tolerance  {result.tolerance:g}, relative\n")
    print(format_alignment(result, all_layers=subject.settings.eval.verbose))
    return result.passes


def _model_of(model: Model) -> str:
    """Names a side's model, and how it is fed if the two sides could differ in that."""
    settings = model.settings
    parts = [settings.model.source or Path(settings.model.weights).name]
    how = model.info.preprocessing
    return ", ".join([*parts, f"{how.resize}, {how}" if how else settings.inference.resize])


def _backward(
    subject: Model, reference: Model, images: list[Image], args: argparse.Namespace
) -> bool:
    steps, tolerance = (
        flag_value(args, "steps", whole(1), _STEPS),
        flag_value(args, "tolerance", positive),
    )
    print(f"Reference  {backward.REFERENCE}; {steps} steps of SGD")
    passes, is_verbose = True, subject.settings.eval.verbose
    for side in align_backward(subject, reference, images, steps, tolerance):
        print(f"\n{side.setting}; tolerance {side.tolerance:g}, relative\n")
        print(format_backward(side.differences, side.tolerance, all_tensors=is_verbose))
        passes &= side.passes
    return passes
