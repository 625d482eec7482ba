"""Plain PyTorch: the reference that every other runtime must agree with."""

import time
from typing import Any

import torch
from torch import Tensor, fx, nn

from detection.forking import is_inherited
from detection.models.network import Network
from detection.models.tracing import layer_nodes, trace
from detection.runtimes import torch_network
from detection.runtimes.protocol import BatchShape, Runtime, RuntimeInfo, Span, also_for_arrays


class EagerRuntime(Runtime):
    def __init__(self, network: Network, precision: str, device: torch.device) -> None:
        self._precision, self._device = precision, device
        self._threads = torch.get_num_threads()
        self.survives_fork = device.type == "cpu"
        self._prepared: set[BatchShape] = set()
        with torch_network.on_device(device, 1):
            self._network = torch_network.ByteNetwork(network, precision, device)

    @property
    def info(self) -> RuntimeInfo:
        details = torch_network.describe_device(self._device)
        threads = 1 if is_inherited("torch") else self._threads
        return RuntimeInfo("eager", self._precision, str(self._device), threads, details)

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
    @also_for_arrays
    def __call__(self, images: Tensor) -> list[Tensor]:
        self.prepare(tuple(images.shape))
        with torch_network.on_device(self._device, len(images)):
            maps = self._network(images.to(self._device))
        torch_network.wait_for(self._device)
        return maps

    def layer_outputs(self, images: Tensor) -> dict[str, Tensor]:
        return self._step_through(images, keep=True).outputs

    def profile(self, images: Tensor, runs: int) -> list[list[Span]]:
        return [self._step_through(images, keep=False).spans for _ in range(runs)]

    def peak_device_memory_mb(self) -> float | None:
        return torch_network.peak_memory_mb(self._device)

    @torch.inference_mode()
    def _step_through(self, images: Tensor, keep: bool) -> "_Stepper":
        stepper = _Stepper(self._network.network, self._device, keep)
        with torch_network.on_device(self._device, len(images)):
            stepper.run(self._network.scaled(images.to(self._device)))
        return stepper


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
