"""The export job: checks the request, and calls the exporter for the format."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detection import manifest
from detection.builder.idle import refuse_idle
from detection.builder.memory import require_memory
from detection.builder.parts import model_info
from detection.builder.setup import Setup, input_size, require_weights, resolve_setup
from detection.config.keywords import Typed
from detection.config.merging import checked
from detection.config.options import precision_name
from detection.config.reading import find_config, read_config
from detection.errors import InputError, listing, notify
from detection.export.darknet_files import DarknetFiles
from detection.export.file_set import atomic_paths
from detection.files import atomic_path
from detection.postprocess.nms import Thresholds
from detection.runner.exporting_darknet import (
    FOLD_KEY,
    export_darknet,
    protect_sources,
    threshold_advice,
)
from detection.runner.exporting_onnx import OnnxOptions, export_onnx
from detection.runner.exporting_safetensors import export_safetensors
from detection.runs.deployment import require_measured_weights
from detection.runs.folder import kind_of
from detection.signatures import DEPLOYED

__all__ = ["OnnxOptions", "export_model", "run_export"]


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
        config, overrides, origin, download: As for `resolve_setup`.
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
    setup = resolve_setup(config, overrides, origin, download=download)
    refuse_idle("export", typed, setup)
    require_weights(setup, given)
    require_measured_weights(config, given, model_info(setup))
    precision = setup.settings["model.precision"]
    is_storable = precision in ("auto", "single") or (precision, suffix) == ("int8", ".onnx")
    if not is_storable and "model.precision" not in given:
        notify(f"This format cannot hold the config's {precision_name(precision)}, so it is FP32.")
        setup = setup.with_settings({"model.precision": "single"})
    is_pt = setup.checkpoint and setup.checkpoint.format == "scaled-yolov4"
    if is_pt and not config and "model.image_size" not in given:
        notify(
            f"The checkpoint does not store its input size, so {input_size(setup.config)} is used. "
            "Set --image-size to the size that it was trained at."
        )
    has_thresholds = not given.keys().isdisjoint(Thresholds().as_settings())
    if is_darknet:
        files = DarknetFiles.beside(target)
        protect_sources(files, [read_config(find_config(config)) if config else {}, given], setup)
        _require_free(files, force)
        # Unless asked, batch norms are kept so that the weights still fit the user's or the
        # published cfg. No such cfg has a second batch norm at the joins, and folding suits OpenCV.
        has_own_layers = not setup.darknet_cfg and setup.settings["model.join_norm"]
        setup = setup.with_settings({FOLD_KEY: given.get(FOLD_KEY, has_own_layers)})
    lines = export_model(setup, target, onnx)
    if target.name == DEPLOYED and kind_of(target.parent):  # it goes when that run is replaced
        manifest.record(target.parent, [DEPLOYED])
    written = f"Wrote {target} ({target.stat().st_size / 1e6:,.1f} MB)"
    if not is_darknet:
        return [written, *lines]
    advice = threshold_advice(Thresholds.from_settings(setup.settings), has_thresholds)
    return [f"{written}, {files.cfg} and {files.names}", *lines, advice]


def export_model(setup: Setup, target: Path, onnx: OnnxOptions) -> list[str]:
    """Exports in the format given by the extension of `target`. Returns the lines to print."""
    suffix = target.suffix.lower()
    is_onnx = suffix == ".onnx"
    precision = setup.settings["model.precision"]
    if precision not in ("auto", "single") and suffix == ".weights":
        raise InputError("Darknet's weights files hold only FP32. Leave out --precision.")
    if precision not in ("auto", "single") and not (is_onnx and precision == "int8"):
        raise InputError(
            "Exports support only FP32, or int8 for ONNX. Change or leave out --precision."
        )
    checking = {"system.runtime": "onnxruntime" if is_onnx else "eager", "system.device": "cpu"}
    batch_size = setup.settings["model.micro_batch_size"] if is_onnx else 1
    require_memory(model_info(setup.with_settings(checking)), batch_size)
    if suffix == ".weights":
        with atomic_paths(DarknetFiles.beside(target)) as partials:
            lines = export_darknet(setup, DarknetFiles(*partials))
    else:
        with atomic_path(target) as path:
            lines = export_onnx(setup, path, onnx) if is_onnx else export_safetensors(setup, path)
    return (
        lines
        if setup.checkpoint
        else [*lines, "The weights are random, so the model detects NOTHING."]
    )


def _require_free(paths: Sequence[Path], force: bool) -> None:
    for path in paths:
        if os.path.isdir(path):  # noqa: PTH112, as Path raises an error for a name that is too long
            raise InputError(f"{path} is a folder. Choose another --output.")
    if not force and (taken := [path for path in paths if os.path.lexists(path)]):
        verb = "exists" if len(taken) == 1 else "exist"
        raise InputError(f"{listing(taken)} {verb}. Choose another --output, or add --force.")
