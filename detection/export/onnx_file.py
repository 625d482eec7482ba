"""Exporting a model as an ONNX file, in FP32 or int8."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from detection.config.options import VARYING_RESIZES
from detection.data.class_names import display_names
from detection.export.class_channels import with_only_classes
from detection.export.onnx_check import check_onnx, opencv_verdict
from detection.export.onnx_model import OnnxForm, build_onnx
from detection.export.onnx_source import OnnxSource, onnx_source
from detection.models.model import Model, wanted_labels
from detection.models.onnx.graph import OnnxGraph
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Preprocessing
from detection.utils.errors import InputError, printable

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
    """What an ONNX file returns, and which of its axes may vary."""

    outputs: str = "decoded"  # or raw, or nms
    dynamic_batch: bool = False
    dynamic_size: bool = False


def export_onnx(model: Model, path: Path, options: OnnxOptions) -> list[str]:
    """Writes the file, and checks it in ONNX Runtime. Returns the lines to print."""
    settings = model.settings
    form = OnnxForm(
        outputs=options.outputs,
        size=settings.model.input_size,
        thresholds=Thresholds.of(settings),
        batch_size=settings.model.micro_batch_size,
        dynamic_batch=options.dynamic_batch,
        dynamic_size=options.dynamic_size,
    )
    if (resize := settings.inference.resize) in VARYING_RESIZES and not form.dynamic_size:
        raise InputError(
            f"--resize {resize} gives each image a different size. Add --dynamic-size."
        )
    batch_size = None if form.dynamic_batch else form.batch_size
    source = onnx_source(model, batch_size, None if form.dynamic_size else form.size)
    if labels := wanted_labels(settings, model.info):
        names = display_names(model.info.class_names, model.info.classes) or model.info.captions
        source = with_only_classes(source, labels, names)
    calibration = source.graph.calibration
    graph = source.graph
    proto = graph.model()
    quantized = proto.SerializeToString() if calibration else None
    verdict = [_check_int8_accuracy(proto, graph, calibration)] if calibration else []
    proto = build_onnx(proto, source, form)
    path.write_bytes(proto.SerializeToString())
    lines = [
        f"{role:<7}{value.name} "
        f"[{', '.join(str(d.dim_param or d.dim_value) for d in value.type.tensor_type.shape.dim)}]"
        for role, values in (("Input", proto.graph.input), ("Output", proto.graph.output))
        for value in values
    ]
    if calibration and quantized:
        pixels = calibration.resizer(calibration.samples[0].read())[0]
        image = np.ascontiguousarray(graph.planes(pixels[None]))
        verdict.append(opencv_verdict(proto, image.repeat(form.batch_size, 0), source, quantized))
    del proto
    boxes, probabilities = check_onnx(path, source, form, quantized)
    lines.append(_describe_input(source))
    if labels:
        numbered = (f"{x} {name}" for x, name in enumerate(source.description.class_names))
        lines.append(printable(f"Its classes are now {', '.join(numbered)}."))
    if form.outputs != "raw":
        lines.append("Output boxes are in pixels of the resized input, and are not clipped to it.")
    if source.description.is_one_to_one:
        kept = f" It keeps scores above {form.thresholds.score:g}." if form.outputs == "nms" else ""
        lines.append(f"Its head gives one box per object, and needs no NMS.{kept}")
    elif form.outputs == "nms":
        lines.append(
            f"Its NMS keeps scores above {form.thresholds.score:g}, at IoU {form.thresholds.iou:g}."
        )
    return lines + (
        verdict
        or [
            f"Checked in ONNX Runtime: boxes within {boxes:.1g} pixels of the original model's, "
            f"probabilities within {probabilities:.1g}."
        ]
    )


def _describe_input(source: OnnxSource) -> str:
    how = source.description.preprocessing or Preprocessing(source.description.resize)
    usual = Preprocessing(how.resize, filter=how.filter, rounding=how.rounding)
    if how != usual or how.resize not in _RESIZING:
        return f"The input is float32, prepared as: {how.resize}, {how}."
    colours = "RGB" if source.channels == 3 else "grey"
    size, stride = source.description.image_size, source.description.coarsest_stride
    resizing = _RESIZING[how.resize].format(size=size, stride=stride)
    return f"The input is {colours} as float32, divided by 255. {resizing}"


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
