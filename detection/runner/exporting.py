"""Writing a model as safetensors, ONNX or Darknet files, checked before it is kept."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detection.builder.memory import require_memory
from detection.builder.network import build_network, description_of, require_network
from detection.builder.parts import build_resizer, calibration_for, model_info
from detection.builder.setup import Setup, input_size, resolve_setup
from detection.checkpoints.safetensors_file import write_tensors
from detection.config.merging import Settings, checked
from detection.config.reading import find_config, read_config
from detection.data.scenes import sample_batch
from detection.errors import InputError, listing, muted_notices, notify
from detection.export import opencv4
from detection.export.darknet_check import batch_norms, difference, sample_candidates
from detection.export.darknet_files import DarknetFiles, name_lines, write_darknet_files
from detection.export.file_set import atomic_paths
from detection.extras import require
from detection.files import atomic_path, file_stamp
from detection.models.network import Network
from detection.postprocess.nms import Thresholds

_FOLD = "model.fuse_batch_norm"


@dataclass(frozen=True)
class OnnxOptions:
    """What an ONNX file returns, and which of its axes may vary."""

    outputs: str = "decoded"  # or raw, or nms
    dynamic_batch: bool = False
    dynamic_size: bool = False


def run_export(
    config: str | Path | None,
    overrides: Mapping[str, Any],
    origin: str,
    target: Path,
    *,
    onnx: OnnxOptions | None = None,
    force: bool = False,
    download: bool = False,
) -> list[str]:
    """Opens a model, and writes it in the format that the extension of `target` names.

    Args:
        config, overrides, origin, download: As for `resolve_setup`.
        force: Replaces existing files, other than the sources of a Darknet export.

    Returns:
        Sentences on what was written, and on its check.
    """
    suffix = target.suffix.lower()
    if suffix not in (".onnx", ".safetensors", ".weights"):
        raise InputError(
            "Give --output a file name that ends in .onnx or .safetensors, or in .weights for "
            "Darknet and OpenCV 4."
        )
    if onnx and suffix != ".onnx":
        raise InputError("--outputs, --dynamic-batch and --dynamic-size only apply to .onnx.")
    is_darknet, given = suffix == ".weights", checked(overrides, origin)
    if not is_darknet:
        _require_free([target], force)
    setup = resolve_setup(config, overrides, origin, download=download)
    is_pt = setup.checkpoint and setup.checkpoint.format == "scaled-yolov4"
    if is_pt and not config and "model.image_size" not in given:
        notify(
            f"The checkpoint does not say its input size, so {input_size(setup.config)} is used. "
            "Give --image-size the one that it was trained at."
        )
    has_thresholds = not given.keys().isdisjoint(Thresholds().as_settings())
    if is_darknet:
        files = DarknetFiles.beside(target)
        _protect_sources(files, [read_config(find_config(config)) if config else {}, given], setup)
        _require_free(files, force)
        # Unless asked, batch norms are kept so that the weights still fit the user's or the
        # published cfg. No such cfg has a second norm at the joins, and folding suits OpenCV.
        has_own_layers = not setup.darknet_cfg and setup.settings["model.join_norm"]
        setup = setup.with_settings({_FOLD: given.get(_FOLD, has_own_layers)})
    elif has_thresholds and not (onnx and onnx.outputs == "nms"):
        notify("The thresholds are not in this file: they need --outputs nms.")
    lines = export_model(setup, target, onnx or OnnxOptions())
    written = f"Wrote {target} ({target.stat().st_size / 1e6:,.1f} MB)"
    if not is_darknet:
        return [written, *lines]
    advice = _thresholds_in_darknet(Thresholds.from_settings(setup.settings), has_thresholds)
    return [f"{written}, {files.cfg} and {files.names}", *lines, advice]


def export_model(setup: Setup, target: Path, onnx: OnnxOptions) -> list[str]:
    """Writes the format that the extension names. Returns sentences on the file and its check."""
    suffix = target.suffix.lower()
    is_onnx = suffix == ".onnx"
    precision = setup.settings["model.precision"]
    if precision not in ("auto", "single") and suffix == ".weights":
        raise InputError("Darknet's weights files hold only FP32. Leave out --precision.")
    if precision not in ("auto", "single") and not (is_onnx and precision == "int8"):
        raise InputError("Exports are in single precision, or as ONNX in int8. Set --precision.")
    checking = {"system.runtime": "onnxruntime" if is_onnx else "eager", "system.device": "cpu"}
    batch_size = setup.settings["model.micro_batch_size"] if is_onnx else 1
    require_memory(model_info(setup.with_settings(checking)), batch_size)
    if suffix == ".weights":
        with atomic_paths(DarknetFiles.beside(target)) as partials:
            lines = _export_darknet(setup, DarknetFiles(*partials))
    else:
        with atomic_path(target) as path:
            lines = _export_onnx(setup, path, onnx) if is_onnx else _export_safetensors(setup, path)
    return lines if setup.checkpoint else [*lines, "Its weights are seeded: it detects NOTHING."]


def _require_free(paths: Sequence[Path], force: bool) -> None:
    for path in paths:
        if os.path.isdir(path):  # noqa: PTH112, as Path raises an error for a name that is too long
            raise InputError(f"{path} is a folder. Choose another --output.")
    if not force and (taken := [path for path in paths if os.path.lexists(path)]):
        verb = "exists" if len(taken) == 1 else "exist"
        raise InputError(f"{listing(taken)} {verb}. Choose another --output, or add --force.")


def _protect_sources(files: DarknetFiles, layers: Sequence[Settings], setup: Setup) -> None:
    """Refuses to replace a file that the user named, even one that the checkpoint overrules."""
    keys = ("model.weights", "model.darknet_cfg", "model.class_name_path")
    named = [layer[key] for layer in (*layers, setup.settings) for key in keys if layer.get(key)]
    stamps = {file_stamp(Path(name).expanduser()) for name in named} - {()}
    for path in files:
        if file_stamp(path) in stamps:
            raise InputError(
                f"The export would replace {path}, which is one of its sources. That is refused "
                "even with --force. Give --output another name or another folder."
            )


def _export_darknet(setup: Setup, files: DarknetFiles) -> list[str]:
    require_network(setup)
    settings = setup.settings
    if not setup.darknet_cfg and settings["model.normalization"] == "group":
        raise InputError(
            "Darknet has no group norm, and one cannot be folded into a convolution, since it "
            "depends on the image. Export to .onnx, which OpenCV 5 runs, or train a network with "
            "--normalization batch."
        )
    network = build_network(setup.with_settings({_FOLD: False}), recomputing=False)
    resizer = build_resizer(setup.config, network)
    if resizer.mode == "rect":
        notify(
            "Darknet has one input size for all images, so --resize rect is written as a letterbox "
            f"of {resizer.size}. Detections will be those of --resize letterbox."
        )
    names = name_lines(settings["model.class_names"], network.classes)
    heads, expected = network.heads, sample_candidates(network, resizer.size)
    write_darknet_files(files, network, setup.darknet_cfg, resizer, names, fold=settings[_FOLD])
    del network  # the copy is as large

    alone = {"model.weights": str(files.weights), "model.class_name_path": str(files.names)}
    with muted_notices():  # the source's cfg has given them already
        read_back = resolve_setup(files.cfg, alone | {_FOLD: False}, "The export")
        copy = build_network(read_back, recomputing=False)
    found = difference(sample_candidates(copy, input_size(read_back.config)), expected)
    if not found.is_tolerable or (copy.heads, read_back.captions) != (heads, names):
        how = "their anchors or class names differ" if found.is_tolerable else found
        raise InputError(f"The exported files do not give back their source: {how}. None was kept.")

    mode = "stretched" if resizer.mode == "stretch" else "letterboxed"
    classes = f"{len(names)} {'class' if len(names) == 1 else 'classes'}"
    norms = f"{len(batch_norms(copy))} of its {len(copy.darknet_order())} convolutions"
    outputs = found if found.boxes or found.probabilities else "so do the outputs, exactly"
    return [
        f"The cfg has {classes}, images {mode} to {resizer.size}, and a batch norm in {norms}.",
        f"Checked: read back here, the anchors and class names equal the source's; {outputs}.",
        *_opencv4_caveats(read_back, copy, expected),
    ]


def _opencv4_caveats(read_back: Setup, copy: Network, expected: torch.Tensor) -> list[str]:
    """Says how OpenCV 4 will differ from Darknet on these files. It changes `copy`."""
    if features := opencv4.unsupported_features(read_back.darknet_sections):
        return [
            f"These files are for Darknet only: OpenCV 4 does not implement {listing(features)}. "
            "For OpenCV, export to .onnx."
        ]
    lines = []
    if read_back.settings["inference.resize"] == "letterbox":
        lines.append("OpenCV ignores letter_box=1: letterbox each image before you pass it.")
    if norms := batch_norms(copy):
        for norm in norms:
            norm.eps = opencv4.NORM_EPSILON
        found = difference(sample_candidates(copy, input_size(read_back.config)), expected)
        if not found.is_tolerable:
            lines.append(
                f"OpenCV 4 has a smaller batch-norm epsilon than Darknet. With it, {found}. To "
                f"avoid that, fold the batch norms: add `{_FOLD} true` to this command."
            )
    return lines


def _thresholds_in_darknet(thresholds: Thresholds, are_given: bool) -> str:
    advice = "Darknet files hold no thresholds: the program that runs them sets its own."
    if not are_given:
        return advice
    return (
        f"{advice} In Darknet, pass -thresh {thresholds.min_objectness:g}; its `detector test` "
        "has a fixed NMS IoU of 0.45. In OpenCV 4, call DetectionModel.detect(image, "
        f"confThreshold={thresholds.min_objectness:g}, nmsThreshold={thresholds.iou:g})."
    )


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
    from detection.export.quantization import QuantizationEvaluator

    source = network_model(network)
    judge = QuantizationEvaluator(source, network, calibration)
    if not judge.has_objects:
        return "Its accuracy is NOT checked: its source finds nothing in the calibration images."
    before, after = (judge(model, judge.samples) for model in (source, quantized))
    figures = (
        f"on the calibration images, its {judge.measure} is {after:.4f} (single: {before:.4f})"
    )
    if after < before / 2:
        raise InputError(f"The int8 model was not kept: {figures}. Try --int8-max-loss 0.02.")
    return f"Checked in ONNX Runtime: {figures}."
