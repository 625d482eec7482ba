"""Running a sweep's cases, each in a process of its own."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from detection.benchmark import journal
from detection.jobs.processes import InputsChangedError, Request, run_in_child
from detection.jobs.scoring import TRY_TILES
from detection.jobs.sweep.cases import Case
from detection.jobs.sweep.folder import (
    FAILURE,
    INDEX,
    TABLES,
    VERSION,
    Index,
    IndexedCase,
    write_leaderboard,
)
from detection.reporting.trackers import track_run
from detection.results import folder as run_folder
from detection.results.leaderboard import Leaderboard, LeaderboardEntry, Questions
from detection.results.run import Run
from detection.utils import manifest
from detection.utils.errors import InputError, listing, notify, printable, shell_command
from detection.utils.files import write_text
from detection.utils.locking import locked_folder
from detection.utils.progress import heartbeat

TIME_LIMIT = 4 * 3600.0  # P5 takes an hour and a half over COCO on two cores
_LOG = "log.txt"


@dataclass(frozen=True)
class SweepOptions:
    """What a sweep is asked, and how it runs its cases."""

    questions: Questions
    trackers: Sequence[str] = ()
    time_limit: float = TIME_LIMIT  # for each case, in seconds
    download: bool = False
    retry: bool = False  # run the cases that failed before
    has_report: bool = True


@contextmanager
def planned_sweep(
    name: str,
    plan: Callable[[], list[Case]],
    output: Path | None,
    argv: Sequence[str],
    options: SweepOptions,
) -> Iterator["Sweep"]:
    """Plans a sweep's cases, and locks its folder for the length of a block.

    Args:
        plan: Gives the cases, once it is known that the folder can take them.
        output: The sweep's folder, which may hold an earlier sweep. None makes a new one.
        argv: The command's words, from which the command that resumes it is made.
    """
    with ExitStack() as stack:
        if output:
            stack.enter_context(locked_folder(output))
        names = [INDEX, *TABLES, *[run_folder.REPORT] * options.has_report]
        run_folder.check_run_folder(output, names=names, replace=True, kind="sweep")
        cases = plan()
        if len(faults := {case.fault for case in cases}) == 1 and None not in faults:
            raise InputError(str(cases[0].fault))
        folder = output or stack.enter_context(run_folder.claimed_new_folder(f"sweep-{name}"))
        command = shell_command(["yolometer", *argv, *([] if output else ["--output", folder])])
        index = Index(VERSION, f"Sweep: {name}", command, options.questions, [])
        yield Sweep(folder, index, cases, options)


@dataclass
class Sweep:
    """A sweep in a folder that the caller has locked."""

    folder: Path
    index: Index  # without its cases
    cases: list[Case]
    options: SweepOptions
    stale: dict[str, str] = field(default_factory=dict)  # why, by the label of a case

    def run(
        self, on_start: Callable[[int, Case], None], on_end: Callable[[str], None]
    ) -> Leaderboard:
        """Runs the cases that are not done, and ranks all. `on_end` gets a word on each."""
        with self.running():
            for number, case in enumerate(self.cases, start=1):
                on_start(number, case)
                on_end(self.run_case(case))
        return self.finish()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Marks the folder as this sweep's, and says how to resume if the block is interrupted."""
        if self.cases or not (self.folder / INDEX).is_file():  # `tune` has yet to choose them
            self._list_cases()
        try:
            yield
        except KeyboardInterrupt as stop:
            stop.add_note(f"The cases so far are kept. To resume: {self.index.command}")
            raise

    def leaderboard(self) -> Leaderboard:
        """Ranks the present cases."""
        return Leaderboard(self._index().entries(self.folder), self.index.questions)

    def finish(self) -> Leaderboard:
        """Ranks the cases, passes on their notices, and writes the tables."""
        self._list_cases()
        leaderboard = self.leaderboard()
        self._pass_on_notices(leaderboard.entries)
        write_leaderboard(self.folder, leaderboard)
        return leaderboard

    def write_report(self, leaderboard: Leaderboard) -> Path:
        from detection.reporting.page import write_leaderboard_report  # Matplotlib is slow

        path = self.folder / run_folder.REPORT
        with manifest.writing(self.folder, path.name):
            write_leaderboard_report(path, leaderboard, self.index.title, self.index.command)
        return path

    def require_results(self, leaderboard: Leaderboard) -> None:
        """Raises InputError if no case has run, or if some could not because files changed."""
        if self.stale:
            raise InputError(
                f"Some cases were not run ({listing(list(self.stale), 3)}). "
                f"{next(iter(self.stale.values()))} Run the sweep again once nothing writes to "
                "them."
            )
        if not any(entry.run for entry in leaderboard.entries):
            raise InputError("No case ran. Fix the reasons above, and run it again with --retry.")

    def _pass_on_notices(self, entries: Sequence[LeaderboardEntry]) -> None:
        """Gives the cases' notices once each. One that holds for only some of them names those."""
        labels: dict[str, list[str]] = defaultdict(list)
        has_tiles = any(entry.run and entry.run.record.protocol.tiles for entry in entries)
        for case, entry in zip(self.cases, entries, strict=True):
            # The table tells which cases were timed in doubtful conditions.
            conditions = entry.run and entry.run.record.conditions
            known = [*case.notices, *(conditions.warnings() if conditions else ())]
            known += entry.run.record.progress_notices if entry.run else ()
            for notice in entry.run.notices if entry.run else ():
                if notice not in known and not (has_tiles and TRY_TILES in notice):
                    labels[notice].append(case.label)
        finished = sum(entry.run is not None for entry in entries)
        for notice, cases in labels.items():
            notify(notice if len(cases) == finished else f"{'; '.join(cases)}: {notice}")

    def _list_cases(self) -> None:
        self._index().write(self.folder)
        manifest.remove(self.folder, [*TABLES, run_folder.REPORT])  # they list the earlier cases

    def _index(self) -> Index:
        faults = [case.fault or self.stale.get(case.label) for case in self.cases]
        listed = [
            IndexedCase(case.label, case.varied, None if fault else f"cases/{case.name}", fault)
            for case, fault in zip(self.cases, faults, strict=True)
        ]
        return replace(self.index, cases=listed)

    def _folder(self, case: Case) -> Path:
        return self.folder / "cases" / case.name

    def finished(self, case: Case) -> Run | None:
        is_done = not case.fault and (self._folder(case) / run_folder.RECORD).is_file()
        return Run.open(self._folder(case)) if is_done else None

    def run_case(self, case: Case) -> str:
        """Runs a case unless it is done. Returns a few words on what became of it."""
        folder = self._folder(case)
        if case.fault:
            return "cannot start"
        if self.finished(case):
            return "done before"
        if (folder / FAILURE).is_file() and not self.options.retry:
            return "failed before (--retry tries it again)"
        (folder / FAILURE).unlink(missing_ok=True)
        try:
            with locked_folder(folder), heartbeat(printable(case.label)):
                self._start(case, folder)
        except InputsChangedError as error:  # no fault of the case's, so it is not kept as failed
            self.stale[case.label] = str(error)
            return "not run, because its files changed"
        except InputError as error:
            if not self.finished(case):  # or only its report is missing
                write_text(folder / FAILURE, printable(str(error)) + "\n")
                return "failed"
        track_run(self.options.trackers, Run.open(folder))
        return "done"

    def _start(self, case: Case, folder: Path) -> None:
        alike = (self.finished(x) for x in self.cases if x.accuracy_key == case.accuracy_key)
        cached_run = next((run for run in alike if run and run.record.scores), None)
        request = Request(
            config=case.config,
            overrides=case.overrides,
            output=str(folder),
            download=self.options.download,
            resume=all((folder / name).is_file() for name in (journal.NAME, run_folder.CONFIG)),
            cached_run=str(cached_run.folder) if cached_run else None,
            fingerprint=case.fingerprint,
        )
        write_text(folder / _LOG, "")
        with (folder / _LOG).open("ab") as log:
            run_in_child(request, self.options.time_limit, log)
