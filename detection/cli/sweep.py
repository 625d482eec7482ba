"""The sweep command: a matrix of runs, each in a process of its own, and what they add up to."""

import argparse
import re
import sys
from functools import partial
from pathlib import Path

from detection.cli import gating, parsers
from detection.cli.arguments import COMMAND_LINE, flag_value, key_value_pairs
from detection.cli.report import questions_of
from detection.config.keys import OPTIONS
from detection.config.merging import ConfigValues, checked
from detection.config.reading import find_config
from detection.config.values import positive
from detection.jobs.sweep.cases import LABEL, Case, plan_cases
from detection.jobs.sweep.file import (
    CORRUPTION,
    SweepFile,
    read_model,
    read_sweep,
    with_corruptions,
    with_models,
)
from detection.jobs.sweep.job import TIME_LIMIT, SweepOptions, planned_sweep
from detection.jobs.sweep.models import MODEL
from detection.models.naming import CONFIG
from detection.reporting.leaderboard import format_leaderboard
from detection.reporting.trackers import chosen_trackers
from detection.results.leaderboard import Questions
from detection.utils.errors import InputError, printable
from detection.utils.files import user_path

_FILE_SUFFIXES = (".onnx", ".pt", ".pth", ".safetensors", ".weights", ".cfg", ".yaml", ".yml")


def run(args: argparse.Namespace) -> None:
    file, flags = _file_and_flags(args)
    options = SweepOptions(
        questions=questions_of(args, Questions()),
        trackers=chosen_trackers(vars(args)),
        time_limit=flag_value(args, "time_limit", positive, TIME_LIMIT),
        download=bool(args.download),
        retry=bool(args.retry),
        has_report=flags.get("report.html", True),
    )
    output = user_path(args.output) if args.output else None
    plan = partial(plan_cases, file, flags, args.typed, options.download)
    with planned_sweep(file.path.stem, plan, output, args.argv, options) as sweep:
        leaderboard = sweep.run(partial(_show_start, len(sweep.cases)), _show_end)
        print(f"{format_leaderboard(leaderboard)}\n\nResults are in {sweep.folder}", flush=True)
        if options.has_report:
            print(f"The report is {sweep.write_report(leaderboard)}")
        sweep.require_results(leaderboard)
    gating.enforce_limits(leaderboard)


def _file_and_flags(args: argparse.Namespace) -> tuple[SweepFile, ConfigValues]:
    files, pairs = split_at_keys(args.words)
    models, more_pairs = split_at_keys(args.models or [])
    if not (models if args.models else files):
        raise InputError(
            "Give sweep some models after --models, or a file of cases, such as runtimes.yaml. "
            "See sweep --help."
        )
    if models and files and Path(files[0]).suffix not in ("", ".yaml", ".yml", ".json"):
        raise InputError(f"{files[0]} is no sweep file. List all models right after --models.")
    file = read_sweep(files[0], short_names()) if files else SweepFile(Path("models"), {}, [{}])
    given = key_value_pairs(more_pairs) | key_value_pairs(files[1:] + pairs)
    flags = checked(args.overrides | given, COMMAND_LINE)
    flags |= {CONFIG: str(find_config(args.config))} if args.config else {}
    if models:
        file, flags = with_models(file, [read_model(word, short_names()) for word in models], flags)
    return with_corruptions(file, args.corrupt, flags) if args.corrupt else (file, flags)


def split_at_keys(words: list[str]) -> tuple[list[str], list[str]]:
    """Splits files from the `KEY VALUE` pairs after them. A misspelt key counts as a key."""
    sections = {key.partition(".")[0] for key in OPTIONS}
    for index, word in enumerate(words):
        key = re.fullmatch(r"(\w+)\.[\w.-]+", word.partition("=")[0])
        is_file = Path(word).suffix.lower() in _FILE_SUFFIXES or Path(word).exists()
        if key and key[1] in sections and (key[0] in OPTIONS or not is_file):
            return words[:index], words[index:]
    return words, []


def short_names() -> dict[str, str]:
    """In a sweep's file, a flag's name may stand for its config key."""
    actions = parsers.sweep_parser()._option_string_actions
    names = {flag[2:]: action.dest for flag, action in actions.items() if action.nargs != 0}
    more = {"batch": "model.micro_batch_size", "label": LABEL, "corrupt": CORRUPTION}
    return {name: key for name, key in names.items() if key in OPTIONS and name != MODEL} | more


def _show_start(cases: int, number: int, case: Case) -> None:
    print(f"[{number}/{cases}] {printable(case.label)}: ", end="", file=sys.stderr, flush=True)


def _show_end(outcome: str) -> None:
    print(outcome, file=sys.stderr)
