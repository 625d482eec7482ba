"""Checkpoints of PyTorch programs that build their network from a Darknet cfg.

Scaled-YOLOv4's yolov4-csp branch and the older ports name a cfg's layer N `module_list.N`.
"""

import re
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from detection.models.yolov4.checkpoints.checkpoint import Checkpoint, check_tensors
from detection.models.yolov4.network import Network

FORMAT = "darknet-port"
_NOT_WEIGHTS = (".num_batches_tracked", "total_ops", "total_params")
_PARTS = {"conv": r"Conv2d|conv_\d+", "norm": r"BatchNorm2d|batch_norm_\d+"}
_EPSILON = 1e-4  # of the ports that name their batch norms BatchNorm2d; the others have Darknet's


def is_darknet_port(tensors: dict[str, Tensor]) -> bool:
    return any(re.match(rf"module_list\.\d+\.({_PARTS['conv']})\.", name) for name in tensors)


def darknet_port_checkpoint(path: Path, tensors: dict[str, Tensor]) -> Checkpoint:
    return Checkpoint(path, FORMAT, partial(_load, path=path, tensors=tensors))


@torch.no_grad()
def _load(network: Network, path: Path, tensors: dict[str, Tensor]) -> None:
    stored = {_our_name(name): x for name, x in tensors.items() if not name.endswith(_NOT_WEIGHTS)}
    targets = {name: x for name, x in network.state_dict().items() if x.is_floating_point()}
    check_tensors(path, stored, {name: tuple(x.shape) for name, x in targets.items()})
    for name, target in targets.items():
        target.copy_(stored[name])
    for name in tensors:
        if name.endswith(".BatchNorm2d.running_var"):  # the variance takes up the other epsilon
            norm = network.get_submodule(_our_name(name).removesuffix(".running_var"))
            assert isinstance(norm, torch.nn.BatchNorm2d)
            norm.get_buffer("running_var").add_(_EPSILON - norm.eps)


def _our_name(name: str) -> str:
    for part, pattern in _PARTS.items():
        name = re.sub(rf"^module_list\.(\d+)\.({pattern})\.", rf"layers.\1.{part}.", name)
    return name
