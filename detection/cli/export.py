"""The export command: a model as safetensors, ONNX or Darknet files, checked before it is kept."""

import argparse

from detection.cli.arguments import COMMAND_LINE, model_and_overrides
from detection.export.job import run_export
from detection.export.onnx_file import OnnxOptions
from detection.utils.files import user_path


def run(args: argparse.Namespace) -> None:
    outputs = args.outputs or OnnxOptions.outputs
    lines = run_export(
        *model_and_overrides(args),
        COMMAND_LINE,
        user_path(args.output or ""),
        typed=args.typed,
        onnx=OnnxOptions(outputs, bool(args.dynamic_batch), bool(args.dynamic_size)),
        force=bool(args.force),
        download=bool(args.download),
    )
    print(*lines, sep="\n")
