"""The rules for the blocks of the backbones and necks, by the version that brought each."""

from functools import reduce

import numpy as np

from detection.models.ultralytics.layers import (
    affine_of,
    chain,
    kernel_of,
    linear_kernel,
    rule,
    run,
)
from detection.models.ultralytics.maps import Kernel, Map, attended, joined
from detection.models.ultralytics.tree import Module

_CONV_BLOCKS = ("Conv", "DWConv")
_MOST_POOLS = 16


def _folded(block: Module) -> Kernel:
    """The convolution of a conv block, with its batch norm unless that is already fused."""
    block.expect(block.kind in _CONV_BLOCKS, "is no conv block")
    return kernel_of(block["conv"], block["bn"] if block.has("bn") else None)


def _linear_branch(block: Module) -> Kernel:
    """Reads a conv block that must have no activation."""
    with block.reading():
        kernel = _folded(block)
        block.expect(block["act"].kind == "nn.Identity", "has an activation")
    return kernel


@rule(*_CONV_BLOCKS)
def _conv_block(module: Module, x: Map) -> Map:
    return run(module["act"], x.convolved(_folded(module), module.name))


@rule("Concat")
def _concatenation(module: Module, maps: list[Map]) -> Map:
    module.require(d=(1,))
    return joined(*maps)


def _with_residual(module: Module, x: Map, result: Map) -> Map:
    return result + x if module.value("add") else result


# YOLOv5


@rule("Bottleneck", "RepBottleneck", "CrossConv")
def _bottleneck(module: Module, x: Map) -> Map:
    return _with_residual(module, x, chain(module, x, "cv1", "cv2"))


@rule("C3", "C3k", "C3x", "C3Ghost", "C3SPP", "C3TR", "RepCSP")
def _cross_stage(module: Module, x: Map) -> Map:
    """CSP: one branch goes through the bottlenecks, and the other around them."""
    module.skip("c_")
    return run(module["cv3"], joined(chain(module, x, "cv1", "m"), chain(module, x, "cv2")))


@rule("BottleneckCSP")
def _first_cross_stage(module: Module, x: Map) -> Map:
    both = joined(chain(module, x, "cv1", "m", "cv3"), chain(module, x, "cv2"))
    return chain(module, both, "bn", "act", "cv4")


@rule("Focus")
def _space_to_depth(module: Module, x: Map) -> Map:
    phases = (x.subsampled(row, column) for column in (0, 1) for row in (0, 1))
    return run(module["conv"], joined(*phases))


@rule("SPP")
def _pyramid_pooling(module: Module, x: Map) -> Map:
    x = run(module["cv1"], x)
    return run(module["cv2"], joined(x, *(run(pool, x) for pool in module["m"].items())))


@rule("SPPF")
def _serial_pyramid_pooling(module: Module, x: Map) -> Map:
    """YOLO26 added the number of pools, and the residual."""
    maps, pool, count = [run(module["cv1"], x)], module["m"], module.count("n", 3)
    module.expect(pool.kind == "nn.MaxPool2d" and count <= _MOST_POOLS, "has other pools")
    for _ in range(count):
        maps.append(run(pool, maps[-1]))
    result = run(module["cv2"], joined(*maps))
    return result + x if module.value("add", False) else result


@rule("GhostConv")
def _ghost_convolution(module: Module, x: Map) -> Map:
    x = run(module["cv1"], x)
    return joined(x, run(module["cv2"], x))


@rule("GhostBottleneck")
def _ghost_bottleneck(module: Module, x: Map) -> Map:
    return run(module["conv"], x) + run(module["shortcut"], x)


@rule("TransformerBlock")
def _transformer(module: Module, x: Map) -> Map:
    """Each pixel is a token, so each linear layer is a 1 x 1 convolution."""
    x = run(module["conv"], x) if module.has("conv") else x
    module.require(c2=(x.channels,))
    return run(module["tr"], x + _linear(module["linear"], x))


@rule("TransformerLayer")
def _transformer_layer(module: Module, x: Map) -> Map:
    with (attention := module["ma"]).reading():
        attention.expect(attention.kind == "nn.MultiheadAttention", "is another attention")
        attention.require(batch_first=(False,), add_zero_attn=(False,))
        attention.skip("embed_dim", "kdim", "vdim", "_qkv_same_embed_dim", "head_dim", "dropout")
        weights = attention.weight("in_proj_weight", 3 * x.channels, x.channels)[..., None, None]
        biases = attention.weight("in_proj_bias", 3 * x.channels)
        attention.require_finite(weights, biases)
        parts = zip("qkv", np.split(weights, 3), np.split(biases, 3), strict=True)
        queries, keys, values = (
            _linear(module[name], x).convolved(Kernel(part, bias), f"{attention.name}.{name}")
            for name, part, bias in parts
        )
        mixed = attended(queries, keys, values, attention.count("num_heads"))
        x = _linear(attention["out_proj"], mixed) + x
    return _linear(module["fc2"], _linear(module["fc1"], x)) + x


def _linear(layer: Module, x: Map) -> Map:
    return x.convolved(linear_kernel(layer), layer.name)


# YOLOv8


def _halves(module: Module, x: Map) -> list[Map]:
    """Splits the output of the first conv block, whose width the module also states."""
    halves = run(module["cv1"], x).halves()
    module.skip("c")  # pruning leaves it stale, and it is not what the split goes by
    return halves


def _aggregated(maps: list[Map], blocks: list[Module]) -> Map:
    """ELAN: each block continues from the last map, and all maps are joined."""
    for block in blocks:
        maps.append(run(block, maps[-1]))
    return joined(*maps)


@rule("C2f", "C3k2", "C2fCIB")
def _aggregating_stage(module: Module, x: Map) -> Map:
    return run(module["cv2"], _aggregated(_halves(module, x), module["m"].items()))


@rule("C2")
def _halved_cross_stage(module: Module, x: Map) -> Map:
    first, second = _halves(module, x)
    return run(module["cv2"], joined(run(module["m"], first), second))


# YOLOv9


@rule("RepConv")
def _reparameterised_convolution(module: Module, x: Map) -> Map:
    """RepVGG: parallel branches, which add up to one convolution."""
    module.skip("g", "c1", "c2", "id_tensor")
    if module.has("conv"):
        kernel = kernel_of(module["conv"])
    else:
        kernel = _linear_branch(module["conv1"]) + _linear_branch(module["conv2"])
    if module.has("bn"):  # on a branch that has no convolution
        inputs = kernel.weights.shape[1]
        same = np.tile(np.eye(inputs, dtype=np.float32), (kernel.groups, 1))[..., None, None]
        identity = Kernel(same, np.zeros_like(kernel.bias), groups=kernel.groups)
        kernel += identity.scaled(*affine_of(module["bn"], x.channels))
    return run(module["act"], x.convolved(kernel, module.name))


@rule("RepNCSPELAN4", "ELAN1")
def _generalised_elan(module: Module, x: Map) -> Map:
    return run(module["cv4"], _aggregated(_halves(module, x), [module["cv2"], module["cv3"]]))


@rule("SPPELAN")
def _pooling_elan(module: Module, x: Map) -> Map:
    module.skip("c")
    pools = [module[name] for name in ("cv2", "cv3", "cv4")]
    return run(module["cv5"], _aggregated([run(module["cv1"], x)], pools))


def _smoothed(x: Map) -> Map:
    return x.pooled("AveragePool", (2, 2), (1, 1))


@rule("AConv")
def _smoothed_convolution(module: Module, x: Map) -> Map:
    return run(module["cv1"], _smoothed(x))


@rule("ADown")
def _two_way_downsampling(module: Module, x: Map) -> Map:
    module.skip("c")
    first, second = _smoothed(x).halves()
    pooled = second.pooled("MaxPool", (3, 3), (2, 2), (1, 1))
    return joined(run(module["cv1"], first), run(module["cv2"], pooled))


@rule("CBLinear")
def _composite_routes(module: Module, x: Map) -> list[Map]:
    """CBNet: a level of the first backbone gives one map to each finer level of the second."""
    return run(module["conv"], x).split(*module.value("c2s"))


@rule("CBFuse")
def _composite_sum(module: Module, inputs: list) -> Map:
    *routes, target = inputs
    chosen = [maps[index] for maps, index in zip(routes, module.value("idx"), strict=True)]
    enlarged = (x.enlarged(target.sides[0] // x.sides[0]) for x in chosen)
    return reduce(Map.__add__, enlarged, target)


# YOLOv10, YOLO11 and YOLO26


@rule("SCDown")
def _decoupled_downsampling(module: Module, x: Map) -> Map:
    return chain(module, x, "cv1", "cv2")


@rule("CIB")
def _inverted_bottleneck(module: Module, x: Map) -> Map:
    return _with_residual(module, x, run(module["cv1"], x))


@rule("RepVGGDW")
def _reparameterised_depthwise(module: Module, x: Map) -> Map:
    module.skip("dim")
    if module.has("conv1"):
        kernel = _linear_branch(module["conv"]) + _linear_branch(module["conv1"])
    else:
        kernel = kernel_of(module["conv"])
    return run(module["act"], x.convolved(kernel, module.name))


def _self_attention(module: Module, x: Map, key_width: int, areas: int = 1) -> Map:
    """Attention between pixels, plus a depthwise convolution of the values for their positions."""
    heads, widths = module.count("num_heads"), (key_width, key_width, module.count("head_dim"))
    kernel = _linear_branch(projection := module["qkv"])
    # The channels are stored head by head. Sorted by role, each role is one slice of the map.
    by_head = np.arange(len(kernel.bias)).reshape(heads, sum(widths))
    by_role = np.concatenate(np.split(by_head, np.cumsum(widths[:2]), axis=1), axis=None)
    roles = x.convolved(kernel.rows(by_role), projection.name)
    queries, keys, values = roles.split(*(heads * width for width in widths))
    mixed = attended(queries, keys, values, heads, areas)
    return run(module["proj"], run(module["pe"], values) + mixed)


@rule("Attention")
def _attention(module: Module, x: Map) -> Map:
    key_width = module.count("key_dim")
    module.expect(np.isclose(module.value("scale"), key_width**-0.5), "has another scale")
    return _self_attention(module, x, key_width)


@rule("PSABlock")
def _attention_block(module: Module, x: Map) -> Map:
    for name in ("attn", "ffn"):
        x = _with_residual(module, x, run(module[name], x))
    return x


@rule("PSA")
def _partial_attention(module: Module, x: Map) -> Map:
    """Only the second half of the channels attends."""
    first, second = _halves(module, x)
    for name in ("attn", "ffn"):
        second = run(module[name], second) + second
    return run(module["cv2"], joined(first, second))


@rule("C2PSA")
def _partial_attention_stage(module: Module, x: Map) -> Map:
    first, second = _halves(module, x)
    return run(module["cv2"], joined(first, run(module["m"], second)))


# YOLO12


@rule("AAttn")
def _area_attention(module: Module, x: Map) -> Map:
    module.skip("all_head_dim")
    return _self_attention(module, x, module.count("head_dim"), module.count("area"))


@rule("ABlock")
def _area_attention_block(module: Module, x: Map) -> Map:
    for name in ("attn", "mlp"):
        x = run(module[name], x) + x
    return x


@rule("A2C2f")
def _residual_elan(module: Module, x: Map) -> Map:
    """R-ELAN: the larger scales add their input to a scaled result."""
    result = run(module["cv2"], _aggregated([run(module["cv1"], x)], module["m"].items()))
    if not module.has("gamma"):
        return result
    module.require_finite(scale := module.weight("gamma", result.channels))
    return result.then("Mul", scale[:, None, None]) + x
