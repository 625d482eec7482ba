"""Recognising an activation by its values, so that it does not matter how it is spelt."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from detection.runtimes.native.from_onnx.folding import Folded, Node, open_session
from detection.runtimes.native.operations import Stage

Array = NDArray[Any]
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", "Identity"}
# None of these can single out a value, so a function of a few of them shows itself on a grid.
_ELEMENTWISE = _ARITHMETIC | {
    "Relu", "LeakyRelu", "PRelu", "Clip", "Max", "Min", "Sigmoid", "HardSigmoid", "HardSwish",
    "Swish", "Mish", "Softplus", "Tanh", "Exp", "Log", "Reciprocal", "Pow",
}  # fmt: skip
_MOST_NODES = 12
_FAR = np.geomspace(30, 1e30, 100)  # where a clip would show
_GRID = np.concatenate([[-1], np.linspace(-30, 30, 1921), _FAR, -_FAR]).astype(np.float32)
_TOLERANCE = 2e-6  # of the argument's size


def _logistic(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


_FUNCTIONS: dict[str, Callable[[Array, float], Array]] = {
    "relu": lambda x, _: np.maximum(x, 0),
    "relu6": lambda x, _: np.clip(x, 0, 6),
    "leaky": lambda x, slope: np.where(x < 0, slope * x, x),
    "logistic": lambda x, _: _logistic(x),
    "swish": lambda x, _: x * _logistic(x),
    "hard_swish": lambda x, _: x * np.clip(x + 3, 0, 6) / 6,
    "mish": lambda x, _: x * np.tanh(np.logaddexp(0, x)),
}


class Activations:
    """Each spelling is run once, in ONNX Runtime, and compared with the engine's functions."""

    def __init__(self, model: Folded) -> None:
        self._model = model
        self._known: dict[tuple[Any, ...], Stage | None] = {}

    def ending_in(self, node: Node, is_usable: Callable[[str], bool]) -> tuple[str, Stage] | None:
        """The nearest usable value that the node's output is an activation of, and which one."""
        for argument, nodes in self._functions(node):
            is_arithmetic = all(part.kind in _ARITHMETIC for part in nodes)
            if is_arithmetic or not is_usable(argument):
                continue
            if (spelling := self._spelling(argument, nodes)) not in self._known:
                self._known[spelling] = self._recognise(argument, nodes)
            if stage := self._known[spelling]:
                return argument, stage
        return None

    def _functions(self, last: Node) -> Iterator[tuple[str, list[Node]]]:
        """Yields each value that the output depends on alone, with the nodes between them."""
        model, nodes, open_values = self._model, list[Node](), set(last.outputs)
        node: Node | None = last
        while node and len(nodes) < _MOST_NODES and self._is_elementwise(node, last):
            nodes.insert(0, node)
            open_values = (open_values - set(node.outputs)) | set(node.variables)
            if len(open_values) == 1:
                yield next(iter(open_values)), nodes
            producers = [model.producers[x] for x in open_values if x in model.producers]
            node = max(producers, key=lambda producer: producer.place, default=None)

    def _is_elementwise(self, node: Node, last: Node) -> bool:
        constants = (self._model.stored[x] for x in node.reads if x not in node.variables)
        shapes = {self._model.shapes.get(name) for name in (*node.variables, *last.outputs)}
        return (
            node.kind in _ELEMENTWISE
            and all(set(tensor.dims) <= {1} for tensor in constants)
            and len(shapes) == 1
        )

    def _spelling(self, argument: str, nodes: list[Node]) -> tuple[Any, ...]:
        """All that decides the function, without the names."""
        places = {argument: -1} | {node.outputs[0]: place for place, node in enumerate(nodes)}

        def operand(node: Node, position: int) -> Any:
            constant = node.constant(position)
            return places.get(node.inputs[position]) if constant is None else constant.tobytes()

        return tuple(
            (node.kind, repr(node.attributes), *(operand(node, i) for i in range(len(node.inputs))))
            for node in nodes
        )

    def _recognise(self, argument: str, nodes: list[Node]) -> Stage | None:
        grid = _GRID.reshape(*[1] * (len(self._model.shapes[argument]) - 1), -1)
        declared = helper.make_tensor_value_info(argument, onnx.TensorProto.FLOAT, grid.shape)
        part = self._model.part(nodes, [declared], nodes[-1].outputs)
        values = open_session(part.SerializeToString()).run(None, {argument: grid})[0].ravel()
        if not np.isfinite(values).all():
            return None
        x, slope = _GRID.astype(float), -float(values[0])
        for name, function in _FUNCTIONS.items():
            expected = function(x, slope)
            # A function that stays small must do so far out too, but x * sigmoid(x) scales errors.
            size = np.maximum(1, np.abs(x if name.endswith(("swish", "mish")) else expected))
            if (np.abs(values - expected) <= _TOLERANCE * size).all():
                return Stage(activation=name, slope=slope if name == "leaky" else 0.0)
        return None
