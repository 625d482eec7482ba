"""The commands that put a run's model to use at its operating point."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detection.models.model import ModelInfo
from detection.results.folder import CONFIG, RECORD
from detection.results.record import Record
from detection.utils.errors import InputError, shell_command
from detection.utils.files import read_versioned, user_path
from detection.utils.signatures import DEPLOYED

SOURCE = "IMAGES"  # stands for the user's images or videos
_FLAGS = {
    "inference.class_conf_threshold": "--conf",
    "inference.obj_threshold": "--obj-threshold",
    "inference.iou_threshold": "--iou",
}


def run_thresholds(record: Record) -> dict[str, float | None]:
    """Returns the settings that give a run's operating point, or none if it has no such point."""
    if not (point := record.scores and record.scores.operating_point):
        return {}
    protocol = record.protocol
    values: dict[str, float | None] = {"inference.class_conf_threshold": point.threshold}
    if protocol.nms == "yolometer":  # detect's own defaults differ, and would move the figures
        if (protocol.obj_threshold or 0) > point.threshold:
            values["inference.obj_threshold"] = protocol.obj_threshold
        values["inference.iou_threshold"] = protocol.iou_threshold
    return values


def deployment_commands(folder: Path, record: Record) -> dict[str, str]:
    """Returns `detect` and `export` commands with the run's model and thresholds.

    A TFLite or OpenVINO file has no `export`. Scored results and callables have neither.
    Without an operating point, the commands keep their own default thresholds.
    """
    model = record.model
    if not (model and model.weights_sha256) or record.is_of_callable:
        return {}
    best = folder / "best.safetensors"  # it needs no config
    is_training = (folder / "history.json").is_file() and best.is_file()
    words = ["--weights", str(best)] if is_training else ["--config", str(folder / CONFIG)]
    point = record.scores and record.scores.operating_point
    words += [x for key, value in run_thresholds(record).items() for x in (_FLAGS[key], str(value))]
    commands = {"detect": ["detect", SOURCE, *words]}
    if model.weights_format not in ("tflite", "openvino"):
        source = [str(folder)] if point else words
        commands["export"] = ["export", *source, "--output", str(folder / DEPLOYED)]
    return {name: shell_command(["yolometer", *words]) for name, words in commands.items()}


def require_measured_weights(
    config: str | Path | None, overrides: Mapping[str, Any], model: ModelInfo
) -> None:
    """Refuses a run's config.yaml whose weights file has changed since that run."""
    if not config or "model.weights" in overrides or (path := user_path(config)).name != CONFIG:
        return
    try:
        measured = read_versioned(path.with_name(RECORD), Record, Record.schema, "").model
    except InputError:  # not every config.yaml is in a finished run's folder
        return
    is_same_file = measured and model.weights and measured.weights == model.weights
    if measured and is_same_file and measured.weights_sha256 != model.weights_sha256:
        raise InputError(
            f"{model.weights} has changed since the run in {path.parent}, so that run's "
            "threshold and figures do not apply to it. Measure it again. To use it unmeasured, "
            f"add {shell_command(['--weights', model.weights])}."
        )
