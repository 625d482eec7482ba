"""A whole ONNX model: the network, and as much of the post-processing as is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from detection.export.layout_nodes import add_layout
from detection.export.onnx_source import OnnxSource
from detection.export.table_source import TableSource
from detection.models.exported.own_export import OwnExport
from detection.models.onnx.builder import INPUT, Dimension, GraphBuilder
from detection.models.onnx.reading import copy_of
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import sample_batch
from detection.structures import DistanceHead, Head, Size

CANDIDATES = "candidates"
CELLS = "output0"  # as Ultralytics' exports name the same table, so that it can take their place
DETECTIONS = ("boxes", "scores", "labels", "count")


def add_decoding(
    graph: GraphBuilder,
    maps: Sequence[str],
    heads: Sequence[Head],
    classes: int,
    images: str,
    fixed: tuple[Size, Sequence[Size]] | None,
) -> None:
    """Adds `candidates`, (batch, N, 5 + classes). `fixed` is the input's size and each map's."""
    fields = 5 + classes
    decoded = []
    for index, (raw, head) in enumerate(zip(maps, heads, strict=True)):
        cells, cell_size = (
            _fixed_grid(fixed[0], fixed[1][index]) if fixed else _grid(graph, images, raw)
        )
        anchors = np.array(head.anchors, np.float32).reshape(1, -1, 1, 2)
        logits = graph.node("Reshape", raw, [0, len(head.anchors), fields, -1])
        logits = graph.node("Transpose", logits, perm=[0, 1, 3, 2])  # batch, anchor, cell, field
        squashed = graph.node("Sigmoid", logits)

        if head.sizes == "yolox":
            offsets = graph.slice(logits, 3, 0, 2)
        else:
            offsets = graph.node("Mul", graph.slice(squashed, 3, 0, 2), float(head.scale_xy))
            offsets = graph.node("Sub", offsets, (head.scale_xy - 1) / 2)
        centres = graph.node("Mul", graph.node("Add", offsets, cells), cell_size)
        if head.sizes == "squared":
            sides = graph.slice(squashed, 3, 2, 4)
            sizes = graph.node("Mul", graph.node("Mul", sides, sides), 4 * anchors)
        else:
            capped = graph.node("Min", graph.slice(logits, 3, 2, 4), 30.0)
            sizes = graph.node("Mul", graph.node("Exp", capped), anchors)
        rows = graph.node("Concat", centres, sizes, graph.slice(squashed, 3, 4, fields), axis=3)
        decoded.append(graph.node("Reshape", rows, [0, -1, fields]))
    graph.node("Concat", *decoded, axis=1, name=CANDIDATES)


def add_distance_decoding(
    graph: GraphBuilder,
    maps: Sequence[str],
    heads: Sequence[DistanceHead],
    classes: int,
    fixed: Sequence[Size] | None,
) -> None:
    """Adds `output0`, (batch, 4 + classes, N). `fixed` is each level's size."""
    boxes, logits, bins = [], [], heads[0].bins
    for index, head in enumerate(heads):
        distances, by_class = maps[2 * index : 2 * index + 2]
        logits.append(graph.node("Reshape", by_class, [0, classes, -1]))
        sides = graph.node("Reshape", distances, [0, 4, bins, -1])
        if bins > 1:
            weights = graph.node(
                "Softmax", graph.node("Transpose", sides, perm=[0, 2, 1, 3]), axis=1
            )
            steps = np.arange(bins, dtype=np.float32).reshape(1, bins, 1, 1)
            sides = graph.node("Conv", weights, steps, kernel_shape=[1, 1])
        sides = graph.node("Reshape", sides, [0, 4, -1])
        before, after = graph.slice(sides, 1, 0, 2), graph.slice(sides, 1, 2, 4)
        cells = (
            _fixed_grid(fixed[index], fixed[index]) if fixed else _grid(graph, INPUT, by_class)
        )[0]
        corners = graph.node("Transpose", graph.node("Reshape", cells, [1, -1, 2]), perm=[0, 2, 1])
        offsets = graph.node("Mul", graph.node("Sub", after, before), 0.5)
        centres = graph.node("Add", offsets, graph.node("Add", corners, 0.5))
        in_cells = graph.node("Concat", centres, graph.node("Add", before, after), axis=1)
        boxes.append(graph.node("Mul", in_cells, float(head.stride)))
    scores = graph.node("Sigmoid", graph.node("Concat", *logits, axis=2))
    graph.node("Concat", graph.node("Concat", *boxes, axis=2), scores, axis=1, name=CELLS)


def _fixed_grid(image: Size, grid: Size) -> tuple[object, object]:
    """Each cell's column and row, and a cell's width and height in pixels."""
    cells = np.stack(np.meshgrid(np.arange(grid.width), np.arange(grid.height)), axis=-1)
    return cells.reshape(1, 1, -1, 2).astype(np.float32), np.divide(image, grid).reshape(1, 1, 1, 2)


def _grid(graph: GraphBuilder, images: str, raw: str) -> tuple[str, str]:
    """Like `_fixed_grid`, but computed from the shapes at run time."""
    image, grid = (
        graph.node("Gather", graph.node("Shape", value), [3, 2]) for value in (images, raw)
    )
    columns, rows = graph.node("Gather", grid, 0), graph.node("Gather", grid, 1)
    numbers = graph.node("Range", 0, graph.node("Mul", columns, rows), 1)
    numbers = graph.node("Reshape", numbers, [1, 1, -1, 1])
    row = graph.node("Div", numbers, columns)
    column = graph.node("Sub", numbers, graph.node("Mul", row, columns))
    cells = graph.cast(graph.node("Concat", column, row, axis=3), np.float32)
    return cells, graph.node("Div", graph.cast(image, np.float32), graph.cast(grid, np.float32))


def _corners_and_scores(
    graph: GraphBuilder, table: str, classes: int, thresholds: Thresholds
) -> tuple[str, str]:
    """Returns (batch, N, 4) and (batch, N, classes), from `candidates` or `output0`."""
    rows = graph.node("Transpose", table, perm=[0, 2, 1]) if table == CELLS else table
    centres, halves = graph.slice(rows, 2, 0, 2), graph.node("Mul", graph.slice(rows, 2, 2, 4), 0.5)
    corners = graph.node(
        "Concat", graph.node("Sub", centres, halves), graph.node("Add", centres, halves), axis=2
    )
    if table == CELLS:
        return corners, graph.slice(rows, 2, 4, 4 + classes)
    objectness = graph.slice(rows, 2, 4, 5)
    passes = graph.cast(graph.node("Greater", objectness, float(thresholds.objectness)), np.float32)
    factor = graph.node("Mul", objectness, passes)
    return corners, graph.node("Mul", graph.slice(rows, 2, 5, 5 + classes), factor)


def add_best(
    graph: GraphBuilder, corners: str, scores: str, classes: int, thresholds: Thresholds
) -> None:
    """Like `add_nms`, for a one-to-one head: it takes the best pairs of a box and a class."""
    limit = thresholds.max_detections
    pairs = graph.node("Pad", graph.node("Reshape", scores, [0, -1]), [0, 0, 0, limit])
    top, best = graph.nodes("TopK", pairs, [limit], outputs=["best_scores", "best"], axis=1)
    found = graph.node("Greater", top, float(thresholds.score))
    counted, mask = graph.cast(found, np.int64), graph.cast(found, np.float32)
    graph.node("ReduceSum", counted, [1], keepdims=0, name="count")
    graph.node("Mul", top, mask, name="scores")
    best = graph.node("Mul", best, counted)  # which also keeps the padding from being looked up
    graph.node("Mod", best, classes, name="labels")
    rows = graph.node("Unsqueeze", graph.node("Div", best, classes), [2])
    boxes = graph.node("GatherElements", corners, graph.node("Tile", rows, [1, 1, 4]), axis=1)
    graph.node("Mul", boxes, graph.node("Unsqueeze", mask, [2]), name="boxes")


def add_nms(graph: GraphBuilder, corners: str, scores: str, thresholds: Thresholds) -> None:
    """Adds boxes (batch, K, 4), scores and labels (batch, K), best first, and count (batch).

    K is the most detections per image. Beyond an image's count, everything is zero.
    """
    limit = thresholds.max_detections
    scores = graph.node("Transpose", scores, perm=[0, 2, 1])
    limits = [limit], [float(thresholds.iou)], [float(thresholds.score)]
    kept = graph.node("NonMaxSuppression", corners, scores, *limits)  # rows of image, class, box

    # K rows that belong to no image keep every tensor below long enough, and never empty.
    kept = graph.node("Concat", np.zeros((limit, 3), np.int64), kept, axis=0)
    image = graph.node("Gather", kept, 0, axis=1)
    rows = graph.node("Range", 0, graph.node("Gather", graph.node("Shape", kept), 0), 1)
    is_real = graph.cast(graph.node("GreaterOrEqual", rows, limit), np.float32)
    kept_scores = graph.node("Mul", graph.node("GatherND", scores, kept), is_real)

    images = graph.node("Range", 0, graph.node("Gather", graph.node("Shape", corners), 0), 1)
    belongs = graph.node(
        "Equal", graph.node("Reshape", images, [-1, 1]), graph.node("Reshape", image, [1, -1])
    )
    per_image = graph.node(
        "Mul", graph.cast(belongs, np.float32), graph.node("Reshape", kept_scores, [1, -1])
    )
    best_scores, best = graph.nodes("TopK", per_image, [limit], outputs=["scores", "best"], axis=1)

    found = graph.node("Greater", best_scores, 0.0)
    counted = graph.cast(found, np.int64)
    graph.node("ReduceSum", counted, [1], keepdims=0, name="count")
    labels = graph.node("Gather", graph.node("Gather", kept, 1, axis=1), best)
    graph.node("Mul", labels, counted, name="labels")
    kept_boxes = graph.node("GatherND", corners, graph.node("Gather", kept, [0, 2], axis=1))
    mask = graph.node("Unsqueeze", graph.cast(found, np.float32), [2])
    graph.node("Mul", graph.node("Gather", kept_boxes, best), mask, name="boxes")


@dataclass(frozen=True)
class OnnxForm:
    outputs: str  # raw, decoded or nms
    size: Size
    thresholds: Thresholds
    batch_size: int
    dynamic_batch: bool = False
    dynamic_size: bool = False

    @property
    def batch(self) -> Dimension:
        return "batch" if self.dynamic_batch else self.batch_size


def build_onnx(raw_model: onnx.ModelProto, source: OnnxSource, form: OnnxForm) -> onnx.ModelProto:
    """Builds the model to export around the source's graph, `raw_model`, which it modifies."""
    description, classes, grids = source.description, source.classes, source.grids(form.size)
    graph, batch = _around(raw_model, source.channels, form), form.batch
    sides: Sequence[Dimension]
    if form.outputs == "raw":
        channels = [[len(head.anchors) * (5 + classes)] for head in description.heads]
        channels += [[4 * head.bins, classes] for head in description.distance_heads]
        names = iter(source.graph.outputs)
        for index, (counts, grid) in enumerate(zip(channels, grids, strict=True)):
            sides = (f"rows{index}", f"columns{index}") if form.dynamic_size else grid[::-1]
            for count in counts:
                graph.declare_output(next(names), [batch, count, *sides])
    else:
        table, axes = _add_table(graph, source, form, grids)
    if form.outputs == "decoded":
        graph.declare_output(table, [batch, *axes])
    elif form.outputs == "nms":
        corners, scores = _corners_and_scores(graph, table, classes, form.thresholds)
        _add_detections(graph, corners, scores, classes, description, form)
    return _finished(graph, raw_model, description, form)


def wrap_tables(source: TableSource, labels: Sequence[int], form: OnnxForm) -> onnx.ModelProto:
    """Builds the model to export around a graph whose outputs are tables. It keeps `labels`."""
    model, description, layout = copy_of(source.graph), source.description, source.layout
    assert description.classes is not None
    graph = _around(model, source.channels, form)
    examples = source.tables(sample_batch(form.batch_size, form.size, source.channels))
    tables = layout.tables(examples, 0)
    if layout.labels and layout.are_swapped(tables):
        layout = replace(layout, scores=layout.labels, labels=layout.scores)
    names = [f"table{number}" for number in range(len(tables))]
    widths = [table.shape[1] for table in tables]
    corners, scores = add_layout(
        graph, names, widths, layout, description.classes, labels, form.thresholds, form.size
    )
    _add_detections(graph, corners, scores, len(labels), description, form)
    return _finished(graph, model, replace(description, classes=len(labels)), form)


def _around(network: onnx.ModelProto, channels: int, form: OnnxForm) -> GraphBuilder:
    sides: Sequence[Dimension] = ("height", "width") if form.dynamic_size else form.size[::-1]
    for declarations in ("input", "output", "value_info"):
        network.graph.ClearField(declarations)
    graph = GraphBuilder(network.graph)
    graph.declare_input(INPUT, [form.batch, channels, *sides])
    return graph


def _add_detections(
    graph: GraphBuilder,
    corners: str,
    scores: str,
    classes: int,
    description: OwnExport,
    form: OnnxForm,
) -> None:
    if description.is_one_to_one:
        add_best(graph, corners, scores, classes, form.thresholds)
    else:
        add_nms(graph, corners, scores, form.thresholds)
    limit = form.thresholds.max_detections
    graph.declare_output("boxes", [form.batch, limit, 4])
    graph.declare_output("scores", [form.batch, limit])
    graph.declare_output("labels", [form.batch, limit], np.int64)
    graph.declare_output("count", [form.batch], np.int64)


def _finished(
    graph: GraphBuilder, network: onnx.ModelProto, description: OwnExport, form: OnnxForm
) -> onnx.ModelProto:
    thresholds = form.thresholds if form.outputs == "nms" else None
    description = replace(description, outputs=form.outputs, thresholds=thresholds)
    return graph.model(description.as_metadata(), network)


def _add_table(
    graph: GraphBuilder, source: OnnxSource, form: OnnxForm, grids: Sequence[Size]
) -> tuple[str, list[Dimension]]:
    """Decodes all boxes. Returns the name of the result, and its axes after the batch."""
    maps, classes = source.graph.outputs, source.classes
    cells = [grid.width * grid.height for grid in grids]
    if distance_heads := source.description.distance_heads:
        fixed = None if form.dynamic_size else grids
        add_distance_decoding(graph, maps, distance_heads, classes, fixed)
        return CELLS, [4 + classes, "boxes" if form.dynamic_size else sum(cells)]
    heads = source.description.heads
    add_decoding(
        graph, maps, heads, classes, INPUT, None if form.dynamic_size else (form.size, grids)
    )
    count = sum(len(head.anchors) * n for head, n in zip(heads, cells, strict=True))
    return CANDIDATES, ["boxes" if form.dynamic_size else count, 5 + classes]
