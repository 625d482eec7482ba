"""Choosing the runtime, the precision and the device for a model, and starting that runtime."""

from dataclasses import replace
from importlib import import_module
from typing import NamedTuple, TypeVar

from detection.config.options import VARYING_RESIZES, precision_name
from detection.config.settings import Settings
from detection.engine.extension import EngineUnavailableError, choose_instruction_set, load_engine
from detection.models.model import CALLABLE, Form, Model
from detection.runtimes.protocol import (
    Runtime,
    RuntimeOptions,
    describe_precision,
    precision_choices,
)
from detection.structures import Tuned
from detection.utils.distributed import world
from detection.utils.errors import InputError, notify
from detection.utils.extras import is_installed, optional, require
from detection.utils.machine import cuda_is_available, has_bfloat16
from detection.utils.threads import using_threads


class _Kind(NamedTuple):
    module: str
    forms: Form  # that it can run
    precisions: tuple[str, ...]
    packages: tuple[str, ...] = ()


_Model = TypeVar("_Model", bound=Model)
_FLOATS = ("single", "half", "mixed", "bfloat16")
_RUNTIMES = {
    "native": _Kind("native", Form.NETWORK | Form.GRAPH, ("single", "int16")),
    "eager": _Kind("eager", Form.NETWORK | Form.MODULE, _FLOATS),
    "compile": _Kind("inductor", Form.NETWORK, _FLOATS),
    "onnxruntime": _Kind("onnx_runtime", Form.GRAPH, (*_FLOATS, "int8")),
    "openvino": _Kind("open_vino", Form.GRAPH | Form.IR, (*_FLOATS, "int8"), ("openvino",)),
    "litert": _Kind("litert", Form.TFLITE, ("single", "half", "int8"), ("ai_edge_litert",)),
    CALLABLE: _Kind("callable", Form.FUNCTION, ()),
}
_OWNERS = {"provider": "onnxruntime", "hint": "openvino", "instruction_set": "native"}
_FASTER_WITH = ("avx512", "avx2")  # those on which the engine has been timed against ONNX Runtime
_ANY_SIZE = ("short-side", "none")  # nearly every image would need a plan of its own
_MIN_CONV_FRACTION = 0.4
_EXPORT = "convert it with `yolometer export`, and give that ONNX file as the model"


def choose_runtime(model: Model) -> RuntimeOptions:
    """Resolves what the settings leave to `auto`, and refuses what cannot run this model."""
    options = _with_name(model)
    if options.name in ("eager", "compile"):
        from detection.runtimes.torch_network import torch_device

        options = replace(options, device=str(torch_device(options.device)))
    return replace(options, precision=_precision(model, options))


def settled(model: _Model) -> _Model:
    """Returns the model with its runtime named in its settings, as config.yaml then stores it.

    A YOLOv4 network keeps `auto`, which is what the fingerprints of its stored runs hold.
    """
    if model.forms & (Form.NETWORK | Form.FUNCTION):
        return model
    return model.on_runtime(_with_name(model).name)


def start_runtime(model: Model, options: RuntimeOptions) -> Runtime:
    """Makes the model's network, and starts the chosen runtime on it."""
    kind = _RUNTIMES[options.name]
    require(f"--runtime {options.name}", *kind.packages)
    module = "pipelined" if options.pipeline_splits else kind.module
    try:
        with using_threads(options.threads):
            return import_module(f"detection.runtimes.{module}").start(model, options)
    except EngineUnavailableError as error:
        raise InputError(f"The native engine cannot be used: {error}.") from None


def runtimes_for(model: Model) -> list[str]:
    """Lists the runtimes that take this kind of model, whether they are installed or not."""
    return [name for name, kind in _RUNTIMES.items() if kind.forms & model.forms]


def wants_cuda(settings: Settings) -> bool:
    """Tells whether the settings ask for a GPU, if the machine has CUDA."""
    system = settings.system
    if system.device != "auto":
        return system.device == "cuda"
    if system.runtime in ("native", "openvino", "litert") or settings.model.precision in (
        "int8",
        "int16",
    ):
        return False
    return system.runtime != "onnxruntime" or _provides_cuda(system.provider)


def is_on_cpu(options: RuntimeOptions) -> bool:
    """Tells whether the chosen runtime will compute on the CPU."""
    if options.device != "auto":
        return options.device.lower() == "cpu"
    may_use_cuda = options.name == "onnxruntime" and options.precision != "int8"
    return not (may_use_cuda and _provides_cuda(options.provider) and cuda_is_available())


def own_device(name: str) -> str:
    """Returns this process's device. With several ranks, that is the GPU of its local rank."""
    is_shared_out = len(world().everyone) > 1 and cuda_is_available()
    return f"cuda:{world().local_rank}" if is_shared_out and name in ("auto", "cuda") else name


def _with_name(model: Model) -> RuntimeOptions:
    system, precision = model.settings.system, model.settings.model.precision
    splits = model.settings.model.pipeline_splits if len(world().pipeline) > 1 else []
    asked = {"name": system.runtime, "precision": precision}
    options = RuntimeOptions(
        name=system.runtime,
        precision=precision,
        device=own_device(system.device) if wants_cuda(model.settings) else system.device,
        threads=model.settings.thread_count(),
        instruction_set=system.instruction_set,
        provider=system.provider,
        hint=system.hint,
        shapes_vary=model.settings.inference.resize in VARYING_RESIZES,
        automatic=frozenset(key for key, value in asked.items() if value == "auto"),
        pipeline_splits=tuple(splits),
    )
    if options.name == "auto":
        options = replace(options, name=_fastest(model, options))
    _check_model(model, options)
    _check_runtime_options(options)
    return options


def _provides_cuda(provider: str) -> bool:
    if (provider := provider.lower().removesuffix("executionprovider")) != "auto":
        return provider in ("cuda", "tensorrt")
    return "CUDAExecutionProvider" in optional("onnxruntime").get_available_providers()


def _fastest(model: Model, options: RuntimeOptions) -> str:
    if len(able := runtimes_for(model)) == 1:
        return able[0]
    if options.pipeline_splits:
        return "eager"
    if (tuned := model.tuned) and _can_be_as_tuned(tuned, options):
        return tuned.runtime
    # Our own quantisation is made for OpenVINO. Other int8 files are mostly for ONNX Runtime.
    is_own_int8 = model.stored_precision == "int8" and str(model.info.family).startswith(
        "yolometer"
    )
    if options.precision == "int8" or (is_own_int8 and options.provider == "auto"):
        return "openvino" if is_installed("openvino") else "onnxruntime"
    if options.precision == "int16" or options.instruction_set != "auto":
        return "native"
    is_plain = options.precision in ("auto", "single")
    if Form.NETWORK in model.forms:
        from detection.runtimes.torch_network import torch_device

        device = torch_device(options.device).type
        if device == "cpu" and is_plain and _usable_engine("eager"):
            return "native"
        return "compile" if device == "cuda" else "eager"
    # Where the engine beats ONNX Runtime, as measured by benchmarks/onnx_files.py.
    is_faster = (
        is_plain
        and model.stored_precision != "int8"
        and options.provider == "auto"
        and model.settings.inference.resize not in _ANY_SIZE
        and model.conv_fraction() >= _MIN_CONV_FRACTION
        and is_on_cpu(replace(options, name="onnxruntime"))
        and _usable_engine("onnxruntime") in _FASTER_WITH
    )
    return "native" if is_faster else "onnxruntime"


def _can_be_as_tuned(tuned: Tuned, options: RuntimeOptions) -> bool:
    """A file may have come from another machine, so what it asks for is only a preference."""
    kind = _RUNTIMES.get(tuned.runtime)
    return (
        kind is not None
        and Form.GRAPH in kind.forms
        and options.precision == "auto"
        and all(getattr(options, key) == getattr(RuntimeOptions, key) for key in _OWNERS)
        and is_on_cpu(replace(options, name="onnxruntime"))
        and all(map(is_installed, kind.packages))
        and (tuned.precision != "bfloat16" or has_bfloat16())
        and (tuned.runtime != "native" or _usable_engine("onnxruntime") is not None)
    )


def _usable_engine(otherwise: str) -> str | None:
    """Returns the engine's instruction set, or says why the other runtime is used."""
    try:
        load_engine(instruction_set := choose_instruction_set("auto"))
    except EngineUnavailableError as error:
        notify(
            f"Fell back to the slower {otherwise} runtime. The native engine cannot be used: "
            f"{error}."
        )
        return None
    return instruction_set


def _check_model(model: Model, options: RuntimeOptions) -> None:
    name, precision = options.name, options.precision
    able = runtimes_for(model)
    if name not in able:
        fix = f" For ONNX Runtime or OpenVINO, {_EXPORT}." if model.forms == Form.MODULE else ""
        raise InputError(
            f"The {name} runtime cannot run {model.info.name}, which runs only on "
            f"{_either(able)}. Leave out --runtime.{fix}"
        )
    if precision == "auto":
        return
    if model.precisions and precision not in model.precisions:
        raise InputError(
            f"This model cannot run in {describe_precision(precision)}. Use --precision "
            f"{precision_choices(model.precisions)}."
            + (f" For int8, {_EXPORT}." if precision == "int8" else "")
        )
    if options.pipeline_splits and precision not in _FLOATS:
        raise InputError(
            "Pipeline parallelism needs a floating-point precision. Leave out --precision, or "
            "leave out model.pipeline_splits."
        )
    if precision not in _RUNTIMES[name].precisions:
        others = [other for other in able if precision in _RUNTIMES[other].precisions]
        fix = f"Use --runtime {_either(others)}, or leave" if others else "Leave"
        raise InputError(
            f"The {name} runtime does not support {precision_name(precision)}. {fix} out "
            "--precision."
        )


def _check_runtime_options(options: RuntimeOptions) -> None:
    for key, owner in _OWNERS.items():
        default = getattr(RuntimeOptions, key)
        if getattr(options, key) != default and options.name != owner:
            raise InputError(
                f"system.{key} only applies to --runtime {owner}. Use that runtime, or add "
                f"`system.{key} {default}` to the command, which also overrides a config file."
            )
    if options.name == "native" and options.device.lower() not in ("auto", "cpu"):
        raise InputError(
            f"The native engine runs only on the CPU. For {options.device}, leave out --runtime "
            "and --precision int16."
        )
    if options.pipeline_splits and options.name != "eager":
        raise InputError(
            "Pipeline parallelism needs the eager runtime. Leave out --runtime, or leave out "
            "model.pipeline_splits."
        )


def _precision(model: Model, options: RuntimeOptions) -> str:
    if options.precision != "auto":
        return options.precision
    stored, tuned = model.stored_precision or "single", model.tuned
    if tuned and stored == "single" and tuned.runtime == options.name:
        is_possible = tuned.precision == "int16" or (
            tuned.precision == "bfloat16" and has_bfloat16()
        )
        if is_possible and tuned.precision in _RUNTIMES[options.name].precisions:
            return tuned.precision
    is_compiled_for_cuda = options.name == "compile" and options.device.startswith("cuda")
    is_on_npu = options.name == "openvino" and options.device.upper().startswith("NPU")
    return "half" if stored == "single" and (is_compiled_for_cuda or is_on_npu) else stored


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
