"""Where a detector's outputs hold boxes, scores and labels, and the decoder that reads them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from detection.processing.nms import Thresholds, not_finite, sigmoid, survivors
from detection.processing.preprocessing import Placement
from detection.structures import Detections, Size
from detection.utils.arrays import Array, as_array
from detection.utils.errors import InputError

GRID_STRIDES = (8, 16, 32)
_ROUNDING = 0.01  # how far a probability in FP16 or int8 may lie outside 0 to 1
LARGEST_FRACTION = 8  # of the input's side, for a box that reaches far beyond the image


class Field(NamedTuple):
    """An output, and the first of the field's columns in it."""

    output: int = 0
    column: int = 0


@dataclass(frozen=True)
class Layout:
    """How to read a detector's outputs. Each is (batch, rows, columns), or (batch, rows).

    Attributes:
        scores: A column for each class, or one column if there are `labels`.
        image: Each row's index in the batch, where one table holds all images' rows.
        count: The number of rows that are in use.
        box_format: A value of `decode.boxes`, or "grid" for YOLOX's offsets and log sizes in cells.
        in_fractions: Boxes are in fractions of the input's sides, not in its pixels. None leaves
            that to each image's boxes, for a file that has not yet shown any.
        activation: What makes probabilities of the scores. With softmax, a last column stands for
            the background, and a row gives only its best class.
        is_transposed: The outputs are (batch, columns, rows).
        nms: "yolometer" for raw boxes, "model" if it has applied its own, or "none".
        best: The most detections that the model's reference code keeps.
        class_offset: The label of the first class. Labels that then have no class are dropped.
        has_coarse_scores: They are quantised so coarsely that they may be rounded to above 1.
    """

    boxes: Field
    scores: Field
    labels: Field | None = None
    objectness: Field | None = None
    image: Field | None = None
    count: Field | None = None
    box_format: str = "xyxy"
    in_fractions: bool | None = False
    activation: str = "none"  # or sigmoid, or softmax
    is_transposed: bool = False
    has_batch_axis: bool = True
    nms: str = "yolometer"
    best: int | None = None
    class_offset: int = 0
    has_coarse_scores: bool = False

    def tables(self, outputs: Sequence[Array], index: int) -> list[Array]:
        """Returns one image's part of each output, as (rows, columns)."""
        if self.image:
            tables = [output.reshape(-1, output.shape[-1]) for output in outputs]
            in_image = columns_of(tables, self.image)[:, 0] == index
            return [table[in_image] for table in tables]
        parts = [np.atleast_1d(x[index] if self.has_batch_axis else x) for x in outputs]
        tables = [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts]
        if self.count:
            rows = max(int(np.nan_to_num(columns_of(tables, self.count)[0, 0])), 0)
            return [table[:rows] for table in tables]
        return [table.T for table in tables] if self.is_transposed else tables

    def scores_and_labels(self, tables: Sequence[Array]) -> tuple[Array, Array]:
        """Returns those two columns."""
        scores, labels = self._listed_columns(tables)
        return (labels, scores) if self.are_swapped(tables) else (scores, labels)

    def are_swapped(self, tables: Sequence[Array]) -> bool:
        """Exporters differ in the order of scores and labels, and labels are whole."""
        scores, labels = self._listed_columns(tables)
        return are_whole(scores) and not are_whole(labels)

    def _listed_columns(self, tables: Sequence[Array]) -> list[Array]:
        assert self.labels
        return [columns_of(tables, field)[:, 0] for field in (self.scores, self.labels)]


@dataclass
class LayoutDecoder:
    """Reads any `Layout`, and applies those of the thresholds that fit it."""

    layout: Layout
    classes: int
    thresholds: Thresholds
    labels: tuple[int, ...] | None = field(default=None, kw_only=True)

    def __call__(self, outputs: Sequence[Any], placements: Sequence[Placement]) -> list[Detections]:
        """Decodes a batch. Outputs beyond the placements are padding, and are ignored."""
        arrays = [as_array(output) for output in outputs]
        if self.layout.has_batch_axis and (count := min(map(len, arrays))) < len(placements):
            raise InputError(
                f"The model returned outputs for only {count} of the {len(placements)} images in a "
                f"batch. Use --batch-size {count}."
            )
        return [
            self._decode(self.layout.tables(arrays, index), placement)
            for index, placement in enumerate(placements)
        ]

    def with_thresholds(self, confidence: float | None, iou: float | None) -> "LayoutDecoder":
        return replace(self, thresholds=self.thresholds.changed(confidence, iou))

    def _decode(self, tables: Sequence[Array], placement: Placement) -> Detections:
        layout, thresholds = self.layout, self.thresholds
        rows, scores, labels = self._listed(tables) if layout.labels else self._by_class(tables)
        if layout.class_offset or self.labels:
            labels = labels - layout.class_offset
            has_class = np.isin(labels, self.labels or range(self.classes))
            rows, scores, labels = rows[has_class], scores[has_class], labels[has_class]
        limit = min(thresholds.max_detections, layout.best or thresholds.max_detections)
        boxes = self._corners(columns_of(tables, layout.boxes, 4), rows, placement.canvas)
        if layout.nms == "yolometer":
            kept = survivors(boxes, scores, labels, thresholds.iou, limit)
        else:
            kept = np.argsort(-scores, kind="stable")[:limit]
        return Detections(
            placement.to_original(boxes[kept]), np.minimum(scores[kept], 1), labels[kept]
        )

    def _listed(self, tables: Sequence[Array]) -> tuple[Array, Array, Array]:
        """The rows above the threshold, with their scores and labels, from final detections."""
        scores, labels = self.layout.scores_and_labels(tables)
        scores = self._probabilities(np.where(labels == -1, 0, self._activated(scores)))  # -1 pads
        rows = np.flatnonzero(scores > self.thresholds.score)
        labels, last = labels[rows], self.classes - 1 + max(self.layout.class_offset, 0)
        if len(wrong := labels[(labels % 1 != 0) | (labels < 0) | (labels > last)]):
            raise InputError(
                f"The model returned the label {wrong[0]:g}, but its classes were assumed to be 0 "
                f"to {self.classes - 1}. Give its class names with --class-name-path, or check "
                "--family."
            )
        return rows, scores[rows], labels.astype(np.int64)

    def _by_class(self, tables: Sequence[Array]) -> tuple[Array, Array, Array]:
        """Like `_listed`, from a score for each class. A row may be kept for several classes."""
        layout, thresholds = self.layout, self.thresholds
        table = columns_of(tables, layout.scores, self.classes + (layout.activation == "softmax"))
        table = self._activated(table)
        # Few rows can pass, so they are found by one value each before any is copied.
        if layout.objectness:
            bounds = self._probabilities(
                self._activated(columns_of(tables, layout.objectness)[:, 0])
            )
            rows = np.flatnonzero(bounds > thresholds.min_objectness)
        else:
            bounds = self._probabilities(table.astype(np.float32, copy=False).max(axis=1))
            rows = np.flatnonzero(bounds > thresholds.score)
        if thresholds.max_boxes and layout.nms == "yolometer":
            rows = rows[np.argsort(-bounds[rows], kind="stable")[: thresholds.max_boxes]]
        scores = self._probabilities(table[rows])
        if layout.objectness:
            scores *= bounds[rows, None]
        chosen, labels = np.divmod(np.flatnonzero(scores > thresholds.score), self.classes)
        return rows[chosen], scores[chosen, labels], labels

    def _corners(self, table: Array, rows: Array, canvas: Size) -> Array:
        """Those rows' x1, y1, x2, y2 in the input's pixels."""
        layout, boxes = self.layout, table[rows].astype(np.float32)
        if layout.box_format == "grid":
            if len(grid := grid_of(canvas)) != len(table):
                raise InputError(
                    f"The model gave {len(table)} rows, but YOLOX's strides give {len(grid)} at "
                    f"{canvas}. Check --family."
                )
            cells, strides = grid[rows, :2], grid[rows, 2:]
            sizes = np.exp(np.minimum(boxes[:, 2:], 30))  # so that a box's area stays finite
            boxes = np.hstack([boxes[:, :2] + cells, sizes]) * strides
        if not np.isfinite(boxes).all():
            raise not_finite()
        in_fractions = are_fractions(boxes) if layout.in_fractions is None else layout.in_fractions
        boxes = corners_of(boxes, "cxcywh" if layout.box_format == "grid" else layout.box_format)
        return boxes * np.array([*canvas, *canvas], np.float32) if in_fractions else boxes

    def _activated(self, scores: Array) -> Array:
        if self.layout.activation == "none":
            return scores
        logits = scores.astype(np.float32)
        if self.layout.activation == "sigmoid":
            return sigmoid(logits)
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        objects = (exponentials / exponentials.sum(axis=1, keepdims=True))[:, :-1]
        return objects * (np.arange(objects.shape[1]) == objects.argmax(axis=1)[:, None])

    def _probabilities(self, values: Array) -> Array:
        """Copies scores as FP32. Raises InputError outside 0 to 1: the outputs are misread."""
        values = values.astype(np.float32, order="C")
        least, most = values.min(initial=0), values.max(initial=0)
        if not np.isfinite([least, most]).all():
            raise not_finite()
        if self.layout.has_coarse_scores:
            return values.clip(0, 1)
        if not are_probabilities(np.array([least, most])):
            raise InputError(
                f"The model returned the score {most if most > 1 else least:g}, which is not "
                "between 0 and 1, so its outputs do not match the family that it is read as. Check "
                "--family, or decode them yourself with Detector.from_callable."
            )
        return values


def corners_of(boxes: Array, box_format: str) -> Array:
    """Converts (N, 4) boxes in one of the formats of `decode.boxes` to x1, y1, x2, y2."""
    boxes = boxes[:, [1, 0, 3, 2]] if box_format in ("yxyx", "cycxhw") else boxes
    first, second = boxes[:, :2], boxes[:, 2:]
    if box_format.startswith("c"):
        return np.hstack([first - second / 2, first + second / 2])
    return np.hstack([first, first + second]) if box_format == "xywh" else boxes


def are_whole(values: Array) -> bool:
    return bool((values == np.round(values)).all())


def are_probabilities(values: Array) -> bool:
    return bool(values.min(initial=0) >= -_ROUNDING and values.max(initial=0) <= 1 + _ROUNDING)


def are_fractions(boxes: Array) -> bool:
    return bool(np.abs(boxes).max(initial=0) <= LARGEST_FRACTION)


def cell_count(size: Size, strides: Sequence[int] = GRID_STRIDES) -> int:
    """The number of grid cells on all levels of a feature pyramid."""
    return sum(-(-size.width // stride) * -(-size.height // stride) for stride in strides)


@cache
def grid_of(size: Size) -> Array:
    """Each cell's column, row and stride. They run by stride, then row, then column."""
    return np.array(
        [
            (column, row, stride)
            for stride in GRID_STRIDES
            for row in range(-(-size.height // stride))
            for column in range(-(-size.width // stride))
        ],
        np.float32,
    )


def columns_of(tables: Sequence[Array], first: Field, count: int = 1) -> Array:
    return tables[first.output][:, first.column : first.column + count]
