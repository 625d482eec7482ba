"""An ONNX file as a model: its family, its input size and its preprocessing."""

import hashlib
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Self

from detection.config.options import VARYING_RESIZES
from detection.config.settings import Settings
from detection.models.model import Decoder, Form, Model, ModelInfo
from detection.models.onnx.decoding import classes_of, decoder_for, postprocessing_of
from detection.models.onnx.family import Family
from detection.models.onnx.file import OnnxFile
from detection.models.onnx.graph import OnnxGraph
from detection.models.onnx.inspection import GraphView, Signature
from detection.models.onnx.layers import convolutions_share, count_parameters, summarize_graph
from detection.models.onnx.reading import StoredModel, read_onnx, widened
from detection.models.onnx.recognition import recognise
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import FloatPreprocessor, Preprocessing
from detection.structures import LayerSummary, Size
from detection.utils.errors import InputError, notify
from detection.utils.files import user_path
from detection.utils.threads import using_threads

FORMAT = "onnx"


class OnnxModel(Model):
    """An ONNX file of a known family."""

    forms = Form.GRAPH
    preprocessor: FloatPreprocessor

    def __init__(self, settings: Settings, stored: StoredModel) -> None:
        path, wanted = user_path(settings.model.weights), settings.model.family
        graph = GraphView(stored.model)
        precision = _precision(path, graph.precision, settings.model.precision)
        if graph.precision == "half" and precision != "auto":
            graph = GraphView(widened(stored.model))
        family, match = recognise(path, graph, wanted)
        self.file = file = match.file
        self.preprocessor = preprocessor = _preprocessor(file, family, settings)
        is_guess = wanted.lower() == "auto" and not file.sidecars.model_type
        if family.caveat and is_guess and preprocessor.preprocessing == family.preprocessing:
            notify(f"{path.name} is read as {family.name}. {family.caveat}")
        classes, names = classes_of(family, match, settings)
        self._decoder = decoder_for(family, match, classes, settings)
        self._family, self._match, self._graph_sha256 = family, match, stored.sha256
        self.stored_precision = "int8" if precision == "int8" else graph.precision

        size = preprocessor.size or Size(family.size, family.size)
        self.settings = settings.changed(
            {
                "model.family": family.name,
                "model.image_size": size.width if size.width == size.height else list(size),
                "model.input_channels": file.channels,
                "model.precision": precision,
                "inference.resize": preprocessor.mode,
            }
        )
        self.info = ModelInfo(
            name=path.stem,
            classes=classes,
            class_names=names,
            weights_format=FORMAT,
            weights=str(path.absolute()),
            weights_sha256=stored.sha256,
            # The files beside a Hugging Face export can change its preprocessing.
            cfg_sha256=hashlib.sha256(repr(preprocessor.preprocessing).encode()).hexdigest(),
            fused="BatchNormalization" not in graph.operators,
            summarize=cache(partial(_layers, graph, file.signature, preprocessor)),
            family=family.name,
            parameters=count_parameters(graph),
            file_bytes=stored.file_bytes,
            batch_size=_batch_size(file, family),
            preprocessing=preprocessor.preprocessing,
            postprocessing=postprocessing_of(family, match),
        )

    def decoder(self, thresholds: Thresholds) -> Decoder:
        return self._decoder(thresholds)

    def graph(self, precision: str, *, explicit_mish: bool = False) -> OnnxGraph:
        file, layout = self.file, self._family.layout
        model = file.graph.model
        return OnnxGraph(
            name=file.path.name,
            load=lambda: model,
            source={
                "file": self._graph_sha256,
                "stored": file.graph.precision,
                "family": self._family.name,
            },
            signature=file.signature,
            outputs=[file.graph.outputs[index].name for index in self._match.outputs],
            classes=self.info.classes,
            decode=self.decoder(Thresholds()),
            calibration=self.calibration,
            is_batched=layout is None or layout.has_batch_axis,
        )

    def conv_fraction(self) -> float:
        return convolutions_share(self.file.graph)

    def on_runtime(self, name: str) -> Self:
        model = super().on_runtime(name)
        if name == "native":  # it would have to widen every FP16 image again
            model.preprocessor = replace(self.preprocessor, dtype="float32")
        return model


def open_model(settings: Settings, download: bool) -> OnnxModel:
    with using_threads(settings.thread_count()):  # recognising a file may take a trial run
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


def _batch_size(file: OnnxFile, family: Family) -> int | None:
    layout, declared = family.layout, file.signature.axes[0]
    if layout and not (layout.has_batch_axis or layout.image):
        return 1
    if family.is_traced_for_batch and not declared:
        return batch if type(batch := file.literal("batch")) is int and batch > 0 else 1
    return declared


def _layers(
    graph: GraphView, signature: Signature, preprocessor: FloatPreprocessor, size: Size
) -> list[LayerSummary]:
    """Summarises the layers. The list is empty if images have no single input size."""
    if preprocessor.mode in ("none", "short-side"):
        return []
    return summarize_graph(graph, signature.shapes((1, preprocessor.channels, *size[::-1])))


def _preprocessor(file: OnnxFile, family: Family, settings: Settings) -> FloatPreprocessor:
    """Makes the family's preprocessor, overridden by the file and then by the user."""
    usual = _usual_preprocessing(file, family, settings)
    chosen = usual.overruled_by(settings)
    if chosen.resize in VARYING_RESIZES and any(file.signature.axes[2:]):
        raise InputError(
            f"{file.path} only takes {file.trial_size}, but --resize {chosen.resize} gives each "
            "image a different size. Use --resize letterbox or stretch, or export the model with "
            "a dynamic size."
        )
    is_less_padding = (usual.resize, chosen) == ("letterbox", replace(usual, resize="rect"))
    if chosen != usual and not is_less_padding:
        notify(
            f"Your settings change the preprocessing of {file.path.name} to {chosen.resize}, "
            f"{chosen}. The model's authors use {usual.resize}, {usual}."
        )
    stride, dtype = file.stated_stride or family.stride, file.signature.images.dtype
    if chosen.resize == "none":
        if "model.image_size" in settings.given and "inference.resize" not in settings.given:
            raise InputError(
                f"{file.path} resizes images itself. Leave out --image-size, or add --resize."
            )
        return FloatPreprocessor(chosen, None, stride, file.channels, dtype)
    return FloatPreprocessor(
        chosen, _size(file, family, settings, stride), stride, file.channels, dtype
    )


def _usual_preprocessing(file: OnnxFile, family: Family, settings: Settings) -> Preprocessing:
    usual = family.preprocessing
    resize = settings.inference.resize if "inference.resize" in settings.given else None
    if family.name.startswith("hf-"):
        if file.sidecars.fault and not (resize and "model.image_size" in settings.given):
            raise InputError(
                f"The preprocessor_config.json of {file.path} has {file.sidecars.fault}, which "
                "is not supported. Pass --resize and --image-size, or use --model hf:FOLDER."
            )
        usual = replace(usual, **file.sidecars.preprocessing)
    if file.own and file.own.preprocessing:
        usual = file.own.preprocessing
    elif family.name.startswith("yolometer-"):
        if not (file.own or resize):
            notify(
                f"{file.path} has lost its metadata, so images are letterboxed. A network from a "
                "Darknet cfg may need --resize stretch."
            )
        exported = file.own.resize if file.own else usual.resize
        usual = replace(Preprocessing.of_yolov4(resize or exported), resize=exported)
    if usual.resize in VARYING_RESIZES and any(file.signature.axes[2:]):
        # Padding is harmless to a model that pads too. DETR would need a mask for it.
        fitted = "stretch" if usual.resize == "short-side" else "letterbox"
        if not resize:
            notify(
                f"{file.path} only takes {file.trial_size}, so images get --resize {fitted}. The "
                "model's authors use a different input size for each image, so their published AP "
                "may be higher."
            )
        usual = replace(usual, resize=fitted)
    return usual


def _size(file: OnnxFile, family: Family, settings: Settings, stride: int) -> Size:
    height, width = file.signature.axes[2:]
    if "model.image_size" not in settings.given:
        size = file.stated_size or Size(family.size, family.size)
        if not (file.stated_size or (width and height) or family.stride == 1):
            notify(
                f"{file.path} takes any size, and is run at {size}. Use --image-size to change "
                "that."
            )
        return Size(width or size.width, height or size.height)
    size = settings.model.input_size
    if (possible := Size(width or size.width, height or size.height)) != size:
        raise InputError(
            f"{file.path} only takes {possible}, not {size}. Leave out --image-size, or export it "
            "at that size or with a dynamic size."
        )
    if not (width and height) and any(side % stride for side in size):
        width, height = (max(round(side / stride), 1) * stride for side in size)
        nearest = width if width == height else f"{width}x{height}"
        raise InputError(
            f"{file.path} cannot take {size}: the width and height must be multiples of {stride}. "
            f"Use --image-size {nearest}."
        )
    return size
