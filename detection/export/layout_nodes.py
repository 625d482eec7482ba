"""The ONNX nodes that read any `Layout`, as `LayoutDecoder` does in NumPy."""

from collections.abc import Sequence

import numpy as np

from detection.models.onnx.builder import INPUT, GraphBuilder
from detection.processing.layouts import LARGEST_FRACTION, Field, Layout, grid_of
from detection.processing.nms import Thresholds
from detection.structures import Size


def add_layout(
    graph: GraphBuilder,
    outputs: Sequence[str],
    widths: Sequence[int],
    layout: Layout,
    classes: int,
    labels: Sequence[int],
    thresholds: Thresholds,
    size: Size,
) -> tuple[str, str]:
    """Returns corners (batch, N, 4) in the input's pixels, and scores (batch, N, labels).

    Args:
        widths: The number of columns of each output's table.
        labels: Those of the model's `classes` that are kept.
        size: The input's, on which only the box format `grid` depends.
    """
    tables = [_table(graph, *pair, layout) for pair in zip(outputs, widths, strict=True)]

    def columns(field: Field, count: int = 1) -> str:
        return graph.slice(tables[field.output], 2, field.column, field.column + count)

    def activated(values: str) -> str:
        return graph.node("Sigmoid", values) if layout.activation == "sigmoid" else values

    wanted = np.add(labels, layout.class_offset)
    if layout.labels:
        is_of_class = graph.node("Equal", columns(layout.labels), wanted.astype(np.float32))
        scores = _where(graph, is_of_class, activated(columns(layout.scores)))
    else:
        if layout.activation == "softmax":
            scores = _best_class(graph, columns(layout.scores, classes + 1), classes)
        else:
            scores = activated(columns(layout.scores, classes))
        if wanted.tolist() != list(range(classes)):
            scores = graph.node("Gather", scores, wanted.clip(0, classes - 1), axis=2)
            scores = graph.node("Mul", scores, ((wanted >= 0) & (wanted < classes)) * 1.0)
    if layout.objectness:
        objectness = activated(columns(layout.objectness))
        passes = graph.node("Greater", objectness, float(thresholds.objectness))
        scores = graph.node("Mul", scores, _where(graph, passes, objectness))
    if layout.count:
        rows = graph.node("Range", 0, graph.node("Gather", graph.node("Shape", scores), 1), 1)
        rows = graph.cast(graph.node("Reshape", rows, [1, -1, 1]), np.float32)
        scores = _where(graph, graph.node("Less", rows, columns(layout.count)), scores)
    corners = _corners(graph, columns(layout.boxes, 4), layout, size)
    # One more row, which scores 0, keeps the nodes after these from meeting an empty table.
    corners, scores = (graph.node("Pad", x, [0, 0, 0, 0, 1, 0]) for x in (corners, scores))
    return corners, scores


def _table(graph: GraphBuilder, output: str, width: int, layout: Layout) -> str:
    """Returns an output as float32 (batch, rows, columns). One without a batch is one image's."""
    values = graph.cast(output, np.float32)
    if layout.is_transposed:
        return graph.node("Transpose", values, perm=[0, 2, 1])
    rows = graph.node("Reshape", values, [-1, width])
    if not layout.has_batch_axis:
        return graph.node("Unsqueeze", rows, [0])
    batch = graph.node("Gather", graph.node("Shape", INPUT), [0])
    return graph.node("Reshape", rows, graph.node("Concat", batch, [-1, width], axis=0))


def _where(graph: GraphBuilder, condition: str, values: str) -> str:
    return graph.node("Mul", graph.cast(condition, np.float32), values)


def _best_class(graph: GraphBuilder, logits: str, classes: int) -> str:
    """After a softmax whose last column is the background, a row gives only its best class."""
    scores = graph.slice(graph.node("Softmax", logits, axis=2), 2, 0, classes)
    best = graph.node("ArgMax", scores, axis=2, keepdims=1)
    return _where(graph, graph.node("Equal", best, np.arange(classes)), scores)


def _corners(graph: GraphBuilder, boxes: str, layout: Layout, size: Size) -> str:
    kind = layout.box_format
    if kind in ("yxyx", "cycxhw"):
        boxes = graph.node("Gather", boxes, [1, 0, 3, 2], axis=2)
    first, second = graph.slice(boxes, 2, 0, 2), graph.slice(boxes, 2, 2, 4)
    if kind == "grid":
        cells, strides = grid_of(size)[:, :2], grid_of(size)[:, 2:]
        first = graph.node("Mul", graph.node("Add", first, cells), strides)
        second = graph.node("Mul", graph.node("Exp", graph.node("Min", second, 30.0)), strides)
    if kind == "grid" or kind.startswith("c"):
        halves = graph.node("Mul", second, 0.5)
        first, second = graph.node("Sub", first, halves), graph.node("Add", first, halves)
    elif kind == "xywh":
        second = graph.node("Add", first, second)
    corners = graph.node("Concat", first, second, axis=2)
    if layout.in_fractions is False:
        return corners
    sides = graph.cast(graph.node("Gather", graph.node("Shape", INPUT), [3, 2, 3, 2]), np.float32)
    if layout.in_fractions is None:
        is_large = graph.node("Greater", graph.node("Abs", boxes), float(LARGEST_FRACTION))
        large = graph.node("ReduceSum", graph.cast(is_large, np.float32), [1, 2])
        sides = graph.node("Where", graph.node("Greater", large, 0.0), 1.0, sides)
    return graph.node("Mul", corners, sides)
