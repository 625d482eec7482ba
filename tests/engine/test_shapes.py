"""Valid graphs whose shapes ONNX infers otherwise than ONNX Runtime computes them."""

import numpy as np
import pytest

from detection.utils.errors import InputError
from tests.support.random_graphs import Builder, assert_close, native_runtime, plain_outputs

pytestmark = pytest.mark.usefixtures("built_engine")

SHAPE = 1, 3, 10, 10
OUTSIDE = dict(kernel_shape=[2, 2], strides=[3, 3], pads=[0, 0, 1, 1], ceil_mode=1)
DILATED = dict(kernel_shape=[3, 3], dilations=[2, 2], auto_pad="SAME_UPPER")
NODES = {
    "resize by 0.7": lambda g, x: g("Resize", x, "", [1, 1, 0.7, 0.7]),
    "linear resize by 1.3": lambda g, x: g("Resize", x, "", [1, 1, 1.3, 0.9], mode="linear"),
    "max pool outside": lambda g, x: g("MaxPool", g("Slice", x, [1], [99], [2]), **OUTSIDE),
    "average pool outside": lambda g, x: g("AveragePool", g("Slice", x, [1], [99], [2]), **OUTSIDE),
    "dilated same pool": lambda g, x: g("MaxPool", x, **DILATED),
}


def conv(g, x):
    return g.conv(x, 4, inputs=4)


USES = {
    "a convolution": conv,
    "a flattening": lambda g, y: g("Reshape", conv(g, y), [1, 4, -1]),
    "only its shape": lambda g, y: g("Mul", g.conv("x", 4), g("Cast", g("ReduceSum", g("Shape", y)), to=1)),
}  # fmt: skip


def of_any_size(model):
    for axis in (2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
    return model


def check(g, model, shape=SHAPE):
    runtime, x = native_runtime(model), g.random.normal(size=shape).astype(np.float32)
    assert_close(runtime(x), plain_outputs(model, x))
    return runtime


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("node", NODES)
def test_the_results_are_onnx_runtimes(node, use):
    g = Builder(SHAPE)
    check(g, of_any_size(g.model(USES[use](g, NODES[node](g, g.conv("x", 4))))))


@pytest.mark.parametrize("node", NODES)
def test_a_file_of_a_fixed_size(node):
    g = Builder(SHAPE)
    check(g, g.model(conv(g, NODES[node](g, g.conv("x", 4)))))


def test_a_backward_slice_to_the_largest_integer():
    g = Builder(SHAPE)
    flipped = g("Slice", g.conv("x", 4), [-1], [2**63 - 1], [2], [-1])
    size = g("Cast", g("ReduceSum", g("Shape", flipped)), to=1)
    check(g, of_any_size(g.model(g("Mul", conv(g, flipped), size))))


def test_shapes_that_only_fit_together_in_a_run():
    g = Builder(SHAPE)
    x = g.conv("x", 4)
    parts = NODES["resize by 0.7"](g, x), g("MaxPool", x, kernel_shape=[4, 4])
    check(g, of_any_size(g.model(conv(g, g("Add", *parts)))))


def test_a_wrong_shape_that_is_found_in_a_run(monkeypatch):
    monkeypatch.setattr("detection.engine.from_onnx.frontend.has_true_shapes", lambda _: True)
    g = Builder(SHAPE)
    check(g, of_any_size(g.model(conv(g, NODES["resize by 0.7"](g, g.conv("x", 4))))))


def test_the_engine_keeps_the_sizes_that_are_inferred_correctly(caplog):
    g = Builder(SHAPE)
    model = of_any_size(g.model(conv(g, NODES["resize by 0.7"](g, g.conv("x", 4)))))
    assert check(g, model, (1, 3, 12, 12)).info.details["convolutions"].startswith("2 of 2")
    assert not caplog.text
    assert check(g, model).info.details["convolutions"].startswith("0 of 2")
    assert "leaves all of it to ONNX Runtime" in caplog.text


def test_a_size_that_the_model_cannot_take_is_refused(caplog):
    g = Builder(SHAPE)
    model = of_any_size(g.model(g("Add", g.conv("x", 4), np.ones((4, 10, 10)))))
    with pytest.raises(InputError, match="on an input of 1 x 3 x 12 x 12"):
        native_runtime(model)(np.zeros((1, 3, 12, 12), np.float32))
    assert not caplog.text
