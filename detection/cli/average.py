"""The average command: one checkpoint from several of the same network."""

import argparse

from detection.cli.arguments import COMMAND_LINE, flag_value
from detection.config.values import fraction
from detection.models.opening import open_model
from detection.models.yolov4.model import as_yolov4
from detection.training.averaging import average_checkpoints, shares_of
from detection.utils.errors import InputError, printable
from detection.utils.files import user_path


def run(args: argparse.Namespace) -> None:
    target = user_path(args.output or "")
    if len(args.words) < 2:
        raise InputError("Give average two checkpoints or more, the oldest first.")
    if target.suffix.lower() != ".safetensors":
        raise InputError("Give --output a file name that ends in .safetensors.")
    if target.exists() and not args.force:
        raise InputError(f"{target} exists. Choose another --output, or add --force.")
    factors = shares_of(len(args.words), flag_value(args, "decay", fraction, 1.0))
    models = [
        as_yolov4(open_model(args.config, args.overrides | {"model.weights": word}, COMMAND_LINE))
        for word in args.words
    ]
    average_checkpoints(models, factors, target)
    for word, factor in zip(args.words, factors, strict=True):
        print(f"{factor:.4f}  {printable(word)}")
    print(f"Wrote {target}. Load it with --weights; it needs no config.")
