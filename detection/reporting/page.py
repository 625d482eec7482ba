"""report.html: one file that holds all it needs, for a run or for several."""

import base64
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup, escape

from detection._version import __version__
from detection.evaluation.diagnosis import NOTHING
from detection.reporting import charts, deploying, slices, tables, terminal
from detection.reporting.charts import ERROR_TYPES
from detection.reporting.leaderboard import (
    LEGEND,
    narrow_tables,
    recommendation_of,
    remarks,
    threshold_in_words,
    ties_in_words,
)
from detection.reporting.local_paths import without_local_paths
from detection.reporting.machines import advice, legend_of, machines_table
from detection.results.analysis import Analysis, Curve
from detection.results.leaderboard import Leaderboard
from detection.results.machines import Machines
from detection.results.review import Review
from detection.results.run import Run
from detection.results.slices import Slices
from detection.utils.errors import InputError, notify, printable, without_credentials
from detection.utils.files import write_text

_MOST_CLASSES, _MOST_PAIRS = 20, 8
_OTHER = -2
_MOST_DETAILED = 8  # runs of a set; each adds about a second and half a megabyte
_MOST_CURVES = 6


@dataclass(frozen=True)
class Count:
    value: int
    share: float  # of its row
    is_right: bool


@dataclass(frozen=True)
class ConfusionTable:
    """A row per true class and a column per predicted class. The last of each is background."""

    names: list[str]
    categories: list[int]  # of each row and column
    rows: list[list[Count]]
    others: int  # classes that share the row and the column before the last
    pairs: list[tuple[str, str, int]]  # the most confused, of all classes

    @classmethod
    def of(cls, analysis: Analysis) -> "ConfusionTable":
        sizes: Counter[int] = Counter()
        for truth, found, count in analysis.confusion:
            sizes[found if truth == NOTHING else truth] += count
            sizes[found] += 0
        del sizes[NOTHING]
        shown = [category for category, _ in sizes.most_common(_MOST_CLASSES)]
        others = len(sizes) - len(shown)
        order = [*shown, *([_OTHER] if others else []), NOTHING]

        cells: Counter[tuple[int, int]] = Counter()
        for truth, found, count in analysis.confusion:
            row, column = (category if category in order else _OTHER for category in (truth, found))
            cells[row, column] += count
        rows = []
        for row in order:
            total = max(sum(cells[row, column] for column in order), 1)
            rows.append([Count(cells[row, c], cells[row, c] / total, row == c) for c in order])
        confused = [
            cell for cell in analysis.confusion if NOTHING not in cell[:2] and cell[0] != cell[1]
        ]
        confused.sort(key=lambda cell: -cell[2])
        names = dict(enumerate(analysis.names)) | {
            _OTHER: f"{others} others",
            NOTHING: "background",
        }
        pairs = [(names[a], names[b], count) for a, b, count in confused[:_MOST_PAIRS]]
        return cls([names[category] for category in order], order, rows, others, pairs)


def write_run_report(path: Path, run: Run) -> None:
    analysis = _analysis(run)
    explorer = _explorer(run, analysis) if analysis and _slices(run) else None
    _write(path, "run.html", run=run, analysis=analysis, explorer=explorer)


def write_leaderboard_report(
    path: Path, leaderboard: Leaderboard, title: str, command: str
) -> None:
    runs = {entry: entry.run for entry in leaderboard.entries if entry.run}
    choice = recommendation_of(leaderboard)
    leading = filter(None, [choice.point, *leaderboard.frontier])
    best_first = list(dict.fromkeys([*(point.entry for point in leading), *runs]))
    detailed = [entry for entry in runs if entry in best_first[:_MOST_DETAILED]]
    analyses = {entry: _analysis(runs[entry]) for entry in detailed}
    curves = [
        Curve(entry.label, analysis.curves[0].precision)
        for entry in best_first
        if (analysis := analyses.get(entry))
        and analysis.curves
        and entry not in leaderboard.unranked
    ]
    times = {
        f"{number}  {entry.label}": {
            stage: entry.run.ms_per_image(stage) for stage in entry.run.record.latency_ms
        }
        for number, entry in enumerate(leaderboard.entries, start=1)
        if entry.run and entry.run.record.latency_ms
    }
    table, models = narrow_tables(leaderboard)
    _write(
        path,
        "set.html",
        title=title,
        command=command,
        table=table,
        models=models,
        legend=LEGEND,
        remarks=remarks(leaderboard),
        leaderboard=leaderboard,
        choice=choice,
        ties=ties_in_words(choice),
        threshold=threshold_in_words(choice),
        analyses=analyses,
        undetailed=len(runs) - len(detailed),
        curves=curves[:_MOST_CURVES],
        times=times,
        totals={label: stages["total"] for label, stages in times.items()},
    )


def write_machines_report(path: Path, machines: Machines, command: str) -> None:
    _write(
        path,
        "machines.html",
        title=f"{len(machines.leaderboards)} machines",
        command=command,
        table=machines_table(machines),
        legend=legend_of(machines),
        advice=list(zip(advice(machines), machines.leaderboards.values(), strict=True)),
        narrow_tables=narrow_tables,
    )


def _analysis(run: Run) -> Analysis | None:
    try:
        return run.analysis if run.record.scores else None
    except InputError as error:
        notify(f"The report lacks curves and example images. {error}")
        return None


def _review(run: Run) -> Review | None:
    """Returns None for a run of release 0.1.0, which has none stored."""
    accuracy = run.record.scores
    try:
        return (
            run.review
            if accuracy and (accuracy.operating_point or accuracy.operating_point_note)
            else None
        )
    except InputError as error:
        notify(f"The report lacks the failing images and the suspected labels. {error}")
        return None


def _slices(run: Run) -> Slices | None:
    try:
        return run.sliced if _review(run) else None
    except InputError as error:
        notify(f"The report lacks the slices. {error}")
        return None


def _explorer(run: Run, analysis: Analysis) -> Markup | None:
    """Returns what explorer.js shows, as the value of an attribute."""
    try:
        content = msgspec.to_builtins(run.gallery)
    except InputError as error:
        notify(f"The report lacks the examples to explore. {error}")
        return None
    for picture in content["pictures"]:
        picture["name"] = _as_text(picture["name"])
    content["names"] = list(map(_as_text, analysis.names))
    content["confusion_threshold"] = analysis.threshold
    # In single quotes, JSON's own need no escaping.
    return Markup(escape(json.dumps(content, separators=(",", ":")))).replace(
        Markup("&#34;"), Markup('"')
    )


def _data_url(content: bytes, kind: str = "svg+xml") -> str:
    return Markup(f"data:image/{kind};base64,{base64.b64encode(content).decode()}")


def _as_text(value: Any) -> Any:
    if type(value) is not str:  # markup, or a number
        return value
    return printable(without_local_paths(without_credentials(value)))


def _write(path: Path, template: str, **context: Any) -> None:
    write_text(path, rendered(template, **context))


def rendered(template: str, **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.filters["data_url"] = _data_url
    environment.globals.update(
        ERROR_TYPES=ERROR_TYPES,
        charts=charts,
        deploying=deploying,
        review_of=_review,
        slices_of=_slices,
        slices=slices,
        tables=tables,
        terminal=terminal,
        confusion_table=ConfusionTable.of,
    )
    return environment.get_template(template).render(context, version=__version__)
