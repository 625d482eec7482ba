"""The export job: checks the request, and calls the exporter for the format."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from detection.config.idle import refuse_idle
from detection.config.keywords import Typed
from detection.config.merging import checked
from detection.config.options import precision_name
from detection.config.reading import find_config, read_config
from detection.export.darknet import FOLD_KEY, export_darknet, protect_sources, threshold_advice
from detection.export.darknet_files import DarknetFiles, atomic_paths
from detection.export.onnx_file import OnnxOptions, export_onnx
from detection.models.opening import open_model, require_weights
from detection.models.yolov4.checkpoints.safetensors_file import write_tensors
from detection.models.yolov4.model import YoloV4Model, as_yolov4
from detection.models.yolov4.network import Network
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import sample_batch
from detection.results.deployment import require_measured_weights
from detection.results.folder import kind_of
from detection.runtimes.memory import require_memory
from detection.runtimes.protocol import RuntimeOptions
from detection.utils import manifest
from detection.utils.errors import InputError, listing, notify
from detection.utils.files import atomic_path
from detection.utils.signatures import DEPLOYED
from detection.utils.threads import using_threads


def run_export(
    config: str | Path | None,
    overrides: Mapping[str, Any],
    origin: str,
    target: Path,
    *,
    typed: Mapping[str, Typed],
    onnx: OnnxOptions,
    force: bool = False,
    download: bool = False,
) -> list[str]:
    """Loads a model, and exports it in the format given by the extension of `target`.

    Args:
        config, overrides, origin, download: As for `open_model`.
        typed: The flags and keys as the user wrote them.
        force: Replaces existing files, other than the sources of a Darknet export.

    Returns:
        The lines to print: what was written, and the result of checking it.
    """
    suffix = target.suffix.lower()
    if suffix not in (".onnx", ".safetensors", ".weights"):
        raise InputError(
            "Give --output a file name that ends in .onnx or .safetensors, or in .weights for "
            "Darknet and OpenCV 4."
        )
    is_darknet, given = suffix == ".weights", checked(overrides, origin)
    if not is_darknet:
        _require_free([target], force)
    opened = open_model(config, overrides, origin, download=download)
    refuse_idle(opened.usage("export", typed))
    require_weights(opened, given)
    model = as_yolov4(opened)
    require_measured_weights(config, given, model.info)
    precision = model.settings.model.precision
    is_storable = precision in ("auto", "single") or (precision, suffix) == ("int8", ".onnx")
    if not is_storable and "model.precision" not in given:
        notify(f"This format cannot hold the config's {precision_name(precision)}, so it is FP32.")
        model = model.with_settings({"model.precision": "single"})
    is_pt = model.checkpoint and model.checkpoint.format == "scaled-yolov4"
    if is_pt and not config and "model.image_size" not in given:
        notify(
            f"The checkpoint does not store its input size, so {model.preprocessor.size} is "
            "used. Set --image-size to the size that it was trained at."
        )
    has_thresholds = not given.keys().isdisjoint(Thresholds().as_settings())
    if is_darknet:
        files = DarknetFiles.beside(target)
        protect_sources(files, [read_config(find_config(config)) if config else {}, given], model)
        _require_free(files, force)
        # Unless asked, batch norms are kept so that the weights still fit the user's or the
        # published cfg. No such cfg has a second batch norm at the joins, and folding suits OpenCV.
        has_own_layers = not model.darknet_cfg and model.settings.model.join_norm
        model = model.with_settings({FOLD_KEY: given.get(FOLD_KEY, has_own_layers)})
    with using_threads(model.settings.thread_count()):
        lines = export_model(model, target, onnx)
    if target.name == DEPLOYED and kind_of(target.parent):  # it goes when that run is replaced
        manifest.record(target.parent, [DEPLOYED])
    written = f"Wrote {target} ({target.stat().st_size / 1e6:,.1f} MB)"
    if not is_darknet:
        return [written, *lines]
    advice = threshold_advice(Thresholds.of(model.settings), has_thresholds)
    return [f"{written}, {files.cfg} and {files.names}", *lines, advice]


def export_model(model: YoloV4Model, target: Path, onnx: OnnxOptions) -> list[str]:
    """Exports in the format given by the extension of `target`. Returns the lines to print."""
    suffix = target.suffix.lower()
    is_onnx = suffix == ".onnx"
    precision = model.settings.model.precision
    if precision not in ("auto", "single") and suffix == ".weights":
        raise InputError("Darknet's weights files hold only FP32. Leave out --precision.")
    if precision not in ("auto", "single") and not (is_onnx and precision == "int8"):
        raise InputError(
            "Exports support only FP32, or int8 for ONNX. Change or leave out --precision."
        )
    checking = RuntimeOptions("onnxruntime" if is_onnx else "eager", device="cpu")
    batch_size = model.settings.model.micro_batch_size if is_onnx else 1
    require_memory(model.info, model.settings, checking, batch_size)
    if suffix == ".weights":
        with atomic_paths(DarknetFiles.beside(target)) as partials:
            lines = export_darknet(model, DarknetFiles(*partials))
    else:
        with atomic_path(target) as path:
            lines = export_onnx(model, path, onnx) if is_onnx else export_safetensors(model, path)
    return (
        lines
        if model.checkpoint
        else [*lines, "The weights are random, so the model detects NOTHING."]
    )


def _require_free(paths: Sequence[Path], force: bool) -> None:
    for path in paths:
        if os.path.isdir(path):  # noqa: PTH112, as Path raises an error for a name that is too long
            raise InputError(f"{path} is a folder. Choose another --output.")
    if not force and (taken := [path for path in paths if os.path.lexists(path)]):
        verb = "exists" if len(taken) == 1 else "exist"
        raise InputError(f"{listing(taken)} {verb}. Choose another --output, or add --force.")


def export_safetensors(model: YoloV4Model, path: Path) -> list[str]:
    """Writes the file, and checks it by loading it. Returns the lines to print."""
    is_fused, network = model.settings.model.fuse_batch_norm, model.network()
    description = model.description(fused=is_fused)
    write_tensors(path, network.state_dict(), description)
    alone = {"model.weights": str(path), "model.fuse_batch_norm": is_fused}
    if not _are_identical(open_model(None, alone, "The export").network(), network, model):
        raise InputError("The exported file does not match the original model, so it was not kept.")
    state = "folded" if is_fused else "not folded"
    return [
        f"Batch norms are {state}. The file loads with --weights alone, without a config.",
        "Checked by loading the file again: its tensors, anchors and outputs match the original "
        "model exactly.",
    ]


@torch.no_grad()
def _are_identical(copy: Network, source: Network, model: YoloV4Model) -> bool:
    images = torch.from_numpy(sample_batch(1, model.preprocessor.size, source.input_channels))
    copy_tensors, source_tensors = (
        [*network.state_dict().values(), *network(images)] for network in (copy, source)
    )
    return (
        copy.heads == source.heads
        and len(copy_tensors) == len(source_tensors)
        and all(map(torch.equal, copy_tensors, source_tensors))
    )
