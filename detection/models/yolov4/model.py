"""A network of the YOLOv4 family as a model, which can also be trained and exported."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from detection.config.keys import DESCRIBING_KEYS, STAGE_TABLE_KEYS, SUGGESTED_KEYS
from detection.config.options import SEEDED, ModelSettings
from detection.config.settings import Settings
from detection.models.construction import on_meta_device
from detection.models.model import Form, Model, ModelInfo
from detection.models.yolov4.blocks import Style
from detection.models.yolov4.checkpoints.checkpoint import Checkpoint
from detection.models.yolov4.checkpoints.safetensors_file import Description
from detection.models.yolov4.darknet.cfg import Section
from detection.models.yolov4.darknet.network import DarknetNetwork
from detection.models.yolov4.fusion import fuse_batch_norms
from detection.models.yolov4.mish import write_out_mish
from detection.models.yolov4.network import Network
from detection.models.yolov4.published import PUBLISHED
from detection.models.yolov4.recomputation import named_modules, recompute_in_backward
from detection.models.yolov4.scaled_yolov4 import ScaledYOLOv4, StageTable, level_names
from detection.models.yolov4.seeding import seed_weights
from detection.models.yolov4.summary import summarize
from detection.processing.anchor_heads import YoloDecoder
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Resizer, check_input_size, sample_batch
from detection.structures import LayerSummary, Size
from detection.utils.errors import InputError, notify
from detection.utils.threads import torch_threads

if TYPE_CHECKING:  # it is slow to import
    from detection.models.yolov4.onnx_graph import NetworkGraph

_MOST_PARAMETERS = 2_000_000_000  # P7 has 287 million
_SEEDING_SIDE = 256


@dataclass(eq=False)
class YoloV4Model(Model):
    """A network that a stage table or a Darknet cfg describes, and its weights."""

    forms = Form.NETWORK | Form.GRAPH

    name: str  # of the config file, or of a checkpoint that needs none
    settings: Settings
    checkpoint: Checkpoint | None  # None for random weights
    darknet_cfg: str  # its text; empty for a stage table
    darknet_sections: list[Section]
    tensors: Mapping[str, Tensor] | None = None  # unfused weights, in place of a checkpoint's

    @cached_property
    def info(self) -> ModelInfo:  # type: ignore[override]
        model, checkpoint = self.settings.model, self.checkpoint
        bare = replace(self, checkpoint=None, tensors=None)  # a checkpoint may hold its tensors
        return ModelInfo(
            name=self.name,
            classes=model.n_classes,
            class_names=tuple(model.class_names) or None,
            weights_format=checkpoint.format if checkpoint else SEEDED,
            is_trained=checkpoint is not None or self.tensors is not None,
            weights=model.weights if checkpoint else None,
            weights_sha256=checkpoint.sha256 if checkpoint else None,
            cfg_sha256=hashlib.sha256(self.darknet_cfg.encode()).hexdigest(),
            fused=model.fuse_batch_norm and model.normalization == "batch",
            summarize=bare.layers,
            file_bytes=checkpoint.path.stat().st_size if checkpoint else None,
        )

    @cached_property
    def preprocessor(self) -> Resizer:  # type: ignore[override]
        mode, size = self.settings.inference.resize, self.settings.model.input_size
        return Resizer(mode, size, self.skeleton.coarsest_stride, self.skeleton.input_channels)

    @cached_property
    def skeleton(self) -> Network:
        """The network on torch's meta device, with shapes but no memory. Do not change it."""
        return self._new_skeleton(recomputing=False)

    def decoder(self, thresholds: Thresholds) -> YoloDecoder:
        return YoloDecoder(self.skeleton.heads, thresholds)

    def network(self) -> Network:
        """Builds the network with its weights, in evaluation mode, and fused if the config says."""
        model, network = self.settings.model, self.blank_network()
        if self.tensors is not None:
            network.load_state_dict(self.tensors)
        elif self.checkpoint:
            self.checkpoint.load_into(network)
            self.checkpoint.require_unchanged()
            if self.checkpoint.format == "darknet" and model.activation != "mish":
                _refuse_published(self.checkpoint.path, model.activation)
        else:
            notify(
                "The weights are random: timings are valid, but nothing is detected and accuracy "
                f"is not measured. To measure it, {ways_to_real_weights(model)}."
            )
            seed = self.settings.system.seed
            seed_weights(network, _seeding_images(network, seed), seed)
        if model.fuse_batch_norm:
            fuse_batch_norms(network)
        return network

    def graph(self, precision: str, *, explicit_mish: bool = False) -> "NetworkGraph":
        from detection.models.yolov4.onnx_graph import NetworkGraph

        network = self.network()
        if explicit_mish:
            write_out_mish(network)
        return NetworkGraph(network, precision, self.calibration)

    def with_settings(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with other values for any keys, even those that describe the network."""
        return replace(self, settings=self.settings.changed(values))

    def blank_network(self) -> Network:
        """Builds an unfused network in evaluation mode, with uninitialised weights."""
        network = self._new_skeleton(recomputing=False).eval()
        # Not `to_empty`, which imports SymPy. Weights files do not count a batch norm's batches.
        blank = {
            name: (torch.empty if tensor.is_floating_point() else torch.zeros)(
                tensor.shape, dtype=tensor.dtype
            )
            for name, tensor in network.state_dict().items()
        }
        network.load_state_dict(blank, assign=True)
        return network

    def layers(self, size: Size) -> list[LayerSummary]:
        """Summarises the layers at an input size."""
        with torch_threads(1):  # it needs no more, and a forked child would wait for torch's pool
            return summarize(self._new_skeleton(recomputing=True), size)

    def description(self, *, fused: bool) -> Description:
        """Returns what a safetensors file must say for this network to open with no config."""
        values = self.settings.as_dict()
        keys = (*DESCRIBING_KEYS, *(() if self.darknet_cfg else STAGE_TABLE_KEYS))
        settings = {key: values[key] for key in keys}
        if not self.settings.model.class_names:
            del settings["model.class_names"]
        defaults = {key: values[key] for key in SUGGESTED_KEYS}
        return Description(fused, settings, defaults, self.darknet_cfg)

    def _new_skeleton(self, *, recomputing: bool) -> Network:
        model = self.settings.model
        network: Network
        if self.darknet_sections:
            network = DarknetNetwork(self.darknet_sections, model.input_size)
        else:
            with on_meta_device():
                network = _scaled_yolov4(model)
        check_input_size(model.input_size, network.coarsest_stride)
        if (parameters := count_parameters(network)) > _MOST_PARAMETERS:
            raise InputError(f"The network would have {parameters:,} parameters. Check its widths.")
        # Either refuses a name that no module has.
        (recompute_in_backward if recomputing else named_modules)(
            network, model.recomputation_ckpts
        )
        return network


def as_yolov4(model: Model) -> YoloV4Model:
    """Refuses a model whose layers are not ours to train or rearrange."""
    if not isinstance(model, YoloV4Model):
        raise InputError(
            f"{model.info.name} cannot be trained or averaged here. yolometer trains only the "
            "YOLOv4 family: a Scaled-YOLOv4 checkpoint, Darknet weights with their cfg, or a "
            "bundled config such as yolov4_tiny.yaml. Train this model with the code that made "
            "it, and then measure it here."
        )
    return model


def _refuse_published(weights: Path, activation: str) -> None:
    """Darknet weights do not record their activation, but that of the published ones is known."""
    if weights.name in PUBLISHED and weights.stat().st_size == PUBLISHED[weights.name].size:
        raise InputError(
            f"model.activation is {activation}, but the published {weights.name} was trained with "
            f"mish. Add `model.activation mish`. If you trained {weights} yourself, rename it."
        )


def ways_to_real_weights(model: ModelSettings) -> str:
    default = model.default_weights
    if model.darknet_cfg and (beside := Path(model.darknet_cfg).with_suffix(".weights")).is_file():
        return f"give --weights {beside}"
    ways = ["give trained weights with --weights FILE"]
    ways += [f"put {default} in weights/"] if default else []
    ways += ["add --download"] if default in PUBLISHED else []
    return ", or ".join(ways)


def count_parameters(network: Network) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def _scaled_yolov4(model: ModelSettings) -> ScaledYOLOv4:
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
        list(zip(*model.anchors.of_level(level), strict=True)) for level in level_names(table)
    ]
    style = Style(model.activation, model.normalization, model.norm_epsilon, model.join_norm)
    return ScaledYOLOv4(table, anchors, model.n_classes, model.input_channels, style)


def _seeding_images(network: Network, seed: int) -> torch.Tensor:
    stride = network.coarsest_stride
    side = stride * max(_SEEDING_SIDE // stride, 4)
    images = sample_batch(4, Size(side, side), network.input_channels, seed, "letterbox")
    return torch.from_numpy(images)
