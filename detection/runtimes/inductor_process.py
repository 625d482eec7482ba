"""Compiling a network with AOTInductor, in a process of its own.

While it traces, `torch.export` patches `nn.Module` for every thread of its process.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from detection.errors import InputError
from detection.runtimes.protocol import BatchShape
from detection.runtimes.torch_network import ByteNetwork

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from detection.runtimes.inductor_process import _compile; _compile(sys.argv[1])"
)


def compile_package(
    network: ByteNetwork, shape: BatchShape | None, threads: int, path: Path
) -> None:
    """Writes a package for batches of one shape, or with dynamic axes if `shape` is None."""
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
