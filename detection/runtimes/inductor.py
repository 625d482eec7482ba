"""The `compile` runtime on a CPU: AOTInductor packages with frozen weights.

Frozen `torch.compile` would bypass its own cache, and give up after eight shapes.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

from detection.models.model import Model
from detection.models.yolov4.mish import write_out_mish
from detection.models.yolov4.network import Network
from detection.models.yolov4.tracing import fingerprint
from detection.runtimes.builds import Build, Builds
from detection.runtimes.protocol import Runtime, RuntimeInfo, RuntimeOptions, Span
from detection.runtimes.torch_network import ByteNetwork, kernel_spans, warn_of_slow_precision
from detection.structures import BatchShape
from detection.utils.arrays import Array, as_tensor
from detection.utils.cache import cached
from detection.utils.errors import InputError, ProgressNotice, notify, quiet_logger
from detection.utils.process_state import without_warnings

_CPU = torch.device("cpu")
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from detection.runtimes.inductor import _compile; _compile(sys.argv[1])"
)


def start(model: Model, options: RuntimeOptions) -> Runtime:
    device = torch.device(options.device)
    if device.type == "cuda":
        from detection.runtimes.cuda import CudaRuntime

        return CudaRuntime(model.network(), options, may_fall_back="name" in options.automatic)
    if device.type != "cpu":
        raise InputError(
            f"The compile runtime runs only on a CPU or on CUDA. For {device}, use --runtime eager."
        )
    warn_of_slow_precision(device, options.precision)
    return InductorRuntime(model.network(), options)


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
    def __call__(self, images: Array) -> list[Tensor]:
        return self._builds(as_tensor(images))

    def profile(self, images: Array, runs: int) -> list[list[Span]]:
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
            ProgressNotice(
                "Compiling with Inductor. This takes minutes, and the result is cached for these "
                "settings."
            )
        )
        _compile_package(self._network, shape, self._threads, path)


def _compile_package(
    network: ByteNetwork, shape: BatchShape | None, threads: int, path: Path
) -> None:
    """Writes a package for batches of one shape, or with dynamic axes if `shape` is None.

    It compiles in a child process, since `torch.export` patches `nn.Module` for every thread.
    """
    with tempfile.TemporaryDirectory() as folder:
        request = Path(folder, "request.pt")
        torch.save((network, shape, threads, str(path)), request)
        command = [sys.executable, "-c", _PROGRAM, str(request), *sys.path]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise InputError(
            f"Inductor cannot compile this network ({cause[:300]}). "
            "It needs a C++ compiler. Install one, or choose another --runtime."
        )


@torch.no_grad()
def _compile(request: str) -> None:
    module, shape, threads, path = torch.load(request, weights_only=False)  # our own, private file
    torch.set_num_threads(threads)
    stride, channels = module.network.coarsest_stride, module.network.input_channels
    # Sizes of 1, and sizes that are equal, would be taken for constants.
    images = torch.zeros(shape or (2, 20 * stride, 21 * stride, channels), dtype=torch.uint8)
    batch, rows, columns = torch.export.dims("batch", "rows", "columns", min=1, max=4096)
    axes = None if shape else ({0: batch, 1: stride * rows, 2: stride * columns},)
    try:
        program = torch.export.export(module, (images,), dynamic_shapes=axes)
        torch._inductor.aoti_compile_and_package(
            program, package_path=path, inductor_configs={"freezing": True}
        )
    except Exception as error:  # of the tracer, the code generator or the C++ compiler
        sys.exit(" ".join(str(error).split()))
