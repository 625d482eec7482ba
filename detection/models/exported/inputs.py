"""The usual ways to scale a network's input, and which of them a graph shows that it takes."""

from dataclasses import replace
from typing import Any

import numpy as np

from detection.models.exported.outline import Port, Stem
from detection.processing.preprocessing import IMAGENET, Preprocessing
from detection.utils.arrays import Array

_PLAIN: dict[str, Any] = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
_NORMALISATIONS: tuple[dict[str, Any], ...] = (  # for RGB
    {"scale": 1 / 255, **_PLAIN},
    {"scale": 1.0, **_PLAIN},
    {"scale": 1 / 255, **IMAGENET},
    {"scale": 1 / 255, "mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)},
    {"scale": 1.0, **_PLAIN, "mean": (123.675, 116.28, 103.53)},  # Caffe's
)
_ALIKE = 0.02  # as a fraction of the range


def normalisations(how: Preprocessing) -> list[Preprocessing]:
    """Lists the usual scales, means and stds, with everything else as in `how`."""
    in_rgb = (replace(how, channel_order="rgb", **values) for values in _NORMALISATIONS)
    return [x if how.channel_order == "rgb" else with_other_colours(x) for x in in_rgb]


def with_other_colours(how: Preprocessing) -> Preprocessing:
    """Swaps RGB and BGR. Each colour keeps its mean and std."""
    order = "bgr" if how.channel_order == "rgb" else "rgb"
    return replace(how, channel_order=order, mean=how.mean[::-1], std=how.std[::-1])


def as_the_graph_shows(usual: Preprocessing, images: Port, stem: Stem) -> Preprocessing:
    """Adapts a family's preprocessing to the input's number type, and to what the graph does first.

    The family's is what the network inside wants, so a graph that divides by 255 takes 0 to 255.
    """
    usual = with_other_colours(usual) if stem.is_swapped else usual
    choices = normalisations(usual)
    if images.step:
        return _for_levels(choices, images)
    if "int" in images.dtype:
        return replace(usual, scale=1.0, **_PLAIN)
    if replace(stem, is_swapped=False) == Stem():
        return usual
    for inside in (usual, *choices):
        for outside in choices:
            if _distance(_ends(outside) * stem.scale + stem.shift, _ends(inside)) < _ALIKE:
                return outside
    return usual


def _for_levels(choices: list[Preprocessing], images: Port) -> Preprocessing:
    """Picks the normalisation whose range a quantised input was calibrated to."""
    assert images.step
    limits = np.iinfo(images.dtype)
    low, high = (images.step * (level - images.zero) for level in (limits.min, limits.max))
    reach = [np.array([[x.min()], [x.max()]]) for x in map(_ends, choices)]
    distances = [_distance(np.array([[low], [high]]), x) for x in reach]
    nearest = choices[int(np.argmin(distances))]
    # As with a step of 1/128 for -1 to 1: the levels are then meant to be the pixels themselves.
    if 1e-4 < min(distances) < _ALIKE and limits.bits == 8 and len(set(nearest.mean)) == 1:
        return replace(nearest, scale=images.step, mean=(-low,) * 3, std=_PLAIN["std"])
    return nearest


def _ends(how: Preprocessing) -> Array:
    """What black and white become: (2, channels)."""
    return (np.array([[0], [255]]) * how.scale - how.mean) / how.std


def _distance(actual: Array, expected: Array) -> float:
    return float((abs(actual - expected) / (expected[1] - expected[0])).max())
