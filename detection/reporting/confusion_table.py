"""A confusion matrix cut down to what a page can show."""

from collections import Counter
from dataclasses import dataclass

from detection.evaluation.diagnosis import NOTHING
from detection.runs.analysis import Analysis

_MOST_CLASSES, _MOST_PAIRS = 20, 8
_OTHER = -2


@dataclass(frozen=True)
class Count:
    value: int
    share: float  # of its row
    is_right: bool


@dataclass(frozen=True)
class ConfusionTable:
    """A row per true class and a column per predicted class. The last of each is background."""

    names: list[str]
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
        return cls([names[category] for category in order], rows, others, pairs)
