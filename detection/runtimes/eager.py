"""Plain PyTorch: the reference that every other runtime must agree with."""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from detection.models.model import Form, Model
from detection.models.yolov4.network import Network
from detection.models.yolov4.tracing import layer_nodes, trace
from detection.runtimes import torch_network
from detection.runtimes.protocol import (
    Runtime,
    RuntimeInfo,
    RuntimeOptions,
    Span,
    describe_precision,
)
from detection.structures import BatchShape
from detection.utils.arrays import Array, as_tensor
from detection.utils.errors import InputError
from detection.utils.forking import is_inherited


def start(model: Model, options: RuntimeOptions) -> Runtime:
    device = torch.device(options.device)
    torch_network.warn_of_slow_precision(device, options.precision)
    if Form.NETWORK in model.forms:
        return EagerRuntime(model.network(), options.precision, device)
    return EagerModuleRuntime(model.module(), options.precision, device)


class _TorchRuntime(Runtime):
    def __init__(self, precision: str, device: torch.device) -> None:
        self._precision, self._device = precision, device
        self._threads, self._details = (
            torch.get_num_threads(),
            torch_network.describe_device(device),
        )
        self.survives_fork = device.type == "cpu"
        self._prepared: set[BatchShape] = set()

    @property
    def info(self) -> RuntimeInfo:
        threads = 1 if is_inherited("torch") else self._threads
        return RuntimeInfo("eager", self._precision, str(self._device), threads, self._details)

    def peak_device_memory_mb(self) -> float | None:
        return torch_network.peak_memory_mb(self._device)


class EagerRuntime(_TorchRuntime):
    """Runs a YOLOv4 network, with its weights converted to the precision."""

    def __init__(self, network: Network, precision: str, device: torch.device) -> None:
        super().__init__(precision, device)
        with torch_network.on_device(device, 1):
            self._network = torch_network.ByteNetwork(network, precision, device)

    @torch.inference_mode()
    def prepare(self, shape: BatchShape) -> None:
        """On CUDA, runs a new shape once, so that cuDNN chooses its kernels before any timing."""
        if self._device.type != "cuda" or shape in self._prepared:
            return
        with torch_network.on_device(self._device, shape[0], autotune=True):
            self._network(torch.zeros(shape, dtype=torch.uint8, device=self._device))
        torch_network.wait_for(self._device)
        self._prepared.add(shape)

    @torch.inference_mode()
    def __call__(self, images: Array) -> list[Tensor]:
        self.prepare(images.shape)
        with torch_network.on_device(self._device, len(images)):
            maps = self._network(as_tensor(images).to(self._device))
        torch_network.wait_for(self._device)
        return maps

    def layer_outputs(self, images: Array) -> dict[str, Tensor]:
        return self._step_through(images, keep=True).outputs

    def profile(self, images: Array, runs: int) -> list[list[Span]]:
        return [self._step_through(images, keep=False).spans for _ in range(runs)]

    @torch.inference_mode()
    def _step_through(self, images: Array, keep: bool) -> "_Stepper":
        stepper = _Stepper(self._network.network, self._device, keep)
        with torch_network.on_device(self._device, len(images)):
            stepper.run(self._network.scaled(as_tensor(images).to(self._device)))
        return stepper


class EagerModuleRuntime(_TorchRuntime):
    """Runs a library's module, from float (batch, channels, height, width) to a list of tensors.

    FP16 and bfloat16 use autocast, which keeps sensitive operations in FP32.
    """

    def __init__(self, module: nn.Module, precision: str, device: torch.device) -> None:
        super().__init__(precision, device)
        self._details |= {} if precision == "single" else {"casting": "autocast"}
        with torch_network.on_device(device, 1):
            self._module = module.to(device).eval().requires_grad_(False)

    def prepare(self, shape: BatchShape) -> None:
        """On CUDA, runs a new shape once, so that cuDNN plans its kernels before any timing."""
        if self._device.type == "cuda" and shape not in self._prepared:
            self(np.ones(shape, np.float32))
            self._prepared.add(shape)

    @torch.inference_mode()
    def __call__(self, images: Array) -> list[Tensor]:
        try:
            with (
                torch_network.on_device(self._device, len(images)),
                torch_network.autocast(self._device, self._precision),
            ):
                outputs = self._module(as_tensor(images).to(self._device))
        except (RuntimeError, ValueError) as error:  # no config says which sizes a model takes
            cause = str(error).partition("\n")[0][:160]
            raise InputError(
                f"The model failed on an input of {images.shape[3]} x {images.shape[2]} in "
                f"{describe_precision(self._precision)} ({cause}). Try it without --image-size, "
                "--resize and --precision. Many models need a width and height that are multiples "
                "of 32."
            ) from None
        return [output.to("cpu", torch.float32) for output in outputs]  # which waits for a GPU

    def profile(self, images: Array, runs: int) -> list[list[Span]]:
        return [torch_network.kernel_spans(lambda: self(images), self._device) for _ in range(runs)]


class _Stepper(fx.Interpreter):
    """Runs a node at a time, timing each and keeping the layers' outputs if asked."""

    def __init__(self, network: nn.Module, device: torch.device, keep: bool) -> None:
        graph = trace(network)
        super().__init__(network, graph=graph)
        self._names = {node: name for name, node in layer_nodes(network, graph).items()}
        self._device, self._keep = device, keep
        self.outputs: dict[str, Tensor] = {}
        self.spans: list[Span] = []

    def run_node(self, n: fx.Node) -> Any:
        start = time.perf_counter()
        value = super().run_node(n)
        torch_network.wait_for(self._device)
        if n.op.startswith("call"):
            name = str(n.target) if n.op == "call_module" else self._names.get(n, n.name)
            self.spans.append(Span(name, time.perf_counter() - start))
        if self._keep and n in self._names:
            self.outputs[self._names[n]] = value.cpu()
        return value
