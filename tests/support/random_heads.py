"""Random graphs that take bytes and end in a detector's raw maps."""

import numpy as np

from detection.processing.preprocessing import Normalisation
from detection.structures import DistanceHead, Head, SparseMap
from tests.support.random_graphs import Builder, attention


def _branch(g, x):
    for _ in range(g.upto(2)):
        channels, size = g.shape(x)[1], g.pick(1, 3, 3, 5)
        group, gap = g.pick(1, 1, channels, np.gcd(channels, 4).item()), g.pick(1, 1, 1, 2)
        filters = channels if group > 1 else g.pick(5, 16, 36, 70)
        x = g.conv(x, filters, (size, size), group, pads=[size // 2 * gap] * 4, dilations=[gap] * 2)
        x = g("Mul", x, g("Sigmoid", x))
    return x


def random_detector(seed):
    """Returns a model, uint8 images for it, and what else `native_runtime` needs."""
    random = np.random.default_rng([seed, 2])
    batch, channels = int(random.choice([1, 2])), int(random.choice([1, 3, 3]))
    height, width = (4 * int(random.integers(2, 9)) for _ in range(2))
    g = Builder((batch, channels, height, width), seed)
    size = g.pick(2, 3, 6)
    fine = g.conv(
        "x", g.pick(4, 9, 16, 40), (size, size), strides=[2, 2], pads=[(size - 1) // 2] * 4
    )
    coarse = g.conv(attention(g, g.conv(fine, 32, (3, 3), strides=[2, 2], pads=[1] * 4), []), 34)
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    fine = g.conv(g("Concat", g("Resize", coarse, "", [1.0, 1, 2, 2], **how), fine, axis=1), 36)
    kind, classes, outputs, heads = g.upto(2), g.pick(1, 3, 19), [], []
    for x in (fine, coarse):
        if kind == 0:
            outputs += [g.conv(_branch(g, x), count) for count in (8, classes)]
            heads.append(DistanceHead(2, 2))
        elif kind == 1:
            heads.append(Head(((1, 1),) * g.pick(1, 3), 2))
            outputs.append(g.conv(_branch(g, x), len(heads[-1].anchors) * (5 + classes)))
        else:
            shared = _branch(g, x)
            parts = g.conv(shared, 4), g.conv(shared, 1), g.conv(_branch(g, x), classes)
            outputs.append(g("Concat", *parts, axis=1))
            heads.append(Head(((1, 1),), 2))
    offset = tuple(random.uniform(-130, -100, 3) * g.upto(1))
    normalisation = Normalisation(offset, tuple(random.uniform(0.005, 0.02, 3)), bool(g.upto(1)))
    images = random.integers(0, 256, (batch, height, width, channels), np.uint8)
    return g.model(*outputs), images, {"heads": tuple(heads), "normalisation": normalisation}


def normalised(images, how):
    channels = images.shape[3]
    pixels = images[..., :: -1 if how.is_reversed else 1] + how.offset[:channels]
    return (pixels * how.scale[:channels]).transpose(0, 3, 1, 2).astype(np.float32, "C")


def assert_same_at_cells(found, expected, heads, threshold, precision="single"):
    """Every cell that passes must be listed, and hold the right values in each of its maps."""
    step = 2 if isinstance(heads[0], DistanceHead) else 1
    floor = np.log(threshold / (1 - threshold))
    for level, head in enumerate(heads):
        maps, right = (x[step * level : step * (level + 1)] for x in (found, expected))
        scores = (
            right[-1] if step == 2 else right[0][:, 4 :: right[0].shape[1] // len(head.anchors)]
        )
        for image, best in enumerate(scores.max(axis=1)):
            is_sparse = isinstance(maps[-1], SparseMap)
            cells = maps[-1].cells[image] if is_sparse else np.arange(best.size)
            assert set(np.flatnonzero(best > min(floor, 4.5) + 0.02)) <= set(cells)
            for ours, theirs in zip(maps, right, strict=True):
                ours = ours.values if isinstance(ours, SparseMap) else ours
                size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
                at = (image, slice(None), *np.divmod(cells, best.shape[1]))
                tolerance = size * (2e-4 if precision == "single" else 5e-3)
                np.testing.assert_allclose(ours[at], theirs[at], 0, tolerance)
