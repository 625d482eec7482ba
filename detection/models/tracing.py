"""A network as a flat graph of torch's own modules and functions."""

import hashlib
from collections import Counter

import torch
from torch import fx, nn

from detection.models.blocks import ConvBlock
from detection.models.darknet.layers import LocalAvgPool, MaxPool, SpaceToDepth
from detection.models.gaussian_head import GaussianHead
from detection.models.mish import WrittenOutMish


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if isinstance(m, nn.Identity):
            return False  # traced through, it leaves no node
        is_custom = isinstance(
            m, GaussianHead | LocalAvgPool | MaxPool | SpaceToDepth | WrittenOutMish
        )
        return is_custom or super().is_leaf_module(m, module_qualified_name)


@torch.no_grad()  # which also takes recomputation checkpoints out of the way
def trace(network: nn.Module) -> fx.Graph:
    """Traces a network to an FX graph, from input to output. Darknet's MaxPool stays one node."""
    return _Tracer().trace(network.eval())


def layer_nodes(network: nn.Module, graph: fx.Graph) -> dict[str, fx.Node]:
    """The node that gives each layer's output, in order, by names that fusion does not change.

    A conv block is one layer. A sum or a concatenation is named after the module that computes it.
    """
    layers: dict[str, fx.Node] = {}
    uses: Counter[str] = Counter()
    for node in graph.nodes:
        if node.op == "call_module":
            parent = str(node.target).rpartition(".")[0]
            is_in_conv_block = isinstance(network.get_submodule(parent), ConvBlock)
            layers[parent if is_in_conv_block else str(node.target)] = node
        elif node.op == "call_function":
            owners = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            name = ".".join([*owners[-1:], node.target.__name__])
            uses[name] += 1
            layers[name if uses[name] == 1 else f"{name}{uses[name]}"] = node
    return layers


def fingerprint(network: nn.Module) -> str:
    """A SHA-256 of all that decides a network's outputs: its graph, modules and tensors."""
    pools = [(m.size, m.stride, m.before, m.after) for m in network.modules() if type(m) is MaxPool]
    digest = hashlib.sha256(f"{trace(network)}{network}{pools}".encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.contiguous().numpy(force=True).data)
    return digest.hexdigest()
