"""The train command: from a model and a dataset to checkpoints, their scores and a report."""

import argparse
from pathlib import Path

from detection.builder.idle import refuse_idle
from detection.builder.training_setup import resolve_start
from detection.cli import gating
from detection.cli.arguments import COMMAND_LINE, key_value_pairs, output_and_resume
from detection.cli.presenting import show_artifacts, show_model, show_run
from detection.decisions.gates import Gates
from detection.distributed import muted_unless_leading
from detection.errors import shell_command
from detection.reporting.terminal import format_facts
from detection.reporting.trackers import chosen_trackers
from detection.runner.training import Callbacks, train
from detection.runner.training_plan import Plan, describe_plan
from detection.runs.run import Run
from detection.training.saving import BEST


def run(args: argparse.Namespace) -> None:
    with muted_unless_leading():
        _run(args)


def _run(args: argparse.Namespace) -> None:
    trackers, download = chosen_trackers(vars(args)), bool(args.download)
    output, resumed = output_and_resume(args)
    overrides = args.overrides | key_value_pairs(args.words)
    start = resolve_start(args.config, overrides, resumed, download, COMMAND_LINE)
    refuse_idle("train", args.typed, start)
    if show_model(start, args):
        return

    def show_result(finished: Run) -> None:
        print()
        show_run(finished, start.settings["eval.verbose"])

    finished = train(
        start,
        output,
        args.notices,
        Callbacks(_show_plan, _show_starting_ap, show_result),
        resume=bool(resumed),
        force=bool(args.force),
        download=download,
        trackers=trackers,
    )
    if finished:
        show_artifacts(start, finished)
        print(f"To use the model: {shell_command(['--weights', finished.stored_folder / BEST])}")
        gating.enforce(Gates(), finished, None)


def _show_plan(plan: Plan, folder: Path) -> None:
    print(format_facts(describe_plan(plan) | {"Folder": str(folder)}), end="\n\n", flush=True)


def _show_starting_ap(ap: float) -> None:
    print(f"The starting weights score AP {ap:.4f}.")
