"""The tune command: from models and a goal to the file that is shipped."""

import argparse
import sys
import time
from pathlib import Path

from detection.cli.arguments import COMMAND_LINE, flag_value, key_value_pairs
from detection.cli.sweep import short_names, split_at_keys
from detection.config.merging import checked
from detection.config.reading import find_config
from detection.config.values import positive, share
from detection.jobs.sweep.file import read_model
from detection.jobs.tune.job import MINUTES, TuneRequest, questions_for, run_tune
from detection.models.naming import CONFIG
from detection.reporting.leaderboard import format_leaderboard
from detection.reporting.tuning import format_cases
from detection.results.leaderboard import Leaderboard
from detection.utils.errors import InputError, printable
from detection.utils.files import user_path


def run(args: argparse.Namespace) -> None:
    models, pairs = split_at_keys(args.words)
    flags = checked(args.overrides | key_value_pairs(pairs), COMMAND_LINE)
    config = args.config and str(find_config(args.config))
    if not models:  # as for the main command, flags may name it
        models = [flags.pop("model.source", "") or flags.pop("model.weights", "") or config]
        config = None if models == [config] else config
    if not models[0]:
        raise InputError("Give tune a model, such as best.pt, and --data. See tune --help.")
    flags |= {CONFIG: config} if config else {}
    speeds = (flag_value(args, name, positive) for name in ("fps", "under_ms"))
    accuracies = (flag_value(args, name, share) for name in ("min_ap", "keep_ap"))
    request = TuneRequest(
        models=[read_model(word, short_names()) for word in models],
        flags=flags,
        typed=args.typed,
        questions=questions_for(flags, *speeds, *accuracies),
        argv=args.argv,
        minutes=flag_value(args, "minutes", positive, MINUTES),
        output=user_path(args.output) if args.output else None,
        download=bool(args.download),
    )
    start = time.monotonic()

    def show(line: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - start), 60)
        print(f"[{minutes}:{seconds:02}] {printable(line)}", file=sys.stderr, flush=True)

    print(f"\n{run_tune(request, show, _show_cases)}")


def _show_cases(leaderboard: Leaderboard, folder: Path) -> None:
    has_goal = leaderboard.questions.maximises
    table = (
        format_cases(leaderboard)
        if has_goal
        else format_leaderboard(leaderboard, with_commands=False)
    )
    print(f"{table}\n\nResults are in {folder}", flush=True)
