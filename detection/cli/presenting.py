"""What several commands print."""

import argparse

from detection.config.merging import settings_as_yaml
from detection.config.settings import Settings
from detection.jobs.artifacts import Artifacts
from detection.models.model import ModelInfo
from detection.reporting.deploying import format_next_steps
from detection.reporting.terminal import format_layers, format_record
from detection.results.run import Run
from detection.utils.errors import InputError


def show_model(model: ModelInfo, settings: Settings, args: argparse.Namespace) -> bool:
    """Prints the config or the layers, and returns whether the flags asked for either."""
    if not (args.show_config or args.print_summary):
        return False
    size = settings.model.input_size
    layers = model.summarize(size) if model.summarize else []  # which checks the config
    if args.print_summary and not layers:
        count = f"{model.parameters:,} parameters" if model.parameters else "parameters"
        raise InputError(
            f"{model.name} has {count}, but its layers' shapes are only known when it runs. "
            "--profile-dir lists them with their times."
        )
    if args.show_config:
        print(settings_as_yaml(settings.as_dict()), end="")
    if args.print_summary:
        print(format_layers(layers, size, model.parameters))
    return True


def show_run(run: Run, per_class: bool) -> None:
    """Prints a run's figures, and where it is stored."""
    print(format_record(run.record, per_class=per_class))
    if steps := format_next_steps(run):
        print(f"\n{steps}")
    print(f"\nResults are in {run.folder}", flush=True)


def show_artifacts(settings: Settings, run: Run, profile_dir: str | None = None) -> None:
    """Prints where the report, the pictures and the profile are."""
    paths = Artifacts.of(settings, run.stored_folder, profile_dir)
    places = {
        "The report is": paths.report,
        "Annotated images are in": paths.plots,
        "The profile is in": paths.profile,
    }
    for words, path in places.items():
        if path:
            print(words, path)
