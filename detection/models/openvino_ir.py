"""An OpenVINO model (IR: an .xml file with its .bin file) as a model."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from detection.config.settings import Settings
from detection.models.exported.isolation import Inspection, opened_apart
from detection.models.exported.model import ExportedModel
from detection.models.exported.outline import NmsSettings, Outline, Port, Stem
from detection.models.model import Form
from detection.models.onnx.graph import Compile, OnnxGraph
from detection.models.onnx.sessions import openvino_core
from detection.processing.nms import Thresholds
from detection.structures import BatchShape
from detection.utils.errors import InputError
from detection.utils.files import read_bytes, read_yaml, user_path

_IN_ONNX = {
    "Convert": "Cast", "Multiply": "Mul", "Divide": "Div", "Subtract": "Sub",
    "FakeQuantize": "Identity", "ROIAlign": "RoiAlign", "MulticlassNms": "NonMaxSuppression",
}  # fmt: skip
_DTYPES = {"f32": "float32", "f16": "float16", "u8": "uint8", "i32": "int32", "i64": "int64"}
_WEIGHTED = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "MatMul")
_LONGEST_STEM = 16


@dataclass(eq=False)
class _IrGraph(OnnxGraph):
    """What the OpenVINO runtime takes. `load` returns OpenVINO's own model."""

    def runnable(self, *, with_layers: bool = False) -> Any:
        return self.load()

    def int8_fault(self, compile_graph: Compile, shape: BatchShape | None) -> str | None:
        return None  # no other runtime reads the format


class OpenVinoModel(ExportedModel):
    """An IR, which only OpenVINO runs."""

    forms, format_name = Form.IR, "openvino"

    def __init__(self, settings: Settings) -> None:
        path = user_path(settings.model.weights)
        self._contents, described = _contents(path), path.with_name("metadata.yaml")
        digest = hashlib.sha256()
        for content in (*self._contents, described.read_bytes() if described.is_file() else b""):
            digest.update(content)
        _metadata(path)  # so that its faults get their own message
        file = opened_apart(__name__, "openvino", path, digest.hexdigest())
        self.stored_precision, wanted = file.graph.precision, settings.model.precision
        if wanted != "auto" and (wanted == "int8") != (self.stored_precision == "int8"):
            raise InputError(
                f"{path} is {'not ' * (wanted == 'int8')}quantised to int8, and cannot be "
                "converted. Leave out --precision, or give the model that it was exported from."
            )
        settings = settings.changed({"model.precision": "auto"} if wanted == "int8" else {})
        super().__init__(settings, file, digest.hexdigest(), sum(map(len, self._contents)))

    def graph(self, precision: str, *, explicit_mish: bool = False) -> OnnxGraph:
        contents = self._contents
        return _IrGraph(
            name=self.file.path.name,
            load=lambda: _read(*contents),
            source=self.source,
            signature=self.file.signature,
            outputs=self.output_names,
            classes=self.info.classes,
            decode=self.decoder(Thresholds()),
            is_batched=self.is_batched,
        )


def open_model(settings: Settings, download: bool) -> OpenVinoModel:
    return OpenVinoModel(settings)


def _contents(path: Path) -> tuple[bytes, bytes]:
    weights = path.with_suffix(".bin")
    return read_bytes(path, str(path)), read_bytes(weights, f"{weights}, which holds its weights")


def _metadata(path: Path) -> dict[str, str]:
    """Reads the description that Ultralytics puts beside the model."""
    files = (x for x in (path.with_name("metadata.yaml"), path.with_suffix(".yaml")) if x.is_file())
    described = next(map(read_yaml, files), None)
    return {str(k): str(x) for k, x in described.items()} if isinstance(described, dict) else {}


def _read(xml: bytes, weights: bytes) -> Any:
    """Reads a model, and gives each input and output one name of its own."""
    model = openvino_core().read_model(xml, weights)
    for prefix, ports in (("input", model.inputs), ("result", model.outputs)):
        for number, port in enumerate(ports):
            # Converters add the names of inner values, which are mostly numbers or paths.
            names = sorted(x for x in port.get_names() if x.isidentifier())
            port.get_tensor().set_names({names[0] if names else f"{prefix}{number}"})
    return model


def inspect(path: Path) -> Inspection:
    """Describes a model. It may crash on a damaged one, so `opened_apart` calls it."""
    model = _read(*_contents(path))
    nodes = model.get_ordered_ops()
    kinds = [node.get_type_name() for node in nodes]
    weighted = (x.input(1).get_partial_shape() for x in nodes if x.get_type_name() in _WEIGHTED)
    outline = Outline(
        list(map(_port, model.inputs)),
        list(map(_port, model.outputs)),
        _metadata(path),
        {_IN_ONNX.get(kind, kind) for kind in kinds},
        "int8" if "FakeQuantize" in kinds else "single",  # FP16 weights are only compressed
        sum(math.prod(x.to_shape()) for x in weighted if x.is_static),
        _stem(max(model.inputs, key=lambda port: len(port.get_partial_shape()))),
    )
    if "DetectionOutput" in kinds:
        stated = nodes[kinds.index("DetectionOutput")].get_attributes()
        score, iou = (round(stated[x], 6) for x in ("confidence_threshold", "nms_threshold"))
        outline = replace(
            outline, nms=NmsSettings(score, iou, max(stated["keep_top_k"][0], 0) or None)
        )

    def run(inputs: Any) -> list[Any]:
        compiled = openvino_core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return list(compiled(dict(inputs)).values())

    return outline, run


def _port(port: Any) -> Port:
    axes = port.get_partial_shape()
    shape = (
        None
        if axes.rank.is_dynamic
        else tuple(x.get_length() if x.is_static else None for x in axes)
    )
    return Port(
        port.get_any_name(), _DTYPES.get(port.get_element_type().get_type_name(), "other"), shape
    )


def _stem(value: Any) -> Stem:
    """Follows the input for as long as it is only scaled, shifted and rearranged."""
    stem = Stem()
    for _ in range(_LONGEST_STEM):
        readers = [x.get_node() for x in value.get_target_inputs()]
        if len(readers := [x for x in readers if x.get_type_name() != "ShapeOf"]) != 1:
            break
        node, kind = readers[0], readers[0].get_type_name()
        constant = _constant(node.input_value(1)) if node.get_input_size() > 1 else None
        if (longer := stem.then(_IN_ONNX.get(kind, kind), constant)) is None:
            break
        stem, value = longer, node.output(0)
    return stem


def _constant(value: Any) -> Any:
    node = value.get_node()
    if node.get_type_name() == "Convert":  # of a compressed constant
        node = node.input_value(0).get_node()
    return np.asarray(node.get_data()) if node.get_type_name() == "Constant" else None
