"""The export command: a model as safetensors, ONNX or Darknet files, checked before it is kept."""

import argparse
from pathlib import Path

from detection.cli.arguments import COMMAND_LINE, model_and_overrides, names_a_model
from detection.config.keywords import Typed
from detection.export.job import run_export
from detection.export.onnx_file import OnnxOptions
from detection.results.folder import CHOICE, CONFIG, RECORD
from detection.results.run import Run
from detection.utils.files import user_path


def run(args: argparse.Namespace) -> None:
    target, is_first_argument = user_path(args.output or ""), names_a_model(args.words)
    if is_first_argument and (chosen := user_path(args.words[0]) / CHOICE).is_dir():
        args.words[0] = str(chosen)
    config, overrides = model_and_overrides(args)
    path = Path(config or "")
    is_run = is_first_argument and path.name == CONFIG and (path.parent / RECORD).is_file()
    outputs, typed = args.outputs, args.typed
    if is_first_argument and not outputs and target.suffix.lower() == ".onnx":
        outputs, typed = "nms", typed | {"outputs": Typed("--outputs", "nms")}
    dynamic = bool(args.dynamic_batch), bool(args.dynamic_size)
    exported = run_export(
        config,
        overrides,
        COMMAND_LINE,
        target,
        typed=typed,
        onnx=OnnxOptions(outputs, *dynamic, args.input or OnnxOptions.input),
        run=Run.open(path.parent) if is_run else None,
        force=bool(args.force),
        download=bool(args.download),
    )
    print(*exported.lines, sep="\n")
    if exported.script:
        where = "" if exported.has_tiles else " without yolometer, in ONNX Runtime or OpenVINO"
        print(f"\nTo run it{where}:\n\n{exported.script}", end="")
