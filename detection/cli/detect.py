"""The detect command: annotated pictures and videos, and their detections as JSON."""

import argparse
from itertools import takewhile
from pathlib import Path

from detection.builder.idle import refuse_idle
from detection.builder.parts import model_info
from detection.builder.setup import require_weights, resolve_setup
from detection.cli.arguments import COMMAND_LINE, key_value_pairs
from detection.config.options import OPTIONS
from detection.data.media import find_media
from detection.errors import InputError, listing, printable
from detection.files import user_path
from detection.progress import print_above_bars
from detection.runner.detecting import annotate_files
from detection.runs.deployment import require_measured_weights


def run(args: argparse.Namespace) -> None:
    names = list(takewhile(lambda word: word.partition("=")[0] not in OPTIONS, args.words))
    if not names:
        raise InputError("Give detect an image, a video, a folder or a pattern. See detect --help.")
    sources = find_media(names)
    overrides = args.overrides | key_value_pairs(args.words[len(names) :])
    setup = resolve_setup(args.config, overrides, COMMAND_LINE, download=bool(args.download))
    require_weights(setup, overrides)
    require_measured_weights(args.config, overrides, model_info(setup))
    refuse_idle("detect", args.typed, setup)
    output = user_path(args.output) if args.output else None
    folder, failures = annotate_files(setup, overrides.keys(), sources, output, _show_file)
    print(f"Results are in {folder}")
    if failures:
        raise InputError(f"{len(failures)} of {len(sources)} files failed. {listing(failures, 1)}")


def _show_file(source: Path, found: str) -> None:
    print_above_bars(printable(f"{source}: {found or 'nothing'}"))
