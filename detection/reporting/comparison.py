"""What `compare` prints: text, Markdown, JSON or a web page."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from detection.evaluation.bootstrap import FEWEST_IMAGES
from detection.reporting.tables import Cell, Column, Table, as_markdown
from detection.results.changes import ObjectChanges, SliceChange
from detection.results.comparability import whose_nms
from detection.results.comparison import LEAST_AP_CHANGE, ApChange, Comparison
from detection.results.gates import GateResult
from detection.results.run import Run
from detection.results.timing_noise import NOISE_BETWEEN_RUNS
from detection.utils.errors import counted, printable

_MOST_ROWS, _MOST_ON_A_PAGE, _MOST_OBJECTS = 8, 100, 5
_INTERVAL = "95 % confidence interval"
_AP_COLUMNS = [Column("AP", ""), *(Column(x, "", 4) for x in ("A", "B", "B - A", _INTERVAL))]
_Section = list[str | Table]  # its first line is a verdict


def format_comparison(a: Run, b: Run, noise: float = NOISE_BETWEEN_RUNS) -> str:
    """Compares the run `b` with the baseline `a`, as verdicts and tables."""
    return as_text(Comparison.of(a, b, noise))


def as_text(comparison: Comparison, gates: Sequence[GateResult] = ()) -> str:
    names: _Section = [f"{letter}  {name}" for letter, name in _names(comparison).items()]
    verdicts: _Section = [str(gate) for gate in gates]
    return "\n\n".join(
        "\n".join(printable(x) if isinstance(x, str) else x.as_text() for x in section)
        for section in (names, *_sections(comparison), verdicts)
        if section
    )


def as_markdown_page(comparison: Comparison, gates: Sequence[GateResult] = ()) -> str:
    """Writes GitHub's Markdown, with the gates first, as a reviewer looks for them."""

    def text(line: object) -> str:
        return as_markdown(printable(str(line)))

    names = [f"- **{letter}:** {text(name)}" for letter, name in _names(comparison).items()]
    verdicts = [f"- **{gate.word}** {text(gate.text)}" for gate in gates]
    blocks = ["### Comparison of B with the baseline A", "\n".join(names + verdicts)]
    for verdict, *rest in _sections(comparison):
        blocks.append(f"**{text(verdict)}**")
        blocks += [text(x) if isinstance(x, str) else x.as_text(markdown=True) for x in rest]
    return "\n\n".join(blocks)


def as_json(comparison: Comparison, gates: Sequence[GateResult] = ()) -> str:
    content = comparison.to_dict() | {"gates": [asdict(gate) for gate in gates]}
    return json.dumps(content, indent=2, allow_nan=False)


def as_html(comparison: Comparison, gates: Sequence[GateResult] = ()) -> str:
    """Writes one self-contained page, in ASCII, so that any shell's redirection keeps it."""
    from detection.reporting.change_pictures import pictures_of
    from detection.reporting.page import rendered  # Matplotlib is slow to import

    page = rendered(
        "comparison.html",
        names=_names(comparison),
        gates=gates,
        changes_words=_changes_words,
        comparison=comparison,
        sections=list(_sections(comparison, _MOST_ON_A_PAGE)),
        pictures=pictures_of(comparison),
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()


FORMATS = {"text": as_text, "markdown": as_markdown_page, "json": as_json, "html": as_html}


def _names(comparison: Comparison) -> dict[str, str]:
    runs = {"A": comparison.baseline, "B": comparison.candidate}
    return {x: f"{run.label or run.folder} ({run.record.subject})" for x, run in runs.items()}


def _sections(comparison: Comparison, most: int = _MOST_ROWS) -> Iterator[_Section]:
    if differences := comparison.protocol_differences:
        yield [
            f"The protocols differ: {'; '.join(differences)}.",
            "In each pair, A comes first. These differences also affect the figures below.",
        ]
    yield _accuracy(comparison, most)
    if comparison.ap:
        yield from filter(None, [_slices(comparison, most)])
        yield _operating_points(comparison)
        yield _objects(comparison, most if most > _MOST_ROWS else _MOST_OBJECTS)
    yield _latency(comparison)


def _accuracy(comparison: Comparison, most: int) -> _Section:
    if comparison.ap is None:
        return [comparison.accuracy_verdict]
    # A class with few objects jumps by chance, so those that surely moved come first.
    moved = [row for row in comparison.per_class if abs(row.change) >= LEAST_AP_CHANGE]
    moved.sort(key=lambda row: (not row.significant, -abs(row.change)))
    rows = [_row(comparison.ap.name, comparison.ap)]
    rows += [_row(f"{row.name} ({row.objects})", row) for row in moved[:most]]
    table = Table(_AP_COLUMNS, rows)
    notes = [
        "Below the first row are the classes that moved most, with their numbers of objects.",
        f"A confidence interval needs {FEWEST_IMAGES} images with the class.",
    ]
    return [comparison.accuracy_verdict, table, *(notes if moved else ())]


def _slices(comparison: Comparison, most: int) -> _Section:
    moved = sorted((x for x in comparison.slices if x.significant), key=lambda x: -abs(x.change))
    if not moved:
        is_tested = any(x.interval for x in comparison.slices)
        return ["No slice of the images moved significantly."] * is_tested
    rows = [_row(f"{x.by} {x.name}, {counted(x.images, 'image')}", x) for x in moved[:most]]
    return [
        f"{counted(len(moved), 'slice')} of the images moved significantly:",
        Table(_AP_COLUMNS, rows),
    ]


def _changes_words(changes: ObjectChanges) -> str:
    return (
        f"B lost {counted(len(changes.lost), 'object')}, gained {len(changes.gained):,}, and has "
        f"{counted(len(changes.new_false_positives), 'new false positive')}, each run at its own "
        "threshold."
    )


def _objects(comparison: Comparison, most: int) -> _Section:
    if (changes := comparison.objects) is None:
        return [f"What was lost and gained cannot be listed. {comparison.details_obstacle}"]
    columns = [Column(x, "") for x in ("Image", "Box")] + [
        Column(f"Score in {x}", "", 2) for x in "AB"
    ]
    tables = [
        Table(
            [Column(title, ""), *columns],
            [
                [
                    x.class_name,
                    x.file_name,
                    "{:.0f}, {:.0f}, {:.0f}, {:.0f}".format(*x.box),
                    x.baseline_score,
                    x.candidate_score,
                ]
                for x in boxes[:most]
            ],
        )
        for title, boxes in (
            ("Lost", changes.lost),
            ("New false positive", changes.new_false_positives),
        )
        if boxes
    ]
    return [_changes_words(changes), *tables]


def _row(title: str, ap: ApChange | SliceChange) -> list[Cell]:
    interval = ap.interval and "{:+.4f} to {:+.4f}".format(*ap.interval)
    return [title, ap.baseline, ap.candidate, f"{ap.change:+.4f}", interval]


def _operating_points(comparison: Comparison) -> _Section:
    rows: list[list[Cell]] = []
    notes = []
    for letter, run in (("A", comparison.baseline), ("B", comparison.candidate)):
        accuracy = run.record.scores
        assert accuracy is not None
        if point := accuracy.operating_point:
            figures = point.precision, point.recall, point.f1, point.false_positives_per_image
            rows.append([letter, str(point.threshold), *figures, str(point.goal)])
        else:
            notes.append(f"{letter}: {accuracy.operating_point_note or 'Release 0.1.0 gave none.'}")
    titles = "Threshold", "Precision", "Recall", "F1", "False positives per image"
    columns = [Column("Run", ""), *(Column(x, "", 3) for x in titles), Column("Chosen for", "")]
    return ["Operating points, at IoU 0.5:", *([Table(columns, rows)] if rows else []), *notes]


def _latency(comparison: Comparison) -> _Section:
    if not comparison.latency:
        return [comparison.latency_verdict]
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
    titles = ("A", "B", "B / A", _INTERVAL)
    table = Table([Column("Median ms per image", ""), *(Column(t, "", 2) for t in titles)], rows)
    notes = [
        f"A significant change must exceed {100 * comparison.noise:g}%, to allow for timing noise "
        "between runs (--noise)."
    ]
    if whose_nms(comparison.baseline.record) != whose_nms(comparison.candidate.record):
        notes.append("The two select their boxes in different stages, so compare only the total.")
    return [comparison.latency_verdict, table, *notes, *comparison.timing_warnings]
