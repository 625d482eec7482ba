"""A whole ONNX model: the network, and as much of the post-processing as is asked for."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import onnx

from detection.data.resizing import Resizer
from detection.errors import InputError
from detection.export.onnx_graph import Dimension, GraphBuilder
from detection.export.onnx_network import INPUT
from detection.export.onnx_postprocess import CANDIDATES, add_decoding, add_nms
from detection.models.network import Network
from detection.models.summary import head_sizes
from detection.postprocess.nms import Thresholds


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
