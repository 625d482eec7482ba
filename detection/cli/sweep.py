"""The sweep command: a matrix of runs, each in a process of its own, and what they add up to."""

import argparse
import re
import sys
from contextlib import ExitStack
from pathlib import Path

from detection import manifest
from detection.cli import gating, parsers
from detection.cli.arguments import COMMAND_LINE, flag_value, key_value_pairs
from detection.cli.report import questions_of
from detection.config.merging import Settings, checked
from detection.config.options import OPTIONS
from detection.config.reading import find_config
from detection.config.values import positive
from detection.decisions.leaderboard import Leaderboard, Questions
from detection.errors import InputError, listing, printable, shell_command
from detection.files import user_path
from detection.locking import locked_folder
from detection.reporting.leaderboard import format_leaderboard
from detection.reporting.trackers import chosen_trackers
from detection.runs import folder as run_folder
from detection.sweeps import sweep_folder
from detection.sweeps.cases import LABEL, Case, plan_cases
from detection.sweeps.models import CONFIG, MODEL
from detection.sweeps.running import TIME_LIMIT, Sweep, check_sweep_folder
from detection.sweeps.sweep_file import SweepFile, read_model, read_sweep, with_models

_FILE_SUFFIXES = (".onnx", ".pt", ".pth", ".safetensors", ".weights", ".cfg", ".yaml", ".yml")


def run(args: argparse.Namespace) -> None:
    file, flags = _file_and_flags(args)
    questions, trackers = questions_of(args, Questions()), chosen_trackers(vars(args))
    time_limit, download = flag_value(args, "time_limit", positive, TIME_LIMIT), bool(args.download)
    output = user_path(args.output) if args.output else None

    with ExitStack() as stack:
        if output:
            stack.enter_context(locked_folder(output))
        html = flags.get("report.html", True)
        check_sweep_folder(output, report=html)
        cases = plan_cases(file, flags, args.typed, download)
        if len(faults := {case.fault for case in cases}) == 1 and None not in faults:
            raise InputError(str(cases[0].fault))
        name = file.path.stem
        folder = output or stack.enter_context(run_folder.claimed_new_folder(f"sweep-{name}"))
        command = shell_command(
            ["yolometer", *args.argv, *([] if output else ["--output", str(folder)])]
        )
        index = sweep_folder.Index(sweep_folder.VERSION, f"Sweep: {name}", command, questions, [])
        sweep = Sweep(folder, index, cases, time_limit, download, bool(args.retry), trackers)
        _conclude(sweep, _run_showing_progress(sweep), html=html)


def _file_and_flags(args: argparse.Namespace) -> tuple[SweepFile, Settings]:
    files, pairs = _split_at_keys(args.words)
    models, more_pairs = _split_at_keys(args.models or [])
    if not (models if args.models else files):
        raise InputError(
            "Give sweep some models after --models, or a file of cases, such as runtimes.yaml. "
            "See sweep --help."
        )
    if models and files and Path(files[0]).suffix not in ("", ".yaml", ".yml", ".json"):
        raise InputError(f"{files[0]} is no sweep file. List all models right after --models.")
    file = read_sweep(files[0], _short_names()) if files else SweepFile(Path("models"), {}, [{}])
    given = key_value_pairs(more_pairs) | key_value_pairs(files[1:] + pairs)
    flags = checked(args.overrides | given, COMMAND_LINE)
    flags |= {CONFIG: str(find_config(args.config))} if args.config else {}
    if not models:
        return file, flags
    return with_models(file, [read_model(word, _short_names()) for word in models], flags)


def _split_at_keys(words: list[str]) -> tuple[list[str], list[str]]:
    """Splits files from the `KEY VALUE` pairs after them. A misspelt key counts as a key."""
    sections = {key.partition(".")[0] for key in OPTIONS}
    for index, word in enumerate(words):
        key = re.fullmatch(r"(\w+)\.[\w.-]+", word.partition("=")[0])
        is_file = Path(word).suffix.lower() in _FILE_SUFFIXES or Path(word).exists()
        if key and key[1] in sections and (key[0] in OPTIONS or not is_file):
            return words[:index], words[index:]
    return words, []


def _short_names() -> dict[str, str]:
    """In a sweep's file, a flag's name may stand for its config key."""
    actions = parsers.sweep_parser()._option_string_actions
    names = {flag[2:]: action.dest for flag, action in actions.items() if action.nargs != 0}
    more = {"batch": "model.micro_batch_size", "label": LABEL}
    return {name: key for name, key in names.items() if key in OPTIONS and name != MODEL} | more


def _run_showing_progress(sweep: Sweep) -> Leaderboard:
    def show_start(number: int, case: Case) -> None:
        title = f"[{number}/{len(sweep.cases)}] {printable(case.label)}: "
        print(title, end="", file=sys.stderr, flush=True)

    try:
        return sweep.run(show_start, lambda outcome: print(outcome, file=sys.stderr))
    except KeyboardInterrupt as stop:
        stop.add_note(f"The cases so far are kept. To resume: {sweep.index.command}")
        raise


def _conclude(sweep: Sweep, leaderboard: Leaderboard, *, html: bool) -> None:
    sweep_folder.write_leaderboard(sweep.folder, leaderboard)
    print(f"{format_leaderboard(leaderboard)}\n\nResults are in {sweep.folder}", flush=True)
    if html:
        from detection.reporting.page import write_leaderboard_report  # Matplotlib is slow

        path = sweep.folder / run_folder.REPORT
        with manifest.writing(sweep.folder, path.name):
            write_leaderboard_report(path, leaderboard, sweep.index.title, sweep.index.command)
        print(f"The report is {path}")
    if sweep.stale:
        raise InputError(
            f"Some cases were not run ({listing(list(sweep.stale), 3)}). "
            f"{next(iter(sweep.stale.values()))} Run the sweep again once nothing writes to them."
        )
    if not any(entry.run for entry in leaderboard.entries):
        raise InputError("No case ran. Fix the reasons above, and run it again with --retry.")
    gating.enforce_limits(leaderboard)
