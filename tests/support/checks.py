"""Small networks to test with, and the tolerances that every runtime must meet."""

import numpy as np
import torch

from detection.builder.network import build_network
from detection.builder.setup import resolve_setup

NARROW = {"model.width_multiple": 0.125, "model.depth_multiple": 0.33, "model.image_size": 128}
NARROW_WORDS = [word for pair in NARROW.items() for word in pair]


def narrow_p5(config="yolov4_p5.yaml", **model):
    """Seeded, with measured norm statistics, and unfused unless asked."""
    settings = NARROW | {"model.fuse_batch_norm": False}
    settings |= {f"model.{key}": value for key, value in model.items()}
    return build_network(resolve_setup(config, settings, "test"))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def assert_same_candidates(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual[..., :4], expected[..., :4], atol=0.05, rtol=1e-3)
    np.testing.assert_allclose(actual[..., 4:], expected[..., 4:], atol=1e-5, rtol=5e-3)


def assert_same_maps(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(list(actual), list(expected), atol=tolerance, rtol=0)
