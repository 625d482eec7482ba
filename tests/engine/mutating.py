"""Damages random graphs, and checks that the engine gives ONNX Runtime's answer or a clear error.

It is a program, since it runs under a sanitizer or a cap on memory: mutating.py FIRST END [ENGINE].
ENGINE is a build of the portable module, with which every buffer gets an allocation of its own.
"""

import importlib.util
import re
import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

from detection.engine.memory import MemoryLayout
from detection.structures import SparseMap
from detection.utils.errors import InputError
from tests.support.random_graphs import (
    assert_close,
    native_runtime,
    ort,
    plain_outputs,
    random_model,
)
from tests.support.random_heads import assert_same_at_cells, normalised, random_detector

NUMBERS = (0, 0, -1, 1, 2, 3, -7, 255, 2**16, 2**31, -(2**31), 2**40, 2**63 - 1)
THRESHOLD = 0.9
KINDS = "Conv", "MaxPool", "Add", "Concat", "Split", "Slice", "Softmax", "Resize", "Reshape", "Odd"


def pick(random, choices):
    return choices[random.integers(len(choices))]


def change_an_attribute(random, graph):
    x = pick(random, [x for node in graph.node for x in node.attribute if x.type != x.STRING])
    if x.ints:
        x.ints[random.integers(len(x.ints))] = pick(random, NUMBERS)
    elif x.type == x.INT:
        x.i = pick(random, NUMBERS)
    else:
        x.f = pick(random, (0, -1, np.inf, np.nan))


def change_an_attributes_form(random, graph):
    node = pick(random, [node for node in graph.node if node.attribute])
    name = node.attribute.pop(random.integers(len(node.attribute))).name
    if value := pick(random, (None, [1], [1] * 3, [1] * 6, [1.0, 1.0], 2, "SAME_UPPER")):
        node.attribute.append(helper.make_attribute(name, value))


def change_a_constant(random, graph):
    """Those that are integers are shapes, axes and bounds."""
    tensor = pick(random, [x for x in graph.initializer if 0 < np.prod(x.dims) <= 6])
    array = numpy_helper.to_array(tensor).copy()
    numbers = NUMBERS if array.dtype == np.int64 else NUMBERS[:7]  # more would magnify rounding
    array.flat[random.integers(array.size)] = pick(random, numbers)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def change_a_rank(random, graph):
    tensor = pick(random, graph.initializer)
    array = np.atleast_1d(numpy_helper.to_array(tensor))
    forms = array[None], array.ravel(), array[:0], array[1:], array[..., 1:], array.swapaxes(0, -1)
    tensor.CopyFrom(numpy_helper.from_array(pick(random, forms), tensor.name))


def change_a_type(random, graph):
    tensor = pick(random, graph.initializer)
    array = numpy_helper.to_array(tensor).astype(pick(random, ("f8", "i4", "i8", "u1")))
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def misstate_a_size(random, graph):
    tensor = pick(random, [x for x in graph.initializer if x.dims])
    tensor.dims[random.integers(len(tensor.dims))] = pick(random, NUMBERS)


def cut_weights_short(random, graph):
    tensor = pick(random, graph.initializer)
    tensor.raw_data = tensor.raw_data[: pick(random, (0, -1, -4, len(tensor.raw_data) // 2))]


def lose_a_tensor(random, graph):
    values = pick(random, (graph.initializer, graph.node))
    del values[random.integers(len(values))]


def rewire(random, graph):
    """To any value, which makes cycles, or to none."""
    names = [name for node in graph.node for name in (*node.input, *node.output)]
    node = pick(random, graph.node)
    ports = pick(random, (node.input, node.input, node.output))
    ports[random.integers(len(ports))] = pick(random, [*names, *[""] * 10])


def change_the_arity(random, graph):
    node = pick(random, graph.node)
    ports = pick(random, (node.input, node.output))
    ports.pop() if random.integers(2) else ports.append(pick(random, (ports[0], "more")))


def change_an_operator(random, graph):
    pick(random, graph.node).op_type = pick(random, KINDS)


def shuffle(random, graph):
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes[place] for place in random.permutation(len(nodes)))


MUTATIONS = [change_an_attribute, change_a_constant, rewire] * 2 + [
    change_an_attributes_form, change_a_rank, change_a_type, misstate_a_size, cut_weights_short,
    lose_a_tensor, change_the_arity, change_an_operator, shuffle,
]  # fmt: skip


def without_dead_nodes(model):
    """A fault in what no output needs does not stop the engine."""
    graph = model.graph
    needed, count = {value.name for value in graph.output}, 0
    while count < (count := len(needed)):
        needed |= {x for node in graph.node if needed & set(node.output) for x in node.input if x}
    nodes = [node for node in graph.node if needed & set(node.output)]
    stored = [tensor for tensor in graph.initializer if tensor.name in needed]
    graph.CopyFrom(helper.make_graph(nodes, "live", graph.input, graph.output, stored))
    return model


def outcome(seed, **options):
    random = np.random.default_rng(seed)
    is_detector = seed % 4 == 0
    model, x, parts = random_detector(seed) if is_detector else (*random_model(seed, layers=4), {})
    if mutation := pick(random, [*MUTATIONS, None, None]):
        mutation(random, model.graph)
    print(seed, mutation and mutation.__name__, file=sys.stderr, flush=True)
    try:
        runtime = native_runtime(model, threads=1 + seed % 3, **parts, **options)
        found = runtime.above(x, THRESHOLD) if is_detector else runtime(x)
    except InputError as error:
        if mutation and re.search("graph.onnx|memory|other grids", str(error)):
            return "refused"
        raise
    x = normalised(x, parts["normalisation"]) if is_detector else x
    try:
        expected = plain_outputs(without_dead_nodes(model), x)
    except Exception:  # a usual session may fold the damage away
        expected = ort.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    if is_detector and any(isinstance(output, SparseMap) for output in found):
        assert_same_at_cells(found, expected, parts["heads"], THRESHOLD)
    else:
        assert_close(found, expected)
    return "agreed"


def use_sanitized_engine(path):
    name = "detection.engine._engine_portable"
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))

    def view(layout, value, _):
        buffer, first = layout.homes[value]
        array = vars(layout).setdefault(buffer, np.full(layout.shapes[buffer], np.nan, np.float32))
        return array[..., first : first + layout.shapes[value].channels]

    MemoryLayout.view = view


if __name__ == "__main__":
    first, end, *engine = sys.argv[1:]
    if engine:
        use_sanitized_engine(*engine)
    build = "portable" if engine else "auto"
    for seed in range(int(first), int(end)):
        print(outcome(seed, instruction_set=build), flush=True)
