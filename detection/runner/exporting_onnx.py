"""Exporting a model as an ONNX file, in FP32 or int8."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detection.builder.network import build_network
from detection.builder.parts import build_resizer, calibration_for
from detection.builder.setup import Setup
from detection.errors import InputError
from detection.extras import require
from detection.models.network import Network
from detection.postprocess.nms import Thresholds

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


def export_onnx(setup: Setup, path: Path, options: OnnxOptions) -> list[str]:
    """Writes the file, and checks it in ONNX Runtime. Returns the lines to print."""
    require("Exporting ONNX", "onnx", "onnxruntime")
    from detection.export.int8_check import opencv_verdict
    from detection.export.onnx_check import check_onnx
    from detection.export.onnx_model import OnnxForm, build_onnx
    from detection.export.onnx_network import INPUT
    from detection.runtimes.onnx_source import OnnxSource

    settings, network = setup.settings, build_network(setup)
    form = OnnxForm(
        outputs=options.outputs,
        resizer=build_resizer(setup.config, network),
        thresholds=Thresholds.from_settings(settings),
        batch_size=settings["model.micro_batch_size"],
        dynamic_batch=options.dynamic_batch,
        dynamic_size=options.dynamic_size,
    )
    if form.resizer.mode == "rect" and not form.dynamic_size:
        raise InputError("--resize rect gives each image a different size. Add --dynamic-size.")
    calibration = calibration_for(setup.config, form.resizer)
    model = OnnxSource(network, "int8" if calibration else "single", calibration).graph()
    quantized = model.SerializeToString() if calibration else None
    verdict = [_check_int8_accuracy(model, network, calibration)] if calibration else []
    model = build_onnx(model, network, form, settings["model.class_names"])
    path.write_bytes(model.SerializeToString())
    lines = [
        f"{role:<7}{value.name} "
        f"[{', '.join(str(d.dim_param or d.dim_value) for d in value.type.tensor_type.shape.dim)}]"
        for role, values in (("Input", model.graph.input), ("Output", model.graph.output))
        for value in values
    ]
    if calibration and quantized:
        image = calibration.feed(calibration.samples[0])[INPUT].astype(np.float32, order="C")
        verdict.append(opencv_verdict(model, image.repeat(form.batch_size, 0), network, quantized))
    del model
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


def _check_int8_accuracy(quantized: Any, network: Network, calibration: Any) -> str:
    from detection.export.onnx_network import network_model
    from detection.export.quantization import QuantizationEvaluator

    source = network_model(network)
    evaluator = QuantizationEvaluator(source, network, calibration)
    if not evaluator.has_objects:
        return (
            "The int8 accuracy is NOT checked, because the original model detects nothing in the "
            "calibration images."
        )
    before, after = (evaluator(model, evaluator.samples) for model in (source, quantized))
    figures = (
        f"on the calibration images, its {evaluator.measure} is {after:.4f} (FP32: {before:.4f})"
    )
    if after < before / 2:
        raise InputError(f"The int8 model was not kept: {figures}. Try --int8-max-loss 0.02.")
    return f"Checked in ONNX Runtime: {figures}."
