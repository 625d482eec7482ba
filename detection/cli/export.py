"""The export command: a model as safetensors or ONNX, checked before it is kept."""

import argparse
from pathlib import Path

from detection.builder.setup import input_size, resolve_setup
from detection.cli.arguments import COMMAND_LINE, DETECTION_FLAGS, key_value_pairs
from detection.errors import InputError, notify
from detection.runner.exporting import OnnxOptions, export_model

_NMS_KEYS = [flag.key for flag in DETECTION_FLAGS if flag.name != "--resize"]


def run(args: argparse.Namespace) -> None:
    target = _checked_target(args)
    overrides = args.overrides | key_value_pairs(args.words)
    setup = resolve_setup(args.config, overrides, COMMAND_LINE, download=bool(args.download))
    if args.outputs != "nms" and any(key in overrides for key in _NMS_KEYS):
        notify("The thresholds are not in this file: they need --outputs nms.")
    is_pt = setup.checkpoint and setup.checkpoint.format == "scaled-yolov4"
    if is_pt and not args.config and "model.image_size" not in overrides:
        notify(
            f"The checkpoint does not say its input size, so {input_size(setup.config)} is used. "
            "Give --image-size the one that it was trained at."
        )
    onnx = OnnxOptions(args.outputs or "decoded", bool(args.dynamic_batch), bool(args.dynamic_size))
    lines = export_model(setup, target, onnx)
    print(f"Wrote {target} ({target.stat().st_size / 1e6:,.1f} MB)", *lines, sep="\n")


def _checked_target(args: argparse.Namespace) -> Path:
    target = Path(args.output or "").expanduser()
    if target.suffix.lower() not in (".onnx", ".safetensors"):
        raise InputError("Give --output a file name that ends in .onnx or .safetensors.")
    if target.exists() and not args.force:
        raise InputError(f"{target} exists. Choose another --output, or add --force.")
    if target.suffix.lower() != ".onnx" and (
        args.outputs or args.dynamic_batch or args.dynamic_size
    ):
        raise InputError("--outputs, --dynamic-batch and --dynamic-size only apply to .onnx.")
    return target
