"""What the columns of an unknown file's outputs may hold, as values of `decode.columns`."""

import itertools
import re
from dataclasses import dataclass, replace

from detection.models.exported.family import FamilyMatch
from detection.models.exported.file import ExportedFile
from detection.models.exported.grids import is_dense
from detection.processing.layouts import Field, Layout
from detection.utils.errors import InputError

_FIELDS = {
    "box": "boxes", "classes": "scores", "score": "scores", "class": "labels",
    "objectness": "objectness", "image": "image", "count": "count",
}  # fmt: skip
# Score and class may be either way round, since the decoder tells them apart.
_LISTS = {
    6: ("box,score,class", "class,score,box"),
    7: ("image,box,score,class", "image,class,score,box", "image,class,box,score"),
}
_BY_CLASS = ("box,classes", "box,objectness,classes")
_IN_NAMES = {  # as in batchno_classid_score_x1y1x2y2
    "batchno": "image", "classid": "class", "score": "score", "x1y1x2y2": "box", "y1x1y2x2": "box",
}  # fmt: skip
_MOST_QUERIES = 1000  # more rows than this are boxes before NMS


@dataclass(frozen=True)
class Columns:
    """One way to read a file's outputs, apart from the encoding of the boxes and the scores."""

    text: str  # empty for that of a family
    layout: Layout
    match: FamilyMatch


def possible_columns(file: ExportedFile, wanted: str, transposed: bool | str) -> list[Columns]:
    """Lists what the outputs' shapes allow. The arguments are the user's `decode` settings."""
    if not file.trial:
        return []
    is_transposed = _looks_transposed(file) if transposed == "auto" else bool(transposed)
    texts = _texts(file, is_transposed) if wanted == "auto" else ["".join(wanted.lower().split())]
    fitting = [x for text in texts if (x := _columns(file, text, is_transposed))]
    if wanted != "auto" and not fitting:
        raise file.refusal(
            f"does not fit decode.columns {wanted}",
            "Name the columns of every output, with a box and either classes, or score and class.",
        )
    return fitting


def box_format_in_name(file: ExportedFile) -> str | None:
    names = " ".join(port.name for port in file.graph.outputs)
    return "xyxy" if "x1y1x2y2" in names else "yxyx" if "y1x1y2x2" in names else None


def _looks_transposed(file: ExportedFile) -> bool:
    if any(x.ndim != 3 for x in file.trial):
        return False
    (first, second), size = file.trial[0].shape[1:], file.trial_size
    if is_dense(first, size) != is_dense(second, size):
        return is_dense(second, size)
    return first >= 4 and second > max(first, _MOST_QUERIES)


def _width(file: ExportedFile, output: int, is_transposed: bool) -> int:
    """The number of columns: 1 for a list of scores or classes, and 0 for a count."""
    values, has_batch = file.trial[output], _has_batch_axis(file)
    if values.size == 1 and values.ndim <= 2 and len(file.trial) > 2 and has_batch:
        return 0
    return 1 if values.ndim <= 1 + has_batch else values.shape[1 if is_transposed else -1]


def _has_batch_axis(file: ExportedFile) -> bool:
    return max(x.ndim for x in file.trial) > 2


def _texts(file: ExportedFile, is_transposed: bool) -> list[str]:
    widths = [_width(file, output, is_transposed) for output in range(len(file.trial))]
    if len(widths) == 1:
        words = re.findall("|".join(_IN_NAMES), file.graph.outputs[0].name)
        if len(words) >= 3:
            return [",".join(_IN_NAMES[word] for word in words)]
        return [*_LISTS.get(widths[0], ()), *(_BY_CLASS if file.trial[0].ndim == 3 else ())]
    roles = {0: ["count"], 1: ["score", "class", "classes"], 4: ["box", "classes"]}
    roles |= {5: ["box,score", "classes"]}
    if len(widths) > 4:
        return []
    texts = list(map(";".join, itertools.product(*(roles.get(x, ["classes"]) for x in widths))))
    # Of score and class in either order, one will do.
    return [x for x in texts if not re.search("(^|;)class;(.*;)?score(;|$)", x)]


def _columns(file: ExportedFile, text: str, is_transposed: bool) -> Columns | None:
    """Returns None if the text does not fit the outputs."""
    parts, fields, classes = text.split(";"), dict[str, Field](), None
    if len(parts) != len(file.trial):
        return None
    for output, words in enumerate(part.split(",") for part in parts):
        if unknown := [word for word in words if word not in _FIELDS]:
            raise InputError(f"decode.columns has {unknown[0]}. Use {', '.join(_FIELDS)}.")
        left, column = max(_width(file, output, is_transposed), 1), 0
        for word in words:
            if _FIELDS[word] in fields:
                return None
            fields[_FIELDS[word]] = Field(output, column)
            if word == "classes":
                classes = left - column
            column += {"box": 4, "classes": classes or 0}.get(word, 1)
        if column != left:
            return None
    is_list = "labels" in fields
    if not {"boxes", "scores"} <= fields.keys() or is_list == (classes is not None):
        return None
    if (classes is not None and classes < 1) or ("image" in fields and len(parts) > 1):
        return None
    layout = Layout(
        **fields,  # type: ignore[arg-type]
        is_transposed=is_transposed,
        has_batch_axis=_has_batch_axis(file) and "image" not in fields,
    )
    tables = layout.tables(file.trial, 0)
    rows = {len(table) for table, part in zip(tables, parts, strict=True) if part != "count"}
    if len(rows) > 1 or any(
        x.ndim > 3 and "image" not in fields and x.shape[2] > 1 for x in file.trial
    ):
        return None
    count = rows.pop()
    needs_nms = is_dense(count, file.trial_size) or count > _MOST_QUERIES
    has_nms = is_list and file.has("NonMaxSuppression")
    nms = "model" if has_nms else "yolometer" if needs_nms else "none"
    match = FamilyMatch(file, tuple(range(len(parts))), classes)
    return Columns(text, replace(layout, nms=nms), match)
