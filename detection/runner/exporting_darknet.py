"""Exporting a model as Darknet's weights, cfg and names files."""

from collections.abc import Sequence

import torch

from detection.builder.network import build_network, require_network
from detection.builder.parts import build_resizer
from detection.builder.setup import Setup, input_size, resolve_setup
from detection.config.merging import Settings
from detection.errors import InputError, counted, listing, muted_notices, notify
from detection.export import opencv4
from detection.export.darknet_check import batch_norms, difference, sample_candidates
from detection.export.darknet_files import DarknetFiles, name_lines, write_darknet_files
from detection.files import file_stamp, user_path
from detection.models.network import Network
from detection.postprocess.nms import Thresholds

FOLD_KEY = "model.fuse_batch_norm"


def export_darknet(setup: Setup, files: DarknetFiles) -> list[str]:
    """Writes the three files, and checks them by loading them. Returns the lines to print."""
    require_network(setup)
    settings = setup.settings
    if not setup.darknet_cfg and settings["model.normalization"] == "group":
        raise InputError(
            "Darknet has no group norm, and group norm cannot be folded into a convolution, since "
            "it depends on the image. Export to .onnx, which OpenCV 5 runs, or train a network "
            "with --normalization batch."
        )
    network = build_network(setup.with_settings({FOLD_KEY: False}), recomputing=False)
    resizer = build_resizer(setup.config, network)
    if resizer.mode == "rect":
        notify(
            "Darknet uses one input size for all images, so --resize rect is written as a "
            f"letterbox of {resizer.size}. Detections will be those of --resize letterbox."
        )
    names = name_lines(settings["model.class_names"], network.classes)
    heads, expected = network.heads, sample_candidates(network, resizer.size)
    write_darknet_files(files, network, setup.darknet_cfg, resizer, names, fold=settings[FOLD_KEY])
    del network  # the copy is as large

    alone = {"model.weights": str(files.weights), "model.class_name_path": str(files.names)}
    with muted_notices():  # the source's cfg has given them already
        read_back = resolve_setup(files.cfg, alone | {FOLD_KEY: False}, "The export")
        copy = build_network(read_back, recomputing=False)
    found = difference(sample_candidates(copy, input_size(read_back.config)), expected)
    if not found.is_tolerable or (copy.heads, read_back.captions) != (heads, names):
        how = "their anchors or class names differ" if found.is_tolerable else found
        raise InputError(
            f"The exported files do not match the original model: {how}. No file was kept."
        )

    mode = "stretched" if resizer.mode == "stretch" else "letterboxed"
    classes = counted(len(names), "class", "classes")
    norms = f"{len(batch_norms(copy))} of its {len(copy.darknet_order())} convolutions"
    outputs = found if found.boxes or found.probabilities else "the outputs are identical"
    return [
        f"The cfg has {classes}, images {mode} to {resizer.size}, and a batch norm in {norms}.",
        "Checked by loading the files again: the anchors and class names match the original "
        f"model; {outputs}.",
        *_opencv4_caveats(read_back, copy, expected),
    ]


def protect_sources(files: DarknetFiles, layers: Sequence[Settings], setup: Setup) -> None:
    """Refuses to replace a file that the user named, even one that the checkpoint overrides."""
    keys = ("model.weights", "model.darknet_cfg", "model.class_name_path")
    named = [layer[key] for layer in (*layers, setup.settings) for key in keys if layer.get(key)]
    stamps = {file_stamp(user_path(name)) for name in named} - {()}
    for path in files:
        if file_stamp(path) in stamps:
            raise InputError(
                f"The export would replace {path}, which is one of its sources. That is refused "
                "even with --force. Choose another name or folder for --output."
            )


def threshold_advice(thresholds: Thresholds, are_given: bool) -> str:
    """Explains how to set the thresholds in Darknet and OpenCV 4, as the files store none."""
    advice = "Darknet files hold no thresholds: the program that runs them sets its own."
    if not are_given:
        return advice
    return (
        f"{advice} In Darknet, pass -thresh {thresholds.min_objectness:g}; its `detector test` "
        "has a fixed NMS IoU of 0.45. In OpenCV 4, call DetectionModel.detect(image, "
        f"confThreshold={thresholds.min_objectness:g}, nmsThreshold={thresholds.iou:g})."
    )


def _opencv4_caveats(read_back: Setup, copy: Network, expected: torch.Tensor) -> list[str]:
    """Describes how OpenCV 4 will differ from Darknet on these files. Modifies `copy`."""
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
                f"OpenCV 4 has a smaller batch-norm epsilon than Darknet. As a result, {found}. To "
                f"avoid that, fold the batch norms: add `{FOLD_KEY} true` to this command."
            )
    return lines
