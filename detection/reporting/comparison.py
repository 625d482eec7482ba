"""What `compare` prints."""

from detection.decisions.comparability import whose_nms
from detection.decisions.comparison import (
    LEAST_AP_CHANGE,
    NOISE_BETWEEN_RUNS,
    ApChange,
    Comparison,
)
from detection.errors import printable
from detection.evaluation.bootstrap import FEWEST_IMAGES
from detection.reporting.tables import Cell, Column, Table
from detection.runs.run import Run

_MOST_CLASSES = 8


def format_comparison(a: Run, b: Run, noise: float = NOISE_BETWEEN_RUNS) -> str:
    """Compares the run `b` with the baseline `a`, as verdicts and tables."""
    comparison = Comparison.of(a, b, noise)
    runs = (f"{name}  {run.folder} ({run.record.subject})" for name, run in (("A", a), ("B", b)))
    blocks = ["\n".join(map(printable, runs))]
    if differences := comparison.protocol_differences:
        blocks.append(
            f"The protocols differ: {'; '.join(differences)}.\n"
            "Any change below includes what that does, and is not the models' or runtimes' alone."
        )
    return "\n\n".join([*blocks, _accuracy(comparison), _latency(comparison)])


def _accuracy(comparison: Comparison) -> str:
    if comparison.ap is None:
        return comparison.accuracy_verdict
    # A class with few objects jumps by chance, so those that surely moved come first.
    moved = [each for each in comparison.per_class if abs(each.change) >= LEAST_AP_CHANGE]
    moved.sort(key=lambda each: (not each.significant, -abs(each.change)))
    rows = [_row(comparison.ap.name, comparison.ap)]
    rows += [_row(f"{each.name} ({each.objects})", each) for each in moved[:_MOST_CLASSES]]
    titles = ("A", "B", "B - A", "95 % interval")
    table = Table([Column("AP", ""), *(Column(title, "", 4) for title in titles)], rows)
    lines = [comparison.accuracy_verdict, table.as_text()]
    if moved:
        lines.append(
            "Below the first row are the classes that moved most, with their numbers of objects.\n"
            f"An interval needs {FEWEST_IMAGES} images with the class."
        )
    return "\n".join(lines)


def _row(title: str, ap: ApChange) -> list[Cell]:
    interval = ap.interval and "{:+.4f} to {:+.4f}".format(*ap.interval)
    return [title, ap.baseline, ap.candidate, f"{ap.change:+.4f}", interval]


def _latency(comparison: Comparison) -> str:
    if not comparison.latency:
        return comparison.latency_verdict
    rows: list[list[Cell]] = [
        [
            stage,
            ratio.before,
            ratio.after,
            ratio.value,
            ratio.interval and "{:.2f} to {:.2f}".format(*ratio.interval),
        ]
        for stage, ratio in comparison.latency.items()
    ]
    titles = ("A", "B", "B / A", "95 % interval")
    table = Table([Column("Median ms per image", ""), *(Column(t, "", 2) for t in titles)], rows)
    caveat = (
        "The intervals hold the noise within each run. To count as a difference, the total's must\n"
        f"also clear {comparison.noise:.0%} for the noise between runs (--noise)."
    )
    if whose_nms(comparison.baseline.record) != whose_nms(comparison.candidate.record):
        caveat += "\nThe two select their boxes in different stages, so compare only the total."
    return "\n".join(
        [comparison.latency_verdict, table.as_text(), caveat, *comparison.timing_warnings]
    )
