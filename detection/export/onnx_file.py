"""Exporting a model as an ONNX file, in FP32 or int8."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from detection.config.options import VARYING_RESIZES
from detection.data.class_names import display_names
from detection.export.class_channels import with_only_classes
from detection.export.onnx_check import check_onnx, check_tables, opencv_verdict
from detection.export.onnx_model import OnnxForm, build_onnx, wrap_tables
from detection.export.onnx_source import OnnxSource, onnx_source
from detection.export.run_check import check_against_run
from detection.export.script import script_for, script_with_tiles
from detection.export.table_source import table_source
from detection.models.exported.own_export import OwnExport
from detection.models.model import Model, wanted_labels
from detection.models.onnx.byte_input import take_bytes
from detection.models.onnx.graph import OnnxGraph
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import ZERO_PADDING, Preprocessing
from detection.results.run import Run
from detection.structures import Tuned
from detection.utils.errors import InputError, printable
from detection.utils.files import atomic_path

if TYPE_CHECKING:  # it is slow to import
    from detection.models.calibration import Calibration

_RESIZING = {
    "letterbox": "Letterbox it: scale it to fit, and centre it on a padding of 114.",
    "rect": "Scale it to fit {size}, and pad it evenly with 114: a side of n pixels becomes "
    "{stride} * ceil(n / {stride} + 0.5).",
    "stretch": "Stretch it to that size bilinearly, without padding.",
}


@dataclass(frozen=True)
class OnnxOptions:
    """What an ONNX file takes and returns, and which of its axes may vary."""

    outputs: str | None = None  # raw, decoded or nms. None is decoded, where the model has that
    dynamic_batch: bool = False
    dynamic_size: bool = False
    input: str = "float32"


@dataclass(frozen=True)
class Exported:
    """What there is to say of a file that was written."""

    lines: list[str]
    script: str | None = None  # that runs it
    has_tiles: bool = False  # only then does the script need yolometer


def export_onnx(
    model: Model, target: Path, options: OnnxOptions, tuned: Tuned | None, run: Run | None
) -> Exported:
    """Writes the file, and keeps it if it agrees with the model and with the model's `run`."""
    settings, info = model.settings, model.info
    form = OnnxForm(
        outputs=options.outputs or "decoded",
        size=settings.model.input_size,
        thresholds=Thresholds.of(settings).within(info.postprocessing),
        batch_size=settings.model.micro_batch_size,
        dynamic_batch=options.dynamic_batch,
        dynamic_size=options.dynamic_size or settings.inference.resize in VARYING_RESIZES,
    )
    batch_size = None if form.dynamic_batch else form.batch_size
    source = onnx_source(model, batch_size, None if form.dynamic_size else form.size)
    if source is None and options.outputs not in (None, "nms"):
        raise InputError(
            f"{info.name} has no head of a known YOLO, so it can be exported only with its final "
            "detections. Leave out --outputs."
        )
    form = form if source else replace(form, outputs="nms")
    if form.outputs == "nms" and form.thresholds.max_boxes:
        raise InputError(
            "An exported NMS cannot limit the number of boxes that go into it. Set "
            "--pre-nms-topk-k 0."
        )
    labels = wanted_labels(settings, info)
    names = display_names(info.class_names, info.classes) or info.captions
    if source:
        source = with_only_classes(source, labels, names) if labels else source
        proto, verdict = _of_heads(source, form)
    else:
        tables = table_source(model, batch_size, form.dynamic_size)
        kept = labels or range(info.classes)
        check_tables(tables, kept, form)
        proto = wrap_tables(tables, kept, form)
        verdict = ["Checked in ONNX Runtime: it gives the original model's detections."]

    description = OwnExport.of(target, {x.key: x.value for x in proto.metadata_props})
    assert description is not None
    class_names = [names[label] for label in labels] if labels else description.class_names
    description = replace(description, class_names=class_names, tuned=tuned, tiles=settings.tiling)
    if options.input != "float32":
        description = _with_bytes(proto, description, options.input)
    onnx.helper.set_model_props(proto, description.as_metadata())
    with atomic_path(target) as path:
        path.write_bytes(proto.SerializeToString())
        if run and form.outputs == "nms":
            verdict.append(check_against_run(path, run, model, form.thresholds))

    channels, classes = settings.model.input_channels, len(labels or range(info.classes))
    lines = [*_describe_ports(proto), _describe_input(description, channels)]
    if labels:
        numbered = (f"{number} {name}" for number, name in enumerate(class_names))
        lines.append(printable(f"Its classes are now {', '.join(numbered)}."))
    lines += [*_describe_outputs(description, form), *verdict]
    if settings.tiling:
        lines.append(
            f"The graph takes one tile. yolometer cuts an image into {settings.tiling} for it, and "
            "merges their detections."
        )
        return Exported(lines, script_with_tiles(target), has_tiles=True)
    if form.outputs != "nms":
        return Exported(lines)
    return Exported(lines, script_for(target, description, classes, channels, form.batch_size))


def _of_heads(source: OnnxSource, form: OnnxForm) -> tuple[onnx.ModelProto, list[str]]:
    """Builds and checks the export of a YOLO. Returns it with the results of the checks."""
    graph, calibration = source.graph, source.graph.calibration
    proto = graph.model()
    quantized = proto.SerializeToString() if calibration else None
    verdict = [_check_int8_accuracy(proto, graph, calibration)] if calibration else []
    proto = build_onnx(proto, source, form)
    if calibration and quantized:
        pixels = calibration.resizer(calibration.samples[0].read())[0]
        image = np.ascontiguousarray(graph.planes(pixels[None]))
        verdict.append(opencv_verdict(proto, image.repeat(form.batch_size, 0), source, quantized))
    boxes, probabilities = check_onnx(proto, source, form, quantized)
    return proto, verdict or [
        f"Checked in ONNX Runtime: boxes within {boxes:.1g} pixels of the original model's, "
        f"probabilities within {probabilities:.1g}."
    ]


def _with_bytes(proto: onnx.ModelProto, description: OwnExport, kind: str) -> OwnExport:
    how = description.preprocessing or Preprocessing.of_yolov4(description.resize)
    if how.padding == ZERO_PADDING and how.resize in ("letterbox", "rect"):
        raise InputError(
            "This model pads its input after normalising it, which bytes cannot express. Leave "
            "out --input."
        )
    take_bytes(proto, how, is_bgr=kind == "uint8-bgr")
    return replace(description, preprocessing=how, input=kind)


def _describe_ports(proto: onnx.ModelProto) -> list[str]:
    return [
        f"{role:<7}{value.name} "
        f"[{', '.join(str(d.dim_param or d.dim_value) for d in value.type.tensor_type.shape.dim)}]"
        for role, values in (("Input", proto.graph.input), ("Output", proto.graph.output))
        for value in values
    ]


def _describe_input(description: OwnExport, channels: int) -> str:
    how = description.preprocessing or Preprocessing(description.resize)
    colours = "grey" if channels == 1 else "BGR" if description.input == "uint8-bgr" else "RGB"
    usual = Preprocessing(how.resize, filter=how.filter, rounding=how.rounding)
    is_float = description.input == "float32"
    if how != usual or how.resize not in _RESIZING:
        in_bytes = replace(how, channel_order=colours.lower(), scale=1, mean=(0,), std=(1,))
        kind, how = ("float32", how) if is_float else ("uint8", in_bytes)
        return f"The input is {kind}, prepared as: {how.resize}, {how}."
    size, stride = description.image_size, description.coarsest_stride
    resizing = _RESIZING[how.resize].format(size=size, stride=stride)
    values = "float32, divided by 255" if is_float else "uint8"
    return f"The input is {colours} as {values}. {resizing}"


def _describe_outputs(description: OwnExport, form: OnnxForm) -> list[str]:
    lines, score = [], form.thresholds.score
    if form.outputs != "raw":
        lines.append("Output boxes are in pixels of the resized input, and are not clipped to it.")
    if description.is_one_to_one:
        kept = f" It keeps scores above {score:g}." if form.outputs == "nms" else ""
        lines.append(f"The model gives one box per object, and gets no further NMS.{kept}")
    elif form.outputs == "nms":
        lines.append(f"Its NMS keeps scores above {score:g}, at IoU {form.thresholds.iou:g}.")
    if form.outputs == "nms" and score <= Thresholds.score:
        lines.append("That suits measuring AP. To deploy it, give --conf, or export a run.")
    return lines


def _check_int8_accuracy(quantized: Any, graph: OnnxGraph, calibration: "Calibration") -> str:
    from detection.models.onnx.quantization import QuantizationEvaluator

    source = graph.load()
    evaluator = QuantizationEvaluator(source, graph.interface(source), calibration)
    if not evaluator.has_objects:
        return (
            "The int8 accuracy is NOT checked, because the original model detects nothing in the "
            "calibration images."
        )
    before, after = (evaluator(proto, evaluator.samples) for proto in (source, quantized))
    figures = (
        f"on the calibration images, its {evaluator.measure} is {after:.4f} (FP32: {before:.4f})"
    )
    if after < before / 2:
        raise InputError(f"The int8 model was not kept: {figures}. Try --int8-max-loss 0.02.")
    return f"Checked in ONNX Runtime: {figures}."
