"""What all runtimes are given: a YOLOv4 network or an ONNX file, in the form that each reads."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from detection.data.class_names import display_names
from detection.data.scenes import generated_scenes
from detection.detector import Detector
from detection.models.model import Form, Model
from detection.models.opening import open_model
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Placement, Preprocessor
from detection.results.drawing import write_picture
from detection.structures import Detections
from peer_runtimes import worker
from peer_runtimes.conversion import convert

READERS_OF_FILES = ("openvino", "onnxruntime")
_BEST = 100


@dataclass(frozen=True)
class Case:
    """One image, and how to judge a runtime's outputs for it."""

    images: np.ndarray
    placement: Placement
    reference: list[np.ndarray]  # the outputs in FP32
    preprocessor: Preprocessor
    decoder: Any
    class_names: tuple[str, ...] | None
    is_file: bool

    def decode(self, outputs: list[np.ndarray], placement: Placement) -> Detections:
        return self.decoder(list(map(torch.from_numpy, outputs)), [placement])[0]

    def compared(self, outputs: list[np.ndarray]) -> np.ndarray:
        """A file may sort its outputs, so that rounding changes their order."""
        if not self.is_file:
            return np.concatenate([raw.ravel() for raw in outputs])
        scores = np.sort(self.decode(outputs, self.placement).scores)
        return np.pad(scores, (_BEST, 0))[-_BEST:]

    @property
    def meaning_of_errors(self) -> str:
        if self.is_file:
            return f"the {_BEST} best scores in ONNX Runtime"
        return "PyTorch's raw outputs"


def prepare(
    model: Model, job: dict[str, Any], peers: Collection[str], photographs: str | None, folder: Path
) -> Case:
    """Writes the input, the job and each peer's model. int8 is calibrated on `photographs`."""
    if model.settings.inference.resize not in ("letterbox", "stretch"):
        raise SystemExit("The peers are built for one shape. Set inference.resize to letterbox.")
    in_int8 = None
    if any(name.endswith("int8") for name in peers):
        photographs = photographs or str(_write_scenes(folder / "calibration"))
        in_int8 = model.with_settings({"model.precision": "int8", "int8.calibration": photographs})
    if Form.NETWORK not in model.forms:
        case, ports = _of_file(job, photographs if in_int8 else None, folder)
    else:
        case, ports = _of_network(model, in_int8, peers, folder)
    np.save(folder / "images.npy", case.images)
    (folder / "job.json").write_text(json.dumps(job | ports))
    return case


def _of_network(
    model: Model, in_int8: Model | None, peers: Collection[str], folder: Path
) -> tuple[Case, dict[str, Any]]:
    network, resizer = model.network(), model.preprocessor
    images, placement = _batch(resizer)
    example = torch.from_numpy(worker.scaled(images))
    with torch.no_grad():
        reference = [raw.numpy() for raw in network(example)]
    decoder = model.decoder(Thresholds.of(model.settings))
    names = display_names(model.info.class_names, network.classes)
    ports = {"heads": [f"head{index}" for index in range(len(network.heads))]}
    convert(network, example, peers, folder, in_int8 and in_int8.calibration)
    return Case(images, placement, reference, resizer, decoder, names, is_file=False), ports


def _of_file(
    job: dict[str, Any], photographs: str | None, folder: Path
) -> tuple[Case, dict[str, Any]]:
    """The peers get the file as it is, except that FP16 is widened for them too."""

    def build(settings: dict[str, Any]) -> Any:
        keys = job["settings"] | settings | {"system.runtime": "onnxruntime"}
        return Detector(open_model(job["config"], keys, "the benchmark"))

    if photographs:
        quantized = build({"model.precision": "int8", "int8.calibration": photographs})
        onnx.save(quantized.runtime._source.runnable(), folder / "model-int8.onnx")
    detector = build({"model.precision": "single"})
    source, (images, placement) = detector.runtime._source, _batch(detector.preprocessor)
    onnx.save(source.runnable(), folder / "model.onnx")
    (name, _), *others = source.feed(images).items()
    ports = {"heads": source.outputs, "input": name}
    ports["other_inputs"] = {name: array.tolist() for name, array in others}
    reference = [output.copy() for output in detector.runtime(images)]
    names = display_names(detector.model.class_names, detector.model.classes)
    case = Case(
        images, placement, reference, detector.preprocessor, detector.decoder, names, is_file=True
    )
    return case, ports


def _batch(preprocessor: Preprocessor) -> tuple[np.ndarray, Placement]:
    image, placement = preprocessor(generated_scenes(1, seed=1).samples[0].read())
    return image[None], placement


def _write_scenes(folder: Path) -> Path:
    for sample in generated_scenes(4, seed=2).samples:
        write_picture(folder / f"{sample.name}.png", sample.read())
    return folder
