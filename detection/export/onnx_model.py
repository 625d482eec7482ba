"""A whole ONNX model: the network, and as much of the post-processing as is asked for."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import onnx

from detection.models.yolov4.network import Network
from detection.models.yolov4.onnx_builder import Dimension, GraphBuilder
from detection.models.yolov4.summary import head_sizes
from detection.models.yolov4.to_onnx import INPUT
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Resizer
from detection.structures import Head, Size
from detection.utils.errors import InputError

CANDIDATES = "candidates"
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


def add_nms(graph: GraphBuilder, classes: int, thresholds: Thresholds) -> None:
    """Adds boxes (batch, K, 4), scores and labels (batch, K), best first, and count (batch).

    K is the most detections per image. Beyond an image's count, everything is zero.
    """
    limit = thresholds.max_detections
    centres = graph.slice(CANDIDATES, 2, 0, 2)
    halves = graph.node("Mul", graph.slice(CANDIDATES, 2, 2, 4), 0.5)
    corners = graph.node(
        "Concat", graph.node("Sub", centres, halves), graph.node("Add", centres, halves), axis=2
    )
    objectness = graph.slice(CANDIDATES, 2, 4, 5)
    passes = graph.cast(graph.node("Greater", objectness, float(thresholds.objectness)), np.float32)
    scores = graph.node(
        "Mul", graph.slice(CANDIDATES, 2, 5, 5 + classes), graph.node("Mul", objectness, passes)
    )
    scores = graph.node("Transpose", scores, perm=[0, 2, 1])
    limits = [limit], [float(thresholds.iou)], [float(thresholds.score)]
    kept = graph.node("NonMaxSuppression", corners, scores, *limits)  # rows of image, class, box

    # K rows that belong to no image keep every tensor below long enough, and never empty.
    kept = graph.node("Concat", np.zeros((limit, 3), np.int64), kept, axis=0)
    image = graph.node("Gather", kept, 0, axis=1)
    rows = graph.node("Range", 0, graph.node("Gather", graph.node("Shape", kept), 0), 1)
    is_real = graph.cast(graph.node("GreaterOrEqual", rows, limit), np.float32)
    kept_scores = graph.node("Mul", graph.node("GatherND", scores, kept), is_real)

    images = graph.node("Range", 0, graph.node("Gather", graph.node("Shape", CANDIDATES), 0), 1)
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
    resizer: Resizer
    thresholds: Thresholds
    batch_size: int
    dynamic_batch: bool = False
    dynamic_size: bool = False


def build_onnx(
    raw_model: onnx.ModelProto, network: Network, form: OnnxForm, class_names: Sequence[str]
) -> onnx.ModelProto:
    """Builds the model to export around the graph from `network_model`, which it modifies."""
    if form.outputs == "nms" and form.thresholds.max_boxes:
        raise InputError(
            "An exported NMS cannot limit the number of boxes that go into it. Set "
            "--pre-nms-topk-k 0."
        )
    size, grids = form.resizer.size, head_sizes(network, form.resizer.size)
    batch: Dimension = "batch" if form.dynamic_batch else form.batch_size
    sides: Sequence[Dimension] = ("height", "width") if form.dynamic_size else size[::-1]
    fields = 5 + network.classes

    maps = [output.name for output in raw_model.graph.output]
    for declarations in ("input", "output", "value_info"):
        raw_model.graph.ClearField(declarations)
    graph = GraphBuilder(raw_model.graph)
    graph.declare_input(INPUT, [batch, network.input_channels, *sides])
    if form.outputs == "raw":
        for index, (raw, head, grid) in enumerate(zip(maps, network.heads, grids, strict=True)):
            sides = (f"rows{index}", f"columns{index}") if form.dynamic_size else grid[::-1]
            graph.declare_output(raw, [batch, len(head.anchors) * fields, *sides])
    else:
        fixed = None if form.dynamic_size else (size, grids)
        add_decoding(graph, maps, network.heads, network.classes, INPUT, fixed)
    if form.outputs == "decoded":
        pairs = zip(network.heads, grids, strict=True)
        count = sum(len(head.anchors) * grid.width * grid.height for head, grid in pairs)
        graph.declare_output(CANDIDATES, [batch, "boxes" if form.dynamic_size else count, fields])
    elif form.outputs == "nms":
        add_nms(graph, network.classes, form.thresholds)
        limit = form.thresholds.max_detections
        graph.declare_output("boxes", [batch, limit, 4])
        graph.declare_output("scores", [batch, limit])
        graph.declare_output("labels", [batch, limit], np.int64)
        graph.declare_output("count", [batch], np.int64)

    description = {
        "version": 1,
        "outputs": form.outputs,
        "class_names": list(class_names),
        "resize": form.resizer.mode,
        "image_size": list(size),
        "coarsest_stride": network.coarsest_stride,
        "heads": [asdict(head) for head in network.heads],
        "thresholds": asdict(form.thresholds) if form.outputs == "nms" else None,
    }
    return graph.model({"yolometer": json.dumps(description)})
