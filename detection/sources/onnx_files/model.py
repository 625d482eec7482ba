"""An ONNX file as a packaged model."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from detection.data.preprocessing import FloatPreprocessor
from detection.errors import InputError, notify
from detection.graphs.inspection import Graph
from detection.graphs.layers import count_parameters, summarize_graph
from detection.graphs.reading import read_onnx
from detection.graphs.rewriting import widened
from detection.graphs.signature import Signature
from detection.postprocess.nms import Thresholds
from detection.runtimes.file_selection import choose_runtime, start_runtime
from detection.runtimes.onnx_file import FileSource
from detection.runtimes.protocol import Runtime, RuntimeOptions
from detection.sources.components import ModelInfo, PackagedModel
from detection.sources.onnx_files.decoding import classes_of, decoder_for, postprocessing_of
from detection.sources.onnx_files.family import Family
from detection.sources.onnx_files.feeding import preprocessor_for
from detection.sources.onnx_files.file import OnnxFile
from detection.sources.onnx_files.recognition import recognise
from detection.structures import LayerSummary, Size

FORMAT = "onnx"


def open_onnx(path: Path, given: Mapping[str, Any]) -> PackagedModel:
    """Reads and recognises a file. `given` holds the config keys that the user set."""
    stored = read_onnx(path)
    graph = Graph(stored.model)
    precision = _precision(path, graph.precision, given.get("model.precision", "auto"))
    if graph.precision == "half" and precision != "auto":
        graph = Graph(widened(stored.model))
    family, fit = recognise(path, graph, given.get("model.family", "auto"))
    file, signature = fit.file, fit.file.signature
    preprocessor = preprocessor_for(file, family, given, signature.images.dtype)
    is_guess = given.get("model.family", "auto").lower() == "auto" and not file.sidecars.model_type
    if family.caveat and is_guess and preprocessor.preprocessing == family.preprocessing:
        notify(f"{path.name} is read as {family.name}. {family.caveat}")
    classes, names = classes_of(family, fit, given)
    decoder = decoder_for(family, fit, classes, given)

    name = choose_runtime(path, graph, {**given, "model.precision": precision}, preprocessor.mode)
    if name == "native":  # it would have to widen every FP16 image again
        preprocessor = replace(preprocessor, dtype="float32")
    size = preprocessor.size or Size(family.size, family.size)
    info = ModelInfo(
        name=path.stem,
        classes=classes,
        class_names=names,
        weights_format=FORMAT,
        weights=str(path.absolute()),
        weights_sha256=stored.sha256,
        # The files beside a Hugging Face export can change its preprocessing.
        cfg_sha256=hashlib.sha256(repr(preprocessor.preprocessing).encode()).hexdigest(),
        fused="BatchNormalization" not in graph.operators,
        summarize=cache(partial(_layers, graph, signature, preprocessor)),
        settings={
            "model.family": family.name,
            "model.image_size": size.width if size.width == size.height else list(size),
            "model.input_channels": file.channels,
            "model.precision": precision,
            "inference.resize": preprocessor.mode,
            "system.runtime": name,
        },
        family=family.name,
        parameters=count_parameters(graph),
        file_bytes=stored.file_bytes,
        batch_size=_batch_size(file, family),
        preprocessing=preprocessor.preprocessing,
        postprocessing=postprocessing_of(family, fit),
    )

    def runtime(options: RuntimeOptions) -> Runtime:
        source = FileSource(
            path.name,
            graph,
            signature,
            {"file": stored.sha256, "stored": graph.precision, "family": family.name},
            [graph.outputs[index].name for index in fit.outputs],
            is_batched=family.layout is None or family.layout.has_batch_axis,
            classes=classes,
            decode=decoder(Thresholds()),
            calibration=options.calibration,
        )
        return start_runtime(source, options)

    return PackagedModel(info, preprocessor, decoder, runtime)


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
    graph: Graph, signature: Signature, preprocessor: FloatPreprocessor, size: Size
) -> list[LayerSummary]:
    """Summarises the layers. The list is empty if images have no single input size."""
    if preprocessor.mode in ("none", "short-side"):
        return []
    return summarize_graph(graph, signature.shapes((1, preprocessor.channels, *size[::-1])))
