"""The options by their dotted keys, as files and flags name them, and groups of those keys."""

from dataclasses import fields, is_dataclass
from itertools import dropwhile
from typing import Any

from detection.config import options
from detection.config.training_options import TrainingSettings
from detection.config.values import Option, whole

SECTIONS: dict[str, Any] = {
    "system": options.SystemSettings,
    "model": options.ModelSettings,
    "preprocess": options.PreprocessSettings,
    "decode": options.DecodeSettings,
    "inference": options.InferenceSettings,
    "tiles": options.TileSettings,
    "dataset": options.DatasetSettings,
    "eval": options.EvalSettings,
    "int8": options.Int8Settings,
    "benchmark": options.BenchmarkSettings,
    "report": options.ReportSettings,
    "download": options.DownloadSettings,
    "training": TrainingSettings,
}


def _options_in(section: Any, prefix: str) -> dict[str, Option]:
    found: dict[str, Option] = {}
    for x in fields(section):
        key = f"{prefix}.{x.name}"
        found |= _options_in(x.type, key) if is_dataclass(x.type) else {key: x.metadata["option"]}
    return found


OPTIONS = {"schema": Option(1, whole(1, 1), "Version of this config format.")} | {
    key: x for name, section in SECTIONS.items() for key, x in _options_in(section, name).items()
}
PREPROCESS_KEYS = tuple(_options_in(options.PreprocessSettings, "preprocess"))
DECODE_KEYS = tuple(_options_in(options.DecodeSettings, "decode"))
ANCHOR_KEYS = tuple(_options_in(options.AnchorSettings, "model.anchors"))
STAGE_TABLE_KEYS = tuple(
    dropwhile("model.activation".__ne__, _options_in(options.ModelSettings, "model"))
)
# All that describe or rearrange a YOLOv4 network.
NETWORK_KEYS = (
    *STAGE_TABLE_KEYS, "model.darknet_cfg", "model.box_decoding", "model.default_weights",
    "model.fuse_batch_norm", "model.recomputation_ckpts", "model.pipeline_splits",
)  # fmt: skip
# What else a checkpoint can say of itself, and what it can suggest.
DESCRIBING_KEYS = ("model.n_classes", "model.class_names", "model.input_channels")
SUGGESTED_KEYS = ("model.image_size", "inference.resize")
