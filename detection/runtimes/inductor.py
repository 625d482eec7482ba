"""The `compile` runtime on a CPU: AOTInductor packages with frozen weights.

Frozen `torch.compile` would bypass its own cache, and give up after eight shapes.
"""

import time
from pathlib import Path

import torch
from torch import Tensor

from detection.errors import notify, quiet_logger
from detection.models.mish import write_out_mish
from detection.models.network import Network
from detection.models.tracing import fingerprint
from detection.process_state import without_warnings
from detection.runtimes.builds import Build, Builds
from detection.runtimes.cache import cached
from detection.runtimes.inductor_process import compile_package
from detection.runtimes.protocol import (
    BatchShape,
    Runtime,
    RuntimeInfo,
    RuntimeOptions,
    Span,
    also_for_arrays,
)
from detection.runtimes.torch_network import ByteNetwork, kernel_spans

_CPU = torch.device("cpu")


class InductorRuntime(Runtime):
    def __init__(self, network: Network, options: RuntimeOptions) -> None:
        write_out_mish(network)
        self._precision, self._threads = options.precision, torch.get_num_threads()
        self._fingerprint = {
            "network": fingerprint(network),
            "torch": torch.__version__,
            "capability": torch.backends.cpu.get_cpu_capability(),
            "precision": options.precision,
            "threads": self._threads,  # the generated loops have this number in them
        }
        self._network = ByteNetwork(network, options.precision, _CPU)
        self._builds = Builds(self._build, options.shapes_vary)

    @property
    def info(self) -> RuntimeInfo:
        details = {"compiler": "AOTInductor", "shapes": self._builds.description}
        return RuntimeInfo("compile", self._precision, "cpu", self._threads, details)

    def expect_batch_size(self, size: int) -> None:
        self._builds.expect_batch_size(size)

    def prepare(self, shape: BatchShape) -> None:
        self._builds.prepare(shape)

    @torch.inference_mode()
    @also_for_arrays
    def __call__(self, images: Tensor) -> list[Tensor]:
        return self._builds(images)

    def profile(self, images: Tensor, runs: int) -> list[list[Span]]:
        """Profiles a batch. Generated loops have no names, so they get the remaining time."""

        def run() -> None:
            start = time.perf_counter()
            self(images)
            wholes.append(time.perf_counter() - start)

        wholes: list[float] = []
        profiles = [kernel_spans(run, _CPU) for _ in range(runs)]
        return [
            [*spans, Span("generated code", max(whole - sum(span.seconds for span in spans), 0))]
            for spans, whole in zip(profiles, wholes, strict=True)
        ]

    def _build(self, shape: BatchShape | None) -> Build:
        with (
            without_warnings(),
            quiet_logger("torch"),
            torch.inference_mode(False),
        ):
            return cached(
                self._fingerprint | {"shape": shape},
                ".pt2",
                lambda path: self._compile(shape, path),
                lambda path: torch._inductor.aoti_load_package(str(path)),
            )

    def _compile(self, shape: BatchShape | None, path: Path) -> None:
        notify(
            "Compiling with Inductor. This takes minutes, and the result is cached for these "
            "settings."
        )
        compile_package(self._network, shape, self._threads, path)
