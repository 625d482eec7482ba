"""The tables that a report shares with the terminal, CSV and Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from detection.benchmark.statistics import Latency, RankFigures
from detection.evaluation.metrics import Accuracy
from detection.reporting.local_paths import without_local_paths
from detection.utils.errors import printable
from detection.utils.files import write_csv

Cell = str | float | None


@dataclass(frozen=True)
class Column:
    title: str
    key: str  # its name in CSV
    decimals: int | None = None  # None for text

    def text(self, cell: Cell) -> str:
        if cell is None:
            return "" if self.decimals is None else "-"
        return printable(cell) if isinstance(cell, str) else f"{cell:.{self.decimals}f}"


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    rows: list[list[Cell]]

    def only(self, *keys: str) -> "Table":
        kept = [index for index, column in enumerate(self.columns) if column.key in keys]
        return Table([self.columns[i] for i in kept], [[row[i] for i in kept] for row in self.rows])

    def as_text(self, *, markdown: bool = False) -> str:
        escape = as_markdown if markdown else str
        cells = [
            [
                column.text(cell) if column.decimals is not None else escape(column.text(cell))
                for column, cell in zip(self.columns, row, strict=True)
            ]
            for row in self.rows
        ]
        return tabulate(
            cells,
            [column.title for column in self.columns],
            "pipe" if markdown else "simple",
            colalign=["left" if column.decimals is None else "right" for column in self.columns]
            if cells
            else None,
            disable_numparse=True,
        )

    def write_csv(self, path: Path) -> None:
        rows = ([round(x, 6) if isinstance(x, float) else x for x in row] for row in self.rows)
        write_csv(path, [column.key for column in self.columns], rows)


def as_markdown(text: str) -> str:
    """Escapes markup, and shortens paths. A zero-width space keeps names from becoming links."""
    text = without_local_paths(text)
    escaped = re.sub(r"([\\`*_\[\]<>|&~$!]|^[#+-]|(?<=^\d)[.)])", r"\\\1", text)
    return re.sub(r"([@#](?=\w)|:(?=//|[\w\\+-]+:)|\bwww(?=\.))", r"\1&#8203;", escaped)


def class_table(accuracy: Accuracy) -> Table:
    figures = ("AP", "AP50", "Precision", "Recall", "F1", "Threshold")
    columns = [Column("Class", "class"), Column("Objects", "objects", 0)]
    return Table(
        columns + [Column(title, title.lower(), 3) for title in figures],
        [
            [entry.name, entry.objects, *(getattr(entry, title.lower()) for title in figures)]
            for entry in accuracy.per_class
        ],
    )


def rank_table(ranks: Sequence[RankFigures]) -> Table:
    figures = {"Threads": 0, "Images": 0, "Images/s": 2, "p50": 2, "p90": 2, "Peak MB": 0}
    columns = [Column("Rank", "rank", 0), Column("Host", "host"), Column("Device", "device")]
    return Table(
        columns + [Column(title, title.lower(), decimals) for title, decimals in figures.items()],
        [
            [
                *(rank.rank, rank.host, rank.device, rank.threads, rank.images),
                rank.images / rank.seconds,
                *(rank.latency_ms.p50, rank.latency_ms.p90, rank.peak_memory_mb),
            ]
            for rank in ranks
        ],
    )


def latency_table(stages: dict[str, Latency]) -> Table:
    figures = ("min", "mean", "p50", "p90", "p99", "max")
    return Table(
        [Column("Stage", "stage"), *(Column(name, name, 2) for name in figures)],
        [[name, *(getattr(stage, figure) for figure in figures)] for name, stage in stages.items()],
    )
