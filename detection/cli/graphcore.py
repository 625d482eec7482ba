"""The flags of Graphcore's YOLOv4-P5 application that are not also ours. --help hides them."""

import argparse
from collections.abc import Mapping
from typing import Any

from detection.config.graphcore import translate_keys
from detection.config.keys import OPTIONS

# Each stands for a key of its config files, and is translated or ignored as that key is.
_KEYS = {
    "--auto-loss-scaling": "training.auto_loss_scaling",
    "--checkpoint-interval": "training.checkpoint_interval",
    "--dataset-name": "dataset.name",
    "--device-iterations": "ipuopts.device_iterations",
    "--epochs": "training.epochs",
    "--exec-cache": "training.exec_cache_path",
    "--gradient-accumulation": "ipuopts.gradient_accumulation",
    "--initial-lr": "training.initial_lr",
    "--input-channels": "model.input_channels",
    "--logging-interval": "training.logging_interval",
    "--max-bbox-per-scale": "dataset.max_bbox_per_scale",
    "--mode": "model.mode",
    "--momentum-lr": "training.momentum",
    "--num-ipus": "system.num_ipus",
    "--sharded": "model.sharded",
    "--test-file": "dataset.test.file",
    "--train-file": "dataset.train.file",
    "--weight-avg-decay": "training.weight_avg_decay",
}
_SWITCHES = ("--auto-loss-scaling", "--sharded")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds those that the parser does not have yet."""
    for flag in _KEYS.keys() - parser._option_string_actions.keys():
        action = "store_true" if flag in _SWITCHES else "store"
        parser.add_argument(flag, dest=flag, action=action, default=None, help=argparse.SUPPRESS)


def settings_of(parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Translates the flags that were given into our config keys."""
    flags = {key: flag for flag, key in _KEYS.items() if parsed.get(flag) is not None}
    given = {key: parsed[flag] for key, flag in flags.items()}
    return translate_keys(given, set(OPTIONS), "On the command line", flags)
