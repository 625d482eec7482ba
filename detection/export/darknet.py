"""Exporting a model as Darknet's weights, cfg and names files."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detection.config.merging import ConfigValues
from detection.export import opencv4
from detection.export.darknet_files import DarknetFiles, name_lines, write_darknet_files
from detection.models.opening import open_model
from detection.models.yolov4.model import YoloV4Model, as_yolov4
from detection.models.yolov4.network import Network
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import sample_batch
from detection.processing.torch_decoding import decode
from detection.structures import Size
from detection.utils.errors import InputError, counted, listing, muted_notices, notify
from detection.utils.files import file_stamp, user_path

FOLD_KEY = "model.fuse_batch_norm"


class CandidateDifference(NamedTuple):
    """The largest differences between two sets of candidates."""

    boxes: float  # in input pixels
    probabilities: float
    is_tolerable: bool

    def __str__(self) -> str:
        return (
            f"boxes differ by up to {self.boxes:.3g} pixels, "
            f"and probabilities by {self.probabilities:.2g}"
        )


@torch.no_grad()
def sample_candidates(network: Network, size: Size) -> Tensor:
    """Decodes every box of one generated scene: (N, 5 + classes)."""
    maps = network(torch.from_numpy(sample_batch(1, size, network.input_channels)))
    return decode([raw[0] for raw in maps], network.heads, size)


def difference(actual: Tensor, expected: Tensor) -> CandidateDifference:
    """Compares candidates, within the tolerances that every export must meet."""
    if actual.shape != expected.shape:
        return CandidateDifference(torch.inf, torch.inf, False)
    errors = (actual - expected).abs()
    return CandidateDifference(
        errors[:, :4].max().item(),
        errors[:, 4:].max().item(),
        torch.allclose(actual[:, :4], expected[:, :4], rtol=1e-3, atol=0.05)
        and torch.allclose(actual[:, 4:], expected[:, 4:], rtol=5e-3, atol=1e-5),
    )


def batch_norms(network: Network) -> list[nn.BatchNorm2d]:
    return [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]


def export_darknet(model: YoloV4Model, files: DarknetFiles) -> list[str]:
    """Writes the three files, and checks them by loading them. Returns the lines to print."""
    settings = model.settings
    if not model.darknet_cfg and settings.model.normalization == "group":
        raise InputError(
            "Darknet has no group norm, and group norm cannot be folded into a convolution, since "
            "it depends on the image. Export to .onnx, which OpenCV 5 runs, or train a network "
            "with --normalization batch."
        )
    network = model.with_settings({FOLD_KEY: False}).network()
    resizer = model.preprocessor
    if resizer.mode == "rect":
        notify(
            "Darknet uses one input size for all images, so --resize rect is written as a "
            f"letterbox of {resizer.size}. Detections will be those of --resize letterbox."
        )
    names = name_lines(settings.model.class_names, network.classes)
    heads, expected = network.heads, sample_candidates(network, resizer.size)
    write_darknet_files(
        files, network, model.darknet_cfg, resizer, names, fold=settings.model.fuse_batch_norm
    )
    del network  # the copy is as large

    alone = {"model.weights": str(files.weights), "model.class_name_path": str(files.names)}
    with muted_notices():  # the source's cfg has given them already
        read_back = as_yolov4(open_model(files.cfg, alone | {FOLD_KEY: False}, "The export"))
        copy = read_back.network()
    found = difference(sample_candidates(copy, read_back.settings.model.input_size), expected)
    if not found.is_tolerable or (copy.heads, read_back.info.captions) != (heads, names):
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


def protect_sources(
    files: DarknetFiles, layers: Sequence[ConfigValues], model: YoloV4Model
) -> None:
    """Refuses to replace a file that the user named, even one that the checkpoint overrides."""
    keys = ("model.weights", "model.darknet_cfg", "model.class_name_path")
    named = [
        layer[key]
        for layer in (*layers, model.settings.as_dict())
        for key in keys
        if layer.get(key)
    ]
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


def _opencv4_caveats(read_back: YoloV4Model, copy: Network, expected: torch.Tensor) -> list[str]:
    """Describes how OpenCV 4 will differ from Darknet on these files. Modifies `copy`."""
    if features := opencv4.unsupported_features(read_back.darknet_sections):
        return [
            f"These files are for Darknet only: OpenCV 4 does not implement {listing(features)}. "
            "For OpenCV, export to .onnx."
        ]
    lines = []
    if read_back.settings.inference.resize == "letterbox":
        lines.append("OpenCV ignores letter_box=1: letterbox each image before you pass it.")
    if norms := batch_norms(copy):
        for norm in norms:
            norm.eps = opencv4.NORM_EPSILON
        found = difference(sample_candidates(copy, read_back.settings.model.input_size), expected)
        if not found.is_tolerable:
            lines.append(
                f"OpenCV 4 has a smaller batch-norm epsilon than Darknet. As a result, {found}. To "
                f"avoid that, fold the batch norms: add `{FOLD_KEY} true` to this command."
            )
    return lines
