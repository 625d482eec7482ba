"""From a network's traced graph to the engine's operations, with their weights packed."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import fx, nn

from detection.models.darknet import layers as darknet
from detection.models.tracing import layer_nodes, trace
from detection.runtimes.native import operations as ops
from detection.runtimes.native.engine import FP32
from detection.runtimes.native.packing import pack

_ACTIVATIONS: dict[type[nn.Module], str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky",
    nn.Mish: "mish",
    nn.SiLU: "swish",
    nn.Hardswish: "hard_swish",
    nn.Sigmoid: "logistic",
}


@torch.no_grad()
def lower(network: nn.Module, engine: Any, kernel: str = FP32) -> ops.Graph:
    """Packs the weights for a micro-kernel, by its name. The network gives them up."""
    traced = trace(network)
    placeholder, *nodes, result = traced.nodes
    layers = {name: node.name for name, node in layer_nodes(network, traced).items()}
    labels = {value: name for name, value in layers.items()}
    steps = [_step(node, network, labels) for node in nodes]
    for name in {step.label for step in steps if isinstance(step.operation, ops.Filters)}:
        network.get_submodule(name).to("meta")
    outputs = tuple(output.name for output in result.args[0])  # type: ignore[union-attr]
    return ops.Graph(placeholder.name, pack(steps, outputs, engine, kernel), outputs, layers)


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
    return ops.Step(node.name, inputs, operation, _torch_call(node, network), label)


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
                return ops.Slice(channels), (source.name,)
    return None


def _torch_call(node: fx.Node, network: nn.Module) -> Callable[[dict[str, Any]], Any]:
    """Holds on to what the node needs, and not to the network."""
    target: Any = node.target
    if node.op in ("call_module", "get_attr"):
        target = reduce(getattr, target.split("."), network)
    if node.op == "get_attr":
        return lambda _: target
    function = partial(_call_method, target) if node.op == "call_method" else target

    def call(values: dict[str, Any]) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: values[source.name])
        return function(*args, **kwargs)

    return call


def _call_method(name: str, owner: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _pair(value: Any) -> ops.Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[1])
