"""Darknet `.weights`: a short header, then bare FP32 values in the order of the cfg."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from detection.models.weights.state_dict import damaged_tensor
from detection.models.yolov4.blocks import ConvBlock
from detection.models.yolov4.network import Network
from detection.utils.errors import InputError

_FIX = "Give --config the cfg or config that these weights were trained with"
_HEADER = struct.pack("<3iQ", 0, 2, 5, 0)  # version 0.2.5, and no images seen
_EPSILON = 1e-5  # of every batch norm: a cfg cannot state another


def header_size(start: bytes) -> int | None:
    """Returns the header's size from a file's first 12 bytes, or None if it is not Darknet's."""
    if len(start) < 12:
        return None
    major, minor, revision = struct.unpack_from("<3i", start)
    if not all(0 <= part < 1000 for part in (major, minor, revision)):
        return None
    return 12 + (8 if 10 * major + minor >= 2 else 4)  # the count of images seen grew to 64 bits


def stored_values(path: Path) -> float:
    """Counts the FP32 values in a file. The count is fractional if the file ends within one."""
    with path.open("rb") as file:
        return (path.stat().st_size - (header_size(file.read(12)) or 0)) / 4


def values_through_each_unit(network: Network, path: Path) -> list[int]:
    """Returns the cumulative number of values after each conv block, to recognise *.conv.N."""
    totals, total = [], 0
    for name, tensor in _stored_tensors(network, path):
        total += tensor.numel()
        if name.endswith("conv.weight"):
            totals.append(total)
    return totals


@torch.no_grad()
def load_darknet_weights(network: Network, path: Path, units: int | None = None) -> None:
    """Loads a Darknet file into an unfused network, or into its first `units` conv blocks.

    The file must hold exactly their values.
    """
    tensors = list(_stored_tensors(network, path, units))
    with path.open("rb") as file:
        header = header_size(file.read(12))
        if header is None:
            raise InputError(f"{path} does not begin like a Darknet weights file.")
        _check_size(path, header + 4 * sum(tensor.numel() for _, tensor in tensors))
        file.seek(header)
        for name, tensor in tensors:
            values = np.fromfile(file, "<f4", tensor.numel())
            if not np.isfinite(values).all():
                raise damaged_tensor(path, name)
            # The file names nothing, so this is the one sign of layers in another order.
            if name.endswith("running_var") and values.min() < 0:
                raise InputError(
                    f"{path} has the right size but not this network's layout: "
                    f"it gives {name} a negative variance. {_FIX}."
                )
            tensor.copy_(torch.from_numpy(values).view_as(tensor))
    if not tensors[-1][1].any():  # some downloaders make the whole file first, and then fill it
        raise InputError(f"{path} ends in zeros: its download did not finish. Download it again.")


@torch.no_grad()
def write_darknet_weights(path: Path, units: Iterable[ConvBlock]) -> None:
    """Writes conv blocks in the order given. Each has either a batch norm or a bias."""
    with path.open("wb") as file:
        file.write(_HEADER)
        for block in units:
            if isinstance(block.norm, nn.BatchNorm2d):
                tensors = _norm_tensors(block.norm)
            else:
                tensors = [block.conv.get_parameter("bias")]
            for tensor in [*tensors, block.conv.weight]:
                file.write(tensor.detach().numpy().astype("<f4").tobytes())


def _norm_tensors(norm: nn.BatchNorm2d) -> list[Tensor]:
    """Returns the bias, scale, mean and variance that compute the same with Darknet's epsilon."""
    scale: Tensor = norm.weight
    variance = norm.get_buffer("running_var")
    if norm.eps > _EPSILON:
        variance = variance.double() + (norm.eps - _EPSILON)
    elif norm.eps < _EPSILON:  # a shifted variance could be negative
        scale = scale * ((variance.double() + _EPSILON) / (variance.double() + norm.eps)).sqrt()
    return [norm.bias, scale, norm.get_buffer("running_mean"), variance]


def _stored_tensors(
    network: Network, path: Path, units: int | None = None
) -> Iterator[tuple[str, Tensor]]:
    names = {module: name for name, module in network.named_modules()}
    remaining = {
        key: tensor for key, tensor in network.state_dict().items() if tensor.is_floating_point()
    }
    for block in network.darknet_order()[:units]:
        parts = ["conv.bias"] if block.conv.bias is not None else []
        if isinstance(block.norm, nn.BatchNorm2d):
            parts = ["norm.bias", "norm.weight", "norm.running_mean", "norm.running_var"]
        for part in [*parts, "conv.weight"]:
            key = f"{names[block]}.{part}"
            yield key, remaining.pop(key)
    if remaining and units is None:
        raise InputError(
            f"{path} is a Darknet file, which cannot store {next(iter(remaining))}. Set "
            "model.normalization to batch and model.join_norm to false, or give other --weights "
            "(`seeded` gives random weights, for timing only)."
        )


def _check_size(path: Path, needed: int) -> None:
    size = path.stat().st_size
    if size != needed:
        cause = "It is cut short, or is" if size < needed else "It is"
        again = ", or download it again" if size < needed else ""
        raise InputError(
            f"{path} has {size:,} bytes, but this network needs {needed:,}. "
            f"{cause} for another network or number of classes. {_FIX}{again}."
        )
