"""The export job: checks the request, and calls the exporter for the format."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from detection.config.idle import refuse_idle
from detection.config.keywords import Typed
from detection.config.merging import ConfigValues, checked
from detection.config.options import precision_name
from detection.config.reading import find_config, read_config
from detection.export.onnx_file import Exported, OnnxOptions, export_onnx
from detection.models.model import Form, Model
from detection.models.opening import open_model, require_weights
from detection.processing.nms import Thresholds
from detection.results.deployment import require_measured_weights
from detection.results.folder import kind_of
from detection.results.run import Run
from detection.runtimes.memory import require_memory
from detection.runtimes.protocol import RuntimeOptions
from detection.structures import Tuned
from detection.utils import manifest
from detection.utils.errors import InputError, listing, notify
from detection.utils.files import atomic_path
from detection.utils.signatures import DEPLOYED
from detection.utils.threads import using_threads

_CONFIDENCE = "inference.class_conf_threshold"
_OF_DETECTIONS = ("model.", "preprocess.", "decode.", "inference.", "tiles.", "int8.")
_HARMLESS = (_CONFIDENCE, "model.micro_batch_size", "model.fuse_batch_norm")


def run_export(
    config: str | Path | None,
    overrides: Mapping[str, Any],
    origin: str,
    target: Path,
    *,
    typed: Mapping[str, Typed],
    onnx: OnnxOptions,
    run: Run | None = None,
    force: bool = False,
    download: bool = False,
) -> Exported:
    """Loads a model, and exports it in the format given by the extension of `target`.

    Args:
        config, overrides, origin, download: As for `open_model`.
        typed: The flags and keys as the user wrote them.
        run: The run that `config` is from. An ONNX file gets its threshold, runtime and precision.
        force: Replaces existing files, other than the sources of a Darknet export.
    """
    suffix = target.suffix.lower()
    if suffix not in (".onnx", ".safetensors", ".weights"):
        raise InputError(
            "Give --output a file name that ends in .onnx. For a YOLOv4 network, it may also end "
            "in .safetensors, or in .weights for Darknet and OpenCV 4."
        )
    given = checked(overrides, origin)
    if suffix != ".weights":
        _require_free([target], force)
    model = open_model(config, overrides, origin, download=download)
    model.require_reading()
    refuse_idle(model.usage("export", typed))
    require_weights(model, given)
    if not model.forms & (Form.GRAPH | Form.MODULE):
        raise InputError(
            f"{model.info.name} is already converted for its runtime, and cannot become ONNX. "
            "Export the checkpoint that it was made from, or deploy it with a run's config.yaml."
        )
    if suffix != ".onnx" and Form.NETWORK not in model.forms:
        raise InputError(
            f"A {suffix} file holds only a YOLOv4 network. Export {model.info.name} as .onnx."
        )
    if suffix != ".onnx" and model.settings.inference.classes:
        notify(f"A {suffix} file keeps all the classes, so inference.classes is not applied.")
    if suffix != ".onnx" and (tiling := model.settings.tiling):
        notify(f"A {suffix} file does not hold the {tiling}. Give --tile when you run it.")
    require_measured_weights(config, given, model.info)
    tuned = model.tuned if "model.precision" not in given else None
    if suffix == ".onnx" and model.settings.model.precision == "int16":
        tuned = Tuned("native", "int16")
    if run and suffix == ".onnx":
        model, run, tuned = _as_in_run(model, run, given, onnx, tuned)
    if tuned and tuned.precision in ("int16", "bfloat16"):  # it is computed from FP32 weights
        model = model.with_settings({"model.precision": "single"})
    model = _in_storable_precision(model, suffix, is_given="model.precision" in given)
    is_pt = model.info.weights_format == "scaled-yolov4"
    if is_pt and not config and "model.image_size" not in given:
        notify(
            f"The checkpoint does not store its input size, so {model.preprocessor.size} is "
            "used. Set --image-size to the size that it was trained at."
        )
    checking = RuntimeOptions("onnxruntime" if suffix == ".onnx" else "eager", device="cpu")
    batch_size = model.settings.model.micro_batch_size if suffix == ".onnx" else 1
    require_memory(model.info, model.settings, checking, batch_size)

    with using_threads(model.settings.thread_count()):
        beside = ""
        if suffix == ".weights":
            from_file = read_config(find_config(config)) if config else {}
            beside, lines = _as_darknet(model, target, from_file, given, force)
            exported = Exported(lines)
        elif suffix == ".onnx":
            exported = export_onnx(model, target, onnx, tuned, run)
        else:
            with atomic_path(target) as path:
                exported = Exported(_as_safetensors(model, path))
    if target.name == DEPLOYED and kind_of(target.parent):  # it goes when that run is replaced
        manifest.record(target.parent, [DEPLOYED])
    lines = [f"Wrote {target} ({target.stat().st_size / 1e6:,.1f} MB){beside}", *exported.lines]
    if not model.info.is_trained:
        lines.append("The weights are random, so the model detects NOTHING.")
    return replace(exported, lines=lines)


def _as_in_run(
    model: Model, run: Run, given: ConfigValues, onnx: OnnxOptions, tuned: Tuned | None
) -> tuple[Model, Run | None, Tuned | None]:
    """Gives a model its run's threshold. The run is returned only if its detections still apply."""
    accuracy, runtime = run.record.scores, run.record.runtime
    if runtime and runtime.device.lower() == "cpu" and "model.precision" not in given:
        is_portable = runtime.name in ("native", "onnxruntime", "openvino")
        tuned = Tuned(runtime.name, runtime.precision) if is_portable else tuned
    if accuracy is None or onnx.outputs != "nms":
        return model, None, tuned
    changed = [
        key
        for key, value in given.items()
        if key.startswith(_OF_DETECTIONS) and key not in _HARMLESS and value != run.settings[key]
    ]
    if (score := given.get(_CONFIDENCE)) is not None:
        return model, None if changed or score < run.settings[_CONFIDENCE] else run, tuned
    if changed:
        raise InputError(
            f"The threshold of the run in {run.folder} does not hold for another {changed[0]}. "
            "Measure the model with that setting and export the new run, or give --conf."
        )
    if accuracy.operating_point is None:
        why = accuracy.operating_point_note or "It is from a release that chose none."
        raise InputError(f"The run in {run.folder} has no threshold. {why} Or give --conf.")
    if corruption := run.record.data.corruption:
        notify(f"The run chose its threshold under {corruption}. For another, give --conf.")
    return model.with_settings({_CONFIDENCE: accuracy.operating_point.threshold}), run, tuned


def _in_storable_precision(model: Model, suffix: str, *, is_given: bool) -> Model:
    precision = model.settings.model.precision
    if precision in ("auto", "single") or (precision, suffix) == ("int8", ".onnx"):
        return model
    if not is_given:
        notify(f"This format cannot hold the config's {precision_name(precision)}, so it is FP32.")
        return model.with_settings({"model.precision": "single"})
    if suffix == ".weights":
        raise InputError("Darknet's weights files hold only FP32. Leave out --precision.")
    raise InputError(
        "Exports support only FP32, or int16 and int8 for ONNX. Change or leave out --precision."
    )


# These two formats need torch, which ONNX from an Ultralytics checkpoint does not.


def _as_safetensors(model: Model, path: Path) -> list[str]:
    from detection.export.safetensors import export_safetensors
    from detection.models.yolov4.model import as_yolov4

    return export_safetensors(as_yolov4(model), path)


def _as_darknet(
    opened: Model, target: Path, from_file: ConfigValues, given: ConfigValues, force: bool
) -> tuple[str, list[str]]:
    """Returns the words for the files beside the weights, and the other lines to print."""
    from detection.export.darknet import FOLD_KEY, export_darknet, protect_sources, threshold_advice
    from detection.export.darknet_files import DarknetFiles, atomic_paths
    from detection.models.yolov4.model import as_yolov4

    model, files = as_yolov4(opened), DarknetFiles.beside(target)
    protect_sources(files, [from_file, given], model)
    _require_free(files, force)
    # Unless asked, batch norms are kept so that the weights still fit the user's or the
    # published cfg. No such cfg has a second batch norm at the joins, and folding suits OpenCV.
    has_own_layers = not model.darknet_cfg and model.settings.model.join_norm
    model = model.with_settings({FOLD_KEY: given.get(FOLD_KEY, has_own_layers)})
    with atomic_paths(files) as partials:
        lines = export_darknet(model, DarknetFiles(*partials))
    has_thresholds = not given.keys().isdisjoint(Thresholds().as_settings())
    advice = threshold_advice(Thresholds.of(model.settings), has_thresholds)
    return f", {files.cfg} and {files.names}", [*lines, advice]


def _require_free(paths: Sequence[Path], force: bool) -> None:
    for path in paths:
        if os.path.isdir(path):  # noqa: PTH112, as Path raises an error for a name that is too long
            raise InputError(f"{path} is a folder. Choose another --output.")
    if not force and (taken := [path for path in paths if os.path.lexists(path)]):
        verb = "exists" if len(taken) == 1 else "exist"
        raise InputError(f"{listing(taken)} {verb}. Choose another --output, or add --force.")
