"""Choosing the device and the runtime."""

import torch

from detection.errors import InputError, notices
from detection.models.network import Network
from detection.runtimes.eager import EagerRuntime
from detection.runtimes.native.engine import EngineUnavailableError
from detection.runtimes.native.runtime import NativeRuntime
from detection.runtimes.protocol import Runtime


def create_runtime(
    network: Network, name: str, precision: str, device_name: str, instruction_set: str
) -> Runtime:
    """Takes the network over. Each of the choices may be "auto"."""
    precision = "single" if precision == "auto" else precision
    device = _device("cpu" if (name, device_name) == ("native", "auto") else device_name)
    suits_native = device.type == "cpu" and precision == "single"
    if name == "native" and not suits_native:
        raise InputError(
            f"The native engine runs in single precision on the CPU, not in {precision} on "
            f"{device}. Use --runtime eager, or --precision single with --cpu."
        )
    if name != "eager" and suits_native:
        try:
            return NativeRuntime(network, instruction_set)
        except EngineUnavailableError as error:
            if name == "native" or instruction_set != "auto":
                raise InputError(f"The native engine cannot be used: {error}.") from None
            notices.warning(
                f"Fell back to the slower eager runtime. The native engine cannot be used: {error}."
            )
    if device.type == "cpu" and not _cpu_has_arithmetic_for(precision):
        notices.warning(
            f"This processor has no hardware for {precision} precision, so it will be slow: "
            "slower than single precision. Use --precision single."
        )
    return EagerRuntime(network, precision, device)


def _cpu_has_arithmetic_for(precision: str) -> bool:
    if precision == "single":
        return True
    kind = "bf16" if precision == "bfloat16" else "fp16"
    supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{kind}_supported", None)
    return bool(supported and supported())


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0][:160]
        raise InputError(f"The device {name} cannot be used ({cause}). Try --device cpu.") from None
    return device
