"""The `compile` runtime on a GPU: Inductor's kernels, replayed as CUDA graphs.

It uses `torch.compile`, which unlike AOTInductor needs no CUDA toolkit. The batch norms are
already folded, so freezing would gain nothing, and without it Inductor's own cache works.
"""

import os
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch._dynamo import exc as dynamo_errors
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from detection.models.yolov4.mish import restore_mish, write_out_mish
from detection.models.yolov4.network import Network
from detection.runtimes import torch_network
from detection.runtimes.builds import Build, Builds
from detection.runtimes.protocol import Runtime, RuntimeInfo, RuntimeOptions, Span
from detection.structures import BatchShape
from detection.utils.arrays import Array, as_tensor
from detection.utils.cache import library_folder
from detection.utils.errors import InputError, ProgressNotice, notify
from detection.utils.process_state import environment_with, without_garbage_collection

_WARM_UPS = 3  # in which cuDNN and Triton choose their kernels; a capture allows no choosing
# It is no TorchDynamoException. Older releases of torch raise a kind of Unsupported instead.
_RecompileLimitError: type[Exception] = getattr(
    dynamo_errors, "FailOnRecompileLimitHit", dynamo_errors.Unsupported
)


@dataclass(frozen=True)
class _Graph:
    images: Tensor  # each replay reads these
    maps: list[Tensor]  # and overwrites these
    replay: Callable[[], None]


class _Uploader:
    """Uploads images from pinned memory on a separate CUDA stream, while the network runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._sent: tuple[Array, Tensor] | None = None  # the original, and its copy

    def send(self, images: Array) -> None:
        # torch reuses pinned memory, but not before the copy from it has ended.
        pinned = as_tensor(images).pin_memory()
        with torch.cuda.stream(self._stream):
            self._sent = images, pinned.to(self._device, non_blocking=True)

    def deliver(self, images: Array, target: Tensor) -> None:
        """Copies images into `target` on the current stream, uploading them unless prefetched."""
        if self._sent is None or self._sent[0] is not images:
            self.send(images)
        assert self._sent is not None
        arrived, self._sent = self._sent[1], None
        current = torch.cuda.current_stream(self._device)
        current.wait_stream(self._stream)
        target.copy_(arrived)
        arrived.record_stream(current)


class CudaRuntime(Runtime):
    def __init__(self, network: Network, options: RuntimeOptions, may_fall_back: bool) -> None:
        """If compiling fails and `may_fall_back` is set, CUDA graphs of eager kernels are used."""
        self._options, self._may_fall_back = options, may_fall_back
        self._device = torch.device(options.device)
        write_out_mish(network)
        with torch_network.on_device(self._device, 1):
            self._network = torch_network.ByteNetwork(network, options.precision, self._device)
            self._pool = torch.cuda.graph_pool_handle()  # shared, as one graph runs at a time
        # Graphs reuse each other's memory in a pool only if they are captured on one stream.
        self._capture_stream = torch.cuda.Stream(self._device)
        self._builds = Builds(self._compile, options.shapes_vary)
        self._run: Build = self._builds
        self._graphs: dict[BatchShape, _Graph] = {}
        self._uploader = _Uploader(self._device)
        self._announced: Array | None = None

    @property
    def info(self) -> RuntimeInfo:
        is_compiled = self._run is self._builds
        details = torch_network.describe_device(self._device) | {"graphs": "CUDA graphs"}
        details |= {"shapes": self._builds.description} if is_compiled else {}
        name, options = "compile" if is_compiled else "eager", self._options
        return RuntimeInfo(name, options.precision, str(self._device), options.threads, details)

    def expect_batch_size(self, size: int) -> None:
        if self._builds.expect_batch_size(size):
            self._drop_graphs()

    def prepare(self, shape: BatchShape) -> None:
        if shape in self._graphs:
            return
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch_network.on_device(self._device, shape[0], autotune=True),
            _inductor_cache(),
        ):
            images = torch.zeros(shape, dtype=torch.uint8, device=self._device)
            try:
                self._run(images)
            except (dynamo_errors.TorchDynamoException, _RecompileLimitError) as error:
                self._fall_back(error)
            self._graphs[shape] = self._capture(images)

    def announce(self, images: Array) -> None:
        self._announced = images

    def __call__(self, images: Array) -> list[Tensor]:
        self.prepare(shape := tuple(images.shape))
        graph = self._graphs[shape]
        with torch_network.on_device(self._device, shape[0]):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            self._uploader.deliver(images, graph.images)
            graph.replay()
            end.record()
            if self._announced is not None:
                self._uploader.send(self._announced)
                self._announced = None
            end.synchronize()
        self.device_seconds = start.elapsed_time(end) / 1000
        return graph.maps

    def profile(self, images: Array, runs: int) -> list[list[Span]]:
        return [torch_network.kernel_spans(lambda: self(images), self._device) for _ in range(runs)]

    def peak_device_memory_mb(self) -> float | None:
        return torch_network.peak_memory_mb(self._device)

    def _compile(self, shape: BatchShape | None) -> Build:
        notify(
            ProgressNotice("Compiling with Inductor. The first time, that takes a minute or more.")
        )
        # Earlier copies are kept, because captured graphs still launch their kernels.
        copies = [self._compiled_copy(dynamic=shape is None)]

        def run(images: Tensor) -> list[Tensor]:
            try:
                return copies[-1](images)
            except _RecompileLimitError:
                copies.append(self._compiled_copy(dynamic=shape is None))
                return copies[-1](images)

        return run

    def _compiled_copy(self, dynamic: bool) -> Build:
        """Compiles a copy of the code object, as Dynamo allows each one only eight builds."""
        forward = type(self._network).forward
        copy = types.FunctionType(forward.__code__.replace(), forward.__globals__)
        return torch.compile(types.MethodType(copy, self._network), fullgraph=True, dynamic=dynamic)

    def _drop_graphs(self) -> None:
        self._graphs.clear()
        self._pool = torch.cuda.graph_pool_handle()  # a pool is released with its last graph

    def _fall_back(self, error: Exception) -> None:
        cause = f"Inductor cannot compile this network ({str(error).strip()[:200]})"
        if not self._may_fall_back:
            raise InputError(
                f"{cause}. It needs Triton and a C compiler. Install them, or use --runtime eager."
            )
        notify(f"{cause}. Fell back to the slower eager kernels.")
        restore_mish(self._network)
        self._run = self._network
        self._drop_graphs()  # so that the record's "eager" holds for every shape

    def _capture(self, images: Tensor) -> _Graph:
        stream, graph = self._capture_stream, torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UPS):
                self._run(images)
        # Freeing another CUDA graph during a capture would break it.
        with without_garbage_collection(), torch.cuda.graph(graph, pool=self._pool, stream=stream):
            maps = self._run(images)
        return _Graph(images, maps, graph.replay)


def _inductor_cache() -> AbstractContextManager[None]:
    """Points Inductor to our cache for a block, unless the user has chosen a folder.

    Importing torch's compiler writes its default into the variable, so that value is no choice.
    """
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not folder or Path(folder).resolve() == Path(default_cache_dir()).resolve():
        folder = str(library_folder("inductor"))
    triton = os.environ.get("TRITON_CACHE_DIR")  # Inductor sets it, and leaves it set
    return environment_with({"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": triton})
