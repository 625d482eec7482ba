"""An object detector of Hugging Face's transformers, from a folder or from the hub.

transformers is given the config and the tensors, never a name. So it cannot download anything,
run a repository's code, or choose other files than those in the record.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import logging as transformers_logging

from detection.config.settings import Settings
from detection.models.construction import with_own_generator
from detection.models.hugging_face.files import ModelFiles, digest_of, hub_switches
from detection.models.hugging_face.processor import ProcessorAdapter
from detection.models.labels import fitted_classes
from detection.models.model import Decoder, Form, Model, ModelInfo
from detection.models.weights.state_dict import read_state_dict
from detection.processing.layouts import Field, Layout, LayoutDecoder
from detection.processing.nms import Thresholds
from detection.structures import Postprocessing
from detection.utils.errors import InputError, listing, notify, quiet_logger
from detection.utils.extras import require
from detection.utils.process_state import ProcessLock, without_warnings

# What `post_process_object_detection` does for each `model_type`: the activation, and how many
# detections it keeps. None is one for each query.
ARCHITECTURES: dict[str, tuple[Any, int | None]] = {
    **dict.fromkeys(("detr", "table-transformer", "yolos"), ("softmax", None)),
    **dict.fromkeys(
        ("conditional_detr", "dab-detr", "deformable_detr", "lw_detr"), ("sigmoid", 100)
    ),
    **dict.fromkeys(("rt_detr", "rt_detr_v2", "d_fine", "deimv2", "rf_detr"), ("sigmoid", None)),
}
_CALLABLE = "Load it yourself, and wrap it with Detector.from_callable."
# While it builds a model, transformers patches torch.nn.init. Two at once would leave it patched.
_LOADING = ProcessLock()


class HuggingFaceModel(Model):
    """A folder from `save_pretrained`, or a model on the hub."""

    forms, precisions = Form.MODULE, ("single", "half", "bfloat16")

    def __init__(self, settings: Settings, download: bool) -> None:
        name = settings.model.source.removeprefix("hf:")
        if settings.model.weights:
            raise InputError(f"hf:{name} includes its own weights. Leave out --weights.")
        files = ModelFiles(name, download)
        _require_supported(files.config, name)
        stored = _without_kernels(files.config | _backbone_settings(files.config, download))
        description = json.dumps(stored, sort_keys=True)
        files.find("preprocessor_config.json", "processor_config.json")
        shards = files.weights()
        with _in_transformers(name):
            config: Any = transformers.CONFIG_MAPPING[stored["model_type"]].from_dict(stored)
            if (
                getattr(getattr(config, "backbone_config", None), "model_type", "")
                == "timm_backbone"
            ):
                require(f"The backbone of {name}", "timm")
            with torch.device("meta"):
                skeleton = transformers.AutoModelForObjectDetection.from_config(config)
            processor = transformers.AutoImageProcessor.from_pretrained(
                files.folder, local_files_only=True, trust_remote_code=False
            )
            description += processor.to_json_string()
            preprocessor = ProcessorAdapter.of(processor, settings, name)
            names = [config.id2label[label] for label in range(config.num_labels)]
        if preprocessor.mode == "letterbox":
            notify(
                f"The image processor of {name} pads images to {preprocessor.size}. Predicted "
                "boxes are therefore read as fractions of the padded input, which matches how this "
                "processor encodes boxes in training."
            )
        is_named = names != [f"LABEL_{label}" for label in range(len(names))]
        classes, class_names = fitted_classes(settings, names if is_named else None, len(names))
        activation, best = ARCHITECTURES[config.model_type]
        best = best or getattr(config, "num_queries", None) or config.num_detection_tokens
        layout = Layout(
            boxes=Field(1), scores=Field(0), box_format="centres", in_fractions=True,
            activation=activation, nms="none", best=best,
        )  # fmt: skip
        source = {"model.source": f"hf:{files.source}", "model.weights": ""}
        self.settings = settings.changed(preprocessor.input.values | source)
        self.preprocessor, self._layout = preprocessor, layout
        self._load = partial(_load, type(skeleton), config, shards, name)
        self.info = ModelInfo(
            name=Path(files.source).name,
            classes=classes,
            class_names=class_names,
            weights_format="hugging-face",
            weights=str(shards[0] if len(shards) == 1 else files.folder),
            weights_sha256=digest_of(shards),
            cfg_sha256=hashlib.sha256(description.encode()).hexdigest(),
            family=config.model_type,
            parameters=sum(parameter.numel() for parameter in skeleton.parameters()),
            file_bytes=sum(shard.stat().st_size for shard in shards),
            preprocessing=preprocessor.input.preprocessing,
            postprocessing=Postprocessing(nms="none", has_objectness=False, max_detections=best),
        )

    def decoder(self, thresholds: Thresholds) -> Decoder:
        return LayoutDecoder(self._layout, self.info.classes, thresholds)

    def module(self) -> nn.Module:
        return self._load()


open_model = HuggingFaceModel


def _require_supported(config: Mapping[str, Any], name: str) -> None:
    kind, classes = str(config.get("model_type")), config.get("architectures") or []
    if config.get("auto_map"):
        raise InputError(
            f"{name} needs custom code from its repository, and yolometer never runs such code. "
            f"{_CALLABLE}"
        )
    if kind not in ARCHITECTURES:
        raise InputError(
            f"{name} has the model type {kind}, which is not supported. The supported types are "
            f"{', '.join(ARCHITECTURES)}. {_CALLABLE}"
        )
    if classes and not any(str(model).endswith("ForObjectDetection") for model in classes):
        raise InputError(f"{name} is a {classes[0]}, not an object detector. {_CALLABLE}")
    if config.get("quantization_config") or not config.get("use_focal_loss", True):
        raise InputError(
            f"{name} sets quantization_config or turns use_focal_loss off, and neither is "
            f"supported. {_CALLABLE}"
        )


def _backbone_settings(config: Mapping[str, Any], download: bool) -> dict[str, Any]:
    """Spells out a backbone that a config of transformers 4 names, or 5 would ask the hub."""
    backbone, changes = config.get("backbone"), config.get("backbone_kwargs") or {}
    if config.get("backbone_config") or not backbone:
        return {}
    if not config.get("use_timm_backbone", True):
        return {"backbone_config": ModelFiles(backbone, download).config | changes}
    in_timm = {"model_type": "timm_backbone", "backbone": backbone}
    return {"backbone_config": in_timm | changes} if changes else {}


def _without_kernels(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops keys such as `attn_implementation`, which can name a repository of code."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "_implementation" not in key
    }


@contextmanager
def _in_transformers(name: str) -> Iterator[None]:
    """Keeps transformers offline, silent and off the caller's random numbers, and explains it."""
    try:
        with (
            _LOADING,
            _without_progress_bars(),
            hub_switches(is_offline=True),
            quiet_logger("transformers"),
            without_warnings(),
            with_own_generator(),
        ):
            yield
    except InputError:
        raise
    except Exception as error:  # a wrong value in a config can end in any error
        raise InputError(
            f"transformers {transformers.__version__} cannot load {name} ({type(error).__name__}: "
            f"{' '.join(str(error).split())[:200]}). Check its config files, or upgrade "
            "transformers."
        ) from None


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    hook = transformers_logging.set_tqdm_hook(
        lambda _, items, options: transformers_logging.EmptyTqdm(*items, **options)
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)


def _load(model_class: Any, config: Any, shards: list[Path], name: str) -> nn.Module:
    tensors = {key: value for shard in shards for key, value in read_state_dict(shard).items()}
    with _in_transformers(name):
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32,
            output_loading_info=True, ignore_mismatched_sizes=True,  # to name them below
        )  # fmt: skip
    faults = {
        "missing": sorted(report["missing_keys"]),
        "with the wrong shape": sorted(key for key, *_ in report["mismatched_keys"]),
    }
    if found := "; ".join(f"{kind}: {listing(keys, 4)}" for kind, keys in faults.items() if keys):
        raise InputError(
            f"The weights of {name} do not fit its config.json. Tensors {found}. Download or "
            "save the model again."
        )
    # Frozen batch norms do not use this counter.
    unused = [key for key in report["unexpected_keys"] if not key.endswith("num_batches_tracked")]
    if dropped := sorted(key for key in unused if _is_left_out(model, key)):
        raise InputError(
            f"The weights of {name} have more layers or biases than its config.json: "
            f"{listing(dropped, 4)}. Use the config.json that it was trained with. To measure the "
            "smaller model, load it in transformers and save it again."
        )
    if unused:
        notify(
            f"The weights of {name} contain tensors that are no part of its architecture, such as "
            f"another task's head: {listing(sorted(unused), 4)}."
        )
    return _LogitsAndBoxes(model)


def _is_left_out(model: nn.Module, key: str) -> bool:
    """Tells whether a tensor belongs to a stack of layers that runs, or to a layer that does."""
    *path, last = key.split(".")
    for part in path:
        if not isinstance(child := getattr(model, part, None), nn.Module):
            return part.isdecimal() and isinstance(model, nn.ModuleList | nn.Sequential)
        model = child
    return last in ("weight", "bias")


class _LogitsAndBoxes(nn.Module):
    """Calls the model on what `ProcessorAdapter` gives."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> list[Tensor]:
        mask = {"pixel_mask": images[:, 3].long()} if images.shape[1] > 3 else {}
        outputs = self.model(pixel_values=images[:, :3], **mask, return_dict=True)
        return [outputs.logits, outputs.pred_boxes]
