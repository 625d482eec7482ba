"""A profile: a Chrome trace, and a table of time and arithmetic per layer."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from detection.reporting.terminal import table
from detection.runtimes.protocol import Span
from detection.structures import LayerSummary
from detection.utils.files import write_csv, write_text

PROFILE_FILES = ("trace.json", "layers.txt", "layers.csv")
_HEADERS = ("Layer", "Kind", "ms", "%", "GFLOP", "GFLOP/s")


def write_profile(
    folder: Path, runs: Sequence[Sequence[Span]], layers: Sequence[LayerSummary], batch_size: int
) -> None:
    events, now = [], 0.0
    for number, spans in enumerate(runs):
        for name, seconds, _ in (
            Span(f"run {number}", sum(span.seconds for span in spans)),
            *spans,
        ):
            events.append(
                {"name": name, "ph": "X", "pid": 0, "tid": 0, "ts": now, "dur": seconds * 1e6}
            )
            now += 0 if name == f"run {number}" else seconds * 1e6
    write_text(folder / "trace.json", json.dumps({"traceEvents": events}))

    rows = _rows(runs, {layer.name: layer for layer in layers}, batch_size)
    write_text(folder / "layers.txt", table(_HEADERS, rows, left=2) + "\n")
    write_csv(folder / "layers.csv", _HEADERS, rows)


def _rows(
    runs: Sequence[Sequence[Span]], layers: dict[str, LayerSummary], batch_size: int
) -> Sequence[tuple[str, ...]]:
    """The median over the runs, of the spans that belong to each layer."""
    totals: list[Counter[str]] = [Counter() for _ in runs]
    sparse = set[str]()
    for total, spans in zip(totals, runs, strict=True):
        for name, seconds, is_sparse in spans:
            starts = (name[: end.start()] for end in re.finditer(r"[._/]|$", name))
            layer = next((start for start in (name, *starts) if start in layers), name)
            total[layer] += seconds  # type: ignore[assignment]
            sparse |= {layer} if is_sparse else set()
    medians = {name: statistics.median(total[name] for total in totals) for name in totals[0]}
    whole, rows = sum(medians.values()), []
    for name, seconds in medians.items():
        kind, gflop = (
            (layers[name].kind, layers[name].flops * batch_size / 1e9)
            if name in layers
            else ("", 0)
        )
        arithmetic = (f"{gflop:.4f}", f"{gflop / seconds:.1f}") if gflop and seconds else ("", "")
        if name in sparse:  # it did only some of that work
            kind, arithmetic = f"{kind}, sparse", (arithmetic[0], "")
        rows.append(
            (name, kind, f"{1000 * seconds:.3f}", f"{100 * seconds / whole:.1f}", *arithmetic)
        )
    return rows
