"""What the runtimes that execute torch modules have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from detection.models.yolov4.network import Network
from detection.runtimes.protocol import Span, describe_precision
from detection.utils.errors import InputError, notify
from detection.utils.process_state import attribute_set, overridden

DTYPES = {
    "single": torch.float32,
    "half": torch.float16,
    "mixed": torch.float16,
    "bfloat16": torch.bfloat16,
}
_Flags = list[tuple[Any, str, Any]]


class ByteNetwork(nn.Module):
    """A network in some precision, channels last, that takes the runtimes' uint8 images."""

    def __init__(self, network: Network, precision: str, device: torch.device) -> None:
        """Moves and converts the network in place."""
        super().__init__()
        self.dtype = DTYPES[precision]
        heads = network.output_units() if precision == "mixed" else []
        in_single = {part for head in heads for part in head.modules()}
        for module in network.modules():
            if not list(module.children()) and module not in in_single:
                module.to(self.dtype)
        for head in heads:
            head.register_forward_pre_hook(_in_fp32)
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.eval().requires_grad_(False)

    def scaled(self, images: Tensor) -> Tensor:
        return (images.permute(0, 3, 1, 2) / 255).to(self.dtype)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.network(self.scaled(images))


def _in_fp32(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].float()


@contextmanager
def on_device(device: torch.device, batch_size: int, autotune: bool = False) -> Iterator[None]:
    """Disables TF32 within the block, and turns out-of-memory errors into InputError.

    With `autotune`, cuDNN times its kernels on each new shape, and remembers the fastest. That is
    slow, so it is not for a block that is being timed.
    """
    try:
        if device.type != "cuda":
            yield
            return
        with torch.cuda.device(device), _cudnn_settings(autotune):
            yield
    except torch.OutOfMemoryError:
        fix = f"--batch-size {batch_size // 2}" if batch_size > 1 else "a smaller --image-size"
        raise InputError(
            f"{device} has too little memory for a batch of {batch_size}. Try {fix}."
        ) from None


@contextmanager
def _cudnn_settings(autotune: bool) -> Iterator[None]:
    """Changes only TF32 and autotuning. `cudnn.flags` would reset all the other flags too."""
    cudnn = torch.backends.cudnn
    with (
        attribute_set(cudnn, "benchmark", True) if autotune else nullcontext(),
        overridden("cuDNN's TF32", _tf32_flags, _set_flags, None),
    ):
        yield


def _tf32_flags() -> _Flags:
    """Lists each flag that allows TF32, with its owner and its value."""
    cudnn = torch.backends.cudnn
    flags: _Flags = []
    with suppress(RuntimeError):  # it cannot be read once a program has set the newer flags below
        if cudnn.allow_tf32:
            flags.append((cudnn, "allow_tf32", True))
    if hasattr(cudnn, "conv"):  # torch 2.9 and later
        kinds = [getattr(cudnn, kind) for kind in ("conv", "rnn")]
        flags += [(kind, "fp32_precision", kind.fp32_precision) for kind in kinds]
    return flags


def _set_flags(flags: _Flags | None) -> None:
    """Sets the flags, or turns TF32 off. `allow_tf32` comes first, as it overwrites the others."""
    if flags is None:
        off = {"allow_tf32": False, "fp32_precision": "ieee"}
        flags = [(owner, name, off[name]) for owner, name, _ in _tf32_flags()]
    for owner, name, value in flags:
        if name == "allow_tf32" or getattr(owner, name) != value:
            setattr(owner, name, value)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "single")


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def describe_device(device: torch.device) -> dict[str, str]:
    return {"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}


def peak_memory_mb(device: torch.device) -> float | None:
    """Returns the peak GPU memory that torch reserved, without the CUDA context."""
    return torch.cuda.max_memory_reserved(device) / 2**20 if device.type == "cuda" else None


def kernel_spans(run: Callable[[], object], device: torch.device) -> list[Span]:
    """Profiles one run with torch. Returns the GPU kernels, or the top-level CPU operators."""
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CUDA if device.type == "cuda" else kinds.CPU]
    with torch.profiler.profile(activities=activities) as profiler:
        run()
    events = [
        event
        for event in profiler.events() or ()
        if event.device_type.name.lower() == device.type and event.cpu_parent is None
    ]
    events.sort(key=lambda event: event.time_range.start)
    return [Span(event.name, event.time_range.elapsed_us() / 1e6) for event in events]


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
    """Resolves a device's name, and refuses a device that cannot be used."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0][:160]
        raise InputError(f"The device {name} cannot be used ({cause}). Try --device cpu.") from None
    return torch.device("cpu") if device.type == "cpu" else device
