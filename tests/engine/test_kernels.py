"""Each kernel alone against torch in double precision, on odd shapes, for each instruction set."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from detection.engine.extension import load_engine
from detection.engine.graph import Stage

GUARD = 12345.0
ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky": lambda x: F.leaky_relu(x, 0.2),
    "mish": F.mish,
    "swish": F.silu,
    "logistic": torch.sigmoid,
}


@pytest.fixture
def engine(instruction_set):
    return load_engine(instruction_set)


def view_of(tensor):
    """Channels-last, as some of the channels of a wider array whose others must stay untouched."""
    batch, channels, height, width = tensor.shape
    wide = np.full((batch, height, width, channels + 3), GUARD, np.float32)
    wide[..., 1:-2] = tensor.permute(0, 2, 3, 1).numpy()
    return wide[..., 1:-2]


def run(engine, add, expected, threads=2):
    """`add(program, output)` adds the layer. Returns the output as torch lays it out."""
    output = view_of(torch.full_like(expected, np.nan))
    program = engine.Program(threads)
    add(program, output)
    engine.Team(threads).run(program)
    assert (output.base[..., [0, -2, -1]] == GUARD).all()
    return torch.from_numpy(output).permute(0, 3, 1, 2).to(expected.dtype)


def check_convolution(engine, shape, outputs, size, threads=2, is_dense=False, **options):
    options = dict(stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1) | options
    x = torch.randn(shape)
    weights = torch.randn(outputs, shape[1] // options["groups"], *size)
    weights /= weights[0].numel() ** 0.5
    bias, scale, shift = torch.randn(3, outputs, 1, 1)
    expected = F.mish(F.conv2d(x.double(), weights.double(), **options) + bias)
    residual = torch.randn(expected.shape)
    expected = F.leaky_relu(expected * scale + shift, 0.2) + residual

    bias, scale, shift = (values.ravel().numpy() for values in (bias, scale, shift))
    stages = [Stage(1, bias, "mish"), Stage(scale, shift, "leaky", 0.2)]
    stages = [stage.for_engine(engine, outputs) for stage in stages]
    layer = engine.Convolution(weights.numpy(), stages=stages, **options)

    def add(program, output):
        program.add_layer(
            layer, view_of(x).copy() if is_dense else view_of(x), output, view_of(residual)
        )

    torch.testing.assert_close(run(engine, add, expected, threads), expected, atol=1e-4, rtol=0)
    return layer.algorithm


def random_case(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    inputs, outputs = pick(8, 13, 16, 33, 70), pick(1, 7, 16, 17, 65, 100)
    return pick, (pick(1, 2, 3), inputs, pick(1, 2, 5, 9, 23), pick(1, 3, 4, 14, 31)), outputs


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("kind", "more_inputs", "stride"), [("6x6", 0, 1), ("4x4", 125, 1), ("stride 2", 8, 2)]
)
def test_winograd(engine, seed, kind, more_inputs, stride):
    pick, (batch, inputs, *sides), outputs = random_case(seed)
    shape = batch, inputs + more_inputs, *sides
    padding = pick((1, 1), (1, 1), (2, 1), (0, 0) if min(shape[2:]) > 2 else (1, 3))
    options = dict(padding=padding, stride=(stride, stride))
    assert (
        check_convolution(engine, shape, outputs, (3, 3), pick(1, 2, 5), **options)
        == f"winograd {kind}"
    )


@pytest.mark.parametrize("seed", range(8))
def test_direct_on_dense_pixels_of_few_channels(engine, seed):
    pick, (batch, _, *sides), outputs = random_case(seed)
    size, stride = pick(2, 3, 5), pick(1, 2)
    options = dict(padding=(size // 2,) * 2, stride=(stride,) * 2, is_dense=True)
    assert (
        check_convolution(engine, (batch, pick(1, 3), *sides), outputs + 1, (size,) * 2, **options)
        == "direct"
    )


@pytest.mark.parametrize("seed", range(16))
def test_direct(engine, seed):
    pick, (batch, inputs, height, width), outputs = random_case(seed)
    size, stride, dilation = [
        ((1, 1), (1, 1), (1, 1)),
        ((3, 3), (2, 1), (1, 1)),
        ((3, 3), (1, 1), (2, 3)),
        ((2, 5), (3, 1), (1, 1)),
    ][seed % 4]
    padding = tuple(spread * (side // 2) for side, spread in zip(size, dilation, strict=True))
    options = dict(stride=stride, padding=padding, dilation=dilation)
    shape = batch, pick(2, 3, inputs), height, width
    assert check_convolution(engine, shape, outputs, size, pick(1, 2, 5), **options) == "direct"


@pytest.mark.parametrize("seed", range(8))
def test_depthwise(engine, seed):
    pick, shape, _ = random_case(seed)
    size, stride, dilation = pick(3, 5), pick(1, 2), pick(1, 1, 2)
    options = dict(stride=(stride,) * 2, padding=(dilation * (size // 2),) * 2, groups=shape[1])
    algorithm = check_convolution(
        engine, shape, shape[1], (size, size), dilation=(dilation,) * 2, **options
    )
    assert algorithm == "depthwise"


@pytest.mark.parametrize(
    ("shape", "outputs", "size", "options"),
    [
        ((1, 9, 61, 67), 20, 3, {}),  # enough blocks for each thread to take its own
        ((2, 260, 22, 21), 70, 3, {}),  # the largest blocks, shared between threads
        ((1, 130, 21, 23), 70, 3, dict(stride=(2, 2))),
        ((1, 17, 70, 90), 150, 3, dict(stride=(2, 2))),  # several groups of panels in each block
        ((1, 2100, 9, 27), 270, 1, {}),  # more weights than a cache holds
        ((2, 30, 9, 7), 12, 3, dict(groups=3)),
        ((2, 6, 9, 7), 18, 3, dict(groups=6)),
        ((1, 1, 9, 7), 18, 3, {}),
    ],
)
def test_blocking_and_groups(engine, shape, outputs, size, options):
    assert check_convolution(engine, shape, outputs, (size, size), padding=(1, 1), **options)


@pytest.mark.parametrize("name", ["linear", "relu", "leaky"])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(("size", "groups"), [(1, 1), (3, 80)], ids=["direct", "depthwise"])
def test_epilogues_in_registers(engine, name, has_residual, size, groups):
    x, residual = torch.randn(2, 2, 80, 7, 23)
    x[1, 5, 3, 11] = np.nan
    weights, (scale, shift) = torch.randn(80, 80 // groups, size, size) / 4, torch.randn(2, 80)
    sums = F.conv2d(x.double(), weights.double(), padding=size // 2, groups=groups)
    expected = (
        ACTIVATIONS[name](sums * scale[:, None, None] + shift[:, None, None])
        + has_residual * residual
    )
    stage = Stage(scale.numpy(), shift.numpy(), name, 0.2).for_engine(engine, 80)
    layer = engine.Convolution(weights.numpy(), (1, 1), (size // 2,) * 2, (1, 1), groups, [stage])

    def add(program, output):
        program.add_layer(layer, view_of(x), output, *[view_of(residual)] * has_residual)

    torch.testing.assert_close(
        run(engine, add, expected), expected, atol=1e-4, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_the_whole_range(engine, name):
    extremes = torch.tensor([-1e6, -200, -88, -0.0, 1e-30, 88, 200, 1e30, np.nan])
    x = torch.cat([torch.linspace(-45, 45, 9000), extremes]).reshape(1, 13, 9, 77)
    expected = ACTIVATIONS[name](x.double())
    layer = engine.Pointwise([Stage(activation=name, slope=0.2).for_engine(engine, 13)], 13)
    actual = run(
        engine, lambda program, output: program.add_layer(layer, view_of(x), output), expected
    )
    torch.testing.assert_close(actual, expected, atol=2e-7, rtol=2e-6, equal_nan=True)


@pytest.mark.parametrize(("size", "stride"), list(itertools.product((2, 3, 13), (1, 2))))
def test_max_pool(engine, size, stride):
    x = torch.randn(2, 21, 7, 10) - 3  # padding with zeros would win
    x[1, 4, 3, 3] = np.nan
    before, after = (size - 1) // 2, size // 2
    expected = F.max_pool2d(F.pad(x, (before, after) * 2, value=-np.inf), size, stride)

    def add(program, output):
        program.add_max_pool(view_of(x), output, (size,) * 2, (stride,) * 2, (before,) * 2)

    torch.testing.assert_close(run(engine, add, expected), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("factor", [1, 2, 3])
def test_upsample(engine, factor):
    x = torch.randn(2, 5, 3, 7)
    expected = F.interpolate(x, scale_factor=factor)
    assert torch.equal(
        run(engine, lambda p, output: p.add_upsample(view_of(x), output), expected), expected
    )


def test_arrays_that_do_not_fit_are_refused(engine):
    layer = engine.Pointwise([Stage().for_engine(engine, 4)], 4)
    good = np.zeros((1, 4, 4, 4), np.float32)
    for bad, message in [
        (np.zeros((1, 4, 4, 5), np.float32), "one shape"),
        (good.transpose(0, 3, 1, 2), "contiguous"),
        (np.zeros((1, 4, 6, 4), np.float32)[:, :, :4], "evenly spaced"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.Program(1).add_layer(layer, good, bad)


@pytest.mark.parametrize("outputs", [1, 3, 4, 8, 16])
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize("width", [7, 32, 37])
def test_few_filters_into_a_dense_output(engine, outputs, size, stride, width):
    x, weights = torch.randn(2, 5, 4, width), torch.randn(outputs, 5, size, size)
    scale, shift = torch.randn(2, outputs, 1, 1)
    expected = F.mish(
        F.conv2d(x.double(), weights.double(), None, stride, size // 2) * scale + shift
    )
    stage = Stage(scale.ravel().numpy(), shift.ravel().numpy(), "mish").for_engine(engine, outputs)
    layer = engine.Convolution(weights.numpy(), (stride,) * 2, (size // 2,) * 2, (1, 1), 1, [stage])
    program, output = engine.Program(2), view_of(torch.full_like(expected, np.nan)).copy()
    program.add_layer(layer, view_of(x).copy(), output)
    engine.Team(2).run(program)
    np.testing.assert_allclose(output, expected.permute(0, 2, 3, 1), atol=1e-4)
