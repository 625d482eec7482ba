"""Letting an exported graph take bytes as cameras give them, and taking that step off again."""

from pathlib import Path

import numpy as np
import onnx

from detection.models.onnx.builder import INPUT, Dimension, GraphBuilder
from detection.models.onnx.reading import copy_of, rename_values
from detection.processing.preprocessing import Preprocessing
from detection.utils.errors import InputError

_PREPARED, _MARK = "prepared_images", "bytes"


def take_bytes(model: onnx.ModelProto, how: Preprocessing, *, is_bgr: bool = False) -> None:
    """Makes uint8 (batch, height, width, channels) the input, in place of normalised planes."""
    batch, channels, *sides = _axes(model.graph.input.pop())
    rename_values(model.graph, lambda name: _PREPARED if name == INPUT else name)
    nodes = list(model.graph.node)
    del model.graph.node[:]
    graph = GraphBuilder(model.graph, _MARK)
    graph.declare_input(INPUT, [batch, *sides, channels], np.uint8)
    planes = graph.cast(graph.node("Transpose", INPUT, perm=[0, 3, 1, 2]), np.float32)
    if channels == 3 and is_bgr != (how.channel_order == "bgr"):
        planes = graph.node("Gather", planes, [2, 1, 0], axis=1)
    mean, std = (np.reshape(x[: int(channels)], (1, -1, 1, 1)) * 1.0 for x in (how.mean, how.std))
    if mean.any():
        planes = graph.node("Sub", planes, mean / how.scale)
    graph.node("Div", planes, std / how.scale, name=_PREPARED)
    model.graph.node.extend(nodes)


def without_byte_input(path: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    """Undoes `take_bytes`, since our own preprocessing and the engine do that step faster."""
    ends = [place for place, node in enumerate(model.graph.node) if _PREPARED in node.output]
    if not ends or len(axes := _axes(model.graph.input[0])) != 4:
        raise InputError(f"{path} does not fit its metadata. Export it again.")
    model = copy_of(model)
    del model.graph.node[: ends[0] + 1], model.graph.input[:]
    for place in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[place].name.startswith(f"constant_{_MARK}"):
            del model.graph.initializer[place]
    rename_values(model.graph, lambda name: INPUT if name == _PREPARED else name)
    GraphBuilder(model.graph).declare_input(INPUT, [axes[0], axes[3], *axes[1:3]])
    return model


def _axes(value: onnx.ValueInfoProto) -> list[Dimension]:
    return [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]
