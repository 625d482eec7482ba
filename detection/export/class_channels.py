"""Removing the other classes' channels from the last convolutions of a graph that is exported."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from detection.export.onnx_source import OnnxSource
from detection.models.onnx.inspection import GraphView, pruned
from detection.models.onnx.reading import copy_of
from detection.processing.anchor_heads import YoloDecoder
from detection.processing.distance_heads import DistanceDecoder
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Placement
from detection.structures import Detections
from detection.utils.arrays import Array
from detection.utils.errors import InputError


def with_only_classes(
    source: OnnxSource, labels: Sequence[int], names: Sequence[str]
) -> OnnxSource:
    """Returns a source that has only these classes, numbered from 0. `names` name them all."""
    description, whole, graph = source.description, source.graph, copy.copy(source.graph)
    fields, kept = 5 + whole.classes, [*range(5), *(5 + label for label in labels)]
    channels = [
        np.add.outer(np.arange(len(x.anchors)) * fields, kept).ravel() for x in description.heads
    ]
    for head in description.distance_heads:
        channels += [np.arange(4 * head.bins), np.array(labels)]
    decoder: Any = (
        YoloDecoder(description.heads, Thresholds())
        if description.heads
        else DistanceDecoder(
            description.distance_heads, not description.is_one_to_one, Thresholds()
        )
    )

    def load() -> onnx.ModelProto:
        model = copy_of(whole.load())
        view = GraphView(model)
        for output, wanted in zip(graph.outputs, channels, strict=True):
            _keep_channels(view, output, wanted)
        declared = [
            onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None)
            for x in graph.outputs
        ]
        return pruned(model, model.graph.node, model.graph.input, declared)

    def decode(outputs: Sequence[Any], placements: Sequence[Placement]) -> list[Detections]:
        """Gives the old labels, to which the calibration images' categories are matched."""
        return [replace(x, labels=np.array(labels)[x.labels]) for x in decoder(outputs, placements)]

    def maps(images: Array) -> list[Array]:
        return [raw[:, x] for raw, x in zip(source.maps(images), channels, strict=True)]

    vars(graph).pop("fingerprint", None)
    graph.load, graph.decode, graph.source = load, decode, {**whole.source, "kept": list(labels)}
    description = replace(description, class_names=[names[label] for label in labels])
    return replace(source, graph=graph, description=description, maps=maps, classes=len(labels))


def _keep_channels(view: GraphView, value: str, wanted: Array) -> None:
    graph = view.model.graph
    node = next(x for x in graph.node if value in x.output)
    if node.op_type == "Identity":
        return _keep_channels(view, node.input[0], wanted)
    if node.op_type == "Concat":  # YOLOX's box, objectness and classes
        return _keep_channels(view, node.input[2], wanted[5:] - 5)
    parts = [view.array(name) for name in filter(None, node.input[1:])]
    is_grouped = any(x.name == "group" and x.i > 1 for x in node.attribute)
    if node.op_type == "Conv" and parts[0] is not None and len(parts[0]) == len(wanted):
        return None
    for place, part in enumerate(parts or [None], 1):
        if node.op_type != "Conv" or is_grouped or part is None:
            raise InputError("This model's head cannot be cut down. Leave out --classes.")
        node.input[place] = f"{value}/kept{place}"
        graph.initializer.append(numpy_helper.from_array(part[wanted], node.input[place]))
    return None
