"""What a Scaled-YOLOv4 checkpoint says of its network, as config keys.

Widths come from the tensors, because the original does not scale all of them by its multiple.
Each is a vote among several tensors, so that a damaged one is blamed and not its neighbours.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor

from detection.models.weights.inert_pickle import StandIn
from detection.models.yolov4.checkpoints.scaled_yolov4_weights import Numbering
from detection.utils.errors import InputError, listing

_ACTIVATIONS = {"ReLU": "relu", "LeakyReLU": "leaky", "SiLU": "swish", "Swish": "swish"}


def settings_from_tensors(
    path: Path, tensors: dict[str, Tensor], layers: Numbering
) -> dict[str, Any]:
    def width(*places: tuple[str, int]) -> int:
        shapes = ((tensors.get(f"model.{name}"), axis) for name, axis in places)
        votes = [
            tensor.shape[axis]
            for tensor, axis in shapes
            if tensor is not None and tensor.ndim > axis
        ]
        if not votes:
            raise InputError(f"{path} lacks the tensor model.{places[0][0]}. Use an intact copy.")
        return _majority(votes)

    def block_width(layer: int, *readers: str) -> int:
        outputs_of_block = [
            (f"{layer}.{name}", 0) for name in ("conv.weight", "conv.bias", "bn.weight", "bn.bias")
        ]
        return width(*outputs_of_block, *((f"{reader}.weight", 1) for reader in readers))

    def has(prefix: str) -> bool:
        return any(name.startswith(f"model.{prefix}.") for name in tensors)

    def repeats(prefix: str) -> int:
        return max(next(index for index in count() if not has(f"{prefix}.{index}")), 1)

    downs = [layers.down(stage) for stage in range(layers.stages)]
    widens = [layers.widen(level) for level in range(layers.levels)]
    plain = not (has("2.cv4") or has("2.m"))
    stage_repeats = [repeats(f"{down + 1}.m") for down in downs]
    neck_blocks = [widen - 1 for widen in widens]
    neck_blocks += [layers.top_down(level) + 4 for level in range(1, layers.levels - 1)]
    heads = [f"{layers.heads}.m.{level}" for level in range(layers.levels)]
    outputs = width(*((f"{head}.{part}", 0) for head in heads for part in ("weight", "bias")))
    anchors = _anchors(path, tensors, layers)
    per_level = len(next(iter(anchors.values()))) if anchors else 3 if plain else 4
    if outputs % per_level or outputs // per_level <= 5:
        raise InputError(
            f"{path}: the {outputs} outputs of model.{heads[0]}.weight are not {per_level} "
            f"anchors x (5 + classes). Check model.{layers.heads}.anchor_grid."
        )
    is_batch_norm = any(name.endswith(".running_mean") for name in tensors)
    return anchors | {
        "model.n_classes": outputs // per_level - 5,
        "model.input_channels": width(("0.conv.weight", 1)),
        "model.normalization": "batch" if is_batch_norm else "group",
        "model.norm_epsilon": 1e-3,
        "model.join_norm": True,
        "model.stem_width": block_width(0, "1.conv"),
        "model.stage_widths": [block_width(down, f"{down + 1}.cv1.conv") for down in downs],
        "model.stage_repeats": [repeats("2"), *stage_repeats[1:]] if plain else stage_repeats,
        "model.plain_first_stage": plain,
        "model.neck_widths": [
            width(
                (f"{widen}.conv.weight", 1),
                *((f"{widen - 1}.{name}.weight", 0) for name in ("cv1.conv", "cv2")),
            )
            for widen in widens
        ],
        "model.neck_repeats": _majority(repeats(f"{block}.m") for block in neck_blocks),
        "model.head_widths": [
            block_width(widen, head) for widen, head in zip(widens, heads, strict=True)
        ],
        "model.width_multiple": 1.0,
        "model.depth_multiple": 1.0,
        "model.strides": _strides(layers),
    }


def _majority(votes: Iterable[int]) -> int:
    return Counter(votes).most_common(1)[0][0]


def _strides(layers: Numbering) -> list[int]:
    return [2 ** int(layers.level_name(level)[1:]) for level in range(layers.levels)]


def _anchors(path: Path, tensors: dict[str, Tensor], layers: Numbering) -> dict[str, list[float]]:
    """`anchor_grid` is in pixels. `anchors` is in cells, and rounded more in FP16."""
    for buffer, scales in (("anchor_grid", [1] * layers.levels), ("anchors", _strides(layers))):
        name = f"model.{layers.heads}.{buffer}"
        if (stored := tensors.get(name)) is None:
            continue
        if (
            stored.ndim < 3
            or (len(stored), stored.shape[-1]) != (layers.levels, 2)
            or not stored.numel()
        ):
            raise InputError(
                f"{path}: {name} has the shape {tuple(stored.shape)}, not a width and a height "
                f"for each anchor of {layers.levels} levels. Use an intact copy."
            )
        return {
            f"model.anchors.{layers.level_name(level)}{side}": (values * scales[level]).tolist()
            for level, pairs in enumerate(stored.float().reshape(layers.levels, -1, 2))
            for side, values in zip(("width", "height"), pairs.T, strict=True)
        }
    return {}


def settings_from_modules(
    path: Path, modules: dict[str, StandIn], layers: Numbering
) -> dict[str, Any]:
    """Reads the settings that tensors cannot tell, and refuses an unsupported variant."""

    def refuse(difference: str) -> InputError:
        return InputError(
            f"{path} is a variant of Scaled-YOLOv4 that is not implemented: {difference}."
        )

    def only(what: str, values: list[Any]) -> list[Any]:
        distinct = [value for index, value in enumerate(values) if value not in values[:index]]
        if len(distinct) > 1:
            raise refuse(f"it has several {what} ({listing(distinct)})")
        return distinct

    def attribute(name: str, key: str) -> Any:
        return modules[name].state.get(key) if name in modules else None

    sources = layers.sources()
    for layer in range(1, layers.heads + 1):
        written = attribute(f"model.{layer}", "f")
        expected = sources.get(layer, [layer - 1])
        given = written if isinstance(written, list) else [written]
        if (
            written is not None
            and [
                index + layer if isinstance(index, int) and index < 0 else index for index in given
            ]
            != expected
        ):
            raise refuse(f"layer {layer} reads {written}, not {expected}")
    pools = [attribute(f"model.{layers.spp}.m.{index}", "kernel_size") for index in range(3)]
    if pools != [5, 9, 13]:
        raise refuse(f"its SPP pool sizes are {pools}, not 5, 9 and 13")

    settings = {}
    acts = [module for name, module in modules.items() if name.endswith(".act")]
    for kind in only("activations", ["mish" if "Mish" in act.name else act.name for act in acts]):
        slope = acts[0].state.get("negative_slope", 0.1)
        if (kind != "mish" and kind not in _ACTIVATIONS) or slope != 0.1:
            raise refuse(f"its activation is {kind}" + (f"({slope})" if slope != 0.1 else ""))
        settings["model.activation"] = _ACTIVATIONS.get(kind, kind)
    norms = [module for name, module in modules.items() if name.endswith(".bn")]
    for epsilon in only("batch norm epsilons", [norm.state.get("eps") for norm in norms]):
        settings["model.norm_epsilon"] = epsilon
    for groups, epsilon in (
        (norm.state.get("num_groups"), norm.state.get("eps")) for norm in norms
    ):
        if groups is not None and (groups, epsilon) != (2, 1e-3):
            raise refuse(f"it has a group norm with {groups} groups and epsilon {epsilon}")
    return settings
