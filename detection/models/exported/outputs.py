"""The readings of a file's outputs that their values in the trial run allow.

The choices are independent: the columns, the scores' encoding, the boxes' units and their format.
For each, the user's setting wins. Otherwise a family keeps its own unless the values contradict it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from detection.config.options import BOX_FORMATS, DecodeSettings
from detection.models.exported.columns import Columns, box_format_in_name
from detection.models.exported.file import OWN_DECODER
from detection.models.exported.grids import distances_from_cells, follows_cells
from detection.processing.layouts import (
    Layout,
    are_fractions,
    are_probabilities,
    are_whole,
    cell_count,
    columns_of,
)
from detection.utils.arrays import Array

_ENOUGH_BOXES = 20  # to tell anything from their statistics
_COARSE_STEP = 0.05  # of quantised scores
_FURTHER = 1.3  # a box format is ruled out if it puts boxes this much further from their cells
_CELL_CORNER = 6  # pixels more, since some heads centre their boxes on the corners of the cells
_Choice = TypeVar("_Choice")


def layout_values(columns: Columns) -> dict[str, Any]:
    """Returns the config keys that ask for this reading."""
    layout = columns.layout
    units = {True: "fractions", False: "pixels", None: "auto"}[layout.in_fractions]
    return {
        "decode.columns": columns.text or "auto",
        "decode.transposed": layout.is_transposed if columns.text else "auto",
        "decode.boxes": layout.box_format,
        "decode.units": units,
        "decode.scores": "probabilities" if layout.activation == "none" else layout.activation,
    }


def score_step(columns: Columns) -> float | None:
    """Returns the scores' quantisation step, if it is too coarse for them."""
    match = columns.match
    step = match.file.graph.outputs[match.outputs[columns.layout.scores.output]].step
    is_coarse = step is not None and step > _COARSE_STEP
    return (
        step if is_coarse and columns.layout.boxes.output == columns.layout.scores.output else None
    )


def readings_of(columns: Columns, wanted: DecodeSettings, names: int | None) -> list[Columns]:
    """Lists the readings with these columns, the likeliest first.

    Args:
        names: The number of class names, if there are any.
    """
    match, layout, is_usual = columns.match, columns.layout, not columns.text
    file = match.file
    layout = replace(layout, has_coarse_scores=score_step(columns) is not None)
    tables = layout.tables([file.trial[output] for output in match.outputs], 0)
    if not all(np.isfinite(table).all() for table in tables):  # the run will say so
        return [replace(columns, layout=layout)] if is_usual else []
    is_checked = wanted.columns == "auto" and (layout.labels or not is_usual)
    if is_checked and not _fits(layout, tables, match.classes, names):
        return []

    def choose(setting: _Choice | str, usual: _Choice, allowed: Sequence[_Choice]) -> list[Any]:
        if setting != "auto":
            return [setting]
        is_kept = is_usual and (usual in allowed or not allowed)
        return [usual, *(x for x in allowed if x != usual)] if is_kept else list(allowed)

    activation = "none" if wanted.scores == "probabilities" else wanted.scores
    activations = choose(activation, layout.activation, _activations(layout, tables, match.classes))
    if is_usual and activations[0] == layout.activation:  # the others would change the classes
        activations = activations[:1]
    boxes = columns_of(tables, layout.boxes, 4).astype(np.float32)
    units, allowed = _box_encodings(columns, boxes, wanted)
    formats = choose(wanted.boxes, layout.box_format, allowed)
    readings = [
        _with_choices(columns, replace(layout, activation=x, in_fractions=units, box_format=y))
        for x, y in itertools.product(activations, formats)
    ]
    counts = (None, len(file.class_names or ()))
    return [x for x in readings if is_usual or not file.class_names or x.match.classes in counts]


def _box_encodings(
    columns: Columns, boxes: Array, wanted: DecodeSettings
) -> tuple[bool | None, list[str]]:
    """Returns whether the boxes are in fractions, and the formats that they may have."""
    file, layout, is_usual = columns.match.file, columns.layout, not columns.text
    if wanted.boxes == "grid" or (layout.box_format == "grid" and wanted.boxes == "auto"):
        return False, ["grid"]
    shown, size = boxes[boxes.any(axis=1)], file.trial_size
    in_fractions = are_fractions(shown) if len(shown) else None
    if wanted.units != "auto":
        in_fractions = wanted.units == "fractions"
    elif in_fractions is None and is_usual and not layout.labels:
        in_fractions = layout.in_fractions
    distances = distances_from_cells(boxes * (*size, *size) if in_fractions else boxes, size)

    looks_raw = len(shown) >= _ENOUGH_BOXES and (in_fractions or (shown < 0).mean() > 0.2)
    is_vouched_for = wanted.units != "auto" or (is_usual and layout.in_fractions)
    if distances and looks_raw and not (follows_cells(distances) or is_vouched_for):
        if layout.objectness and len(boxes) == cell_count(size) and (shown < 0).any():
            return False, ["grid"]
        raise file.refusal(
            "gives boxes that are not decoded: they do not follow their grid cells",
            f"Export it with its box decoding. {OWN_DECODER}",
        )
    named = box_format_in_name(file)
    slack = _CELL_CORNER / min(size) if is_usual or layout.objectness else 0.001
    return in_fractions, [named] if named else _formats(shown, distances, slack)


def _with_choices(columns: Columns, layout: Layout) -> Columns:
    """With softmax, the last column is the background, and no class."""
    background = (layout.activation == "softmax") - (columns.layout.activation == "softmax")
    classes = columns.match.classes and columns.match.classes - background
    return replace(columns, layout=layout, match=replace(columns.match, classes=classes))


def _fits(layout: Layout, tables: Sequence[Array], classes: int | None, names: int | None) -> bool:
    """Tells whether the columns hold what the layout says they do."""
    if layout.labels:
        scores, labels = layout.scores_and_labels(tables)
        is_one_class_yolo = layout.nms == "yolometer" and len(labels) and (labels == 1).all()
        is_plausible = are_whole(labels) and labels.min(initial=0) >= -1 and not is_one_class_yolo
        return is_plausible and bool(layout.has_coarse_scores or scores.max(initial=0) <= 1.01)
    assert classes
    scores = columns_of(tables, layout.scores, classes)
    is_one_table = layout.boxes.output == layout.scores.output
    if not is_one_table:
        return True
    width = tables[layout.boxes.output].shape[1]
    if width == 6 and are_whole(scores[:, -1]) and not (scores[:, -1] == 1).all():
        return False
    if names in (width - 4, width - 5) and layout.nms == "yolometer":
        return classes == names
    has_objectness = shows_objectness(tables[layout.boxes.output])
    return has_objectness in (None, layout.objectness is not None)


def shows_objectness(table: Array) -> bool | None:
    """Tells whether the fifth column is an objectness, or None if the values leave that open.

    Class scores that are conditional on an objectness stay high in the background.
    """
    if table.shape[1] < 6 or len(np.unique(table[:, 4:6], axis=0)) < _ENOUGH_BOXES:
        return True if len(table) and (table[:, 4] == 1).all() else None
    if not are_probabilities(table[:, 4:]):
        return None
    first, best = np.median(table[:, 4]), np.median(table[:, 5:].max(axis=1))
    if first == 1 or best > max(0.05, 20 * first):
        return True
    return False if best < 0.002 else None


def _activations(layout: Layout, tables: Sequence[Array], classes: int | None) -> list[str]:
    if layout.labels:
        scores, labels = layout.scores_and_labels(tables)
        scores = scores[labels != -1]
    else:
        scores = columns_of(tables, layout.scores, classes or 1)
    if layout.has_coarse_scores or are_probabilities(scores):
        return ["none"] if layout.activation == "none" else []
    if layout.activation != "none":
        return [layout.activation]
    # Most logits are of the background. Values that are mostly positive are something else.
    if np.median(scores) >= 0:
        return []
    has_queries = layout.nms == "none" and not (layout.labels or layout.objectness)
    return ["sigmoid", "softmax"] if has_queries and (classes or 0) > 1 else ["sigmoid"]


def _formats(boxes: Array, distances: dict[str, float], slack: float) -> list[str]:
    """The box formats that remain. `boxes` are those that are not all zero."""
    if follows_cells(distances):
        limit = _FURTHER * min(distances.values()) + slack
        return sorted((x for x in distances if distances[x] <= limit), key=distances.__getitem__)
    is_telling = len(np.unique(boxes, axis=0)) >= _ENOUGH_BOXES
    if is_telling and (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() < 0.5:
        return [x for x in BOX_FORMATS if x not in ("xyxy", "yxyx")]
    return list(BOX_FORMATS)
