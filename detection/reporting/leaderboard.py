"""A leaderboard as a table, with what must be said beside it."""

import statistics
import textwrap

from detection.benchmark.statistics import median_interval
from detection.decisions.leaderboard import Entry, Leaderboard
from detection.errors import printable
from detection.reporting.tables import Cell, Column, Table, as_markdown
from detection.reporting.terminal import describe_setting, describe_verdict
from detection.runs.summary import few_objects_caveat

_FIGURES = [
    Column("AP", "ap", 4),
    Column("AP50", "ap50", 4),
    Column("ms/image", "ms_per_image", 2),
    Column("from", "ms_per_image_low", 2),
    Column("to", "ms_per_image_high", 2),
    Column("p90 ms", "p90_ms", 2),
    Column("Images/s", "images_per_second", 1),
    Column("Peak MB", "peak_memory_mb", 0),
]
_WHAT_RAN = [
    Column("Runtime", "runtime"),
    Column("Precision", "precision"),
    Column("Threads", "threads", 0),
    Column("Folder", "folder"),
    Column("Data", "data"),
    Column("AP from", "ap_low", 4),
    Column("AP to", "ap_high", 4),
]
SHOWN = ("case", "frontier", *(column.key for column in _FIGURES))
LEGEND = (
    "A star marks the frontier: no faster case is as accurate. ms/image is the median, from "
    "resizing to NMS, with its 95 % interval. p90 is per batch (of under ten, the longest), "
    "or in a scenario per query, with its wait."
)


def leaderboard_table(leaderboard: Leaderboard) -> Table:
    frontier = {point.entry for point in leaderboard.frontier}
    keys = list(dict.fromkeys(key for entry in leaderboard.entries for key in entry.settings))
    columns = [Column("Case", "case"), Column("", "frontier"), *_FIGURES, *_WHAT_RAN]
    columns += [Column("Note", "note"), *(Column(key, key) for key in keys)]
    notes = dict(remarks(leaderboard))
    rows: list[list[Cell]] = [
        [
            entry.label,
            "*" if entry in frontier else "",
            *_figures(entry),
            notes.get(entry.label),
            *map(entry.settings.get, keys),
        ]
        for entry in leaderboard.entries
    ]
    return Table(columns, rows)


def _figures(entry: Entry) -> list[Cell]:
    if entry.run is None:
        return [None] * len(_FIGURES + _WHAT_RAN)
    record, times = entry.run.record, entry.run.ms_per_image()
    runtime = record.runtime
    return [
        entry.run.ap,
        record.accuracy.ap50 if record.accuracy else None,
        statistics.median(times) if times else None,
        *(median_interval(times) or (None, None)),
        entry.run.p90_ms,
        record.images_per_second,
        record.peak_memory_mb,
        *((runtime.name, runtime.precision, runtime.threads) if runtime else [None] * 3),
        str(entry.run.folder or ""),
        describe_setting(record)["Data"],
        *((record.accuracy and record.accuracy.ap_interval) or (None, None)),
    ]


def remarks(leaderboard: Leaderboard) -> list[tuple[str, str]]:
    """For each case that failed, is not ranked, or was timed in doubtful conditions."""
    listed = []
    for entry in leaderboard.entries:
        own = [f"Failed: {entry.failure}"] if entry.failure else []
        if reason := leaderboard.unranked.get(entry):
            own.append(f"Not ranked with the others, because {reason}.")
        if scenario := entry.run and entry.run.record.scenario:
            own += [f"{line}." for line in describe_verdict(scenario)]
        if conditions := entry.run and entry.run.record.conditions:
            own += ["The machine was busy."] * conditions.busy
            own += [f"Its times drifted by {conditions.drift or 0:+.0%}."] * conditions.drifted
        if own:
            listed.append((entry.label, " ".join(own)))
    return listed


def scope_of(leaderboard: Leaderboard) -> list[tuple[str, str]]:
    """What the ranked cases' figures are of."""
    best = (leaderboard.frontier or leaderboard.points)[-1:]
    scope = []
    for record in (point.entry.run.record for point in best if point.entry.run):
        scope.append(("Data", describe_setting(record)["Data"]))
        if record.accuracy and (interval := record.accuracy.ap_interval):
            scope.append(("The best AP's 95 % interval", "{:.4f} to {:.4f}".format(*interval)))
        if record.accuracy and (caveat := few_objects_caveat(record, record.accuracy)):
            scope.append(("Mind", caveat))
    return scope


def format_leaderboard(leaderboard: Leaderboard, *, markdown: bool = False) -> str:
    def lines(pairs: list[tuple[str, str]]) -> str:
        texts = [printable(f"{first}: {second}") for first, second in pairs]
        return "\n".join(f"- {as_markdown(text)}" if markdown else text for text in texts)

    table = leaderboard_table(leaderboard).only(*SHOWN).as_text(markdown=markdown)
    blocks = [
        lines(scope_of(leaderboard)),
        table,
        textwrap.fill(LEGEND, 80),
        lines(remarks(leaderboard)),
        lines(leaderboard.answers()),
    ]
    return "\n\n".join(filter(None, blocks))
