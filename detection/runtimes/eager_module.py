"""Plain PyTorch for a library's detector, whose module may branch on its data."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from detection.errors import InputError
from detection.forking import is_inherited
from detection.runtimes import torch_network
from detection.runtimes.network_selection import torch_device, warn_of_slow_precision
from detection.runtimes.protocol import (
    BatchShape,
    Runtime,
    RuntimeInfo,
    RuntimeOptions,
    Span,
    also_for_arrays,
    describe_precision,
    precision_choices,
)
from detection.runtimes.selection import refuse_others_keys

_EXPORT = "export the model to ONNX with its library, and pass that file as --weights"


def require_eager(runtime: str, precision: str, precisions: Sequence[str]) -> None:
    """Refuses the runtimes that need a graph, and a precision that is not among a model's."""
    if runtime not in ("auto", "eager"):
        raise InputError(
            f"A model loaded with --model runs only on the eager runtime, not on {runtime}. Leave "
            f"out --runtime. For ONNX Runtime or OpenVINO, {_EXPORT}."
        )
    if precision not in ("auto", *precisions):
        raise InputError(
            f"This model cannot run in {describe_precision(precision)}. Use --precision "
            f"{precision_choices(precisions)}."
            + (f" For int8, {_EXPORT}." if precision == "int8" else "")
        )


class EagerModuleRuntime(Runtime):
    """Runs a module from float (batch, channels, height, width) to a list of tensors.

    FP16 and bfloat16 use autocast, which keeps sensitive operations in FP32.
    """

    def __init__(
        self, load: Callable[[], nn.Module], options: RuntimeOptions, precisions: Sequence[str]
    ) -> None:
        """Checks the options against the supported `precisions`, and then calls `load`."""
        require_eager(options.name, options.precision, precisions)
        refuse_others_keys(replace(options, name="eager"))
        self._precision = "single" if options.precision == "auto" else options.precision
        self._device = torch_device(options.device)
        warn_of_slow_precision(self._device, self._precision)
        self._threads = torch.get_num_threads()
        self.survives_fork = self._device.type == "cpu"
        self._prepared: set[BatchShape] = set()
        with torch_network.on_device(self._device, 1):
            self._module = load().to(self._device).eval().requires_grad_(False)

    @property
    def info(self) -> RuntimeInfo:
        details = torch_network.describe_device(self._device)
        details |= {} if self._precision == "single" else {"casting": "autocast"}
        threads = 1 if is_inherited("torch") else self._threads
        return RuntimeInfo("eager", self._precision, str(self._device), threads, details)

    def prepare(self, shape: BatchShape) -> None:
        """On CUDA, runs a new shape once, so that cuDNN plans its kernels before any timing."""
        if self._device.type == "cuda" and shape not in self._prepared:
            self(torch.ones(shape))
            self._prepared.add(shape)

    @torch.inference_mode()
    @also_for_arrays
    def __call__(self, images: Tensor) -> list[Tensor]:
        try:
            with (
                torch_network.on_device(self._device, len(images)),
                torch_network.autocast(self._device, self._precision),
            ):
                outputs = self._module(images.to(self._device))
        except (RuntimeError, ValueError) as error:  # no config says which sizes a model takes
            cause = str(error).partition("\n")[0][:160]
            raise InputError(
                f"The model failed on an input of {images.shape[3]} x {images.shape[2]} in "
                f"{describe_precision(self._precision)} ({cause}). Try it without --image-size, "
                "--resize and --precision. Many models need a width and height that are multiples "
                "of 32."
            ) from None
        return [output.to("cpu", torch.float32) for output in outputs]  # which waits for a GPU

    def profile(self, images: Tensor, runs: int) -> list[list[Span]]:
        return [torch_network.kernel_spans(lambda: self(images), self._device) for _ in range(runs)]

    def peak_device_memory_mb(self) -> float | None:
        return torch_network.peak_memory_mb(self._device)
