"""From a resolved config to a network with its weights."""

from pathlib import Path

import torch
from yacs.config import CfgNode

from detection.builder.setup import Setup, input_size
from detection.checkpoints.safetensors_file import Description
from detection.config.merging import lookup
from detection.config.options import DESCRIBING_KEYS, STAGE_TABLE_KEYS, SUGGESTED_KEYS
from detection.data.resizing import check_input_size
from detection.data.scenes import sample_batch
from detection.downloads.weights import PUBLISHED
from detection.errors import InputError, notify
from detection.models.blocks import Style
from detection.models.construction import on_meta_device
from detection.models.darknet.network import DarknetNetwork
from detection.models.fusion import fuse_batch_norms
from detection.models.network import Network
from detection.models.recomputation import named_modules, recompute_in_backward
from detection.models.scaled_yolov4 import ScaledYOLOv4, level_names
from detection.models.seeding import seed_weights
from detection.models.stage_table import StageTable
from detection.structures import Size

_MOST_PARAMETERS = 2_000_000_000  # P7 has 287 million
_SEEDING_SIDE = 256


def require_network(setup: Setup) -> None:
    """Refuses a model whose layers are not ours to train, export or rearrange."""
    if setup.packaged:
        raise InputError(
            f"{setup.name} can be measured and run, but not trained, exported or averaged. That "
            "needs a network of the YOLOv4 family: give its checkpoint, or its cfg and weights."
        )


def build_skeleton(setup: Setup, *, recomputing: bool = True) -> Network:
    """Builds the network on torch's meta device, so that it has shapes but takes no memory."""
    require_network(setup)
    model, size = setup.config.model, input_size(setup.config)
    network: Network
    if setup.darknet_sections:
        network = DarknetNetwork(setup.darknet_sections, size)
    else:
        with on_meta_device():
            network = _scaled_yolov4(model)
    check_input_size(size, network.coarsest_stride)
    if (parameters := count_parameters(network)) > _MOST_PARAMETERS:
        raise InputError(f"The network would have {parameters:,} parameters. Check its widths.")
    if recomputing:
        recompute_in_backward(network, model.recomputation_ckpts)
    else:
        named_modules(network, model.recomputation_ckpts)  # a wrong name is an error all the same
    return network


def blank_network(setup: Setup, *, recomputing: bool = False) -> Network:
    """Builds an unfused network in evaluation mode, with uninitialised weights."""
    network = build_skeleton(setup, recomputing=recomputing).eval()
    # Not `to_empty`, which imports SymPy. Weights files do not count a batch norm's batches.
    blank = {
        name: (torch.empty if tensor.is_floating_point() else torch.zeros)(
            tensor.shape, dtype=tensor.dtype
        )
        for name, tensor in network.state_dict().items()
    }
    network.load_state_dict(blank, assign=True)
    return network


def build_network(setup: Setup, *, recomputing: bool = True) -> Network:
    """Builds the network with its weights, in evaluation mode, and fused if the config says so."""
    model = setup.config.model
    network = blank_network(setup, recomputing=recomputing)
    if setup.checkpoint is None:
        notify(
            "The weights are random: timings are valid, but nothing is detected and accuracy is "
            f"not measured. To measure it, {ways_to_real_weights(model)}."
        )
        seed = setup.config.system.seed
        seed_weights(network, _seeding_images(network, seed), seed)
    else:
        setup.checkpoint.load_into(network)
        setup.checkpoint.require_unchanged()
        if setup.checkpoint.format == "darknet" and model.activation != "mish":
            _refuse_published(setup.checkpoint.path, model.activation)
    if model.fuse_batch_norm:
        fuse_batch_norms(network)
    return network


def _refuse_published(weights: Path, activation: str) -> None:
    """Darknet weights do not record their activation, but that of the published ones is known."""
    if weights.name in PUBLISHED and weights.stat().st_size == PUBLISHED[weights.name].size:
        raise InputError(
            f"model.activation is {activation}, but the published {weights.name} was trained with "
            f"mish. Add `model.activation mish`. If you trained {weights} yourself, rename it."
        )


def ways_to_real_weights(model: CfgNode) -> str:
    default = model.default_weights
    if model.darknet_cfg and (beside := Path(model.darknet_cfg).with_suffix(".weights")).is_file():
        return f"give --weights {beside}"
    ways = ["give trained weights with --weights FILE"]
    ways += [f"put {default} in weights/"] if default else []
    ways += ["add --download"] if default in PUBLISHED else []
    return ", or ".join(ways)


def description_of(setup: Setup, *, fused: bool) -> Description:
    """What a safetensors file must say for its network to open with no config."""
    config = setup.config
    keys = (*DESCRIBING_KEYS, *(() if setup.darknet_cfg else STAGE_TABLE_KEYS))
    settings = {key: lookup(config, key) for key in keys}
    if not config.model.class_names:
        del settings["model.class_names"]
    defaults = {key: lookup(config, key) for key in SUGGESTED_KEYS}
    return Description(fused, settings, defaults, setup.darknet_cfg)


def count_parameters(network: Network) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def _scaled_yolov4(model: CfgNode) -> ScaledYOLOv4:
    table = StageTable(
        stem_width=model.stem_width,
        stage_widths=tuple(model.stage_widths),
        stage_repeats=tuple(model.stage_repeats),
        neck_widths=tuple(model.neck_widths),
        neck_repeats=model.neck_repeats,
        head_widths=tuple(model.head_widths or (2 * width for width in model.neck_widths)),
        plain_first_stage=model.plain_first_stage,
    ).scaled(model.width_multiple, model.depth_multiple)
    anchors = [
        list(zip(model.anchors[f"{level}width"], model.anchors[f"{level}height"], strict=True))
        for level in level_names(table)
    ]
    style = Style(model.activation, model.normalization, model.norm_epsilon, model.join_norm)
    return ScaledYOLOv4(table, anchors, model.n_classes, model.input_channels, style)


def _seeding_images(network: Network, seed: int) -> torch.Tensor:
    stride = network.coarsest_stride
    side = stride * max(_SEEDING_SIDE // stride, 4)
    images = sample_batch(4, Size(side, side), network.input_channels, seed, "letterbox")
    return torch.from_numpy(images)
