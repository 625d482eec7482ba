"""The words and tables on a run's slices."""

from detection.evaluation.slice_metrics import SliceMetrics
from detection.evaluation.slicing import OBJECT_SIZE
from detection.reporting.tables import Column, Table
from detection.results.folder import SLICE_TABLE
from detection.results.slices import Slices
from detection.utils.errors import counted, printable

_MOST_NAMED, _HALF = 5, 0.5


def format_slices(slices: Slices) -> list[str]:
    """Names the slices that are significantly worse, and no others."""
    if not (worst := slices.worst()):
        lines = [f"{verdict_of_none(slices)} See {SLICE_TABLE}."]
    else:
        more = f", with {len(worst) - _MOST_NAMED} more" * (len(worst) > _MOST_NAMED)
        lines = [
            f"Significantly worse than the other images, class for class ({SLICE_TABLE}{more}):"
        ]
        lines += [printable(f"  {slice_words(row)}") for row in worst[:_MOST_NAMED]]
    return [*lines, *filter(None, [size_words(slices)])]


def verdict_of_none(slices: Slices) -> str:
    """Says why no slice is named."""
    if slices.members and all(row.deficit is None for row in slices.rows):
        return "The slices have too few images to test whether any is worse."
    return "No slice of the images is significantly worse than the rest."


def _standing(row: SliceMetrics) -> str:
    if row.deficit is None:
        return "too few images"
    return "significantly worse" if row.deficit else "not shown to be worse"


def slice_words(row: SliceMetrics) -> str:
    figures = {"AP": row.ap, "precision": row.precision, "recall": row.recall}
    listed = ", ".join(f"{name} {x:.3f}" for name, x in figures.items() if x is not None)
    return f"{row.title}: {listed} on {counted(row.images, 'image')}"


def size_words(slices: Slices) -> str | None:
    """Says below which size most objects are missed, if larger ones are found."""
    rows = [row for row in slices.rows if row.by == OBJECT_SIZE]
    first = next((n for n, row in enumerate(rows) if (row.recall or 0) >= _HALF), 0)
    if not first:
        return None
    parts = rows[:first], rows[first:]
    below, above = (
        sum((x.recall or 0) * x.objects for x in part) / sum(x.objects for x in part)
        for part in parts
    )
    side = rows[first].name.split()[0]
    return f"Recall is {below:.2f} for objects under {side} pixels, and {above:.2f} for the rest."


def slice_table(slices: Slices) -> Table:
    figures = ("AP", "AP from", "AP to", "Precision", "Recall")
    columns = [Column("Slice", ""), Column("Images", "", 0), Column("Objects", "", 0)]
    return Table(
        [*columns, *(Column(title, "", 3) for title in figures), Column("Against the rest", "")],
        [
            [
                *(row.title, row.images, row.objects, row.ap, row.ap_low, row.ap_high),
                *(row.precision, row.recall, _standing(row)),
            ]
            for row in slices.rows
            if row.by != OBJECT_SIZE
        ],
    )


def size_table(slices: Slices) -> Table:
    return Table(
        [Column("Size", ""), Column("Objects", "", 0), Column("Recall", "", 3)],
        [[row.name, row.objects, row.recall] for row in slices.rows if row.by == OBJECT_SIZE],
    )
