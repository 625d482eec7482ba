"""Each int16 micro-kernel alone against torch in FP64, and the runtime that uses them."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from detection import Detector, InputError, evaluate
from detection.engine.extension import load_engine, usable_instruction_sets
from detection.engine.graph import Stage
from tests.engine.test_kernels import run, view_of
from tests.support.checks import NARROW_WORDS, noise

KERNELS = [
    (name, kernel)
    for name in usable_instruction_sets()
    for kernel in load_engine(name).int16_kernels()
]
# The window's size and stride, the input channels, and the RMS error that rounding explains.
KINDS = {
    "direct": (1, 1, 64, 3e-4),
    "winograd 6x6": (3, 1, 64, 3e-3),
    "winograd 4x4": (3, 1, 160, 2e-3),
    "winograd stride 2": (3, 2, 64, 2e-3),
}


@pytest.fixture(params=KERNELS, ids="-".join)
def convolve(request):
    engine, kernel = load_engine(request.param[0]), request.param[1]

    def call(x, weights, stride=1, threads=2, kernel=kernel, activation="linear"):
        padding = weights.shape[2] // 2
        stages = [Stage(activation=activation, slope=0.1).for_engine(engine, len(weights))]
        layer = engine.Convolution(
            weights.numpy(), (stride,) * 2, (padding,) * 2, (1, 1), 1, stages, kernel
        )
        assert layer.is_int16 == (kernel != "fp32")
        call.algorithm = layer.algorithm
        shape = F.conv2d(x.to("meta"), weights.to("meta"), None, stride, padding).shape
        return run(
            engine, lambda p, out: p.add_layer(layer, view_of(x), out), torch.empty(shape), threads
        )

    return call


def exact(x, weights, stride=1):
    return F.conv2d(x.double(), weights.double(), None, stride, weights.shape[2] // 2)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_odd_sizes(convolve, kind, seed):
    size, stride, inputs, tolerance = KINDS[kind]
    random = np.random.default_rng(seed)
    inputs, outputs = inputs - random.choice([0, 1, 7, 13]), random.choice([32, 33, 50, 70, 135])
    x = torch.randn(random.integers(1, 3), inputs, *random.integers(1, 26, 2))
    weights = (
        torch.randn(outputs, inputs, size, size)
        * torch.logspace(-6, 6, outputs)[:, None, None, None]
    )
    activation = ["linear", "leaky"][seed % 2]
    actual = convolve(x, weights, stride, random.choice([1, 2, 5]), activation=activation)
    expected = F.leaky_relu(exact(x, weights, stride), 0.1 if seed % 2 else 1)
    norms = weights.flatten(1).norm(dim=1)[:, None, None]
    assert convolve.algorithm == kind
    assert relative_error(actual / norms, expected / norms) < tolerance


@pytest.mark.parametrize("kind", KINDS)
def test_the_result_is_the_same_in_any_batch_on_any_threads_and_by_plain_code(convolve, kind):
    size, stride, inputs, _ = KINDS[kind]
    x, weights = torch.randn(3, inputs, 13, 17), torch.randn(70, inputs, size, size)
    x[0] *= 1000
    whole = convolve(x, weights, stride, threads=1)
    assert torch.equal(convolve(x[1:2], weights, stride, threads=5), whole[1:2])
    assert torch.equal(convolve(x, weights, stride, kernel="portable"), whole)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pattern", ["all alike", "one huge channel"])
def test_rows_parallel_to_the_weights_do_not_overflow(convolve, kind, pattern):
    """The sums are as large as the Cauchy-Schwarz inequality allows."""
    size, stride, inputs, tolerance = KINDS[kind]
    along = torch.ones(2048 if size == 1 else inputs)
    if pattern == "one huge channel":
        along[5] = 1e9
    # Equal values all round the same way: by up to half a step, in both the row and the column.
    tolerance = max(tolerance, len(along) ** 0.5 / 32000)
    x = along[:, None, None] * torch.randn(1, 1, 12, 12).sign()
    weights = along[:, None, None] * torch.randn(32, 1, size, size).sign()
    assert relative_error(convolve(x, weights, stride), exact(x, weights, stride)) < tolerance


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("magnitude", [1e-30, 1e-21, 1e-15, 1e17, 1e20, 1e33])
def test_values_whose_squares_fp32_cannot_hold(convolve, kind, magnitude):
    size, stride, inputs, tolerance = KINDS[kind]
    x, weights = torch.randn(1, inputs, 7, 9) * magnitude, torch.randn(32, inputs, size, size)
    for a, b in ((x, weights), (x / magnitude, weights * magnitude)):
        assert relative_error(convolve(a, b, stride), exact(a, b, stride)) < tolerance


def test_zeros_denormals_and_the_largest_floats(convolve):
    x, weights = torch.randn(1, 64, 1, 4), torch.randn(32, 64, 1, 1) / 100
    weights[3] = 0
    x[..., 0], x[..., 1], x[..., 2] = 0, x[..., 1] * 1e-41, x[..., 2].sign() * 3.4e38
    actual, expected = convolve(x, weights), exact(x, weights)
    assert not actual[..., 0].any()
    assert not actual[:, 3].any()
    assert actual[..., 1].abs().max() < 1e-40
    for pixel in (2, 3):
        assert relative_error(actual[..., pixel], expected[..., pixel]) < 3e-4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("values", [[np.nan], [np.inf], [-np.inf], [np.inf, -np.inf]], ids=str)
def test_what_is_not_finite_in_fp32_is_not_finite(convolve, kind, values):
    size, stride, inputs, _ = KINDS[kind]
    x, weights = torch.randn(2, inputs, 20, 20), torch.randn(32, inputs, size, size).sign()
    x[1, 7 : 7 + len(values), 9, 9] = torch.tensor(values)
    actual, in_fp32 = convolve(x, weights, stride), convolve(x, weights, stride, kernel="fp32")
    assert not actual[~exact(x, weights, stride).isfinite()].isfinite().any()
    assert torch.equal(actual.isfinite(), in_fp32.isfinite())
    if size == len(values) == 1:
        torch.testing.assert_close(actual[1, :, 9, 9], in_fp32[1, :, 9, 9], equal_nan=True)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_channel(convolve, value):
    x, weights = torch.randn(1, 64, 3, 3), torch.randn(32, 64, 1, 1)
    weights[4, 9] = value
    assert convolve(x, weights).isfinite().all(dim=(0, 2, 3)).tolist() == [
        n != 4 for n in range(32)
    ]


def test_the_demo_keeps_its_ap_and_the_record_says_what_ran(instruction_set):
    settings = {"system.instruction_set": instruction_set}
    plain, run = (
        evaluate(Detector.load("demo.yaml", precision=name, settings=settings), limit=24)
        for name in (None, "int16")
    )
    assert run.ap == pytest.approx(plain.ap, abs=0.001)
    assert [side.record.runtime.precision for side in (plain, run)] == ["single", "int16"]
    assert " convolutions in int16 by " in run.record.runtime.details["int16"]


@pytest.mark.parametrize(
    ("config", "name", "ap"),
    [("yolov4_tiny.yaml", "yolov4-tiny", 0.249990), (None, "yolo-fastest-1.1-xl", 0.198584)],
)
def test_trained_detectors_keep_their_ap(built_engine, reference, config, name, ap):
    files = reference / "darknet"
    detector = Detector.load(
        config or files / f"{name}.cfg", files / f"{name}.weights", precision="int16"
    )
    assert evaluate(detector, reference / "coco").ap == pytest.approx(ap, abs=0.001)


def test_a_network_gives_the_same_bits_in_any_batch_and_on_any_threads(built_engine):
    batch = noise(3, 96, 160, 3)
    one, three = (Detector.load("demo.yaml", precision="int16", threads=n) for n in (1, 3))
    np.testing.assert_array_equal(one.candidates(batch)[2:], three.candidates(batch[2:]))


def test_align_knows_its_tolerance(cli, built_engine):
    words = ["align", "--config", "demo.yaml", "--precision", "int16"]
    assert "They agree" in cli(*words).out
    assert cli(*words, "--tolerance", 1e-5).status == 1


def test_it_is_suggested_only_where_it_is_faster_and_was_not_declined(cli, instruction_set):
    brief = ["--limit", 1, "system.instruction_set", instruction_set]
    wide = ["--config", "yolov4_tiny", "--image-size", 64, *brief]
    is_faster = instruction_set in ("avx512", "avx2")
    assert cli(*wide).out.count("--precision int16 is faster") == is_faster
    for words in (
        [*wide, "--precision", "single"],
        [*wide, "--precision", "int16"],
        [*NARROW_WORDS, *brief],
    ):
        assert "is faster" not in cli(*words).out


@pytest.mark.parametrize("runtime", ["eager", "compile", "onnxruntime", "openvino"])
def test_other_runtimes_refuse_it(runtime):
    with pytest.raises(InputError, match=f"{runtime} runtime does not support int16"):
        Detector.load("demo.yaml", runtime=runtime, precision="int16")


def test_commands_that_cannot_use_it_say_so(cli):
    demo = ["--config", "demo.yaml", "--precision", "int16"]
    assert "Training cannot run in int16" in cli("train", *demo).err
    assert "Exports support only FP32" in cli("export", *demo, "--output", "a.safetensors").err
