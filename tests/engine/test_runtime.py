"""The planner, on whole networks."""

import copy
import gc
import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from detection import Detector, InputError
from detection.data.scenes import generated_scenes
from detection.engine import extension as engine
from tests.support.checks import (
    NARROW,
    assert_same_candidates,
    assert_same_maps,
    narrow_p5,
    noise,
    on_engine,
)

pytestmark = pytest.mark.usefixtures("built_engine")


def images(*shape):
    return noise(*shape, 3)


def check_against_torch(network, shapes, instruction_set="auto"):
    """Returns how many of the last plan's parts there are: one, if torch has no part in it."""
    runtime = on_engine(copy.deepcopy(network), instruction_set)
    for shape in shapes:
        with torch.no_grad():
            expected = network.eval()(torch.from_numpy(images(*shape)).permute(0, 3, 1, 2) / 255)
        assert_same_maps(runtime(images(*shape)), expected)
    return len(runtime._plans[(*shapes[-1], 3)].parts)


@pytest.mark.parametrize(
    "model",
    [
        dict(fuse_batch_norm=True),
        dict(fuse_batch_norm=False),
        dict(fuse_batch_norm=True, join_norm=True, plain_first_stage=True, activation="relu"),
    ],
    ids=str,
)
def test_p5_runs_wholly_in_the_engine_on_changing_shapes(instruction_set, model):
    shapes = [(1, 64, 96), (3, 96, 160), (1, 32, 32), (1, 64, 96)]
    assert check_against_torch(narrow_p5(**model), shapes, instruction_set) == 1


def test_group_norm_is_left_to_torch():
    assert check_against_torch(narrow_p5(normalization="group"), [(2, 64, 96)]) > 100


class Awkward(nn.Module):
    """Values that are shared, sliced, joined twice, reshaped and broadcast."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Conv2d(3, 9, 3, padding=1), nn.Conv2d(9, 9, 3, padding=1)
        self.reflected = nn.Conv2d(9, 9, 3, padding=1, padding_mode="reflect")
        self.squeeze, self.last = nn.Conv2d(9, 9, 1), nn.Conv2d(43, 5, 1)
        self.mish, self.pool = nn.Mish(), nn.MaxPool2d(3, 2, ceil_mode=True)
        self.offset = nn.Parameter(torch.randn(9, 1, 1))

    def forward(self, x):
        a = self.first(x)
        b = self.mish(a)  # `a` is read again, so this cannot go into its convolution
        halves = b.chunk(2, dim=1)  # views that must outlive the memory of `b`
        c = self.shared(b) + self.shared(a)
        d = self.shared(c)
        e = (d + d) + self.squeeze(c.mean((2, 3), keepdim=True)) + self.offset
        inner = torch.cat([a, x, e], dim=1)
        outer = torch.cat([e, inner, a[:, -4:], e], dim=1)
        flat = self.reflected(c).flatten(2).softmax(-1).reshape(c.shape)
        late = torch.cat([halves[1], flat], dim=1)
        return [self.last(outer), inner[:, 7:13], self.pool(late), d, torch.cat([a, a], dim=2)]


def test_any_graph_gives_torchs_result():
    assert check_against_torch(Awkward(), [(2, 8, 10), (1, 13, 6)]) > 1


def test_results_are_identical_in_any_batch_and_on_any_threads():
    network, batch = narrow_p5(fuse_batch_norm=True), images(3, 96, 160)
    together = on_engine(copy.deepcopy(network), threads=1)(batch)
    alone = on_engine(network, threads=5)(batch[1:2])
    assert_same_maps(alone, [raw[1:2] for raw in together], tolerance=0)


def test_memory_is_reused_between_layers_and_shapes_and_the_network_is_let_go():
    network = narrow_p5(fuse_batch_norm=True)
    alive = weakref.ref(network)
    runtime = on_engine(network)
    del network
    gc.collect()
    assert alive() is None
    runtime.prepare((1, 256, 256, 3))
    arena = runtime._arena
    assert len(arena) < 1.5 * 256 * 256 * 8  # the stem's output, and a little more
    runtime.prepare((1, 128, 256, 3))
    assert runtime._arena is arena


def test_a_detector_is_correct_from_several_threads():
    detector = Detector.load(runtime="native", settings=NARROW)
    batches = [noise(1, 32 * (1 + n % 3), 64, 3, seed=n) for n in range(12)]
    expected = list(map(detector.candidates, batches))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(detector.candidates, batches), expected))


def test_a_forked_child_can_use_its_parents_runtime():
    runtime, batch = on_engine(narrow_p5()), images(1, 64, 64)
    expected = runtime(batch)[0].copy()
    runtime(np.zeros_like(batch))

    def child():
        raise SystemExit(0 if np.array_equal(runtime(batch)[0], expected) else 1)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(timeout=60)
    assert process.exitcode == 0


def test_auto_picks_native_on_a_cpu():
    info = Detector.load(settings=NARROW | {"system.device": "cpu"}).runtime.info
    assert (info.name, info.details["instruction_set"]) == (
        "native",
        engine.usable_instruction_sets()[0],
    )


def test_without_the_engine_auto_falls_back_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(engine, "usable_instruction_sets", list)
    assert Detector.load(settings=NARROW | {"system.device": "cpu"}).runtime.info.name == "eager"
    assert "Fell back to the slower eager runtime" in caplog.text
    with pytest.raises(InputError, match=r"not built\. Install a C"):
        Detector.load(runtime="native", settings=NARROW)


def test_a_build_that_fails_its_self_check_is_refused(monkeypatch, instruction_set):
    module = engine.load_engine(instruction_set)
    monkeypatch.setattr(module, "self_check", lambda **_: "winograd gives 1 for 2")
    with pytest.raises(engine.EngineUnavailableError, match="winograd gives 1 for 2"):
        engine.load_engine.__wrapped__(instruction_set)


def test_native_refuses_what_it_cannot_do():
    with pytest.raises(InputError, match="native runtime does not support FP16"):
        Detector.load(runtime="native", settings=NARROW | {"model.precision": "half"})
    absent = "neon" if "neon" not in engine.usable_instruction_sets() else "avx2"
    with pytest.raises(InputError, match=f"{absent} cannot run on this machine"):
        Detector.load(runtime="native", settings=NARROW | {"system.instruction_set": absent})


@pytest.mark.thorough
@pytest.mark.parametrize("weights", [pytest.param("seeded", marks=pytest.mark.thorough), "golden"])
def test_full_size_p5_agrees_with_eager(request, weights):
    if weights == "golden":
        weights = request.getfixturevalue("golden_weights")("yolov4-p5")
    native, eager = (Detector.load(weights=weights, runtime=name) for name in ("native", "eager"))
    scene = np.tile(generated_scenes(1, seed=3).samples[0].read(), (3, 2, 1))
    for width, height in [(896, 896), (928, 704)]:
        batch = scene[None, :height, :width]
        assert batch.shape == (1, height, width, 3)
        assert_same_candidates(native.candidates(batch), eager.candidates(batch))
