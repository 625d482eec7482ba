"""A TFLite (LiteRT) file as a model."""

import ast
import hashlib
import io
import json
import math
import zipfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detection.config.settings import Settings
from detection.data.class_names import read_class_names
from detection.models.exported.isolation import Inspection, opened_apart
from detection.models.exported.model import ExportedModel
from detection.models.exported.outline import NmsSettings, Outline, Port
from detection.models.labels import are_coco_classes
from detection.models.model import Form
from detection.utils.arrays import Array
from detection.utils.errors import InputError, listing, muted_notices, notify
from detection.utils.extras import optional
from detection.utils.files import read_bytes, user_path

_POSTPROCESS = "TFLite_Detection_PostProcess"
_ITS_OUTPUTS = ("boxes", "classes", "scores", "count")
_IN_ONNX = {
    "EXP": "Exp", "TOPK_V2": "TopK", "COS": "Cos", "SOFTMAX": "Softmax",
    "NON_MAX_SUPPRESSION_V4": "NonMaxSuppression", "NON_MAX_SUPPRESSION_V5": "NonMaxSuppression",
}  # fmt: skip
_PRECISIONS = {"int8": "int8", "uint8": "int8", "float16": "half", "float32": "single"}
_LABELS = "yolometer/labels"  # in the outline's metadata: the lines of a label file that it holds
_MOST_TEXT = 1 << 22


class TfliteModel(ExportedModel):
    """A TFLite file. It runs in LiteRT, as it is stored."""

    forms, format_name = Form.TFLITE, "tflite"

    def __init__(self, settings: Settings) -> None:
        path = user_path(settings.model.weights)
        self.content = read_bytes(path, f"the TFLite file {path}")
        if b"edgetpu-custom-op" in self.content:
            raise InputError(
                f"{path} is compiled for an Edge TPU, and runs on nothing else. Give the .tflite "
                "file that it was compiled from, which has the same accuracy."
            )
        digest = hashlib.sha256(self.content).hexdigest()
        file = opened_apart(__name__, "ai-edge-litert", path, digest)
        self.stored_precision = file.graph.precision
        if settings.model.precision not in ("auto", self.stored_precision):
            raise InputError("A TFLite file runs as it is stored. Leave out --precision.")
        if labels := file.graph.metadata.get(_LABELS):
            file.label_file = json.loads(labels)
        elif not (file.class_names or settings.model.class_names):
            file.label_file = _labels_beside(path, file.graph.classes)
        settings = settings.changed({"model.precision": "auto"})
        super().__init__(settings, file, digest, len(self.content))


def open_model(settings: Settings, download: bool) -> TfliteModel:
    return TfliteModel(settings)


def _labels_beside(path: Path, count: int | None) -> list[str] | None:
    """Finds a file such as labelmap.txt with a line for each class, and perhaps the background."""
    own, fitting = path.with_suffix(".txt"), dict[tuple[str, ...], Path]()
    named = [x for x in sorted(path.parent.glob("*.txt")) if "label" in x.name.lower()]
    for file in [own] if own.is_file() else named if count else []:
        names = []
        with suppress(InputError), muted_notices():
            names = read_class_names(file)
        if not count or len(names) in (count, count - 1) or are_coco_classes(names, count):
            fitting |= {tuple(names): file} if names else {}
        else:
            notify(
                f"{file} is not used: it has {len(names)} names, and the model {count - 1} classes."
            )
    if len(fitting) > 1:
        raise InputError(
            f"Each of {listing(list(fitting.values()), 3)} could name the classes of {path}. Give "
            "the right one as --class-name-path."
        )
    for lines, file in fitting.items():
        notify(f"Using the class names in {file}, found beside the model.")
        return list(lines)
    return None


class Session:
    """LiteRT's interpreter, for one image at a time. Its outputs are dequantised."""

    def __init__(self, content: bytes, threads: int) -> None:
        self.interpreter = optional("ai_edge_litert.interpreter").Interpreter(
            model_content=content, num_threads=threads
        )
        self.interpreter.allocate_tensors()
        self._inputs = {x["name"]: x for x in self.interpreter.get_input_details()}
        self._outputs = self.interpreter.get_output_details()

    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        for name, values in inputs.items():
            if (port := self._inputs[name])["shape"].tolist() != list(values.shape):
                self.interpreter.resize_tensor_input(port["index"], values.shape)
                self.interpreter.allocate_tensors()
                port["shape"] = np.array(values.shape)
        for name, values in inputs.items():
            self.interpreter.set_tensor(self._inputs[name]["index"], values)
        self.interpreter.invoke()
        return list(map(self._output, self._outputs))

    def _output(self, port: dict[str, Any]) -> Array:
        values, (step, zero) = self.interpreter.get_tensor(port["index"]), port["quantization"]
        if not (step and values.dtype.kind in "iu"):
            return values
        values = np.subtract(values, np.float32(zero), dtype=np.float32)
        return np.multiply(values, np.float32(step), out=values)


def inspect(path: Path) -> Inspection:
    """Describes a file. It may crash on a damaged one, so `opened_apart` calls it."""
    session = Session(content := path.read_bytes(), 1)
    schema = optional("ai_edge_litert.schema_py_generated")
    model = schema.Model.GetRootAs(content)
    graph, builtin = (
        model.Subgraphs(0),
        {x: k for k, x in vars(schema.BuiltinOperator).items() if type(x) is int},
    )
    codes = map(model.OperatorCodes, range(model.OperatorCodesLength()))
    kinds = [
        x.CustomCode().decode()
        if x.CustomCode()
        else builtin[max(x.BuiltinCode(), x.DeprecatedBuiltinCode())]
        for x in codes
    ]
    details = session.interpreter.get_tensor_details()
    sizes: Counter[str] = Counter()
    for tensor in details:
        if tensor["index"] < graph.TensorsLength() and _is_constant(
            model, graph.Tensors(tensor["index"])
        ):
            sizes[np.dtype(tensor["dtype"]).name] += math.prod(tensor["shape"].tolist())
    weights = {name: count for name, count in sizes.items() if name in _PRECISIONS}
    outputs = session.interpreter.get_output_details()
    outline = Outline(
        list(map(_port, session.interpreter.get_input_details())),
        [replace(_port(x), shape=None) for x in outputs],  # the trial run tells them
        _metadata(content),
        {_IN_ONNX.get(kind, kind) for kind in kinds},
        _PRECISIONS[max(weights, key=weights.__getitem__, default="float32")],
        sum(weights.values()),
    )
    operators = map(graph.Operators, range(graph.OperatorsLength()))
    if last := next((x for x in operators if kinds[x.OpcodeIndex()] == _POSTPROCESS), None):
        outline = _with_postprocess(outline, last, [x["index"] for x in outputs])
    return outline, session


def _is_constant(model: Any, tensor: Any) -> bool:
    buffer = model.Buffers(tensor.Buffer())
    return bool(buffer.DataLength() or buffer.Size())


def _port(details: dict[str, Any]) -> Port:
    """A batch axis that varies counts as 1, since few of these graphs really take more."""
    dtype, (step, zero) = np.dtype(details["dtype"]), details["quantization"]
    first, *others = details["shape_signature"].tolist() or [1]
    shape = (max(first, 1), *(x if x > 0 else None for x in others))
    if not (step and dtype.kind in "iu"):
        return Port(details["name"], dtype.name, shape)
    return Port(details["name"], dtype.name, shape, float(step), int(zero))


def _with_postprocess(outline: Outline, operator: Any, indices: list[int]) -> Outline:
    """Names the outputs by their roles, since TensorFlow 1 and 2 order them differently."""
    options = optional("flatbuffers.flexbuffers").Loads(operator.CustomOptionsAsNumpy().tobytes())
    roles = dict(zip(operator.OutputsAsNumpy().tolist(), _ITS_OUTPUTS, strict=True))
    ports = zip(indices, outline.outputs, strict=True)
    score, iou = (round(options[f"nms_{x}_threshold"], 6) for x in ("score", "iou"))
    return replace(
        outline,
        outputs=[replace(port, name=roles.get(index, port.name)) for index, port in ports],
        nms=NmsSettings(score, iou, options["max_detections"]),
        classes=options["num_classes"] + 1,
    )


def _metadata(content: bytes) -> dict[str, str]:
    """Reads the zip archive at the file's end: Ultralytics' description, or a label file."""
    if not zipfile.is_zipfile(stream := io.BytesIO(content)):
        return {}
    with zipfile.ZipFile(stream) as archive:
        members = [x for x in archive.infolist() if x.file_size < _MOST_TEXT]
        texts = {x.filename: archive.read(x).decode("utf-8-sig", "replace") for x in members}
    for text in texts.values():
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                if isinstance(described := parse(text.strip()), dict) and "names" in described:
                    return {str(key): str(value) for key, value in described.items()}
    lists = [text for name, text in texts.items() if name.lower().endswith(".txt")]
    lines = [line.strip() or "N/A" for line in lists[0].rstrip().splitlines()] if lists else []
    return {_LABELS: json.dumps(lines)} if lines else {}
