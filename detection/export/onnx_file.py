"""Exporting a model as an ONNX file, in FP32 or int8."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from detection.models.yolov4.model import YoloV4Model
from detection.processing.nms import Thresholds
from detection.utils.errors import InputError
from detection.utils.extras import require

if TYPE_CHECKING:  # they need the optional onnx, or are slow to import
    from detection.models.calibration import Calibration
    from detection.models.onnx.graph import OnnxGraph

_RESIZING = {
    "letterbox": "Letterbox it: scale it to fit, and centre it on a padding of 114.",
    "rect": "Scale it to fit, and pad it evenly with 114 to a multiple of the stride.",
    "stretch": "Stretch it to that size bilinearly, without padding.",
}


@dataclass(frozen=True)
class OnnxOptions:
    """What an ONNX file returns, and which of its axes may vary."""

    outputs: str = "decoded"  # or raw, or nms
    dynamic_batch: bool = False
    dynamic_size: bool = False


def export_onnx(model: YoloV4Model, path: Path, options: OnnxOptions) -> list[str]:
    """Writes the file, and checks it in ONNX Runtime. Returns the lines to print."""
    require("Exporting ONNX", "onnx", "onnxruntime")
    from detection.export.onnx_check import check_onnx, opencv_verdict
    from detection.export.onnx_model import OnnxForm, build_onnx

    settings = model.settings
    form = OnnxForm(
        outputs=options.outputs,
        resizer=model.preprocessor,
        thresholds=Thresholds.of(settings),
        batch_size=settings.model.micro_batch_size,
        dynamic_batch=options.dynamic_batch,
        dynamic_size=options.dynamic_size,
    )
    if form.resizer.mode == "rect" and not form.dynamic_size:
        raise InputError("--resize rect gives each image a different size. Add --dynamic-size.")
    graph, calibration = model.graph("single"), model.calibration
    proto, network = graph.model(), graph.network
    quantized = proto.SerializeToString() if calibration else None
    verdict = [_check_int8_accuracy(proto, graph, calibration)] if calibration else []
    proto = build_onnx(proto, network, form, settings.model.class_names)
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
        verdict.append(opencv_verdict(proto, image.repeat(form.batch_size, 0), network, quantized))
    del proto
    boxes, probabilities = check_onnx(path, network, form, quantized)
    colours = "RGB" if network.input_channels == 3 else "grey"
    lines.append(
        f"The input is {colours} as float32, divided by 255. {_RESIZING[form.resizer.mode]}"
    )
    if form.outputs != "raw":
        lines.append("Output boxes are in pixels of the resized input, and are not clipped to it.")
    if form.outputs == "nms":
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


def _check_int8_accuracy(quantized: Any, graph: "OnnxGraph", calibration: "Calibration") -> str:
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
