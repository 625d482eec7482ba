"""Small ONNX graphs of the operators that detectors have, drawn from a seed, and ways to run them."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from detection.engine.from_onnx.frontend import OnnxFrontend
from detection.models.exported.outline import Signature
from detection.models.onnx.graph import OnnxGraph
from detection.models.onnx.inspection import GraphView
from detection.models.onnx.reading import read_onnx
from detection.runtimes.native import NativeRuntime
from detection.runtimes.protocol import RuntimeOptions
from detection.utils.extras import optional

ort = optional("onnxruntime")
FLOAT = onnx.TensorProto.FLOAT


class Builder:
    """A graph that grows node by node. Operands are names, or arrays and lists for constants."""

    def __init__(self, shape, seed=0, opset=17):
        self.random, self.opset, self.input_shape = np.random.default_rng(seed), opset, shape
        self.nodes, self.stored = [], []

    def __call__(self, kind, *operands, outputs=1, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        names = [f"{kind}{len(self.nodes)}.{number}" for number in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == float else array
        self.stored.append(numpy_helper.from_array(array, f"constant{len(self.stored)}"))
        return self.stored[-1].name

    def model(self, *outputs):
        images = helper.make_tensor_value_info("x", FLOAT, self.input_shape)
        declared = [helper.make_tensor_value_info(name, FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "random", [images], declared, self.stored)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def shape(self, value):
        if value == "x":
            return self.input_shape
        graph = onnx.shape_inference.infer_shapes(self.model(value), data_prop=True).graph
        return tuple(axis.dim_value for axis in graph.output[0].type.tensor_type.shape.dim)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def upto(self, most):
        return int(self.random.integers(most + 1))

    def conv(self, x, filters, size=(1, 1), group=1, inputs=None, has_bias=True, **attributes):
        shape = filters, (inputs or self.shape(x)[1]) // group, *size
        weights = self.random.normal(0, math.prod(shape[1:]) ** -0.5, shape)
        bias = [self.random.normal(0, 0.3, filters)] if has_bias else []
        return self("Conv", x, weights, *bias, group=group, **attributes)

    def split(self, x, lengths, axis):
        if self.opset < 13:
            return self("Split", x, outputs=len(lengths), split=lengths, axis=axis)
        return self("Split", x, lengths, outputs=len(lengths), axis=axis)


# As exporters write them, by the engine's name for each.
SPELLINGS = {
    "relu": [lambda g, x: g("Relu", x), lambda g, x: g("Max", x, 0.0)],
    "relu6": [
        lambda g, x: g("Clip", x, 0.0, 6.0),
        lambda g, x: g("Min", g("Relu", x), 6.0),
        lambda g, x: g("Max", 0.0, g("Clip", x, "", 6.0)),
    ],
    "leaky": [
        lambda g, x: g("LeakyRelu", x, alpha=0.1),
        lambda g, x: g("PRelu", x, [0.25]),
        lambda g, x: g("Max", g("Mul", x, 0.2), x),
        lambda g, x: g("Sub", g("Relu", x), g("Mul", g("Relu", g("Neg", x)), 0.1)),
        lambda g, x: g("Add", g("Max", x, 0.0), g("Mul", 0.1, g("Min", x, 0.0))),
    ],
    "logistic": [
        lambda g, x: g("Sigmoid", x),
        lambda g, x: g("Reciprocal", g("Add", g("Exp", g("Neg", x)), 1.0)),
    ],
    "swish": [
        lambda g, x: g("Mul", x, g("Sigmoid", x)),
        lambda g, x: g("Mul", g("Sigmoid", x), x),
        lambda g, x: g("Mul", x, g("Sigmoid", g("Mul", x, 1.0))),
        lambda g, x: g("Div", x, g("Add", 1.0, g("Exp", g("Neg", x)))),
    ],
    "hard_swish": [
        lambda g, x: g("Mul", x, g("HardSigmoid", x, alpha=1 / 6)),
        lambda g, x: g("Mul", g("HardSigmoid", x, alpha=0.1666667, beta=0.5), x),
        lambda g, x: g("Mul", g("Mul", x, 1 / 6), g("Clip", g("Add", 3.0, x), 0.0, 6.0)),
        lambda g, x: g("Div", g("Mul", x, g("Clip", g("Add", x, 3.0), 0.0, 6.0)), 6.0),
        lambda g, x: g("Mul", x, g("Div", g("Clip", g("Add", x, 3.0), 0.0, 6.0), 6.0)),
    ],
    "mish": [
        lambda g, x: g("Mul", x, g("Tanh", g("Softplus", x))),
        lambda g, x: g("Mul", x, g("Tanh", g("Log", g("Add", g("Exp", x), 1.0)))),
    ],
}
# Each is close to one of those.
LOOKALIKES = [
    lambda g, x: g("Clip", x, 0.0, 1.0),
    lambda g, x: g("Mul", x, g("HardSigmoid", x)),
    lambda g, x: g("Mul", x, g("Sigmoid", g("Mul", x, 1.702))),
    lambda g, x: g("Mul", x, g("Tanh", g("Relu", x))),
    lambda g, x: g("Elu", x),
    lambda g, x: g("PRelu", x, g.random.uniform(0, 1, (g.shape(x)[1], 1, 1))),
]


def _window(g, x, sizes):
    """Attributes of a window that fits."""
    size = [min(g.pick(*sizes), side) for side in g.shape(x)[2:]]
    size = size if g.upto(3) == 0 else [min(size)] * 2
    given = {"kernel_shape": size, "strides": g.pick([1, 1], [1, 1], [1, 1], [2, 2], [1, 2])}
    return given | g.pick(
        *[{"pads": [length // 2 for length in 2 * size]}] * 3,
        {"pads": [g.upto(length - 1) for length in 2 * size]},
        {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID")},
    )


def _convolution(g, x, _):
    channels, window = g.shape(x)[1], _window(g, x, (1, 1, 3, 3, 3, 2, 5))
    group = g.pick(1, 1, 1, channels, math.gcd(channels, 4))
    filters = group * g.pick(1, 2) if group > 1 else g.pick(1, 3, 8, 16, 20, 32, 48, channels)
    if "pads" in window and min(g.shape(x)[2:]) > 8 and g.upto(4) == 0:
        window["dilations"] = [2, g.pick(1, 2)]
    x = g.conv(x, filters, window["kernel_shape"], group, has_bias=g.upto(2), **window)
    return _activation(g, x, _) if g.upto(2) else x


def _activation(g, x, _):
    return g.pick(*g.pick(LOOKALIKES, *SPELLINGS.values()))(g, x)


def _norm(g, x, _):
    channels = g.shape(x)[1]
    if g.upto(1):
        parts = g.random.uniform(0.5, 1.5, (4, channels))
        return g("BatchNormalization", x, *parts, epsilon=g.pick(1e-5, 0.1))
    shape = g.pick((), (1,), (channels, 1, 1), (1, channels, 1, 1), g.shape(x)[3:])
    kind, constant = g.pick("Add", "Sub", "Mul", "Div"), g.random.uniform(0.5, 1.5, shape)
    return g(kind, constant, x) if kind != "Div" and g.upto(1) else g(kind, x, constant)


def _pool(g, x, _):
    window = _window(g, x, (2, 3, 5))
    window |= {"ceil_mode": g.upto(1)} if window.get("pads") == [0] * 4 else {}
    if g.upto(1):
        return g("MaxPool", x, **window)
    return g("AveragePool", x, count_include_pad=g.upto(1), **window)


def _resize(g, x, _):
    sides = g.shape(x)[2:]
    factor = g.pick(2.0, 2.0, 3.0, 2.01, 1.5) if max(sides) < 16 or min(sides) < 2 else 0.5
    return g(
        "Resize", x, np.zeros(0), [1, 1, factor, factor],
        mode=g.pick("nearest", "nearest", "nearest", "linear"),
        coordinate_transformation_mode=g.pick("asymmetric", "asymmetric", "half_pixel", "align_corners"),
        nearest_mode=g.pick("floor", "floor", "round_prefer_floor", "ceil"),
    )  # fmt: skip


def _sum(g, x, earlier):
    alike = [value for value in earlier if g.shape(value) == g.shape(x)]
    other = g.pick(*alike, g.conv(x, g.shape(x)[1], (3, 3), pads=[1] * 4))
    return g(g.pick("Add", "Add", "Add", "Sub", "Max"), *g.pick((x, other), (other, x)))


def _concatenation(g, x, earlier):
    alike = [value for value in earlier if g.shape(value)[2:] == g.shape(x)[2:]]
    return g("Concat", *(g.pick(*alike) for _ in range(g.pick(1, 2, 3))), axis=g.pick(1, -3))


def _split(g, x, earlier):
    channels = g.shape(x)[1]
    if channels == 1:
        return x
    first = 1 + g.upto(channels - 2)
    if g.upto(2) == 0:
        cut = g.pick((0, first, 1), (first, 10**9, 1), (-first, channels, 2), (first, -(10**9), -1))
        return g("Slice", x, [cut[0]], [cut[1]], [1], [cut[2]])
    parts = g.split(x, [first, channels - first], 1)
    earlier += parts
    return (
        g("Concat", *parts, _convolution_in_place(g, parts[1]), axis=1) if g.upto(1) else parts[0]
    )


def _convolution_in_place(g, x):
    return g("Relu", g.conv(x, 8, (3, 3), pads=[1] * 4))


def focus_by_slices(g, x):
    def every_other(value, axis, start):
        return g("Slice", value, [start], [2**63 - 1], [axis], [2])

    corners = (0, 0), (1, 0), (0, 1), (1, 1)
    return g("Concat", *(every_other(every_other(x, 2, y), 3, z) for y, z in corners), axis=1)


def focus_by_reshaping(g, x):
    batch, channels, height, width = g.shape(x)
    x = g("Reshape", x, [batch, channels, height // 2, 2, width // 2, 2])
    x = g("Transpose", x, perm=[0, 5, 3, 1, 2, 4])
    return g("Reshape", x, [batch, 4 * channels, height // 2, width // 2])


def focus_by_gathering(g, x):
    height, width = g.shape(x)[2:]
    rows = [g("Gather", x, np.arange(start, height, 2), axis=2) for start in (0, 1)]
    parts = [g("Gather", y, np.arange(start, width, 2), axis=3) for start in (0, 1) for y in rows]
    return g("Concat", *parts, axis=1)


FOCUSES = [
    focus_by_slices,
    focus_by_reshaping,
    focus_by_gathering,
    lambda g, x: g("SpaceToDepth", x, blocksize=2),
]


def _rearrangement(g, x, _):
    batch, channels, height, width = g.shape(x)
    if height % 2 == width % 2 == 0 and channels < 32 and g.upto(1):
        return g.pick(*FOCUSES)(g, x)
    if channels % 4 == 0 and g.upto(1):
        return g("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))
    if channels % 2 == 0:  # ShuffleNet's
        x = g("Transpose", g("Reshape", x, [0, 2, -1, height, width]), perm=[0, 2, 1, 3, 4])
        return g("Reshape", x, [batch, -1, height, width])
    return g("Transpose", x, perm=[0, *(1 + g.random.permutation(3)).tolist()])


def _padding(g, x, _):
    before, after = ([0, 0, g.upto(1), g.upto(2)] for _ in range(2))
    value = g.pick([], [], [0.0], [0.5])
    return g("Pad", x, before + after, *value, mode=g.pick("constant", "constant", "edge"))


def attention(g, x, _):
    batch, channels, height, width = g.shape(x)
    heads = math.gcd(channels, 2)
    per_head = channels // heads
    packed = g("Reshape", g.conv(x, heads * (6 + per_head)), [batch, heads, -1, height * width])
    query, key, value = g.split(packed, [3, 3, per_head], 2)
    swap = partial(g, "Transpose", perm=[0, 1, 3, 2])
    query = swap(g.pick(query, g("Mul", 0.7, query)))
    scores = g("MatMul", query, g.pick(key, g("Div", key, 1.5)))
    weights = g("Softmax", g.pick(scores, g("Mul", scores, 0.3)), axis=g.pick(-1, -1, 3, 3, 3, 2))
    mixed = g.pick(
        g("MatMul", value, swap(weights)),
        swap(g("MatMul", weights, swap(value))),
        g("MatMul", value, weights),
    )
    return g("Reshape", mixed, list(g.shape(x)))


def _foreign(g, x, _):
    return g.pick(
        lambda: g("Mul", x, g("Sigmoid", g.conv(g("GlobalAveragePool", x), g.shape(x)[1]))),
        lambda: g("Softmax", x, axis=g.pick(1, 2, -1)),
        lambda: g("Sin", x),
        lambda: g("Cast", g("Cast", x, to=onnx.TensorProto.DOUBLE), to=FLOAT),
    )()


def _head(g, maps):
    """Flattens and joins maps, with shapes that the graph computes."""
    width, rows = g.pick(4, 6, 17), []
    for x in maps:
        x = g.conv(x, width)
        shape = g("Concat", g("Slice", g("Shape", x), [0], [2]), [-1], axis=0)
        rows.append(g("Reshape", x, shape))
    boxes, scores = g.split(g("Concat", *rows, axis=2), [3, width - 3], 1)
    boxes = g.pick(boxes, g("Mul", boxes, 8.0), g("Softmax", boxes, axis=g.pick(1, 2)))
    joined = g("Concat", boxes, g("Sigmoid", scores), axis=1)
    return g.pick(joined, g("Transpose", joined, perm=[0, 2, 1]))


_LAYERS = [_convolution] * 6 + [_sum, _concatenation, _split, _norm] * 2
_LAYERS += [_activation, _pool, _resize, _rearrangement, _padding, attention, _foreign]


def random_model(seed, layers=10):
    """Returns a valid model, and an input for it."""
    random = np.random.default_rng([seed, 1])
    shape = [int(random.choice(x)) for x in ((1, 1, 2), (1, 3, 3), (7, 12, 16, 24), (5, 12, 20))]
    g = Builder(tuple(shape), seed, int(random.choice([11, 12, 13, 17])))
    maps = ["x"]
    for _ in range(layers):
        x = g.pick(*maps[-1:] * 6, *maps)
        is_large = g.shape(x)[1] > 96 or math.prod(g.shape(x)[2:]) > 600
        maps.append((_convolution if is_large else g.pick(*_LAYERS))(g, x, maps))
    outputs = {maps[-1], g.pick(*maps[1:]), _head(g, [g.pick(*maps), maps[-1]])} - {"x"}
    return g.model(*sorted(outputs)), random.normal(0, 1, shape).astype(np.float32)


def native_runtime(model, heads=(), normalisation=None, **options):
    """The engine on a model that was saved and read, as a user's is."""
    Path("graph.onnx").write_bytes(model.SerializeToString())
    graph = GraphView(read_onnx(Path("graph.onnx")).model)
    outputs = [port.name for port in graph.outputs]
    source = OnnxGraph(
        "graph.onnx", lambda: graph.model, {}, Signature(graph.inputs[0]), outputs, 1, None
    )
    source.normalisation, options = normalisation, RuntimeOptions("native", **options)
    return NativeRuntime(partial(OnnxFrontend, source, options.threads), options, heads)


def plain_outputs(model, x):
    """From ONNX Runtime with no optimisation, so that it shares no rewriting with the engine."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    return session.run(None, {"x": x})


def assert_close(found, expected, tolerance=2e-4, message=""):
    """The tolerance is relative to each output's largest value, as Winograd's rounding is."""
    for actual, wanted in zip(found, expected, strict=True):
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(
            actual, wanted, 0, tolerance * size, err_msg=message, strict=True
        )
