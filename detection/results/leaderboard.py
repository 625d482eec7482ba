"""Several runs side by side, and their Pareto frontier."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from detection.results.comparability import accuracy_obstacle, latency_obstacle
from detection.results.record import Record
from detection.results.run import Run


@dataclass(frozen=True, eq=False)
class LeaderboardEntry:
    """A row of a leaderboard: a run, or why there is none."""

    label: str
    run: Run | None
    failure: str | None = None  # why there is no run
    settings: dict[str, str] = field(default_factory=dict)  # those that a sweep varies


@dataclass(frozen=True)
class Questions:
    """The limits under which a case is recommended."""

    under_ms: float = 50.0
    keep: float = 0.99  # of the best AP
    min_ap: float | None = None
    given: tuple[str, ...] = ()  # fields that the user set, perhaps to their defaults
    maximises: str | None = None  # "speed", "ap" or "recall"; None weighs speed against AP

    @property
    def limits(self) -> set[str]:
        """The names of the fields that the user set. Only those rule a case out."""
        names = "under_ms", "keep", "min_ap"
        return {x for x in names if x in self.given or getattr(self, x) != getattr(Questions, x)}


@dataclass(frozen=True, eq=False)
class Point:
    entry: LeaderboardEntry
    ap: float | None
    ms: float  # the median per image
    p90_ms: float

    @property
    def run(self) -> Run:
        assert self.entry.run is not None
        return self.entry.run

    @property
    def recall(self) -> float:
        """That at its operating point, or 0 without one."""
        accuracy = self.run.record.scores
        return accuracy.operating_point.recall if accuracy and accuracy.operating_point else 0.0

    def __str__(self) -> str:
        ap = "" if self.ap is None else f"{self.run.record.data.ap_name} {self.ap:.4f}, "
        return f"{self.entry.label} ({ap}{self.ms:.2f} ms per image, p90 {self.p90_ms:.2f} ms)"


class Leaderboard:
    """Ranks runs by speed and accuracy: the largest group with the same data and machine."""

    def __init__(self, entries: Sequence[LeaderboardEntry], questions: Questions) -> None:
        self.entries, self.questions = entries, questions
        self.unranked: dict[LeaderboardEntry, str] = {}
        runs = {entry: entry.run for entry in entries if entry.run}
        for entry, run in list(runs.items()):
            if run.record.scenario and run.record.scenario.holds is False:
                self.unranked[entry] = "it misses its latency bound"
                del runs[entry]
            elif run.p90_ms is None:
                self.unranked[entry] = "a results file that was only scored has no times"
                del runs[entry]
        # A model is chosen under one condition: the clean images, or else the first.
        conditions = [run.record.data.corruption for run in runs.values()]
        ranked = None if None in conditions else next(iter(conditions), None)
        runs = {x: run for x, run in runs.items() if run.record.data.corruption == ranked}
        if any(run.record.ap is not None for run in runs.values()):
            runs = self._largest_group(runs, accuracy_obstacle)
        runs = self._largest_group(runs, latency_obstacle)
        self.points = [
            Point(entry, run.record.ap, statistics.median(run.ms_per_image()), run.p90_ms or 0.0)
            for entry, run in runs.items()
        ]
        self.points.sort(key=lambda point: (point.ms, -(point.ap or 0)))

    @property
    def frontier(self) -> list[Point]:
        """The runs that are more accurate than all faster ones, to four decimals."""
        best, frontier = -1.0, []
        for point in self.points:
            if point.ap is not None and round(point.ap, 4) > best:
                best = round(point.ap, 4)
                frontier.append(point)
        return frontier

    def by_severity(self) -> dict[str, dict[str, dict[int, float]]]:
        """Returns each case's AP by severity, for each corruption. Severity 0 is clean images."""
        aps: dict[str, dict[tuple[str, int], float]] = defaultdict(dict)
        for entry in self.entries:
            if entry.run and (ap := entry.run.record.ap) is not None:
                corruption = entry.run.record.data.corruption or ""
                name, _, severity = corruption.partition(":")
                words = [word for word in entry.label.split(", ") if word != corruption]
                aps[name][", ".join(words) or "as given", int(severity or 0)] = ap
        clean, curves = aps.pop("", {}), dict[str, dict[str, dict[int, float]]]()
        for name, points in aps.items():
            for (case, level), ap in (clean | points).items():
                curves.setdefault(name, {}).setdefault(case, {})[level] = ap
        return {x: cases for x, cases in curves.items() if max(map(len, cases.values())) > 1}

    def answers(self) -> list[tuple[str, str]]:
        """Names the best under each limit by the measured figures, without regard to ties."""
        if not self.frontier:
            return [("The fastest", str(point)) for point in self.points[:1]]
        under_ms, keep = self.questions.under_ms, self.questions.keep
        in_time = [point for point in self.points if point.p90_ms <= under_ms]
        accurate = max(in_time, key=lambda point: round(point.ap or 0, 4), default=None)
        least = keep * max(point.ap or 0 for point in self.points)
        fastest = next(point for point in self.points if (point.ap or 0) >= least)
        nearest = min(self.points, key=lambda point: point.p90_ms)
        return [
            (
                f"The best AP under {under_ms:g} ms at p90",
                str(accurate) if accurate else f"none. The nearest is {nearest}",
            ),
            (f"The fastest that keeps {100 * keep:g} % of the best AP", str(fastest)),
        ]

    def _largest_group(
        self, runs: dict[LeaderboardEntry, Run], obstacle: Callable[[Record, Record], str | None]
    ) -> dict[LeaderboardEntry, Run]:
        if not runs:
            return runs
        records = [run.record for run in runs.values()]

        def weight(a: Record) -> tuple[int, int]:
            """Of equally large groups, the one that covers more objects is ranked."""
            objects = sum(row.objects for row in a.scores.per_class) if a.scores else 0
            return sum(obstacle(a, b) is None for b in records), objects

        typical = max(records, key=weight)
        for entry, run in runs.items():
            if reason := obstacle(run.record, typical):
                self.unranked[entry] = reason
        return {entry: run for entry, run in runs.items() if entry not in self.unranked}
