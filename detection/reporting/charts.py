"""The report's charts, drawn by Matplotlib as SVG."""

import io
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import numpy as np

from detection.evaluation.error_types import ErrorCost
from detection.evaluation.matches import RECALLS
from detection.results.analysis import Curve
from detection.results.leaderboard import Leaderboard, Point
from detection.utils.errors import printable, quiet_logger
from detection.utils.process_state import ProcessLock, without_warnings

with quiet_logger("matplotlib"):  # it announces its font cache
    import matplotlib.style
    from matplotlib import ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.transforms import Bbox

STAGES = ("preprocess", "network", "postprocess")
# TIDE's error types (Bolya et al., 2020), by the word that analysis.json has for each.
ERROR_TYPES = {
    "class": ("classification", "well localised, but the wrong class"),
    "place": ("localisation", "the right class, but an IoU of only 0.1 to 0.5"),
    "class and place": ("both", "the wrong class, and an IoU of 0.1 to 0.5"),
    "duplicate": ("duplicate", "an object that a better detection has already matched"),
    "background": ("background", "no object there"),
    "missed": ("missed", "a false negative with no detection near it"),
}
_COLOURS = ["#2563a8", "#e08a1e", "#2a9d75", "#c2475b", "#7d5bbe", "#6b7785"]
_ONE_STAGE = "whole callable"
_STAGE_COLOURS = dict(zip((*STAGES, _ONE_STAGE), (_COLOURS[i] for i in (2, 0, 1, 4)), strict=True))
_INK, _FAINT = "#3a4450", "#a9b4c0"
_STYLE = {
    "svg.fonttype": "none", "svg.hashsalt": "yolometer",
    "text.parse_math": False,  # a name may hold dollar signs
    "font.size": 9.5, "legend.frameon": False, "legend.fontsize": 9,
    "axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": _FAINT,
    "axes.grid": True, "axes.axisbelow": True, "grid.color": "#e8ecf0",
    "axes.prop_cycle": f"cycler(color={_COLOURS})",
    "text.color": _INK, "axes.labelcolor": _INK, "xtick.color": _INK, "ytick.color": _INK,
}  # fmt: skip
_WIDTH, _HEIGHT = 5.0, 3.1  # inches: its text can still be read on a phone
_MOST_DOTS, _LONGEST_NAME, _MOST_NAMED = 1500, 30, 12
# Where a point's name may go: its offset in points, and its alignment.
_SIDES = (
    ((0, 9), "center", "bottom"), ((10, 0), "left", "center"), ((-10, 0), "right", "center"),
    ((0, -9), "center", "top"), ((-4, 9), "left", "bottom"), ((4, 9), "right", "bottom"),
    ((5, -8), "left", "top"), ((-5, -8), "right", "top"),
)  # fmt: skip
_P = ParamSpec("_P")
_STYLE_LOCK = ProcessLock()  # Matplotlib's style is the whole process's


def error_name(kind: str) -> str:
    return ERROR_TYPES[kind][0] if kind in ERROR_TYPES else kind


def _chart(draw: Callable[Concatenate[Axes, _P], None]) -> Callable[_P, bytes]:
    @wraps(draw)
    def as_svg(*args: _P.args, **kwargs: _P.kwargs) -> bytes:
        # Only the browser's fonts matter, so a glyph that Matplotlib lacks does not.
        with (
            _STYLE_LOCK,
            matplotlib.style.context(["default", _STYLE]),
            without_warnings(),
        ):
            figure = Figure((_WIDTH, _HEIGHT), layout="constrained")
            draw(figure.add_subplot(), *args, **kwargs)
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        return svg.getvalue()

    return as_svg


def _short(name: str) -> str:
    half = _LONGEST_NAME // 2
    return printable(name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}")


def _stages_of(times: Mapping[str, Sequence[float]]) -> dict[str, Sequence[float]]:
    """The parts that add up to the total."""
    return {stage: times[stage] for stage in STAGES if stage in times} or {
        _ONE_STAGE: times["total"]
    }


def _rows(axes: Axes, labels: Sequence[str]) -> None:
    figure: Any = axes.figure
    figure.set_figheight(max(1.1 + 0.3 * len(labels), _HEIGHT))
    axes.set_yticks(range(len(labels)), [_short(label) for label in labels])
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(False, axis="y")


def _log_axis_if_wide(axes: Axes, values: Sequence[float]) -> None:
    if max(values) > 8 * min(values) > 0:
        axes.set_xscale("log")
        subs = (1, 2, 5) if max(values) < 300 * min(values) else (1,)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=subs))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())


@_chart
def pareto_frontier(axes: Axes, leaderboard: Leaderboard) -> None:
    """Points carry their row's number, and their name too where there is room for it."""
    best, points = leaderboard.frontier, leaderboard.points
    for point in reversed(points):
        place, is_best = (point.ms, point.ap or 0.0), point in best
        axes.plot(*place, "o", color=_COLOURS[0 if is_best else -1], markersize=14, mec="white")
        number = str(leaderboard.entries.index(point.entry) + 1)
        axes.annotate(number, place, ha="center", va="center_baseline", color="white", size=8)
    aps = [point.ap or 0.0 for point in points]
    margin = max(0.15 * (max(aps) - min(aps)), 0.01)  # or rounding would look like a difference
    axes.set(ylabel=points[0].run.record.data.ap_name, ylim=(min(aps) - margin, max(aps) + margin))
    axes.set_xlabel("Total latency: median ms per image")
    _log_axis_if_wide(axes, [point.ms for point in points])
    axes.margins(x=0.12)
    axes.set_xlim(limits := axes.get_xlim())
    steps = [(point.ms, point.ap) for point in best] + [(limits[1], best[-1].ap)]
    (line,) = axes.step(*zip(*steps, strict=True), where="post", linewidth=1.2, zorder=1.5)
    if len(points) <= _MOST_NAMED:
        _name_points(axes, list(dict.fromkeys([*best, *points])), line)


def _name_points(axes: Axes, points: Sequence[Point], line: Line2D) -> None:
    """Puts each name on the first side of its point where it covers nothing, or leaves it out."""
    figure: Any = axes.figure
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # what is measured below must not move again
    places = [(point.ms, point.ap or 0.0) for point in points]
    radius, frame = 7 * figure.dpi / 72, axes.get_window_extent()
    taken = [Bbox([xy - radius, xy + radius]) for xy in axes.transData.transform(places)]
    steps = axes.transData.transform_path(line.get_path())
    for point, place in zip(points, places, strict=True):
        for offset, across, up in _SIDES:
            name = axes.annotate(
                _short(point.entry.label), place, offset, textcoords="offset points",
                ha=across, va=up, size=8.5,
            )  # fmt: skip
            box = name.get_window_extent()
            is_inside = frame.contains(*box.p0) and frame.contains(*box.p1)
            is_covered = box.count_overlaps(taken) or steps.intersects_bbox(box, filled=False)
            if is_inside and not is_covered:
                taken.append(box)
                break
            name.remove()


@_chart
def stages(axes: Axes, runs: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
    start = np.zeros(len(runs))
    staged = [_stages_of(times) for times in runs.values()]
    for stage, colour in _STAGE_COLOURS.items():
        if not any(stage in times for times in staged):
            continue
        medians = [statistics.median(times.get(stage, [0])) for times in staged]
        axes.barh(range(len(runs)), medians, 0.6, left=start, color=colour, label=stage)
        start += medians
    _rows(axes, list(runs))
    axes.set_xlabel("Median ms per image")
    axes.figure.legend(loc="outside upper right", ncols=3)


@_chart
def spreads(axes: Axes, runs: Mapping[str, Sequence[float]]) -> None:
    for row, times in enumerate(runs.values()):
        least, low, median, high, most = np.percentile(times, [0, 10, 50, 90, 100])
        axes.hlines([row] * 2, [least, low], [most, high], [_FAINT, _COLOURS[0]], linewidths=[1, 8])
        axes.plot(median, row, "|", color="white", markersize=8, mew=2)
    _rows(axes, list(runs))
    axes.set_xlabel("ms per image")
    _log_axis_if_wide(axes, [time for times in runs.values() for time in times])


@_chart
def distribution(axes: Axes, samples: Sequence[float], marks: Mapping[str, float | None]) -> None:
    bins = int(np.clip(2 * len(samples) ** 0.5, 8, 60))
    axes.hist(samples, bins, color=_COLOURS[0], rwidth=0.92)
    for (name, value), colour in zip(marks.items(), _COLOURS[1:], strict=False):
        if value is not None:
            axes.axvline(value, color=colour, linewidth=1.4, label=f"{name} {value:.2f} ms")
    if any(marks.values()):
        axes.figure.legend(loc="outside upper right", ncols=3, columnspacing=1)
    axes.yaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
    axes.set(xlabel="Total ms per batch", ylabel="Batches")


@_chart
def latency_over_time(axes: Axes, samples: Mapping[str, Sequence[float]]) -> None:
    """In a long run a point stands for several batches, and a band for their range."""
    for stage, times in _stages_of(samples).items():
        colour = _STAGE_COLOURS[stage]
        groups = np.array_split(times, min(len(times), _MOST_DOTS // 3))
        numbers = np.cumsum([len(group) for group in groups])
        low, middle, high = ([f(group) for group in groups] for f in (np.min, np.median, np.max))
        axes.fill_between(numbers, low, high, color=colour, alpha=0.25, linewidth=0)
        axes.plot(numbers, middle, ".-" if len(groups) < 60 else "-", c=colour, lw=1, label=stage)
    axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
    axes.set(xlabel="Batch", ylabel="ms")
    axes.set_ylim(bottom=0)
    axes.figure.legend(loc="outside upper right", ncols=3)


@_chart
def precision_recall(axes: Axes, curves: Sequence[Curve]) -> None:
    lines = [axes.plot(RECALLS, curve.precision, linewidth=1.6)[0] for curve in curves]
    axes.legend(lines, [f"{_short(c.label)}: {np.mean(c.precision):.3f}" for c in curves])
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.03))


@_chart
def losses(axes: Axes, kinds: Sequence[ErrorCost]) -> None:
    gains = [loss.ap50 for loss in kinds]
    bars = axes.barh(range(len(kinds)), gains, 0.6)
    axes.bar_label(bars, [f"{gain:.3f}" for gain in gains], padding=3)
    _rows(axes, [error_name(loss.kind) for loss in kinds])
    axes.set(xlabel="Gain in AP50 if these errors were fixed", xlim=(0, 1.18 * max(0.01, *gains)))


@_chart
def series(
    axes: Axes, x: Sequence[float], lines: Mapping[str, Sequence[float | None]], xlabel: str
) -> None:
    for name, values in lines.items():
        known = [(a, b) for a, b in zip(x, values, strict=True) if b is not None]
        if known:
            axes.plot(*zip(*known, strict=True), ".-" if len(known) < 40 else "-", label=name)
    axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
    axes.set_xlabel(xlabel)
    axes.set_ylim(bottom=0)
    axes.figure.legend(loc="outside upper right", ncols=3)


@_chart
def by_severity(axes: Axes, cases: Mapping[str, Mapping[int, float]]) -> None:
    lines = [axes.plot(*zip(*sorted(aps.items()), strict=True), "o-")[0] for aps in cases.values()]
    axes.figure.legend(lines, list(map(_short, cases)), loc="outside upper right", ncols=2)
    axes.margins(y=0.15)
    axes.xaxis.set_major_locator(ticker.MultipleLocator(1))
    axes.set(xlabel="Severity", ylabel="AP")
    axes.set_ylim(bottom=0)
