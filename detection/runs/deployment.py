"""The commands that put a run's model to use at its operating point."""

import shlex
from pathlib import Path

from detection.runs.folder import CONFIG
from detection.runs.record import Record

SOURCE = "IMAGES"  # stands for the user's images or videos


def deployment_commands(folder: Path, record: Record) -> dict[str, str]:
    """Returns `detect` and `export` commands with the run's model and thresholds.

    Only a YOLOv4 network has `export`. Scored results and callables have neither. Without an
    operating point, the commands keep their own default thresholds.
    """
    model, protocol = record.model, record.protocol
    if not (model and model.weights_sha256) or record.is_of_callable:
        return {}
    # A training's config.yaml names the weights that it started from.
    best = folder / "best.safetensors"
    is_training = (folder / "history.json").is_file() and best.is_file()
    words = ["--weights", str(best)] if is_training else ["--config", str(folder / CONFIG)]
    if point := record.accuracy and record.accuracy.operating_point:
        words += ["--conf", str(point.threshold)]
        if (protocol.obj_threshold or 0) > point.threshold:
            words += ["--obj-threshold", str(protocol.obj_threshold)]
        if protocol.nms == "yolometer":  # detect's own default differs, and would move the figures
            words += ["--iou", str(protocol.iou_threshold)]
    commands = {"detect": ["detect", SOURCE, *words]}
    if model.family is None:
        commands["export"] = [
            "export",
            *words,
            *(["--outputs", "nms"] if point else []),
            *(["--dynamic-size"] if protocol.resize == "rect" else []),
            *("--output", str(folder / "deploy.onnx")),
        ]
    return {name: shlex.join(["yolometer", *words]) for name, words in commands.items()}
