"""The keyword arguments of the Python interface. Each is short for a config key."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from detection.config.merging import ConfigValues, checked
from detection.utils.errors import InputError

KEYS = {
    "weights": "model.weights",
    "model": "model.source",
    "family": "model.family",
    "head": "model.head",
    "runtime": "system.runtime",
    "precision": "model.precision",
    "device": "system.device",
    "threads": "system.threads",
    "image_size": "model.image_size",
    "resize": "inference.resize",
    "tile": "tiles.size",
    "batch_size": "model.micro_batch_size",
    "class_names": "model.class_names",
    "classes": "inference.classes",
    "confidence": "inference.class_conf_threshold",
    "iou": "inference.iou_threshold",
    "max_detections": "inference.nms_max_detections",
    "calibration": "int8.calibration",
    "data": "dataset.path",
    "split": "dataset.split",
    "limit": "dataset.limit",
    "class_map": "dataset.class_map",
    "reference": "dataset.reference",
    "corrupt": "dataset.corruption",
    "slices": "dataset.slices",
    "skip_bad": "dataset.skip_bad",
    "eval_max_detections": "eval.max_detections",
    "min_precision": "eval.min_precision",
    "min_recall": "eval.min_recall",
    "label": "report.label",
    "workers": "system.num_workers",
    "seconds": "benchmark.seconds",
    "iterations": "benchmark.iterations",
}


class Typed(NamedTuple):
    """A flag, key or keyword as the user wrote it, with its value."""

    name: str
    value: Any


def typed_keywords(
    keywords: Mapping[str, Any], settings: Mapping[str, Any] | None
) -> dict[str, Typed]:
    """Returns what a call was given, by config key."""
    typed = {KEYS[name]: Typed(f"{name}=", x) for name, x in keywords.items() if x is not None}
    return typed | {key: Typed(key, value) for key, value in (settings or {}).items()}


def keyword_settings(
    function: str, keywords: Mapping[str, Any], settings: Mapping[str, Any] | None = None
) -> ConfigValues:
    """Checks a call's keywords and its `settings`, and merges them. None means not given.

    Args:
        function: What error messages call the function.
        keywords: Values under the names in `KEYS`.
        settings: Values under config keys. They overrule the keywords.
    """
    merged: ConfigValues = {}
    for name, value in keywords.items():
        if value is not None:
            merged |= checked({KEYS[name]: _plain(value)}, f"{function}, {name}=")
    if not isinstance(settings, Mapping | None):
        raise InputError(f"{function}: settings must be a dict of config keys and their values.")
    return merged | checked({key: _plain(x) for key, x in (settings or {}).items()}, function)


def refuse_height_first(imgsz: Any) -> None:
    """Refuses a list of two sides, since Ultralytics has the height first and we the width."""
    sides = re.findall(r"\d+", str(imgsz))
    if "," in str(imgsz) and len(sides) == len(set(sides)) == 2:
        raise InputError(
            f"imgsz {imgsz} is ambiguous: Ultralytics lists the height first, and yolometer the "
            f"width. Write it as WIDTHxHEIGHT, such as {sides[1]}x{sides[0]}."
        )


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's numbers
