"""An ONNX model for one set of input shapes, with its constants and shapes worked out."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from detection.models.onnx.inspection import inputs_of, like, opset_of, port_of
from detection.models.onnx.sessions import open_session
from detection.utils.extras import optional

ort = optional("onnxruntime")
Axes = tuple[int, ...]
_MOST_ELEMENTS = 1 << 26  # a larger output is checked only when the model runs


class Folded:
    """ONNX Runtime checks and folds the model, so every constant is what it would be there.

    Attributes:
        nodes: In an order in which they can run.
        types: Of the values that are no constants, where ONNX can infer them.
        shapes: Of those FP32 values whose shape is fixed, and that are not empty.
    """

    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, Sequence[int]]) -> None:
        graph = model.graph
        # Filters are most of a model, and nothing is gained by passing them along.
        read = {x.input[1] for x in graph.node if x.op_type == "Conv" and len(x.input) > 1}
        filters = {x.name: x for x in graph.initializer if x.name in read}
        declare = helper.make_tensor_value_info
        self.outputs = [x.name for x in graph.output]
        # These nodes must remain to be checked, even if only their shapes are used.
        rounded = [x.output[0] for x in graph.node if x.output and rounds_its_shape(x)]
        bare = helper.make_graph(
            graph.node,
            "folded",
            [declare(x.name, x.type.tensor_type.elem_type, inputs[x.name]) for x in graph.input]
            + [declare(x.name, x.data_type, x.dims) for x in filters.values()],
            # Declared shapes may be those of the export's example, or simply wrong.
            [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(self.outputs + rounded)],
            [x for x in graph.initializer if x.name not in filters],
            sparse_initializer=graph.sparse_initializer,
        )
        self._model = onnx.shape_inference.infer_shapes(_optimised(like(model, bare)))
        folded = self._model.graph
        self.stored = {x.name: x for x in folded.initializer} | filters
        self.inputs = [x.name for x in graph.input]
        self.opset = opset_of(self._model)
        self.types = {
            x.name: x
            for x in (*folded.value_info, *folded.input, *folded.output)
            if x.type.tensor_type.elem_type and x.name not in self.stored
        }
        self.shapes: dict[str, Axes] = {
            port.name: tuple(filter(None, port.shape))
            for port in map(port_of, self.types.values())
            if port.dtype == "float32" and port.shape and all(port.shape)
        }
        self.nodes: list[Node] = []
        defined = {*self.inputs, *self.stored}
        for proto in folded.node:
            reads = [name for name in dict.fromkeys(inputs_of(proto)) if name in defined]
            self.nodes.append(Node(self, proto, len(self.nodes), reads))
            defined.update(filter(None, proto.output))
        self.producers = {name: node for node in self.nodes for name in node.outputs}

    def part(
        self, nodes: Sequence["Node"], inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[str]
    ) -> onnx.ModelProto:
        """A model of some nodes, with the constants that they read or that are its outputs."""
        used = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
        graph = helper.make_graph(
            [node.proto for node in nodes],
            "part",
            inputs,
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [self.stored[name] for name in used if name in self.stored],
            sparse_initializer=self._model.graph.sparse_initializer,
        )
        return like(self._model, graph)


class Node:
    """A node with what is known of its operands."""

    def __init__(self, model: Folded, proto: onnx.NodeProto, place: int, reads: list[str]) -> None:
        """`reads` are its inputs, and the values from around it that its branches read."""
        self.model, self.proto, self.place, self.reads = model, proto, place, reads
        self.kind = proto.op_type if proto.domain in ("", "ai.onnx") else ""
        self.inputs, self.outputs = list(proto.input), list(filter(None, proto.output))
        self.variables = [name for name in reads if name not in model.stored]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {x.name: helper.get_attribute_value(x) for x in self.proto.attribute}

    def has_input(self, position: int) -> bool:
        return position < len(self.inputs) and bool(self.inputs[position])

    def constant(self, position: int) -> NDArray[Any] | None:
        """An input's content, or None if it is absent or only known when the model runs."""
        tensor = self.model.stored.get(self.inputs[position]) if self.has_input(position) else None
        if tensor is None or min(tensor.dims, default=0) < 0:
            return None
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError):  # ONNX Runtime then gets the node, and names the fault
            return None

    @property
    def is_well_formed(self) -> bool:
        """Checks what ONNX's shape inference lets pass, and ONNX Runtime only finds in a run."""
        rank, stored = len(self.input_shape), self.model.stored
        lists = [stored[name] for name in self.inputs[1:] if name in stored]
        if self.kind in ("Reshape", "Split", "Slice") and any(len(x.dims) != 1 for x in lists):
            return False
        return -rank <= self.attributes.get("axis", 0) <= rank

    @property
    def input_shape(self) -> Axes:
        """Of the first input that is no constant."""
        return self.model.shapes[self.variables[0]]

    @property
    def output_shape(self) -> Axes:
        return self.model.shapes[self.outputs[0]]


def rounds_its_shape(node: onnx.NodeProto) -> bool:
    """Tells whether a node's output shape comes from rounding, which each library does its way."""
    given = {x.name: x for x in node.attribute}
    is_padded = "auto_pad" in given and given["auto_pad"].s.startswith(b"SAME")
    is_dilated = "dilations" in given and any(step != 1 for step in given["dilations"].ints)
    rounds_up = "ceil_mode" in given and bool(given["ceil_mode"].i)
    if node.op_type == "Conv":
        return is_padded and is_dilated
    return node.op_type in ("Resize", "Upsample") or is_padded or rounds_up


def _optimised(model: onnx.ModelProto) -> onnx.ModelProto:
    """At the basic level, whose result has only standard operators."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "folded.onnx")
        open_session(
            model.SerializeToString(),
            threads=1,
            graph_optimization_level=ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
            optimized_model_filepath=str(path),
        )
        return onnx.load_model_from_string(path.read_bytes())


def has_true_shapes(model: Folded) -> bool:
    """Runs each doubtful node alone, and compares its output's shape with the inferred one.

    ONNX's inference, which the engine plans from, differs from ONNX Runtime's kernels for a Resize
    by 0.7, a pooling window that starts outside the input, and others.
    """
    doubtful = (x for x in model.nodes if rounds_its_shape(x.proto) or _slices_backwards(x))
    return all(map(_is_inferred_correctly, doubtful))


def _slices_backwards(node: Node) -> bool:
    """To ONNX Runtime, an end of the largest integer then means the axis's start."""
    steps = node.constant(4) if node.kind == "Slice" else None
    return steps is not None and bool((steps < 0).any())


def _is_inferred_correctly(node: Node) -> bool:
    model, output = node.model, node.outputs[0]
    inferred = _fixed_shape(model, output)
    shapes = {name: x for name in node.variables if (x := _fixed_shape(model, name)) is not None}
    if inferred is None or len(shapes) < len(node.variables):
        return True  # nothing is planned from an unknown shape
    if _has_whole_scales(node) or prod(inferred) > _MOST_ELEMENTS:
        return True
    types = {name: model.types[name].type.tensor_type.elem_type for name in shapes}
    zeros = {x: np.zeros(shapes[x], helper.tensor_dtype_to_np_dtype(types[x])) for x in shapes}
    # Declared without shapes, from which ONNX Runtime would infer too.
    declared = [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]
    session = open_session(model.part([node], declared, [output]).SerializeToString(), 1)
    return session.run(None, zeros)[0].shape == inferred


def _fixed_shape(model: Folded, name: str) -> Axes | None:
    """Returns a value's inferred shape, even an empty one, if no axis of it varies."""
    axes = model.types[name].type.tensor_type.shape.dim if name in model.types else ()
    is_fixed = axes and all(axis.HasField("dim_value") for axis in axes)
    return tuple(axis.dim_value for axis in axes) if is_fixed else None


def _has_whole_scales(node: Node) -> bool:
    """Tells a plain upsampling, which needs no rounding."""
    scales = node.constant(2) if node.kind == "Resize" else None
    return scales is not None and scales.size > 0 and bool((scales == scales.round()).all())
