"""Choosing the device and the runtime."""

import torch

from detection.errors import InputError
from detection.models.network import Network
from detection.runtimes.eager import EagerRuntime
from detection.runtimes.protocol import Runtime


def create_runtime(network: Network, name: str, precision: str, device_name: str) -> Runtime:
    """Takes the network over. `name`, `precision` and `device_name` may each be "auto"."""
    precision = "single" if precision == "auto" else precision
    return EagerRuntime(network, precision, _device(device_name))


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
