"""The detect command: annotated pictures and videos, and their detections as JSON."""

import argparse
from itertools import takewhile
from pathlib import Path

from detection.cli.arguments import COMMAND_LINE, key_value_pairs
from detection.config.idle import refuse_idle
from detection.config.keys import OPTIONS
from detection.data.media import find_media
from detection.jobs.detect import annotate_files
from detection.models.naming import is_named_like_a_model, with_model
from detection.models.opening import open_model, require_weights
from detection.results.deployment import require_measured_weights, run_thresholds
from detection.results.folder import RECORD
from detection.results.run import Run
from detection.utils.errors import InputError, listing, notify, printable
from detection.utils.files import user_path
from detection.utils.progress import print_above_bars

_CONFIDENCE = "inference.class_conf_threshold"


def run(args: argparse.Namespace) -> None:
    names = list(takewhile(lambda word: word.partition("=")[0] not in OPTIONS, args.words))
    config, overrides = args.config, args.overrides | key_value_pairs(args.words[len(names) :])
    for name in list(filter(is_named_like_a_model, names)):
        config, overrides = with_model(name, config, overrides)
        names.remove(name)
        is_free = overrides.keys().isdisjoint({_CONFIDENCE, "inference.plot_threshold"})
        if is_free and (user_path(name) / RECORD).is_file():
            overrides = run_thresholds(Run.open(name).record) | overrides
            if _CONFIDENCE in overrides:
                notify(
                    f"Using the confidence threshold that the run chose, {overrides[_CONFIDENCE]}."
                )
    if not names:
        raise InputError("Give detect an image, a video, a folder or a pattern. See detect --help.")
    sources = find_media(names)
    model = open_model(config, overrides, COMMAND_LINE, download=bool(args.download))
    require_weights(model, overrides)
    require_measured_weights(config, overrides, model.info)
    refuse_idle(model.usage("detect", args.typed))
    output = user_path(args.output) if args.output else None
    folder, failures = annotate_files(model, overrides.keys(), sources, output, _show_file)
    print(f"Results are in {folder}")
    if failures:
        raise InputError(f"{len(failures)} of {len(sources)} files failed. {listing(failures, 1)}")


def _show_file(source: Path, found: str) -> None:
    print_above_bars(printable(f"{source}: {found or 'nothing'}"))
