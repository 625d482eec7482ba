"""Checks on config values that depend on each other."""

from detection.config.keys import STAGE_TABLE_KEYS
from detection.config.merging import changed_keys
from detection.config.options import ANCHOR_LEVELS, VARYING_RESIZES, ModelSettings
from detection.config.settings import Settings
from detection.utils.errors import InputError


def validate_network(settings: Settings) -> None:
    """Refuses settings that describe no YOLOv4 network."""
    model = settings.model
    if (resize := settings.inference.resize) in ("short-side", "none"):
        raise InputError(
            f"--resize {resize} only applies to an ONNX file or a --model. Leave that out, or "
            "export this network as ONNX."
        )
    if model.input_channels == 2:
        raise InputError("model.input_channels must be 3 (RGB) or 1 (grey), not 2.")
    if model.class_names and len(model.class_names) != model.n_classes:
        raise InputError(
            f"{model.class_name_path or 'model.class_names'} has {len(model.class_names)} class "
            f"names, but the model has {model.n_classes} classes. Give one name for each class."
        )
    if model.darknet_cfg:
        _refuse_stage_table_keys(settings)
    else:
        _validate_stage_table(model)


def validate_scenario(settings: Settings) -> None:
    """Refuses streams and batches that the benchmark's scenario cannot use."""
    if not settings.is_benchmark:
        return
    benchmark, batch_size = settings.benchmark, settings.images_per_batch
    if benchmark.streams > 1 and benchmark.scenario not in ("offline", "server"):
        raise InputError("--streams needs --scenario offline or --scenario server.")
    if 0 < settings.system.threads < benchmark.streams:
        raise InputError(
            "The threads are divided between the streams. Give at least one thread for each stream."
        )
    if benchmark.scenario == "single-stream" and batch_size > 1:
        raise InputError("single-stream sends one image at a time. Give --batch-size 1.")
    resize = settings.inference.resize
    if benchmark.scenario != "none" and resize in VARYING_RESIZES and batch_size > 1:
        raise InputError(
            f"A scenario batches images as they arrive, and --resize {resize} gives them different "
            "shapes. Give --batch-size 1, or --resize letterbox."
        )


def _refuse_stage_table_keys(settings: Settings) -> None:
    if changed := changed_keys(settings.as_dict(), STAGE_TABLE_KEYS):
        raise InputError(
            f"{changed[0]} has no effect on a network that {settings.model.darknet_cfg} describes. "
            "Change the cfg instead."
        )


def _validate_stage_table(model: ModelSettings) -> None:
    stages, levels = len(model.stage_widths), len(model.neck_widths)
    if len(model.stage_repeats) != stages:
        raise InputError(f"model.stage_repeats needs {stages} entries, as model.stage_widths has.")
    if model.head_widths and len(model.head_widths) != levels:
        raise InputError(f"model.head_widths needs {levels} entries, as model.neck_widths has.")
    names = [f"p{stage}" for stage in range(stages - levels + 1, stages + 1)]
    if not names or not set(names) <= set(ANCHOR_LEVELS):
        raise InputError(
            f"{stages} model.stage_widths and {levels} model.neck_widths do not fit: the levels "
            "are the last stages, and must lie between stage 3 and stage 7."
        )
    strides = [2 ** int(name[1:]) for name in names]
    if model.strides and model.strides != strides:
        raise InputError(f"model.strides is {model.strides}, but the stage table gives {strides}.")
    for name in names:
        widths, heights = model.anchors.of_level(name)
        if not widths or len(widths) != len(heights):
            raise InputError(
                f"model.anchors.{name}width and {name}height have {len(widths)} and {len(heights)} "
                "entries. Give both the same number, at least one."
            )
    if model.normalization == "group" and model.width_multiple == 1:
        widths = [model.stem_width, *model.neck_widths, *model.head_widths]
        if any(width % 2 for width in widths) or any(width % 4 for width in model.stage_widths):
            raise InputError(
                "Group normalisation needs model.stage_widths that are multiples of 4, "
                "and other widths that are even."
            )
