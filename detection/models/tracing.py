"""A network as a flat graph of torch's own modules and functions."""

import torch
from torch import fx, nn

from detection.models.darknet.layers import MaxPool


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if isinstance(m, nn.Identity):
            return False  # traced through, it leaves no node
        return isinstance(m, MaxPool) or super().is_leaf_module(m, module_qualified_name)


@torch.no_grad()  # which also takes recomputation checkpoints out of the way
def trace(network: nn.Module) -> fx.Graph:
    """Its first node is the input and its last the output. Darknet's MaxPool stays one node."""
    return _Tracer().trace(network.eval())
