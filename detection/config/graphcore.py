"""The keys of Graphcore's YOLOv4-P5 application that differ from ours."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from detection.utils.errors import InputError, notify, suggestion

SECTIONS = ("ipuopts", "training", "dataset.train")

_RENAMED = {
    "ipuopts.gradient_accumulation": "training.gradient_accumulation",
    "model.auto_anchors": "training.auto_anchors",
    "model.anchor_threshold": "training.anchor_threshold",
}
# What each of these switches off when it is false.
_AUGMENTATIONS: dict[str, dict[str, Any]] = {
    "dataset.mosaic": {"training.mosaic": 0},
    "dataset.color": {"training.hsv": [0, 0, 0]},
    "dataset.train.data_aug": {"training.translate": 0, "training.scale": 0, "training.flip": 0},
}
_FOR_IPUS = (
    "ipuopts.*", "system.num_ipus", "model.ipu", "model.sharded", "model.uint_io",
    "model.max_nlabels_*", "dataset.max_bbox_per_scale", "training.stochastic_rounding",
    "training.exec_cache_path", "dataset.train.cache_*", "dataset.test.cache_*",
)  # fmt: skip
_FOR_TRAINING = ("training.*", "dataset.train.*", "dataset.test.data_aug")


def translate_keys(
    given: dict[str, Any], known: set[str], source: str, flags: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Renames the keys that have a counterpart here, and drops the others with a notice.

    Args:
        flags: The flag that each key came from, if that is what the user typed.
    """
    result = {_RENAMED.get(key, key): value for key, value in given.items()}
    if result.pop("inference.nms", True) is not True:
        raise InputError(f"{source}: NMS cannot be switched off. Remove inference.nms.")
    if split := result.pop("dataset.test.file", None):
        annotation = f"instances_{PurePosixPath(str(split)).stem}.json"
        result.setdefault("dataset.test.annotation", annotation)
    if split := result.pop("dataset.train.file", None):
        result.setdefault("training.split", PurePosixPath(str(split)).stem)
    for switch, settings in _AUGMENTATIONS.items():
        if not result.pop(switch, True):
            result = settings | result

    for reason, patterns in (
        ("only concern IPUs", _FOR_IPUS),
        ("have no counterpart here", _FOR_TRAINING),
    ):
        ignored = [
            key
            for key in result
            if key not in known and any(fnmatchcase(key, pattern) for pattern in patterns)
        ]
        if ignored and flags:
            notify(
                f"These flags {reason}, and are ignored: "
                f"{', '.join(map(flags.__getitem__, ignored))}."
            )
        elif ignored:
            hint = suggestion(ignored[0], known) if patterns is _FOR_TRAINING else ""
            notify(f"{source}: these keys {reason}, and are ignored: {', '.join(ignored)}.{hint}")
        result = {key: value for key, value in result.items() if key not in ignored}
    return result
