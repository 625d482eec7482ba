"""report.html: one file that holds all it needs, for a run or for several."""

import base64
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from detection._version import __version__
from detection.decisions.leaderboard import Leaderboard
from detection.errors import InputError, notify, printable, without_credentials
from detection.files import write_text
from detection.reporting import charts, deploying, tables, terminal
from detection.reporting.confusion_table import ConfusionTable
from detection.reporting.error_types import ERROR_TYPES
from detection.reporting.leaderboard import (
    LEGEND,
    narrow_tables,
    recommendation_of,
    remarks,
    threshold_in_words,
    ties_in_words,
)
from detection.reporting.local_paths import without_local_paths
from detection.runs.analysis import Analysis, Curve
from detection.runs.review import Review
from detection.runs.run import Run

_MOST_DETAILED = 8  # runs of a set; each adds about a second and half a megabyte
_MOST_CURVES = 6


def write_run_report(path: Path, run: Run) -> None:
    _write(path, "run.html", run=run, analysis=_analysis(run))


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


def _analysis(run: Run) -> Analysis | None:
    try:
        return run.analysis if run.record.accuracy else None
    except InputError as error:
        notify(f"The report lacks curves and example images. {error}")
        return None


def _review(run: Run) -> Review | None:
    """Returns None for a run of release 0.1.0, which has none stored."""
    accuracy = run.record.accuracy
    try:
        return (
            run.review
            if accuracy and (accuracy.operating_point or accuracy.operating_point_note)
            else None
        )
    except InputError as error:
        notify(f"The report lacks the failing images and the suspected labels. {error}")
        return None


def _data_url(content: bytes, kind: str = "svg+xml") -> str:
    return Markup(f"data:image/{kind};base64,{base64.b64encode(content).decode()}")


def _as_text(value: Any) -> Any:
    if type(value) is not str:  # markup, or a number
        return value
    return printable(without_local_paths(without_credentials(value)))


def _write(path: Path, template: str, **context: Any) -> None:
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
        tables=tables,
        terminal=terminal,
        confusion_table=ConfusionTable.of,
    )
    write_text(path, environment.get_template(template).render(context, version=__version__))
