"""The engine on ONNX graphs: it agrees with ONNX Runtime, and keeps the work that it should."""

import itertools

import numpy as np
import onnx
import pytest

from detection.engine import graph as ops
from detection.engine.from_onnx.gathering import SOURCE_SHIFT, gathering_runs
from detection.engine.memory import plan_memory
from detection.engine.specializing import specialize
from detection.utils.errors import InputError
from tests.support import random_graphs
from tests.support.random_graphs import (
    Builder,
    assert_close,
    native_runtime,
    plain_outputs,
    random_model,
)

pytestmark = pytest.mark.usefixtures("built_engine")


def checked(g, *outputs, spread=1, **options):
    """Returns the runtime, after it has agreed with ONNX Runtime."""
    model, x = g.model(*outputs), g.random.normal(0, spread, g.input_shape).astype(np.float32)
    runtime = native_runtime(model, **options)
    assert_close(runtime(x), plain_outputs(model, x))
    return runtime


def steps(runtime, *, but=(ops.Gather,)):
    """Gathers convert the input and the outputs, so every graph has some."""
    return [type(x.operation) for x in runtime._graph.steps if not isinstance(x.operation, but)]


def left_over(runtime):
    subgraphs = (x.operation for x in runtime._graph.steps if type(x.operation) is ops.Subgraph)
    return [kind for subgraph in subgraphs for kind in subgraph.operators]


def test_random_graphs(instruction_set):
    first = 100 * ["portable", "neon", "avx2", "avx512"].index(instruction_set)
    for seed in range(first, first + 60):
        model, x = random_model(seed)
        runtime = native_runtime(model, instruction_set=instruction_set, threads=1 + seed % 3)
        for images in (x, -x):  # the second run finds the first one's values in memory
            assert_close(runtime(images), plain_outputs(model, images), message=f"seed {seed}")
        assert not runtime._frontend._unplannable, (
            f"seed {seed}"
        )  # or ONNX Runtime would hide any fault


@pytest.mark.parametrize(
    "spelling",
    [
        pytest.param(spelling, id=f"{name} {number}")
        for name, spellings in random_graphs.SPELLINGS.items()
        for number, spelling in enumerate(spellings)
    ],
)
def test_a_norm_and_an_activation_become_part_of_the_convolution(spelling):
    g = Builder((1, 3, 9, 9))
    normed = g("BatchNormalization", g.conv("x", 20), *g.random.uniform(0.5, 1.5, (4, 20)))
    scaled = g("Add", g("Mul", spelling(g, normed), g.random.normal(size=(20, 1, 1))), 0.5)
    assert steps(checked(g, scaled, spread=4)) == [ops.Convolution]


@pytest.mark.parametrize("lookalike", random_graphs.LOOKALIKES)
def test_a_function_that_resembles_an_activation_is_not_taken_for_it(lookalike):
    g = Builder((1, 3, 9, 9))
    assert left_over(checked(g, lookalike(g, g.conv("x", 8)), spread=4))


def test_a_clip_far_from_zero_is_no_relu():
    g = Builder((1, 3, 9, 9))
    assert left_over(checked(g, g("Clip", g.conv("x", 8), 0.0, 5000.0), spread=1e4)) == ["Clip"]


@pytest.mark.parametrize("focus", random_graphs.FOCUSES)
def test_focus_is_one_copy_from_the_input(focus):
    g = Builder((2, 3, 12, 20))
    runtime = checked(g, g.conv(focus(g, "x"), 8))
    assert steps(runtime, but=()) == [ops.Gather, ops.Convolution]


def test_splitting_and_joining_channels_copies_nothing():
    g = Builder((1, 3, 8, 8))  # Ultralytics' C2f
    whole = g.conv("x", 32)
    halves = g.split(whole, [16, 16], 1)
    last = g("Add", halves[1], g.conv(g("Slice", whole, [16], [32], [1]), 16))
    runtime = checked(g, g.conv(g("Concat", *halves, last, axis=1), 8))
    assert set(steps(runtime)) == {ops.Convolution, ops.ChannelSlice, ops.Concatenate}
    homes = plan_memory(*specialize(runtime._frontend.graph(g.input_shape))).homes
    (joined,) = (x for x in runtime._graph.steps if type(x.operation) is ops.Concatenate)
    assert [homes[name] for name in joined.inputs] == [(joined.output, 0), (joined.output, 32)]


def test_a_graph_in_fp16_is_computed_in_fp32():
    g = Builder((1, 3, 9, 9))
    model = g.model(g("Relu", g.conv("x", 8, (3, 3))))
    x = g.random.normal(size=g.input_shape).astype(np.float16)
    half = onnx.ModelProto.FromString(model.SerializeToString())
    for wide, narrow in zip(model.graph.initializer, half.graph.initializer, strict=True):
        rounded = onnx.numpy_helper.to_array(wide).astype(np.float16)
        narrow.CopyFrom(onnx.numpy_helper.from_array(rounded, wide.name))
        wide.CopyFrom(onnx.numpy_helper.from_array(rounded.astype(np.float32), wide.name))
    for value in (*half.graph.input, *half.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    runtime = native_runtime(half)
    assert_close(runtime(x), plain_outputs(model, x.astype(np.float32)), 1e-5)
    assert steps(runtime) == [ops.Convolution]


def test_int16():
    g = Builder((1, 3, 16, 16))
    model = g.model(g.conv(g("Relu", g.conv(g.conv("x", 64), 64, (3, 3))), 64))
    x = g.random.normal(size=g.input_shape).astype(np.float32)
    runtime = native_runtime(model, precision="int16")
    assert_close(runtime(x), plain_outputs(model, x), 1e-2)
    assert runtime.info.details["int16"].startswith("2 of 3 convolutions")


def test_each_shape_gets_a_plan_and_the_weights_are_packed_once():
    g = Builder((1, 3, 8, 8))
    x = g.conv("x", 8, (3, 3))
    model = g.model(g("Reshape", x, g("Concat", g("Slice", g("Shape", x), [0], [2]), [-1], axis=0)))
    for axis in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
    runtime = native_runtime(model)
    for shape in [(1, 3, 8, 8), (2, 3, 30, 17), (1, 3, 8, 8), (1, 3, 5, 9)]:
        images = g.random.normal(size=shape).astype(np.float32)
        assert_close(runtime(images), plain_outputs(model, images))
    assert len(runtime._frontend._packer.packed) == 1
    assert left_over(runtime) == []


def test_what_has_no_kernel_runs_in_onnx_runtime_and_is_counted(monkeypatch):
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)  # a second for each turn
    g = Builder((1, 3, 8, 8))
    larger = g("ConvTranspose", g.conv("x", 4), g.random.normal(size=(4, 4, 2, 2)), strides=[2, 2])
    scores = g("Reshape", g.conv(larger, 2), [-1])
    kept = g("Compress", scores, g("Greater", scores, 0.0))  # its length depends on the image
    runtime = checked(g, g("Sigmoid", kept))
    assert left_over(runtime) == ["ConvTranspose", "Greater", "Compress", "Sigmoid"]
    assert runtime.info.details["convolutions"] == "2 of 3 convolutions native"
    assert runtime.info.details["native_time"] == "50 % of the time native"


def test_a_branch_reads_the_engines_values():
    g = Builder((1, 3, 8, 8))
    first, second = g.conv("x", 4), g("Relu", g.conv("x", 4))

    def branch(value):
        node = onnx.helper.make_node("Neg", [value], [f"-{value}"])
        output = onnx.helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None)
        return onnx.helper.make_graph([node], value, [], [output])

    is_bright = g("Greater", g("ReduceSum", "x", keepdims=0), 0.0)
    model = g.model(g("If", is_bright, then_branch=branch(first), else_branch=branch(second)))
    runtime = native_runtime(model)
    for sign in (1, -1):
        x = sign * g.random.random(g.input_shape, np.float32)
        assert_close(runtime(x), plain_outputs(model, x))
    assert steps(runtime).count(ops.Convolution) == 2


def test_an_operator_of_another_domain_is_not_taken_for_its_namesake():
    g = Builder((1, 3, 8, 8))
    model = g.model(g("Relu", g.conv("x", 4)))
    model.graph.node[-1].domain = "mine"
    model.opset_import.add(domain="mine", version=1)
    with pytest.raises(InputError, match=r"cannot load graph.onnx .*mine:Relu"):
        native_runtime(model)(np.zeros(g.input_shape, np.float32))


def test_activations_that_the_memory_cannot_hold_are_refused(monkeypatch):
    monkeypatch.setattr("detection.runtimes.native.available_memory", lambda: 1 << 30)
    g = Builder((1, 3, 64, 64))
    huge = g("Resize", g.conv("x", 16), np.zeros(0), [1.0, 1, 128, 128])
    model = g.model(g("MaxPool", huge, kernel_shape=[128, 128 // 16], strides=[128, 128]))
    with pytest.raises(InputError, match=r"need 4.0 GB of memory, and 1.0 GB is available"):
        native_runtime(model).prepare(g.input_shape)


def test_runs_fill_an_array_from_any_addresses():
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = random.integers(1, 12, 3)
        parts = [(n << SOURCE_SHIFT) + np.arange(shape.prod()).reshape(shape) for n in range(3)]
        addresses = np.concatenate(parts, random.integers(3)).transpose(random.permutation(3))
        addresses = addresses[:, :: random.choice([1, 2, -1])]
        addresses = random.permuted(addresses) if random.random() < 0.2 else addresses
        filled = np.full(addresses.size, -1)
        for source, start, step, to, to_step, count in gathering_runs(addresses).tolist():
            places = np.arange(count)
            assert (filled[to + to_step * places] == -1).all()
            filled[to + to_step * places] = (source << SOURCE_SHIFT) + start + step * places
        np.testing.assert_array_equal(filled, addresses.ravel())
