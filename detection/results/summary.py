"""The few lines that a `Run` shows of itself at a prompt and in a notebook."""

import html
from collections.abc import Iterator
from pathlib import Path

from detection.evaluation.metrics import Accuracy
from detection.results.record import Record
from detection.utils.errors import printable

_FEW_OBJECTS = 10


def as_text(record: Record, folder: Path | None) -> str:
    return "\n".join(f"{name:<9} {printable(text)}" for name, text in _rows(record, folder))


def as_html(record: Record, folder: Path | None) -> str:
    cell = '<{0} style="text-align: left">{1}</{0}>'.format
    rows = (
        f"<tr>{cell('th', name)}{cell('td', html.escape(printable(text)))}</tr>"
        for name, text in _rows(record, folder)
    )
    # These classes keep a notebook from reading dollar signs in a name as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def few_objects_caveat(record: Record, accuracy: Accuracy) -> str | None:
    """Says so if a subset is too small for its AP to be taken at face value."""
    counts = [row.objects for row in accuracy.per_class if row.objects]
    if not record.data.subset or 2 * sum(count < _FEW_OBJECTS for count in counts) <= len(counts):
        return None
    return f"Most classes have under {_FEW_OBJECTS} objects in this subset, so AP is biased upward."


def _rows(record: Record, folder: Path | None) -> Iterator[tuple[str, str]]:
    yield "Run", record.title
    data, accuracy = record.data, record.scores
    count = f"{data.images} of {data.total_images}" if data.subset else data.images
    yield "Data", f"{data.name} ({count} {'image' if data.total_images == 1 else 'images'})"
    if accuracy is None or accuracy.ap is None:
        yield "Accuracy", f"not measured: {record.accuracy_note or 'there are no objects'}"
    else:
        text = f"AP {accuracy.ap:.4f}{data.under_corruption}"
        text += f" with {data.reference.name}" if data.reference else ""
        if accuracy.ap_interval:
            text += " (95 % confidence interval {:.4f} to {:.4f})".format(*accuracy.ap_interval)
        yield data.measure, f"{text}, AP50 {accuracy.ap50:.4f}, AP75 {accuracy.ap75:.4f}"
    if point := accuracy and accuracy.operating_point:
        yield "Threshold", str(point)
    if accuracy and accuracy.ap is not None and accuracy.operating_point_note:
        yield "Note", accuracy.operating_point_note
    if record.latency_ms:
        total = record.latency_ms["total"]
        figures = {"median": total.p50 or total.mean, "p90": total.p90}
        times = ", ".join(f"{name} {value:.2f} ms" for name, value in figures.items() if value)
        speed = f"{record.images_per_second:.1f} images per second"
        yield "Latency", f"{times} per batch of {record.protocol.batch_size}; {speed}"
    if accuracy and (caveat := few_objects_caveat(record, accuracy)):
        yield "Note", caveat
    for notice in record.notices:
        yield "Note", notice
    if folder:
        yield "Folder", str(folder)
