"""Putting a model's steps in order, so that the engine and ONNX Runtime take few turns."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import prod

import onnx

from detection.engine import graph as ops
from detection.engine.from_onnx.broadcasts import speed_up_broadcasts
from detection.engine.from_onnx.gathering import transposing_runs
from detection.engine.from_onnx.translation import ARRAY, MAP, Translation
from detection.models.onnx.folding import Axes, Folded, Node
from detection.models.onnx.sessions import open_session

_HEAVY = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "RoiAlign", "Loop")  # within a name
_MANY_ELEMENTS = 2 << 20  # fewer are done before another thread has woken


class _Session:
    """A fallback that runs a model in ONNX Runtime, and still works after a fork."""

    def __init__(self, model: onnx.ModelProto, threads: int, shapes: Mapping[str, Axes]) -> None:
        """`shapes` are those that the engine's plan relies on, which each run checks."""
        self._threads, self._inputs = threads, [value.name for value in model.graph.input]
        self._shapes = {value.name: shapes.get(value.name) for value in model.graph.output}
        self._model = model.SerializeToString()
        self._open()

    def __call__(self, values: ops.Values) -> ops.Values:
        if self._process != os.getpid():
            self._open()
        inputs = {name: values[ARRAY + name] for name in self._inputs}
        outputs = self._session.run(list(self._shapes), inputs)
        for output, shape in zip(outputs, self._shapes.values(), strict=True):
            if shape and output.shape != shape:
                raise ValueError(f"a value has the shape {output.shape}, not {shape}")
        return {ARRAY + name: x for name, x in zip(self._shapes, outputs, strict=True)}

    def _open(self) -> None:
        # Its threads sleep as soon as a run has ended, since the engine's run next.
        entries = {"session.force_spinning_stop": "1"}
        self._session = open_session(self._model, self._threads, entries=entries)
        self._process = os.getpid()


def partition(model: Folded, threads: int, as_map: str | None = None) -> list[ops.Step]:
    """Lists the steps that compute the model's outputs as arrays, from inputs that are arrays.

    Args:
        as_map: The one input that is given as a map instead.
    """
    turns = _turns(_needed(model, as_map))
    parts = [[x for x in turn if isinstance(x, Node)] for turn in turns]
    if any(name not in model.types for nodes in parts for name in _inputs(nodes)):
        # No subgraph can begin with a value that ONNX cannot infer the type of.
        first = [planes_of(as_map, model.shapes[as_map])] if as_map else []
        return [*first, _subgraph(model, model.nodes, model.outputs, threads)]
    steps: list[ops.Step] = []
    for number, (turn, nodes) in enumerate(zip(turns, parts, strict=True)):
        steps += [step for step in turn if isinstance(step, ops.Step)]
        later = {name for turn in turns[number + 1 :] for work in turn for name in _reads(work)}
        made = (name for node in nodes for name in node.outputs)
        if outputs := [name for name in made if ARRAY + name in later or name in model.outputs]:
            steps.append(_subgraph(model, nodes, outputs, threads))
    if constants := [name for name in model.outputs if name in model.stored]:
        steps.append(_subgraph(model, [], constants, threads))
    return steps


def undivided(model: onnx.ModelProto, threads: int) -> ops.Step:
    """Makes one step of a whole model, which ONNX Runtime runs as it is stored."""
    inputs = tuple(ARRAY + value.name for value in model.graph.input)
    subgraph = ops.Subgraph(tuple(node.op_type for node in model.graph.node), threads)
    session = _Session(model, threads, {})
    return ops.Step("subgraph:model", inputs, subgraph, session, "ONNX Runtime, the whole model")


def planes_of(value: str, planes: Sequence[int]) -> ops.Step:
    """Makes the step that copies a map into ONNX's order."""
    runs = transposing_runs(planes[0], prod(planes[2:]), planes[1], to_planes=True)
    gather = ops.Gather(runs, (prod(planes),), tuple(planes))
    return ops.Step(ARRAY + value, (MAP + value,), gather, label="input")


def _needed(model: Folded, as_map: str | None) -> list[ops.Step | Node]:
    """Follows the recipes back from the outputs."""
    wanted, needed = {ARRAY + name for name in model.outputs}, list[ops.Step | Node]()
    for name, recipe in reversed(Translation(model, as_map).recipes.items()):
        if name in wanted and not (needed and recipe is needed[-1]):
            needed.append(recipe if isinstance(recipe, Node) else recipe())
            wanted.update(_reads(needed[-1]))
    return needed[::-1]


def _turns(needed: Sequence[ops.Step | Node]) -> list[list[ops.Step | Node]]:
    """Puts all work in the earliest turn that it can have. The engine's turns are the even ones."""
    turns: dict[int, list[ops.Step | Node]] = defaultdict(list)
    ready: dict[str, int] = {}
    for work in needed:
        turn = max((ready.get(name, 0) for name in _reads(work)), default=0)
        turn += turn % 2 != isinstance(work, Node)
        turns[turn].append(work)
        names = [ARRAY + x for x in work.outputs] if isinstance(work, Node) else [work.output]
        ready |= dict.fromkeys(names, turn)
    return [turns[number] for number in sorted(turns)]


def _reads(work: ops.Step | Node) -> Iterable[str]:
    return [ARRAY + name for name in work.variables] if isinstance(work, Node) else work.inputs


def _inputs(nodes: Sequence[Node]) -> list[str]:
    made = {name for node in nodes for name in node.outputs}
    return list(dict.fromkeys(x for node in nodes for x in node.variables if x not in made))


def _subgraph(model: Folded, nodes: Sequence[Node], outputs: list[str], threads: int) -> ops.Step:
    inputs = _inputs(nodes)
    outputs = [name for name in dict.fromkeys(outputs) if name not in model.inputs]
    elements = sum(prod(model.shapes.get(name, ())) for node in nodes for name in node.outputs)
    is_heavy = elements > _MANY_ELEMENTS or any(
        kind in node.proto.op_type for node in nodes for kind in _HEAVY
    )
    part = model.part(nodes, [model.types[name] for name in inputs], outputs)
    speed_up_broadcasts(part, model)
    threads = threads if is_heavy else 1
    return ops.Step(
        f"subgraph:{outputs[0]}",
        tuple(ARRAY + name for name in inputs),
        ops.Subgraph(tuple(node.proto.op_type for node in nodes), threads),
        _Session(part, threads, model.shapes),
        f"ONNX Runtime, to {outputs[-1]}",
    )
