"""A network as a flat graph of torch's own modules and functions.

`torch.fx.Tracer` patches `nn.Module` for the whole process, which breaks every other thread. Here a
copy of the modules runs on proxies instead, and nothing else is touched.
"""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx, nn
from torch.fx.proxy import GraphAppendingTracer

from detection.models.yolov4.blocks import ConvBlock
from detection.models.yolov4.darknet.layers import LocalAvgPool, MaxPool, SpaceToDepth
from detection.models.yolov4.gaussian_head import GaussianHead
from detection.models.yolov4.mish import WrittenOutMish

IsLeaf = Callable[[nn.Module, str], bool]
"""Tells from a module and its name whether it is one node, or is traced through."""


class _Recorder(GraphAppendingTracer):
    """Records operations on proxies. A node's `meta["owner"]` names the module that made it."""

    def __init__(self, is_leaf: IsLeaf) -> None:
        super().__init__(fx.Graph())
        self._is_leaf, self._callers = is_leaf, [""]

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["owner"] = self._callers[-1]
        return node

    def stand_in(self, module: nn.Module, name: str = "") -> nn.Module:
        """Makes a shallow copy of a module, which adds nodes to the graph when it is called."""
        twin, prefix = copy.copy(module), f"{name}." if name else ""
        twin._modules = {
            key: None if child is None else self.stand_in(child, prefix + key)
            for key, child in module._modules.items()
        }
        if name and self._is_leaf(module, name):
            # Its hooks run with its node.
            vars(twin).update(_forward_pre_hooks={}, _forward_hooks={})
            twin.forward = lambda *args, **kwargs: self.create_proxy(
                "call_module", name, args, kwargs
            )
        else:
            twin.forward = partial(self._trace_through, twin, prefix)
        return twin

    def _trace_through(self, twin: nn.Module, prefix: str, *args: Any, **kwargs: Any) -> Any:
        for key in (*twin._parameters, *twin._buffers):
            vars(twin)[key] = self.create_proxy("get_attr", prefix + key, (), {})
        self._callers.append(prefix.removesuffix("."))
        outputs = type(twin).forward(twin, *args, **kwargs)  # without a recomputation checkpoint
        self._callers.pop()
        return outputs


def trace_to_leaves(network: nn.Module, is_leaf: IsLeaf) -> fx.Graph:
    """Traces a network to an FX graph, from its images to its outputs."""
    recorder = _Recorder(is_leaf)
    twin = recorder.stand_in(network)
    outputs = twin.forward(recorder.create_proxy("placeholder", "images", (), {}))
    recorder.graph.output(recorder.create_arg(outputs))
    for part in twin.modules():  # they refer to themselves, which would keep the weights in memory
        del part.forward
    return recorder.graph


def trace(network: nn.Module) -> fx.Graph:
    """Traces a network down to its layers' operations. Darknet's MaxPool stays one node."""
    return trace_to_leaves(network.eval(), _is_operation)


def _is_operation(module: nn.Module, _: str) -> bool:
    if isinstance(module, nn.Identity | nn.Sequential):
        return False  # traced through, an identity leaves no node
    is_custom = isinstance(
        module, GaussianHead | LocalAvgPool | MaxPool | SpaceToDepth | WrittenOutMish
    )
    return is_custom or type(module).__module__.startswith("torch.nn")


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
            name = f"{node.meta['owner']}.{node.target.__name__}".removeprefix(".")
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
