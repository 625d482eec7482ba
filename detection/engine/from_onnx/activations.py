"""Recognising an activation by its formula.

Comparing values would not do: no grid shows an added 1e-9, or a notch between two of its points.
A chain of elementwise nodes is brought into a normal form, and must then equal a known formula.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from detection.engine.graph import Stage
from detection.models.onnx.folding import Folded, Node

Formula = Any
"""A constant, `_X`, or a tuple of a function's name and its operands."""

_X = "x"
_MOST_NODES = 12
_LARGEST = float(np.finfo(np.float32).max)  # Clip's bounds where it has none


def _add(first: Formula, second: Formula) -> Formula:
    """Nested sums stay nested, since their order decides what is rounded away."""
    terms = [term for term in (first, second) if term != 0]
    return terms[0] if len(terms) == 1 else ("add", *sorted(terms, key=repr))


def _multiply(*factors: Formula) -> Formula:
    """Flattens a product. Constants are not combined, since one of them may underflow."""
    flat = [x for factor in factors for x in (factor[1:] if _is(factor, "multiply") else [factor])]
    sign = math.prod(math.copysign(1, x) for x in flat if isinstance(x, float))
    sizes = [abs(x) if isinstance(x, float) else x for x in flat]
    # Exporters round a sixth in their own ways, such as to 0.1666667.
    sizes = [
        1 / 6 if isinstance(x, float) and math.isclose(x, 1 / 6, rel_tol=3e-7) else x for x in sizes
    ]
    kept = [x for x in (sign, *sizes) if x != 1]
    return kept[0] if len(kept) == 1 else ("multiply", *sorted(kept, key=repr))


def _negative(x: Formula) -> Formula:
    return _multiply(-1.0, x)


def _reciprocal(x: Formula) -> Formula:
    return 1 / x if isinstance(x, float) and x else ("reciprocal", x)


def _clip(x: Formula, low: float = -math.inf, high: float = math.inf) -> Formula:
    """Two clips in a row are one."""
    inner, *bounds = x[1:] if _is(x, "clip") else (x, -math.inf, math.inf)
    clipped = (min(max(bound, low), high) for bound in bounds)
    return "clip", inner, *(y * math.inf if abs(y) >= _LARGEST else y + 0.0 for y in clipped)


def _maximum(first: Formula, second: Formula) -> Formula:
    first, second = sorted((first, second), key=_constants_last)
    return _clip(first, low=second) if isinstance(second, float) else ("max", first, second)


def _minimum(first: Formula, second: Formula) -> Formula:
    first, second = sorted((first, second), key=_constants_last)
    return _clip(first, high=second) if isinstance(second, float) else ("min", first, second)


def _hard_sigmoid(x: Formula, alpha: float, beta: float) -> Formula:
    return _clip(_add(_multiply(alpha, x), beta), 0.0, 1.0)


def _hard_swish(x: Formula) -> Formula:
    return _multiply(x, _hard_sigmoid(x, 1 / 6, 0.5))


def _mish(x: Formula) -> Formula:
    return _multiply(x, ("Tanh", ("Softplus", x)))


def _constants_last(x: Formula) -> tuple[bool, str]:
    return isinstance(x, float), repr(x)


def _is(formula: Formula, function: str) -> bool:
    return isinstance(formula, tuple) and formula[0] == function


def _fixed_formulas() -> dict[Formula, str]:
    """The engine's activations, in the ways that exporters write them."""
    logistic = [("Sigmoid", _X), _reciprocal(_add(1.0, ("Exp", _negative(_X))))]
    # As in WrittenOutMish, where the bound only prevents an overflow.
    e = "Exp", _clip(_X, high=20.0)
    n = _multiply(e, _add(e, 2.0))
    formulas = {
        "relu": [_clip(_X, 0.0)],
        "relu6": [_clip(_X, 0.0, 6.0)],
        "logistic": logistic,
        "swish": [_multiply(_X, gate) for gate in logistic],
        "hard_swish": [
            _hard_swish(_X),
            _multiply(_X, _clip(_add(_X, 3.0), 0.0, 6.0), 1 / 6),
            _multiply(_X, _clip(_multiply(_add(_X, 3.0), 1 / 6), 0.0, 1.0)),
        ],
        "mish": [
            _mish(_X),
            _multiply(_X, ("Tanh", ("Log", _add(1.0, ("Exp", _X))))),
            _multiply(_X, n, _reciprocal(_add(n, 2.0))),
        ],
    }
    return {formula: name for name, spellings in formulas.items() for formula in spellings}


@lru_cache
def _leaky_formulas(slope: float) -> list[Formula]:
    below = _clip(_X, high=0.0), _negative(_clip(_negative(_X), 0.0))
    formulas = [("leaky", _X, slope), *(_add(_clip(_X, 0.0), _multiply(slope, x)) for x in below)]
    return [*formulas, _maximum(_X, _multiply(slope, _X))] if slope < 1 else formulas


_FIXED = _fixed_formulas()
# From a node's attributes, and the formulas of its inputs, to the formula of its output.
_OPERATORS: dict[str, Callable[[dict[str, Any], list[Formula]], Formula]] = {
    "Identity": lambda _, x: x[0],
    "Add": lambda _, x: _add(*x),
    "Sub": lambda _, x: _add(x[0], _negative(x[1])),
    "Mul": lambda _, x: _multiply(*x),
    "Div": lambda _, x: _multiply(x[0], _reciprocal(x[1])),
    "Neg": lambda _, x: _negative(x[0]),
    "Reciprocal": lambda _, x: _reciprocal(x[0]),
    "Max": lambda _, x: reduce(_maximum, x),
    "Min": lambda _, x: reduce(_minimum, x),
    "Relu": lambda _, x: _clip(x[0], 0.0),
    "Clip": lambda given, x: _minimum(
        _maximum(x[0], _bound(x, 1, given.get("min", -math.inf))),
        _bound(x, 2, given.get("max", math.inf)),
    ),
    "LeakyRelu": lambda given, x: ("leaky", x[0], given.get("alpha", 0.01)),
    "PRelu": lambda _, x: ("leaky", *x),
    "HardSigmoid": lambda given, x: _hard_sigmoid(
        x[0], given.get("alpha", 0.2), given.get("beta", 0.5)
    ),
    "HardSwish": lambda _, x: _hard_swish(x[0]),
    "Swish": lambda given, x: _multiply(
        x[0], ("Sigmoid", _multiply(given.get("alpha", 1.0), x[0]))
    ),
    "Mish": lambda _, x: _mish(x[0]),
    "Sigmoid": lambda _, x: ("Sigmoid", x[0]),
    "Softplus": lambda _, x: ("Softplus", x[0]),
    "Tanh": lambda _, x: ("Tanh", x[0]),
    "Exp": lambda _, x: ("Exp", x[0]),
    "Log": lambda _, x: ("Log", x[0]),
}


def activation_ending_in(node: Node, is_usable: Callable[[str], bool]) -> tuple[str, Stage] | None:
    """Finds the nearest usable value that the node's output is an activation of, and which one."""
    for argument, nodes in _chains(node):
        if is_usable(argument) and (stage := _recognise(argument, nodes)):
            return argument, stage
    return None


def _chains(last: Node) -> Iterator[tuple[str, list[Node]]]:
    """Yields each value that the output depends on alone, with the nodes between them."""
    model, nodes, open_values = last.model, list[Node](), set(last.outputs)
    node: Node | None = last
    while node and len(nodes) < _MOST_NODES and _is_elementwise(model, node, last):
        nodes.insert(0, node)
        open_values = (open_values - set(node.outputs)) | set(node.variables)
        if len(open_values) == 1:
            yield next(iter(open_values)), nodes
        producers = [model.producers[x] for x in open_values if x in model.producers]
        node = max(producers, key=lambda producer: producer.place, default=None)


def _is_elementwise(model: Folded, node: Node, last: Node) -> bool:
    constants = (model.stored[x] for x in node.reads if x not in node.variables)
    shapes = {model.shapes.get(name) for name in (*node.variables, *last.outputs)}
    return (
        node.kind in _OPERATORS
        and all(set(tensor.dims) <= {1} for tensor in constants)
        and len(shapes) == 1
    )


def _recognise(argument: str, nodes: list[Node]) -> Stage | None:
    formulas: dict[str, Formula] = {argument: _X, "": None}
    numbers = [0.01]  # LeakyRelu's default slope, and every constant that could be a slope
    for node in nodes:
        numbers += [x for x in node.attributes.values() if isinstance(x, float)]
        for position, name in enumerate(node.inputs):
            if name not in formulas:
                constant = node.constant(position)
                formulas[name] = math.nan if constant is None else float(constant.item())
                numbers.append(formulas[name])
        if any(map(math.isnan, numbers)):
            return None
        operands = [formulas[name] for name in node.inputs]
        formulas[node.outputs[0]] = _OPERATORS[node.kind](node.attributes, operands)
    formula = formulas[nodes[-1].outputs[0]]
    if name := _FIXED.get(formula):
        return Stage(activation=name)
    slopes = (sign * number for number in numbers for sign in (1, -1) if math.isfinite(number))
    for slope in slopes:
        if formula in _leaky_formulas(slope):
            return Stage(activation="leaky", slope=slope)
    return None


def _bound(operands: list[Formula], position: int, default: float) -> Formula:
    is_given = position < len(operands) and operands[position] is not None
    return operands[position] if is_given else default
