"""Checks on config values that depend on each other."""

from yacs.config import CfgNode

from detection.config.merging import lookup
from detection.config.options import ANCHOR_LEVELS, OPTIONS, STAGE_TABLE_KEYS, VARYING_RESIZES
from detection.errors import InputError


def validate(config: CfgNode) -> None:
    model = config.model
    if model.input_channels == 2:
        raise InputError("model.input_channels must be 3 (RGB) or 1 (grey), not 2.")
    if model.class_names and len(model.class_names) != model.n_classes:
        raise InputError(
            f"{model.class_name_path or 'model.class_names'} has {len(model.class_names)} class "
            f"names, but the model has {model.n_classes} classes. Give one name for each class."
        )
    if model.darknet_cfg:
        _refuse_stage_table_keys(config)
    else:
        _validate_stage_table(model)
    validate_scenario(config)


def validate_scenario(config: CfgNode) -> None:
    if config.model.mode != "test_inference":
        return
    settings, batch_size = config.benchmark, config.model.micro_batch_size
    if settings.streams > 1 and settings.scenario not in ("offline", "server"):
        raise InputError("--streams needs --scenario offline or --scenario server.")
    if 0 < config.system.threads < settings.streams:
        raise InputError(
            "The threads are divided between the streams. Give at least one thread for each stream."
        )
    if settings.scenario == "single-stream" and batch_size > 1:
        raise InputError("single-stream sends one image at a time. Give --batch-size 1.")
    resize = config.inference.resize
    if settings.scenario != "none" and resize in VARYING_RESIZES and batch_size > 1:
        raise InputError(
            f"A scenario batches images as they arrive, and --resize {resize} gives them different "
            "shapes. Give --batch-size 1, or --resize letterbox."
        )


def _refuse_stage_table_keys(config: CfgNode) -> None:
    for key in STAGE_TABLE_KEYS:
        if lookup(config, key) != OPTIONS[key].default:
            raise InputError(
                f"{key} has no effect on a network that {config.model.darknet_cfg} describes. "
                "Change the cfg instead."
            )


def _validate_stage_table(model: CfgNode) -> None:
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
        widths, heights = model.anchors[f"{name}width"], model.anchors[f"{name}height"]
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
