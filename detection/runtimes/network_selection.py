"""Choosing the device, the precision and the runtime for a torch network."""

from dataclasses import replace

import torch

from detection.config.options import precision_name
from detection.errors import InputError, notify
from detection.models.network import Network
from detection.runtimes.eager import EagerRuntime
from detection.runtimes.native.engine import EngineUnavailableError
from detection.runtimes.native.runtime import NativeRuntime
from detection.runtimes.protocol import Runtime, RuntimeOptions, describe_precision
from detection.runtimes.selection import onnx_reader, refuse_others_keys


def create_runtime(network: Network, options: RuntimeOptions) -> Runtime:
    """Chooses and starts the runtime for a network. The network is modified in place."""
    name = options.name
    if options.precision == "int8" and name == "auto":
        name = "openvino"
    if options.precision == "int16":
        if name not in ("auto", "native"):
            raise InputError(
                f"The {name} runtime does not support int16. Use --runtime native, or leave "
                "--runtime out."
            )
        options = replace(options, name=(name := "native"))
    refuse_others_keys(replace(options, name=name))
    if name in ("onnxruntime", "openvino"):
        is_npu = name == "openvino" and options.device.upper().startswith("NPU")
        automatic = "half" if is_npu else "single"
        precision = automatic if options.precision == "auto" else options.precision
        return onnx_reader(network, replace(options, name=name, precision=precision))
    if options.precision == "int8":
        raise InputError(
            f"The {name} runtime does not support int8. Use --runtime openvino or --runtime "
            "onnxruntime."
        )

    device = torch_device("cpu" if (name, options.device) == ("native", "auto") else options.device)
    precision = options.precision
    if precision == "auto":
        precision = "half" if device.type == "cuda" and name != "eager" else "single"
    is_chosen = options.precision != "auto"
    options = replace(options, device=str(device), precision=precision)
    if name in ("auto", "native") and (native := _native(network, options)):
        native.suggests_int16 = not is_chosen
        return native
    warn_of_slow_precision(device, precision)
    if device.type == "cuda" and name != "eager":
        from detection.runtimes.cuda import CudaRuntime

        return CudaRuntime(network, options, may_fall_back=name == "auto")
    if name != "compile":
        return EagerRuntime(network, precision, device)
    if device.type != "cpu":
        raise InputError(
            f"The compile runtime runs only on a CPU or on CUDA. For {device}, use --runtime eager."
        )
    from detection.runtimes.inductor import InductorRuntime

    return InductorRuntime(network, options)


def _native(network: Network, options: RuntimeOptions) -> NativeRuntime | None:
    """Starts the native runtime. Returns None if `auto` should fall back to another one."""
    if options.device != "cpu" or options.precision not in ("single", "int16"):
        if options.name == options.instruction_set == "auto":
            return None
        raise InputError(
            "The native engine runs only in FP32 or int16 on the CPU, not in "
            f"{precision_name(options.precision)} on {options.device}. Use --runtime eager, or "
            "--precision fp32 with --cpu."
        )
    try:
        return NativeRuntime(network, options.instruction_set, options.precision, options.threads)
    except EngineUnavailableError as error:
        if options.name == "native" or options.instruction_set != "auto":
            raise InputError(f"The native engine cannot be used: {error}.") from None
        notify(f"Fell back to the slower eager runtime. The native engine cannot be used: {error}.")
        return None


def warn_of_slow_precision(device: torch.device, precision: str) -> None:
    """Warns where a CPU has to emulate the number format."""
    if device.type == "cpu" and not _cpu_has_arithmetic_for(precision):
        notify(
            f"This processor has no hardware support for {describe_precision(precision)}, so it "
            "will be slower than FP32. Use --precision fp32."
        )


def _cpu_has_arithmetic_for(precision: str) -> bool:
    if precision == "single":
        return True
    kind = "bf16" if precision == "bfloat16" else "fp16"
    supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{kind}_supported", None)
    return bool(supported and supported())


def torch_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0][:160]
        raise InputError(f"The device {name} cannot be used ({cause}). Try --device cpu.") from None
    return torch.device("cpu") if device.type == "cpu" else device
