"""Where a detector's outputs hold boxes, scores and labels, and the decoder that reads them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from detection.processing.nms import Thresholds, not_finite, survivors
from detection.processing.preprocessing import Placement
from detection.structures import Detections, Size
from detection.utils.arrays import Array, as_array
from detection.utils.errors import InputError

GRID_STRIDES = (8, 16, 32)
_ROUNDING = 0.01  # how far a probability in FP16 or int8 may lie outside 0 to 1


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
        box_format: x1, y1, x2, y2; centre and size; or YOLOX's offsets and log sizes in cells.
        in_fractions: Boxes are in fractions of the input's sides, not in its pixels.
        activation: What makes probabilities of the scores. With softmax, a last column stands for
            the background, and a row gives only its best class.
        is_transposed: The outputs are (batch, columns, rows).
        nms: "yolometer" for raw boxes, "model" if it has applied its own, or "none".
        best: The most detections that the model's reference code keeps.
    """

    boxes: Field
    scores: Field
    labels: Field | None = None
    objectness: Field | None = None
    image: Field | None = None
    box_format: Literal["corners", "centres", "grid"] = "corners"
    in_fractions: bool = False
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    is_transposed: bool = False
    has_batch_axis: bool = True
    nms: str = "yolometer"
    best: int | None = None


@dataclass
class LayoutDecoder:
    """Reads any `Layout`, and applies those of the thresholds that fit it."""

    layout: Layout
    classes: int
    thresholds: Thresholds

    def __call__(self, outputs: Sequence[Any], placements: Sequence[Placement]) -> list[Detections]:
        """Decodes a batch. Outputs beyond the placements are padding, and are ignored."""
        arrays = [as_array(output) for output in outputs]
        if self.layout.has_batch_axis and (count := min(map(len, arrays))) < len(placements):
            raise InputError(
                f"The model returned outputs for only {count} of the {len(placements)} images in a "
                f"batch. Use --batch-size {count}."
            )
        return [
            self._decode(self._tables(arrays, index), placement)
            for index, placement in enumerate(placements)
        ]

    def with_thresholds(self, confidence: float | None, iou: float | None) -> "LayoutDecoder":
        return replace(self, thresholds=self.thresholds.changed(confidence, iou))

    def _tables(self, outputs: Sequence[Array], index: int) -> list[Array]:
        """One image's part of each output, as (rows, columns)."""
        layout = self.layout
        parts = [output[index] if layout.has_batch_axis else output for output in outputs]
        tables = [part.reshape(*part.shape[:1], math.prod(part.shape[1:])) for part in parts]
        if layout.image:
            in_image = _columns(tables, layout.image)[:, 0] == index
            return [table[in_image] for table in tables]
        return [table.T for table in tables] if layout.is_transposed else tables

    def _decode(self, tables: Sequence[Array], placement: Placement) -> Detections:
        layout, thresholds = self.layout, self.thresholds
        rows, scores, labels = self._listed(tables) if layout.labels else self._by_class(tables)
        limit = min(thresholds.max_detections, layout.best or thresholds.max_detections)
        boxes = self._corners(_columns(tables, layout.boxes, 4), rows, placement.canvas)
        if layout.nms == "yolometer":
            kept = survivors(boxes, scores, labels, thresholds.iou, limit)
        else:
            kept = np.argsort(-scores, kind="stable")[:limit]
        return Detections(
            placement.to_original(boxes[kept]), np.minimum(scores[kept], 1), labels[kept]
        )

    def _listed(self, tables: Sequence[Array]) -> tuple[Array, Array, Array]:
        """The rows above the threshold, with their scores and labels, from final detections."""
        assert self.layout.labels
        scores = _probabilities(_columns(tables, self.layout.scores)[:, 0])
        rows = np.flatnonzero(scores > self.thresholds.score)
        labels = _columns(tables, self.layout.labels)[rows, 0]
        if len(wrong := labels[(labels % 1 != 0) | (labels < 0) | (labels >= self.classes)]):
            raise InputError(
                f"The model returned the label {wrong[0]:g}, but its classes were assumed to be 0 "
                f"to {self.classes - 1}. Give its class names with --class-name-path, or check "
                "--family."
            )
        return rows, scores[rows], labels.astype(np.int64)

    def _by_class(self, tables: Sequence[Array]) -> tuple[Array, Array, Array]:
        """Like `_listed`, from a score for each class. A row may be kept for several classes."""
        layout, thresholds = self.layout, self.thresholds
        table = _columns(tables, layout.scores, self.classes + (layout.activation == "softmax"))
        if layout.activation != "none":
            table = _activated(table.astype(np.float32), layout.activation)
        # Few rows can pass, so they are found by one value each before any is copied.
        if layout.objectness:
            bounds = _probabilities(_columns(tables, layout.objectness)[:, 0])
            rows = np.flatnonzero(bounds > thresholds.min_objectness)
        else:
            bounds = _probabilities(table.astype(np.float32, copy=False).max(axis=1))
            rows = np.flatnonzero(bounds > thresholds.score)
        if thresholds.max_boxes and layout.nms == "yolometer":
            rows = rows[np.argsort(-bounds[rows], kind="stable")[: thresholds.max_boxes]]
        scores = _probabilities(table[rows])
        if layout.objectness:
            scores *= bounds[rows, None]
        chosen, labels = np.divmod(np.flatnonzero(scores > thresholds.score), self.classes)
        return rows[chosen], scores[chosen, labels], labels

    def _corners(self, table: Array, rows: Array, canvas: Size) -> Array:
        """Those rows' x1, y1, x2, y2 in the input's pixels."""
        layout, boxes = self.layout, table[rows].astype(np.float32)
        if layout.box_format == "grid":
            if len(grid := _grid(canvas)) != len(table):
                raise InputError(
                    f"The model gave {len(table)} rows, but YOLOX's strides give {len(grid)} at "
                    f"{canvas}. Check --family."
                )
            cells, strides = grid[rows, :2], grid[rows, 2:]
            sizes = np.exp(np.minimum(boxes[:, 2:], 30))  # so that a box's area stays finite
            boxes = np.hstack([boxes[:, :2] + cells, sizes]) * strides
        if not np.isfinite(boxes).all():
            raise not_finite()
        if layout.box_format != "corners":
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        return boxes * np.array([*canvas, *canvas], np.float32) if layout.in_fractions else boxes


def cell_count(size: Size, strides: Sequence[int] = GRID_STRIDES) -> int:
    """The number of grid cells on all levels of a feature pyramid."""
    return sum(-(-size.width // stride) * -(-size.height // stride) for stride in strides)


@cache
def _grid(size: Size) -> Array:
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


def _columns(tables: Sequence[Array], field: Field, count: int = 1) -> Array:
    return tables[field.output][:, field.column : field.column + count]


def _activated(logits: Array, activation: str) -> Array:
    if activation == "sigmoid":
        return 1 / (1 + np.exp(np.minimum(-logits, 80)))
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    objects = (exponentials / exponentials.sum(axis=1, keepdims=True))[:, :-1]
    return objects * (np.arange(objects.shape[1]) == objects.argmax(axis=1)[:, None])


def _probabilities(values: Array) -> Array:
    """Copies scores as FP32. Raises InputError outside 0 to 1: the outputs are misread."""
    values = values.astype(np.float32, order="C")
    least, most = values.min(initial=0), values.max(initial=0)
    if not np.isfinite([least, most]).all():
        raise not_finite()
    if least < -_ROUNDING or most > 1 + _ROUNDING:
        raise InputError(
            f"The model returned the score {most if most > 1 else least:g}, which is not between 0 "
            "and 1, so its outputs do not match the family that it is read as. Check --family, or "
            "decode them yourself with Detector.from_callable."
        )
    return values
