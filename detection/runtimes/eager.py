"""Plain PyTorch: the reference that every other runtime must agree with."""

import torch
from torch import Tensor

from detection.models.network import Network
from detection.runtimes.protocol import RuntimeInfo

_DTYPES = {
    "single": torch.float32,
    "half": torch.float16,
    "mixed": torch.float16,
    "bfloat16": torch.bfloat16,
}


class EagerRuntime:
    def __init__(self, network: Network, precision: str, device: torch.device) -> None:
        """Takes the network over: it is moved and converted in place."""
        self._precision, self._dtype, self._device = precision, _DTYPES[precision], device
        heads = network.output_units() if precision == "mixed" else []
        in_single = {part for head in heads for part in head.modules()}
        for module in network.modules():
            if not list(module.children()) and module not in in_single:
                module.to(self._dtype)
        for head in heads:
            head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        self._network = network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    @property
    def info(self) -> RuntimeInfo:
        return RuntimeInfo("eager", self._precision, str(self._device), torch.get_num_threads())

    def prepare(self, shape: tuple[int, ...]) -> None:
        """Plain PyTorch has nothing to prepare."""

    @torch.inference_mode()
    def __call__(self, images: Tensor) -> list[Tensor]:
        scaled = (images.to(self._device).permute(0, 3, 1, 2) / 255).to(self._dtype)
        if self._device.type == "cpu":
            return self._network(scaled)
        # cuDNN would otherwise run "single" with TF32's 10-bit mantissa.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            maps = self._network(scaled)
        torch.accelerator.synchronize(self._device)
        return maps
