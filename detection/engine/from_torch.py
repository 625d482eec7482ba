"""Making the engine's graph from a traced torch network. What has no kernel is left to torch."""

import operator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from detection.engine import graph as ops
from detection.engine.packing import Packer
from detection.models.yolov4.darknet import layers as darknet
from detection.models.yolov4.tracing import layer_nodes, trace
from detection.processing.preprocessing import Normalisation
from detection.structures import BatchShape
from detection.utils.arrays import Array
from detection.utils.threads import torch_threads

_ACTIVATIONS: dict[type[nn.Module], str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky",
    nn.Mish: "mish",
    nn.SiLU: "swish",
    nn.Hardswish: "hard_swish",
    nn.Sigmoid: "logistic",
}


class TorchFrontend:
    """Traces a network, and packs its weights for a micro-kernel. The network gives them up."""

    is_of_file = False

    @torch.no_grad()
    def __init__(self, network: nn.Module, packer: Packer) -> None:
        traced = trace(network)
        placeholder, *nodes, result = traced.nodes
        self._layers = {name: node.name for name, node in layer_nodes(network, traced).items()}
        labels = {value: name for name, value in self._layers.items()}
        steps = [_step(node, network, labels) for node in nodes]
        for name in {step.label for step in steps if isinstance(step.operation, ops.Filters)}:
            network.get_submodule(name).to("meta")
        outputs = tuple(output.name for output in result.args[0])  # type: ignore[union-attr]
        packed = replace(packer, normalisation=Normalisation())(steps, placeholder.name, outputs)
        self._graph = ops.Graph(placeholder.name, packed, outputs)

    def graph(self, shape: BatchShape) -> ops.Graph:
        return replace(self._graph, images=ops.Images(ops.Shape(*shape), Normalisation()))

    def layers(self, shape: BatchShape) -> tuple[ops.Graph, dict[str, str]]:
        computed = {step.output for step in self._graph.steps}  # a fusion removes some layers
        layers = {name: value for name, value in self._layers.items() if value in computed}
        return replace(self.graph(shape), outputs=tuple(layers.values())), layers

    def feed(self, images: Array) -> dict[str, Array]:
        return {self._graph.input: images}

    def running(self, shape: BatchShape) -> AbstractContextManager[None]:
        # Once woken, torch's threads would spin while the engine's need the cores.
        return torch_threads(1)

    def give_up(self, shape: BatchShape) -> bool:
        return False


def _step(node: fx.Node, network: nn.Module, labels: dict[str, str]) -> ops.Step:
    module = network.get_submodule(str(node.target)) if node.op == "call_module" else None
    inputs = tuple(source.name for source in node.all_input_nodes)
    if _is_plain_convolution(module):
        assert isinstance(module, nn.Conv2d)
        return ops.Step(node.name, inputs, _filters(module), label=str(node.target))
    operation = _module_operation(module)
    if node.op == "call_function":
        operation, inputs = _function_operation(node) or (None, inputs)
    label = labels.get(node.name, str(node.target))
    return ops.Step(node.name, inputs, operation, _fallback(node, network), label)


def _is_plain_convolution(module: nn.Module | None) -> bool:
    return (
        type(module) is nn.Conv2d
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


def _filters(conv: nn.Conv2d) -> ops.Filters:
    padding = _pair(conv.padding)
    window = ops.Window(
        _pair(conv.kernel_size), _pair(conv.stride), padding, padding, _pair(conv.dilation)
    )
    stage = ops.Stage(shift=0.0 if conv.bias is None else conv.bias.numpy(force=True))
    return ops.Filters(conv.weight.numpy(force=True), window, conv.groups, (stage,))


def _stage(module: nn.Module | None) -> ops.Stage | None:
    if type(module) is nn.BatchNorm2d and module.affine and module.running_var is not None:
        scale = module.weight / (module.running_var + module.eps).sqrt()
        shift = module.bias - module.get_buffer("running_mean") * scale
        return ops.Stage(scale.numpy(force=True), shift.numpy(force=True))
    if module is not None and (activation := _ACTIVATIONS.get(type(module))):
        return ops.Stage(activation=activation, slope=getattr(module, "negative_slope", 0.0))
    return None


def _module_operation(module: nn.Module | None) -> ops.Operation | None:
    if stage := _stage(module):
        return ops.Pointwise((stage,))
    if isinstance(module, darknet.MaxPool):
        size, before, after = map(_pair, (module.size, module.before, module.after))
        return ops.MaxPool(ops.Window(size, module.stride, before, after))
    if type(module) is nn.MaxPool2d and _pair(module.dilation) == (1, 1):
        size, stride, padding = map(_pair, (module.kernel_size, module.stride, module.padding))
        is_plain = not (module.ceil_mode or module.return_indices)
        return ops.MaxPool(ops.Window(size, stride, padding, padding)) if is_plain else None
    if type(module) is nn.Upsample and module.mode == "nearest":
        factor = module.scale_factor
        if isinstance(factor, float) and factor.is_integer():
            return ops.Upsample(int(factor))
    return None


def _function_operation(node: fx.Node) -> tuple[ops.Operation, tuple[str, ...]] | None:
    """The operation and its operands, among which one value may occur twice."""
    match node.target, node.args, node.kwargs:
        case operator.add, (fx.Node() as first, fx.Node() as second), _:
            return ops.Add(), (first.name, second.name)
        case torch.cat, ([*parts],), {"dim": 1}:
            return ops.Concatenate(), tuple(str(part) for part in parts)
        case operator.getitem, (fx.Node() as source, (batch, slice() as channels)), _:
            is_fixed = node.all_input_nodes == [source]
            if is_fixed and batch == slice(None) and channels.step is None:
                return ops.ChannelSlice(channels), (source.name,)
    return None


def _fallback(node: fx.Node, network: nn.Module) -> ops.Fallback:
    """Runs the node in torch. It holds on to what the node needs, and not to the network."""
    target: Any = node.target
    if node.op in ("call_module", "get_attr"):
        target = reduce(getattr, target.split("."), network)
    function = partial(_call_method, target) if node.op == "call_method" else target

    @torch.inference_mode()
    def run(values: ops.Values) -> ops.Values:
        def operand(source: fx.Node) -> Any:
            value = values[source.name]
            return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

        args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
        result = target if node.op == "get_attr" else function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.ndim == 4 and result.dtype == torch.float32:
            return {node.name: result.numpy(force=True)}
        # It may be a view of memory that is about to be reused.
        return {node.name: fx.node.map_aggregate(result, _copied)}

    return run


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _call_method(name: str, owner: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _pair(value: Any) -> ops.Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[1])
