"""Running a sweep's cases, each in a process of its own."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from detection import manifest
from detection.benchmark import journal
from detection.decisions.leaderboard import Entry, Leaderboard
from detection.errors import InputError, notify, printable
from detection.files import write_text
from detection.locking import locked_folder
from detection.progress import heartbeat
from detection.reporting.trackers import track_run
from detection.runner.children import InputsChangedError, Request, run_in_child
from detection.runs import folder as run_folder
from detection.runs.run import Run
from detection.sweeps.cases import Case
from detection.sweeps.sweep_folder import FAILURE, INDEX, TABLES, Index, IndexedCase

TIME_LIMIT = 4 * 3600.0  # P5 takes an hour and a half over COCO on two cores
_LOG = "log.txt"


def check_sweep_folder(folder: Path | None, *, report: bool) -> None:
    """Refuses a folder in which a sweep would replace anything but an earlier sweep's files."""
    names = [INDEX, *TABLES, *[run_folder.REPORT] * report]
    run_folder.check_run_folder(folder, names=names, replace=True, kind="sweep")


@dataclass
class Sweep:
    """A sweep in a folder that the caller has locked."""

    folder: Path
    index: Index  # without its cases
    cases: Sequence[Case]
    time_limit: float = TIME_LIMIT
    download: bool = False
    retry: bool = False
    trackers: Sequence[str] = ()
    stale: dict[str, str] = field(default_factory=dict)  # why, by the label of a case

    def run(
        self, on_start: Callable[[int, Case], None], on_end: Callable[[str], None]
    ) -> Leaderboard:
        """Runs the cases that are not done, and ranks all. `on_end` gets a word on each."""
        self._write_index()
        manifest.remove(self.folder, [*TABLES, run_folder.REPORT])  # they list the earlier cases
        for number, case in enumerate(self.cases, start=1):
            on_start(number, case)
            on_end(self._run_case(case))
        leaderboard = Leaderboard(self._write_index().entries(self.folder), self.index.questions)
        self._pass_on_notices(leaderboard.entries)
        return leaderboard

    def _pass_on_notices(self, entries: Sequence[Entry]) -> None:
        """Gives the cases' notices once each. One that holds for only some of them names those."""
        labels: dict[str, list[str]] = defaultdict(list)
        for case, entry in zip(self.cases, entries, strict=True):
            # The table tells which cases were timed in doubtful conditions.
            conditions = entry.run and entry.run.record.conditions
            known = [*case.notices, *(conditions.warnings() if conditions else ())]
            for notice in entry.run.notices if entry.run else ():
                if notice not in known and not notice.startswith(("Resumed", "Compiling")):
                    labels[notice].append(case.label)
        finished = sum(entry.run is not None for entry in entries)
        for notice, cases in labels.items():
            notify(notice if len(cases) == finished else f"{'; '.join(cases)}: {notice}")

    def _write_index(self) -> Index:
        faults = [case.fault or self.stale.get(case.label) for case in self.cases]
        listed = [
            IndexedCase(case.label, case.varied, None if fault else f"cases/{case.name}", fault)
            for case, fault in zip(self.cases, faults, strict=True)
        ]
        index = replace(self.index, cases=listed)
        index.write(self.folder)
        return index

    def _folder(self, case: Case) -> Path:
        return self.folder / "cases" / case.name

    def _finished(self, case: Case) -> Run | None:
        is_done = not case.fault and (self._folder(case) / run_folder.RECORD).is_file()
        return Run.open(self._folder(case)) if is_done else None

    def _run_case(self, case: Case) -> str:
        folder = self._folder(case)
        if case.fault:
            return "cannot start"
        if self._finished(case):
            return "done before"
        if (folder / FAILURE).is_file() and not self.retry:
            return "failed before (--retry tries it again)"
        (folder / FAILURE).unlink(missing_ok=True)
        try:
            with locked_folder(folder), heartbeat(printable(case.label)):
                self._start(case, folder)
        except InputsChangedError as error:  # no fault of the case's, so it is not kept as failed
            self.stale[case.label] = str(error)
            return "not run, because its files changed"
        except InputError as error:
            if not self._finished(case):  # or only its report is missing
                write_text(folder / FAILURE, printable(str(error)) + "\n")
                return "failed"
        track_run(self.trackers, Run.open(folder))
        return "done"

    def _start(self, case: Case, folder: Path) -> None:
        alike = (self._finished(x) for x in self.cases if x.accuracy_key == case.accuracy_key)
        cached_run = next((run for run in alike if run and run.record.accuracy), None)
        request = Request(
            config=case.config,
            overrides=case.overrides,
            output=str(folder),
            download=self.download,
            resume=all((folder / name).is_file() for name in (journal.NAME, run_folder.CONFIG)),
            cached_run=str(cached_run.folder) if cached_run else None,
            fingerprint=case.fingerprint,
        )
        write_text(folder / _LOG, "")
        with (folder / _LOG).open("ab") as log:
            run_in_child(request, self.time_limit, log)
