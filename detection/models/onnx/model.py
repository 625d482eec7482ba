"""An ONNX file as a model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from detection.config.settings import Settings
from detection.models.exported.file import ExportedFile
from detection.models.exported.model import ExportedModel
from detection.models.exported.outline import Outline, Signature, Stem
from detection.models.model import Form
from detection.models.onnx.graph import OnnxGraph
from detection.models.onnx.inspection import GraphView
from detection.models.onnx.layers import convolutions_share, count_parameters, summarize_graph
from detection.models.onnx.reading import StoredModel, read_onnx, widened, with_more_outputs
from detection.models.onnx.sessions import run_once
from detection.processing.nms import Thresholds
from detection.structures import LayerSummary, Size
from detection.utils.arrays import Array
from detection.utils.cache import cached_arrays
from detection.utils.errors import InputError
from detection.utils.files import user_path
from detection.utils.threads import using_threads

_INNER = "yolometer/inner"


class OnnxFile(ExportedFile):
    """An ONNX file, whose inner values can be computed too."""

    def __init__(self, path: Path, view: GraphView, sha256: str) -> None:
        self.view = view

        def run(inputs: Mapping[str, Array]) -> list[Array]:
            shapes = {name: [x.shape, x.dtype.name] for name, x in inputs.items()}
            return cached_arrays(
                {"trial": sha256, "inputs": shapes, "stored": view.precision},
                lambda: list(map(np.asarray, run_once(path.name, view.model, inputs).values())),
            )

        super().__init__(path, _outline(view), run)
        self._counts: dict[str | None, int | None] = {}

    def count_classes(self, operator: str | None) -> int | None:
        if operator not in self._counts:
            self._counts[operator] = self._count_classes(operator)
        return self._counts[operator]

    def _count_classes(self, operator: str | None) -> int | None:
        if nodes := [node for node in self.view.tail() if node.op_type == operator]:
            if operator == "NonMaxSuppression":  # its scores are (batch, classes, boxes)
                return self._inner(nodes[-1].input[1]).shape[1]
            axis = next((x.i for x in nodes[-1].attribute if x.name == "axis"), -1)
            scores = self._inner(nodes[-1].input[0])
            return scores.shape[axis] if scores.ndim > 1 else None
        divisor = self.view.top_k_divisor()
        if divisor is None or (count := self._inner(divisor)).size != 1:
            return None
        return int(count.item()) or None

    def _inner(self, value: str) -> Array:
        """A value from inside the graph, for the trial's scene."""
        if (stored := self.view.array(value)) is not None:
            return stored
        model = with_more_outputs(self.view.model, {_INNER: value})
        return run_once(self.path.name, model, self.trial_inputs())[_INNER]


def _outline(view: GraphView) -> Outline:
    signature = Signature.of(view.inputs)
    first = next((x.op_type for x in view.nodes if x.op_type in ("Sub", "Conv")), None)
    return Outline(
        view.inputs,
        [replace(port, step=view.step_of(port.name)) for port in view.outputs],
        view.metadata,
        view.operators,
        view.precision,
        count_parameters(view),
        view.stem(signature.images.name) if signature else Stem(),
        view.nms_settings(),
        normalises_first=first != "Conv",
    )


class OnnxModel(ExportedModel):
    """An ONNX file, which every runtime of graphs can run, convert and quantise."""

    forms, format_name = Form.GRAPH, "onnx"
    file: OnnxFile

    def __init__(self, settings: Settings, stored: StoredModel) -> None:
        path, view = user_path(settings.model.weights), GraphView(stored.model)
        precision = _precision(path, view.precision, settings.model.precision)
        if view.precision == "half" and precision != "auto":
            view = GraphView(widened(stored.model))
        self.stored_precision = "int8" if precision == "int8" else view.precision
        file = OnnxFile(path, view, stored.sha256)
        settings = settings.changed({"model.precision": precision})
        super().__init__(settings, file, stored.sha256, stored.file_bytes)

    def graph(self, precision: str, *, explicit_mish: bool = False) -> OnnxGraph:
        model = self.file.view.model
        return OnnxGraph(
            name=self.file.path.name,
            load=lambda: model,
            source=self.source,
            signature=self.file.signature,
            outputs=self.output_names,
            classes=self.info.classes,
            decode=self.decoder(Thresholds()),
            calibration=self.calibration,
            is_batched=self.is_batched,
        )

    def conv_fraction(self) -> float:
        return convolutions_share(self.file.view)

    def layers(self, size: Size) -> list[LayerSummary]:
        if self.preprocessor.mode in ("none", "short-side"):  # images have no single input size
            return []
        signature = self.file.signature
        shapes = signature.shapes(signature.batch_shape(1, self.file.channels, size))
        return summarize_graph(self.file.view, shapes)


def open_model(settings: Settings, download: bool) -> OnnxModel:
    with using_threads(settings.thread_count()):  # recognising a file takes a trial run
        return OnnxModel(settings, read_onnx(user_path(settings.model.weights)))


def _precision(path: Path, stored: str, wanted: str) -> str:
    """Returns the precision to run in. `auto` means as stored, with no conversion."""
    if wanted in ("auto", stored):
        return "auto"
    if stored == "int8":
        raise InputError(
            f"{path} is quantised to int8. Leave out --precision, or use the original, unquantised "
            "file."
        )
    if wanted == "mixed":
        raise InputError(f"An ONNX file cannot run in {wanted} precision. Leave out --precision.")
    return wanted
