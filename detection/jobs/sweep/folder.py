"""The folder that a sweep leaves. See docs/formats.md."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from detection.reporting.leaderboard import format_leaderboard, leaderboard_table
from detection.results.folder import SWEEP, kind_of
from detection.results.leaderboard import Leaderboard, LeaderboardEntry, Questions
from detection.results.run import Run
from detection.utils import manifest
from detection.utils.files import read_text, read_versioned, write_json, write_text

VERSION = 1
INDEX, FAILURE = SWEEP, "failure.txt"
TABLES = ("sweep.csv", "sweep.md")


@dataclass(frozen=True)
class IndexedCase:
    label: str
    settings: dict[str, str]
    folder: str | None  # within the sweep's
    fault: str | None  # why it has no folder


@dataclass(frozen=True)
class Index:
    """It lists the cases. What became of each is in its own folder."""

    schema: int
    title: str
    command: str
    questions: Questions
    cases: list[IndexedCase]

    def write(self, folder: Path) -> None:
        with manifest.writing(folder, INDEX):
            write_json(folder / INDEX, self)

    @classmethod
    def read(cls, folder: Path) -> "Index":
        return read_versioned(folder / INDEX, cls, VERSION, "Run the sweep again: no case is lost.")

    def entries(self, folder: Path) -> list[LeaderboardEntry]:
        return [_entry(folder, case) for case in self.cases]


def is_sweep(folder: Path) -> bool:
    """A run's folder may hold a sweep.json of the user's."""
    return (folder / INDEX).is_file() and kind_of(folder) not in ("run", "training")


def entries_in(folders: Sequence[Path]) -> list[LeaderboardEntry]:
    """Opens runs and sweeps. A run is named by its label, or else by its folder."""
    runs = {x: None if is_sweep(x) else Run.open(x) for x in folders}
    names = {x: (run and run.label) or x.absolute().name for x, run in runs.items()}
    entries, uses = [], Counter(names.values())
    for folder, run in runs.items():
        name = names[folder]
        if uses[name] > 1:
            place = short_name(folder, folders)
            name = f"{name} ({place})" if run and run.label else place
        if run:
            entries.append(LeaderboardEntry(name, run))
            continue
        cases, prefix = Index.read(folder).entries(folder), f"{name}: " if len(folders) > 1 else ""
        entries += [replace(entry, label=prefix + entry.label) for entry in cases]
    return entries


def short_name(folder: Path, folders: Sequence[Path]) -> str:
    """Returns as few of a path's last parts as tell it from the others."""
    parts, others = folder.parts, [other.parts for other in folders if other != folder]
    ends = (parts[-count:] for count in range(1, len(parts)))
    return str(Path(*next((x for x in ends if all(y[-len(x) :] != x for y in others)), parts)))


def _entry(sweep: Path, case: IndexedCase) -> LeaderboardEntry:
    if case.folder is None:
        return LeaderboardEntry(case.label, None, case.fault, case.settings)
    folder = sweep / case.folder
    if (folder / "result.json").is_file():
        return LeaderboardEntry(case.label, Run.open(folder), None, case.settings)
    has_failed = (folder / FAILURE).is_file()
    reason = read_text(folder / FAILURE).strip() if has_failed else "The sweep stopped before it."
    return LeaderboardEntry(case.label, None, reason, case.settings)


def write_leaderboard(folder: Path, leaderboard: Leaderboard) -> None:
    with manifest.writing(folder, *TABLES):
        leaderboard_table(leaderboard).write_csv(folder / TABLES[0])
        write_text(folder / TABLES[1], format_leaderboard(leaderboard, markdown=True) + "\n")
