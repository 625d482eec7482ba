"""Small networks to test with, and the tolerances that every runtime must meet."""

from functools import partial

import numpy as np
import torch

from detection.engine.from_torch import TorchFrontend
from detection.models.opening import open_model
from detection.models.yolov4.recomputation import recompute_in_backward
from detection.runtimes.native import NativeRuntime
from detection.runtimes.protocol import RuntimeOptions

NARROW = {"model.width_multiple": 0.125, "model.depth_multiple": 0.33, "model.image_size": 128}
NARROW_WORDS = [word for pair in NARROW.items() for word in pair]


def narrow_p5(config="yolov4_p5.yaml", **model):
    """Seeded, with measured norm statistics, and unfused unless asked."""
    settings = NARROW | {"model.fuse_batch_norm": False}
    settings |= {f"model.{key}": value for key, value in model.items()}
    model = open_model(config, settings, "test")
    recompute_in_backward(network := model.network(), model.settings.model.recomputation_ckpts)
    return network


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def assert_same_candidates(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual[..., :4], expected[..., :4], atol=0.05, rtol=1e-3)
    np.testing.assert_allclose(actual[..., 4:], expected[..., 4:], atol=1e-5, rtol=5e-3)


def assert_same_maps(actual, expected, tolerance=1e-3):
    actual, expected = (list(map(torch.as_tensor, maps)) for maps in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def on_engine(network, instruction_set="auto", precision="single", threads=2):
    options = RuntimeOptions("native", precision, threads=threads, instruction_set=instruction_set)
    return NativeRuntime(partial(TorchFrontend, network), options)
