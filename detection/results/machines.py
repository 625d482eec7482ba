"""The same cases on several machines, side by side."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from detection.results.comparability import accuracy_obstacle
from detection.results.leaderboard import Leaderboard, LeaderboardEntry, Questions
from detection.results.run import Run

_SAME_AP = 0.005  # integer arithmetic depends on the processor


@dataclass
class Row:
    """One case, and its run on each machine that has it."""

    label: str
    runs: dict[str, Run] = field(default_factory=dict)

    @property
    def ap(self) -> float | None:
        return next(iter(self.runs.values())).record.ap

    def takes(self, machine: str, label: str, run: Run) -> bool:
        """Tells that a run is of this case. A name alone may stand for other weights or data."""
        first = next(iter(self.runs.values()))
        if label != self.label or machine in self.runs or _subject(first) != _subject(run):
            return False
        if first.record.ap is None or run.record.ap is None:
            return first.record.ap == run.record.ap
        is_same_data = accuracy_obstacle(first.record, run.record) is None
        return is_same_data and abs(first.record.ap - run.record.ap) <= _SAME_AP


@dataclass(frozen=True)
class Machines:
    """A leaderboard for each machine, by its name, and the cases of all."""

    leaderboards: dict[str, Leaderboard]
    rows: list[Row]

    @classmethod
    def of(
        cls, sweeps: Sequence[tuple[str, Sequence[LeaderboardEntry], Questions]]
    ) -> "Machines | None":
        """Takes each sweep's name, cases and limits. Returns None if they share one machine."""
        groups = defaultdict(list)
        for name, entries, questions in sweeps:
            runs = [entry.run for entry in entries if entry.run and entry.run.record.runtime]
            if runs:
                groups[Counter(map(_machine, runs)).most_common()[0][0]].append(
                    (name, entries, questions)
                )
        if len(groups) < 2:
            return None
        leaderboards, rows = {}, list[Row]()
        for hardware, members in groups.items():
            machine = f"{', '.join(name for name, _, _ in members)} ({hardware})"
            labelled: list[LeaderboardEntry] = []
            for name, entries, _ in members:
                for entry in entries:
                    is_taken = any(entry.label == other.label for other in labelled)
                    labelled.append(replace(entry, label=f"{name}: " * is_taken + entry.label))
            leaderboards[machine] = Leaderboard(labelled, members[0][2])
            for label, run in ((x.label, x.run) for x in labelled if x.run):
                if not (row := next((x for x in rows if x.takes(machine, label, run)), None)):
                    rows.append(row := Row(label))
                row.runs[machine] = run
        return cls(leaderboards, rows)


def _machine(run: Run) -> str:
    environment, runtime = run.record.environment, run.record.runtime
    gpu = runtime.details.get("gpu") if runtime else None
    cores = f"{environment.get('usable_cores')} cores"
    return ", ".join(filter(None, [environment.get("cpu"), cores, gpu]))


def _subject(run: Run) -> tuple[object, ...]:
    model, protocol = run.record.model, run.record.protocol
    return model and model.weights_sha256, protocol.image_size, protocol.resize
