"""The train command: from a model and a dataset to checkpoints, their scores and a report."""

import argparse
from pathlib import Path

from detection.cli import gating
from detection.cli.arguments import COMMAND_LINE, model_and_overrides, output_and_resume
from detection.cli.presenting import show_artifacts, show_model, show_run
from detection.config.idle import refuse_idle
from detection.reporting.terminal import format_facts
from detection.reporting.trackers import chosen_trackers
from detection.results.gates import Gates
from detection.results.run import Run
from detection.training.job import Callbacks, train
from detection.training.plan import TrainingPlan, describe_plan
from detection.training.saving import BEST
from detection.training.start import open_start
from detection.utils.distributed import muted_unless_leading
from detection.utils.errors import shell_command


def run(args: argparse.Namespace) -> None:
    with muted_unless_leading():
        _run(args)


def _run(args: argparse.Namespace) -> None:
    trackers, download = chosen_trackers(vars(args)), bool(args.download)
    output, resumed = output_and_resume(args)
    config, overrides = model_and_overrides(args)
    start = open_start(config, overrides, resumed, download, COMMAND_LINE)
    refuse_idle(start.usage("train", args.typed))
    if show_model(start.info, start.settings, args):
        return

    def show_result(finished: Run) -> None:
        print()
        show_run(finished, start.settings.eval.verbose)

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
        show_artifacts(start.settings, finished)
        print(f"To use the model: {shell_command(['--weights', finished.stored_folder / BEST])}")
        gating.enforce(Gates(), finished, None)


def _show_plan(plan: TrainingPlan, folder: Path) -> None:
    print(format_facts(describe_plan(plan) | {"Folder": str(folder)}), end="\n\n", flush=True)


def _show_starting_ap(ap: float) -> None:
    print(f"The starting weights score AP {ap:.4f}.")
