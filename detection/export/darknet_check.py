"""Comparing a network that was read back from Darknet files with its source."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from detection.data.scenes import sample_batch
from detection.models.network import Network
from detection.postprocess.decoding import decode
from detection.structures import Size


class Difference(NamedTuple):
    """The largest differences between two sets of candidates."""

    boxes: float  # in input pixels
    probabilities: float
    is_tolerable: bool

    def __str__(self) -> str:
        return (
            f"boxes differ by up to {self.boxes:.3g} pixels, "
            f"and probabilities by {self.probabilities:.2g}"
        )


@torch.no_grad()
def sample_candidates(network: Network, size: Size) -> Tensor:
    """Decodes every box of one generated scene: (N, 5 + classes)."""
    maps = network(torch.from_numpy(sample_batch(1, size, network.input_channels)))
    return decode([raw[0] for raw in maps], network.heads, size)


def difference(actual: Tensor, expected: Tensor) -> Difference:
    """Compares candidates, within the tolerances that every export must meet."""
    if actual.shape != expected.shape:
        return Difference(torch.inf, torch.inf, False)
    errors = (actual - expected).abs()
    return Difference(
        errors[:, :4].max().item(),
        errors[:, 4:].max().item(),
        torch.allclose(actual[:, :4], expected[:, :4], rtol=1e-3, atol=0.05)
        and torch.allclose(actual[:, 4:], expected[:, 4:], rtol=5e-3, atol=1e-5),
    )


def batch_norms(network: Network) -> list[nn.BatchNorm2d]:
    return [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
