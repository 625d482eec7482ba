"""Writing a model as safetensors or ONNX, checked before it is kept."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detection.builder.memory import require_memory
from detection.builder.network import build_network, description_of
from detection.builder.parts import build_resizer, calibration_for, model_info
from detection.builder.setup import Setup, resolve_setup
from detection.checkpoints.safetensors_file import write_tensors
from detection.data.scenes import sample_batch
from detection.errors import InputError
from detection.extras import require
from detection.files import atomic_path
from detection.models.network import Network
from detection.postprocess.nms import Thresholds


@dataclass(frozen=True)
class OnnxOptions:
    """What an ONNX file returns, and which of its axes may vary."""

    outputs: str = "decoded"  # or raw, or nms
    dynamic_batch: bool = False
    dynamic_size: bool = False


def export_model(setup: Setup, target: Path, onnx: OnnxOptions) -> list[str]:
    """Writes the format that the extension names. Returns sentences on the file and its check."""
    is_onnx = target.suffix.lower() == ".onnx"
    precision = setup.settings["model.precision"]
    if precision not in ("auto", "single") and not (is_onnx and precision == "int8"):
        raise InputError("Exports are in single precision, or as ONNX in int8. Set --precision.")
    checking = {"system.runtime": "onnxruntime" if is_onnx else "eager", "system.device": "cpu"}
    batch_size = setup.settings["model.micro_batch_size"] if is_onnx else 1
    require_memory(model_info(setup.with_settings(checking)), batch_size)
    with atomic_path(target) as partial:
        lines = (
            _export_onnx(setup, partial, onnx) if is_onnx else _export_safetensors(setup, partial)
        )
    return lines if setup.checkpoint else [*lines, "Its weights are seeded: it detects NOTHING."]


def _export_safetensors(setup: Setup, path: Path) -> list[str]:
    is_fused, network = setup.settings["model.fuse_batch_norm"], build_network(setup)
    description = description_of(setup, fused=is_fused)
    write_tensors(path, network.state_dict(), description)
    alone = {"model.weights": str(path), "model.fuse_batch_norm": is_fused}
    if not _are_identical(build_network(resolve_setup(None, alone, "The export")), network, setup):
        raise InputError("The exported file does not give back its source, so it was not kept.")
    state = "folded" if is_fused else "kept apart"
    return [
        f"Batch norms are {state}. It opens with --weights alone.",
        "Checked: read back, its tensors, anchors and outputs equal its source's exactly.",
    ]


@torch.no_grad()
def _are_identical(copy: Network, source: Network, setup: Setup) -> bool:
    images = torch.from_numpy(
        sample_batch(1, build_resizer(setup.config, source).size, source.input_channels)
    )
    ours, theirs = (
        [*network.state_dict().values(), *network(images)] for network in (copy, source)
    )
    return (
        copy.heads == source.heads
        and len(ours) == len(theirs)
        and all(map(torch.equal, ours, theirs))
    )


def _export_onnx(setup: Setup, path: Path, options: OnnxOptions) -> list[str]:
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
        raise InputError("--resize rect gives each image its own size: add --dynamic-size.")
    calibration = calibration_for(setup.config, form.resizer)
    model = OnnxSource(network, "int8" if calibration else "single", calibration).graph()
    quantized = model.SerializeToString() if calibration else None
    verdict = [_judge_int8(model, network, calibration)] if calibration else []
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
    lines.append(f"Feed it {colours} / 255 as float32, resized by {form.resizer.mode}.")
    if form.outputs != "raw":
        lines.append("Its boxes are in the pixels of that input, and are not clipped to it.")
    if form.outputs == "nms":
        lines.append(
            f"Its NMS keeps scores above {form.thresholds.score:g}, at IoU {form.thresholds.iou:g}."
        )
    return lines + (
        verdict
        or [
            f"Checked in ONNX Runtime: boxes within {boxes:.1g} pixels of the source's, "
            f"probabilities within {probabilities:.1g}."
        ]
    )


def _judge_int8(quantized: Any, network: Network, calibration: Any) -> str:
    from detection.export.onnx_network import network_model
    from detection.export.quantization import Judge

    source = network_model(network)
    judge = Judge(source, network, calibration)
    if not judge.has_objects:
        return "Its accuracy is NOT checked: its source finds nothing in the calibration images."
    before, after = (judge(model, judge.samples) for model in (source, quantized))
    figures = (
        f"on the calibration images, its {judge.measure} is {after:.4f} (single: {before:.4f})"
    )
    if after < before / 2:
        raise InputError(f"The int8 model was not kept: {figures}. Try --int8-max-loss 0.02.")
    return f"Checked in ONNX Runtime: {figures}."
