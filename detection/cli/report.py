"""The report command: one HTML file for any runs and sweeps."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detection.cli import gating
from detection.cli.arguments import flag_value
from detection.config.idle import Usage, refuse_idle
from detection.config.settings import Settings
from detection.config.values import positive, share
from detection.jobs.sweep.folder import Index, entries_in, is_sweep, short_name
from detection.reporting.leaderboard import format_leaderboard
from detection.reporting.machines import format_machines
from detection.reporting.trackers import chosen_trackers, track_run
from detection.results import folder as run_folder
from detection.results.leaderboard import Leaderboard, Questions
from detection.results.machines import Machines
from detection.utils import manifest
from detection.utils.errors import InputError, shell_command
from detection.utils.files import user_path


def run(args: argparse.Namespace) -> None:
    if not args.words:
        raise InputError("Give report the folders of runs or sweeps. See report --help.")
    trackers = chosen_trackers(vars(args))
    folders = [user_path(word) for word in dict.fromkeys(args.words)]
    entries = entries_in(folders)
    is_alone = len(folders) == 1
    index = Index.read(folders[0]) if is_alone and is_sweep(folders[0]) else None
    lone_run = entries[0].run if is_alone and not index else None
    questions = questions_of(args, index.questions if index else Questions())
    if lone_run:
        refuse_idle(Usage("report", args.typed, Settings.of()))

    machines = _machines(args, folders)

    from detection.reporting import page  # Matplotlib is slow to import

    with _target(args, lone_run.folder if lone_run else folders[0] if index else None) as path:
        if lone_run:
            page.write_run_report(path, lone_run)
        elif machines:
            print(format_machines(machines), end="\n\n")
            page.write_machines_report(path, machines, shell_command(["yolometer", *args.argv]))
        else:
            leaderboard = Leaderboard(entries, questions)
            print(format_leaderboard(leaderboard), end="\n\n")
            title = index.title if index else f"{len(entries)} runs"
            command = index.command if index else shell_command(["yolometer", *args.argv])
            page.write_leaderboard_report(path, leaderboard, title, command)
    print(f"The report is {path}")
    for entry in entries:
        if entry.run:
            track_run(trackers, entry.run)
    if not lone_run:
        gating.enforce_limits(*machines.leaderboards.values() if machines else [leaderboard])


def _machines(args: argparse.Namespace, folders: list[Path]) -> Machines | None:
    """Sets sweeps from different machines side by side. Each keeps its limits, unless given."""
    if len(folders) < 2 or not all(map(is_sweep, folders)):
        return None
    indices = {folder: Index.read(folder) for folder in folders}
    return Machines.of([
        (short_name(folder, folders), index.entries(folder), questions_of(args, index.questions))
        for folder, index in indices.items()
    ])  # fmt: skip


def questions_of(args: argparse.Namespace, defaults: Questions) -> Questions:
    """Reads the limits of the recommendation. If any is given, they replace all of `defaults`."""
    limits = {
        "under_ms": flag_value(args, "under_ms", positive),
        "keep": flag_value(args, "keep_ap", share),
        "min_ap": flag_value(args, "min_ap", share),
    }
    given = {name: value for name, value in limits.items() if value is not None}
    return Questions(**given, given=tuple(given)) if given else defaults


@contextmanager
def _target(args: argparse.Namespace, own_folder: Path | None) -> Iterator[Path]:
    """Yields the file to write. The report of a run or a sweep is recorded in its manifest."""
    path = user_path(args.output or own_folder or run_folder.new_run_folder("report"))
    if not (args.output and path.suffix.lower() in (".html", ".htm")):
        path /= run_folder.REPORT
    if args.output and path.exists() and not args.force:
        raise InputError(f"{path} exists. Choose another --output, or add --force.")
    if not (own_folder and path.resolve() == own_folder.resolve() / run_folder.REPORT):
        yield path
    elif args.force:
        yield path
        manifest.record(own_folder, [path.name])
    else:
        manifest.require_replaceable(own_folder, [path.name], "name another file with --output")
        with manifest.writing(own_folder, path.name):
            yield path
