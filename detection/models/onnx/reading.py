"""Reading an ONNX file with its external data, and copying a model in another form."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from detection.utils.errors import InputError
from detection.utils.files import read_bytes

_MOST_BYTES = 2**31 - 1  # of one protocol buffer, which is how runtimes are given a graph
_HALF, _SINGLE = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


@dataclass(frozen=True)
class StoredModel:
    """A model with its external data loaded, and the digest and size of all its files."""

    model: onnx.ModelProto
    sha256: str
    file_bytes: int


def read_onnx(path: Path) -> StoredModel:
    """Reads a model, removes its weights from its inputs, and makes node names unique."""
    content = read_bytes(path, f"the ONNX file {path}")
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.node and model.opset_import):  # the opsets are stored after the graph
        raise InputError(f"{path} is truncated or damaged. Download, copy or export it again.")
    digest, size = hashlib.sha256(content), len(content)
    for data in _take_in_external_data(model, path):
        digest.update(data)
        size += len(data)
    if size > _MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of 2 GB. Export it in FP16.")
    _tidy(model)
    return StoredModel(model, digest.hexdigest(), size)


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yields the nodes in order. Those in a branch or a loop come before the node that has it."""
    for node in graph.node:
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)
        yield node


def graphs_of(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The graph, and those of its branches and loops."""
    attributes = (attribute for node in nodes_of(graph) for attribute in node.attribute)
    return [graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))]


def tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Yields every stored tensor."""
    for part in graphs_of(graph):
        yield from part.initializer
        yield from (x.t for node in part.node for x in node.attribute if x.HasField("t"))


def _take_in_external_data(model: onnx.ModelProto, path: Path) -> list[bytes]:
    """Moves the data into the model, and returns the content of its files."""
    files: dict[str, bytes] = {}
    for tensor in tensors_of(model.graph):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if (location := entries.get("location", "")) not in files:
            files[location] = read_bytes(
                _beside(path, location), f"{location}, which holds {path}'s weights"
            )
        content, numbers = files[location], [entries.get(key, "0") for key in ("offset", "length")]
        start, length = (int(x) if x.isdecimal() else len(content) + 1 for x in numbers)
        if start + max(length, 1) > len(content):
            raise InputError(
                f"{path.parent / location}, which holds {path.name}'s weights, is truncated or "
                "belongs to a different export. Copy both files again."
            )
        tensor.raw_data = content[start : start + length] if length else content[start:]
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return list(files.values())


def _beside(path: Path, location: str) -> Path:
    """Returns the path of an external data file, which must be in the model's folder.

    A model may not make the program read other files. Hugging Face's cache is allowed: there, both
    files are symbolic links into the same other folder.
    """
    target = path.parent / location.replace("\0", "")
    is_inside = target.resolve().is_relative_to(path.parent.resolve())
    is_linked_alike = (
        target.parent == path.parent and target.resolve().parent == path.resolve().parent
    )
    if not (is_inside or is_linked_alike):
        raise InputError(
            f"{path} cannot be loaded: its external data, {location}, lies outside its folder. "
            "Export it again, with the data in the same folder."
        )
    if not target.is_file():
        raise InputError(
            f"{path} keeps its weights in {location}, which is missing. Put that file beside it, "
            "under that name."
        )
    return target


def _tidy(model: onnx.ModelProto) -> None:
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    if len(inputs) < len(graph.input):  # older exporters list them, which stops constant folding
        graph.ClearField("input")
        graph.input.extend(inputs)
        model.ir_version = max(model.ir_version, 4)
    taken = set()
    for index, node in enumerate(graph.node):
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}#{index}"
        taken.add(node.name)
    for branch in graphs_of(graph)[1:]:
        _compute_empty_constants(branch)


def _compute_empty_constants(graph: onnx.GraphProto) -> None:
    """Replaces empty constants with nodes that compute them.

    OpenVINO would give them one element, which in torchvision's NMS is a made-up detection.
    """
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.attribute and node.attribute[0].t.dims == [0]:
            shape = f"{node.output[0]}/shape"
            zero = helper.make_tensor("zero", node.attribute[0].t.data_type, [1], [0])
            node.CopyFrom(helper.make_node("ConstantOfShape", [shape], node.output, value=zero))
            length = helper.make_tensor(shape, onnx.TensorProto.INT64, [1], [0])
            graph.node.insert(index, helper.make_node("Constant", [], [shape], value=length))


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def rename_values(graph: onnx.GraphProto, rename: Callable[[str], str]) -> None:
    """Renames every value in place, in branches and loops too."""
    for part in graphs_of(graph):
        for value in (*part.input, *part.output, *part.initializer, *part.value_info):
            value.name = rename(value.name)
        for names in (names for node in part.node for names in (node.input, node.output)):
            names[:] = [name and rename(name) for name in names]


def widened(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with FP32 wherever the model has FP16, its inputs and outputs included."""
    model = copy_of(model)
    for tensor in tensors_of(model.graph):
        if tensor.data_type == _HALF:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for graph in graphs_of(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == _HALF:
                value.type.tensor_type.elem_type = _SINGLE
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i == _HALF:
                attribute.i = _SINGLE
    return model


def with_more_outputs(model: onnx.ModelProto, values: Mapping[str, str]) -> onnx.ModelProto:
    """A copy that also returns these values in FP32, under the names that are their keys."""
    model = copy_of(model)
    for name, value in values.items():
        model.graph.node.append(onnx.helper.make_node("Cast", [value], [name], name, to=_SINGLE))
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, _SINGLE, None))
    return model
