"""Building an ONNX graph node by node.

The YOLOs have a dozen kinds of operation, so they are written directly. The graph then needs no
exporter, and holds only common operators.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from detection._version import __version__
from detection.utils.arrays import as_array

OPSET = 17  # old enough for the runtimes that people deploy
INPUT = "images"
Dimension = int | str


class GraphBuilder:
    def __init__(self, graph: onnx.GraphProto | None = None, mark: str = "outer") -> None:
        """Adds nodes to a new graph, or to `graph`. `mark` keeps new names apart from its own."""
        self._graph = onnx.GraphProto(name="detector") if graph is None else graph
        self.float_type: type[np.generic] = np.float32  # of the constants that are added
        self._mark = "" if graph is None else mark
        self._uses: Counter[str] = Counter()

    def node(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Adds a node, and returns its output's name. An input is a name or a constant."""
        return self.nodes(kind, *inputs, outputs=[name or self.new_name(kind)], **attributes)[0]

    def nodes(self, kind: str, *inputs: Any, outputs: list[str], **attributes: Any) -> list[str]:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self._graph.node.append(helper.make_node(kind, names, outputs, outputs[0], **attributes))
        return outputs

    def slice(self, value: str, axis: int, start: int, stop: int) -> str:
        return self.node("Slice", value, [start], [stop], [axis])

    def cast(self, value: str, dtype: type[np.generic]) -> str:
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def declare_input(
        self, name: str, shape: Sequence[Dimension], dtype: type[np.generic] = np.float32
    ) -> None:
        self._graph.input.append(_declaration(name, shape, dtype))

    def declare_output(
        self, name: str, shape: Sequence[Dimension] | None, dtype: type[np.generic] = np.float32
    ) -> None:
        self._graph.output.append(_declaration(name, shape, dtype))

    def model(
        self, metadata: dict[str, str], like: onnx.ModelProto | None = None
    ) -> onnx.ModelProto:
        """Makes the model. `like` is the one that the graph is from, which has its opsets."""
        opsets = list(like.opset_import) if like else [helper.make_opsetid("", OPSET)]
        functions = list(like.functions) if like else []
        least = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        model = helper.make_model(
            self._graph,
            ir_version=max(least, 8 if functions else 0),
            opset_imports=opsets,
            functions=functions,
            producer_name="yolometer",
            producer_version=__version__,
        )
        helper.set_model_props(model, metadata)
        return model

    def constant(self, value: Any, float_type: type[np.generic] | None = None) -> str:
        array = as_array(value)
        array = array.astype(
            (float_type or self.float_type) if array.dtype.kind == "f" else np.int64, copy=False
        )
        name = self.new_name("constant")
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def new_name(self, stem: str) -> str:
        self._uses[stem] += 1
        return f"{stem}_{self._mark}{self._uses[stem]}"


def _declaration(
    name: str, shape: Sequence[Dimension] | None, dtype: type[np.generic]
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )
