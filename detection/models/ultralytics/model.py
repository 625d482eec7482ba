"""An Ultralytics checkpoint as a model: its cached graph, which then runs like an ONNX file."""

import hashlib
from dataclasses import replace
from pathlib import Path

import onnx

from detection.config.settings import Settings
from detection.models.onnx.model import OnnxModel
from detection.models.onnx.reading import read_onnx
from detection.utils.cache import cached
from detection.utils.errors import InputError, notify
from detection.utils.files import read_bytes, user_path

FORMAT = "ultralytics"


class UltralyticsModel(OnnxModel):
    """A checkpoint of YOLOv5, v8, v9, v10, 11, 12 or 26."""

    def __init__(self, settings: Settings) -> None:
        path, head = user_path(settings.model.weights), settings.model.head
        if settings.model.family.lower() not in ("auto", FORMAT):
            raise InputError(f"{path} is a checkpoint, which tells its family. Leave out --family.")
        content = read_bytes(path, f"the weights {path}")
        digest = hashlib.sha256(content).hexdigest()

        def build(target: Path) -> None:
            from detection.models.ultralytics.network import build_graph

            onnx.save(build_graph(path, content, head), target, "protobuf")

        fingerprint = {"checkpoint": digest, "head": head, "rules": _rules_digest()}
        stored = cached(fingerprint, ".onnx", build, read_onnx)
        super().__init__(settings.changed({"model.family": "auto"}), stored)
        if left_out := self.file.graph.metadata["left_out"]:
            notify(
                f"Only the boxes of {path.name} are scored. Its {left_out} are not computed, so "
                "the latency leaves them out."
            )
        assert self.file.own is not None
        description = self.file.own
        family = "ultralytics-end2end" if description.is_one_to_one else "ultralytics"
        self.settings = self.settings.changed({"model.family": FORMAT})
        self.info = replace(
            self.info,
            weights_format=FORMAT,
            weights_sha256=digest,
            file_bytes=len(content),
            family="yolov5" if description.heads else family,
        )


def open_model(settings: Settings, download: bool) -> UltralyticsModel:
    return UltralyticsModel(settings)


def _rules_digest() -> str:
    """Keeps a checkout whose rules have changed from using a graph that the old ones built."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
