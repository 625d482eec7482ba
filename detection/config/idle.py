"""Refusing a flag, key or keyword that the user typed, and that can have no effect.

A config file is not checked, since one file serves many commands.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detection.config.keys import OPTIONS
from detection.config.keywords import Typed
from detection.config.options import GENERATED
from detection.config.settings import Settings
from detection.structures import Postprocessing
from detection.utils.distributed import launched_ranks
from detection.utils.errors import InputError


@dataclass(frozen=True)
class Usage:
    """A command, what was typed for it, and the settings that they add up to."""

    command: str
    typed: Mapping[str, Typed]
    settings: Settings
    postprocessing: Postprocessing = field(default_factory=Postprocessing)  # the model's own

    def __getitem__(self, flag: str) -> Any:
        """Returns the value of a flag that stands for no config key."""
        return self.typed[flag].value if flag in self.typed else None

    @property
    def exported(self) -> str:
        return Path(self["output"] or "").suffix.lower()


@dataclass(frozen=True)
class _Rule:
    commands: tuple[str, ...]
    keys: tuple[str, ...]  # config keys or their starts, and the names of other flags
    has_effect: Callable[[Usage], object]
    reason: str  # it follows "--flag has no effect"


def _never(_: Usage) -> bool:
    return False


# `load`, `evaluate` and `measure_latency` are Python's. `reopen` is --resume on a finished run.
_CALLS = ("evaluate", "measure_latency")
_RUNS = ("measure", "sweep", *_CALLS)
_DETECTORS = ("measure", "sweep", "detect", "align", "load")
_GATES = ("min_ap", "max_ap_drop", "max_p90_ms", "max_slowdown", "baseline")
_EXTRAS = ("wandb", "tensorboard", "profile_dir")
_PLOTS = ("inference.plot_output", "inference.plot_step", "inference.plot_dir")
_OBJECTNESS, _IOU = "inference.obj_threshold", "inference.iou_threshold"
_CONFIDENCE, _TOP_K = "inference.class_conf_threshold", "inference.pre_nms_topk_k"
_THRESHOLDS = (_OBJECTNESS, _CONFIDENCE, _IOU, _TOP_K, "inference.nms_max_detections")
_RUNTIME = ("system.provider", "system.hint", "system.instruction_set")
_OF_A_RUN = ("benchmark.", "report.", "training.", "model.mode", "system.num_workers", *_PLOTS)
_OUTCOMES = (*_GATES, *_EXTRAS, "output", "force", "benchmark.", "eval.", "report.", *_PLOTS)
_CONDITIONS = ("dataset.reference", "dataset.corruption", "dataset.slices")
_DATA = (
    "dataset.path",
    "dataset.split",
    "dataset.limit",
    "dataset.scenes",
    "dataset.frames",
    *_CONDITIONS,
)
_OF_FILES = (
    "dataset.split", "dataset.pixel_range", "dataset.voc_origin", "dataset.long_labels",
    "dataset.box_format", "dataset.ignore_field",
)  # fmt: skip

# fmt: off
_RULES = (
    # What a command never reads.
    _Rule(("detect",), (*_OF_A_RUN, "eval.", *_DATA, "model.recomputation_ckpts"), _never,
        "on detect. Leave it out."),
    _Rule(("align", "train"), ("tiles.", *_CONDITIONS), _never, "here. Leave it out."),
    _Rule(("detect", "align"), ("model.micro_batch_size",), lambda x: x.settings.tiling,
        "here: images are run one at a time. Leave it out."),
    _Rule(("export",), (*_OF_A_RUN, "eval.", *_DATA, *_RUNTIME, "system.runtime",
        "inference.plot_", "model.recomputation_ckpts"), _never, "on export. Leave it out."),
    _Rule(("align",), ("benchmark.", "report.", "eval.m", "eval.backend", "inference.plot_"),
        _never, "on align. Leave it out."),
    _Rule(("train",), ("benchmark.", "int8.", *_RUNTIME), _never, "on train. Leave it out."),
    _Rule(("train",), ("inference.classes",), _never,
        "on train. To train on some classes, give --class-map person=person,*=."),
    _Rule((*_RUNS, "load"), ("training.",), _never, "unless you train. Leave it out."),
    _Rule(("report",), ("under_ms", "min_ap", "keep_ap"), _never,
        "on one run: it chooses between runs. Leave it out, or give a sweep or several runs."),
    _Rule(("reopen",), ("profile_dir", "compile_only", "force"), _never,
        "on a run that has finished. Repeat the run with --config RUN/config.yaml."),

    # Flags that stop a command before it has a result.
    _Rule(("measure", "train"), (*_GATES, *_EXTRAS, "compile_only"),
        lambda x: not x["show_config"], "with --show-config, which runs nothing."),
    _Rule(("measure", "train"), (*_OUTCOMES, "compile_only"),
        lambda x: not x["print_summary"], "with --print-summary, which runs nothing."),
    _Rule(("measure",), _OUTCOMES,
        lambda x: not x["compile_only"], "with --compile-only, which measures nothing."),

    # The output.
    _Rule(("measure", "train"), ("force",), lambda x: not x["resume"],
        "with --resume, which keeps the earlier work. Leave out one of them."),
    _Rule(("measure", "train", "score"), ("force",), lambda x: x["output"],
        "without --output: each run gets a new folder."),
    _Rule(("sweep",), ("retry",), lambda x: x["output"],
        "without --output. Give the folder of the earlier sweep."),
    _Rule((*_RUNS, "train"), _PLOTS[1:], lambda x: x.settings.inference.plot_output,
        "unless images are drawn. Add --plot-output."),
    _Rule(_RUNS, ("inference.plot_threshold",),
        lambda x: x.settings.inference.plot_output or x.settings.asks_for_ap,
        "unless images are drawn. Add --plot-output."),
    _Rule(("detect",), ("inference.plot_threshold",), lambda x: _CONFIDENCE not in x.typed,
        "beside --conf. Give one of them."),

    # Timing and scoring.
    _Rule(("evaluate",), ("benchmark.",), _never, "on evaluate. Call measure_latency."),
    _Rule(_RUNS, ("benchmark.",), lambda x: x.settings.is_benchmark,
        "outside a benchmark: add --benchmark."),
    _Rule(_RUNS, ("benchmark.seconds",), lambda x: not x.settings.benchmark.iterations,
        "beside a number of iterations. Leave out --iterations, or set it to 0."),
    _Rule(_RUNS, ("benchmark.rate", "benchmark.latency_bound_ms"),
        lambda x: x.settings.benchmark.scenario == "server", "without --scenario server."),
    _Rule((*_RUNS, "train"), ("eval.", "benchmark.accuracy", "keep_ap"),
        lambda x: x.settings.eval.metrics, "with --no-eval, which computes no AP."),
    _Rule(("sweep",), ("min_ap",), lambda x: x.settings.eval.metrics,
        "with --no-eval, which computes no AP."),
    _Rule(_RUNS, ("dataset.reference", "dataset.slices"), lambda x: x.settings.asks_for_ap,
        "where no AP is computed. Leave out --no-eval, or add --with-accuracy to --benchmark."),
    _Rule(_RUNS, ("eval.",), lambda x: x.settings.asks_for_ap,
        "on a benchmark, which computes no AP: add --with-accuracy."),
    _Rule(_RUNS, ("benchmark.at_threshold",), lambda x: x.settings.asks_for_ap,
        "where no threshold is chosen. Add --with-accuracy, or give --conf."),
    _Rule(_RUNS, ("dataset.class_map",),
        lambda x: x.settings.asks_for_ap or x.settings.int8.max_loss,
        "where no AP is computed. Leave it out."),
    _Rule((*_RUNS, "align"), _OF_FILES,
        lambda x: x.settings.dataset.path != GENERATED or x.settings.int8.calibration,
        "on generated scenes. Give a dataset with --data."),

    # The model and its runtime.
    _Rule((*_DETECTORS, *_CALLS, "export"), ("tiles.overlap", "tiles.levels", "tiles.merge_iou"),
        lambda x: x.settings.tiling, "without tiles. Add --tile 640 (tile=640)."),
    _Rule((*_DETECTORS, "export"), ("int8.",), lambda x: x.settings.model.precision == "int8",
        "unless the model is quantised. Add --precision int8, or leave it out."),
    _Rule((*_DETECTORS, "export"), (_OBJECTNESS,),
        lambda x: x.postprocessing.has_objectness,
        "on a model without objectness. Use --conf."),
    _Rule((*_DETECTORS, "export"), (_IOU,), lambda x: x.postprocessing.nms == "yolometer"
        or x.postprocessing.iou == x.settings.inference.iou_threshold,
        "on a model that does its own NMS, or needs none. Leave it out."),
    _Rule(_DETECTORS, (_TOP_K,),
        lambda x: x.postprocessing.nms == "yolometer",
        "on a model that does its own NMS, or needs none. Leave it out."),
    _Rule(_DETECTORS, ("preprocess.padding", "preprocess.alignment", "preprocess.rounding"),
        lambda x: x.settings.inference.resize in ("letterbox", "rect"),
        "unless images are padded, as with --resize letterbox."),
    _Rule(_DETECTORS, ("preprocess.long_side",),
        lambda x: x.settings.inference.resize == "short-side",
        "without --resize short-side."),
    _Rule(_DETECTORS, ("preprocess.filter",), lambda x: x.settings.inference.resize != "none",
        "where images are not resized. Leave it out."),
    _Rule(_DETECTORS, ("model.input_channels",),
        lambda x: str(x.typed["model.input_channels"].value)
        == str(x.settings.model.input_channels),
        "on a file with another number of channels. Leave it out."),
    _Rule((*_DETECTORS, "train", "export"), ("model.pipeline_splits", "system.timeout_seconds"),
        lambda _: launched_ranks() > 1, "in one process. Start with torchrun."),

    # Exporting, aligning and training.
    _Rule(("export",), ("outputs", "input", "dynamic_batch", "dynamic_size",
        "model.micro_batch_size", "inference.classes", "tiles."), lambda x: x.exported == ".onnx",
        "on this format: it only applies to .onnx."),
    _Rule(("export",), _THRESHOLDS, lambda x: x["outputs"] == "nms" or x.exported == ".weights",
        "on this file: only ONNX with --outputs nms holds thresholds."),
    _Rule(("align",), ("steps", "training."), lambda x: x["backward"], "without --backward."),
    _Rule(("align",), _THRESHOLDS, lambda x: not x["backward"],
        "with --backward, which compares gradients."),
    _Rule(("train",), _THRESHOLDS,
        lambda x: x.settings.eval.metrics or x.settings.inference.plot_output,
        "with --no-eval, which validates nothing."),
    _Rule(("train",), ("training.warmup_bias_lr",),
        lambda x: x.settings.training.optimizer == "sgd",
        "on AdamW. Leave it out."),
)
# fmt: on


def refuse_idle(*usages: Usage) -> None:
    """Raises InputError if something that was typed has no effect in any of the usages."""
    for key, (name, _) in usages[0].typed.items():
        if all(reasons := [_why_idle(key, usage) for usage in usages]):
            raise InputError(f"{name} has no effect {reasons[0]}")


def _why_idle(key: str, usage: Usage) -> str | None:
    values = usage.settings.as_dict()
    if key in values and (usage["show_config"] or _asks_for_nothing(key, values[key])):
        return None
    rules = (x for x in _RULES if usage.command in x.commands and _covers(x.keys, key))
    return next((rule.reason for rule in rules if not rule.has_effect(usage)), None)


def _covers(keys: tuple[str, ...], key: str) -> bool:
    return key.startswith(keys) if key in OPTIONS else key in keys


def _asks_for_nothing(key: str, value: Any) -> bool:
    """Switching off what is not done anyway, as with `--scenario none`, misleads nobody."""
    is_neutral = value in ("auto", "none", "", [], 0, 1) and value == OPTIONS[key].default
    return is_neutral or value is False or (key, value) == ("system.num_workers", 0)
