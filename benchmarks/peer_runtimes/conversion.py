"""Writing one fused network in the file format of each peer."""

import importlib.util
import subprocess
import sys
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from detection.models.yolov4.mish import write_out_mish
from detection.models.yolov4.network import Network
from detection.models.yolov4.onnx_graph import NetworkGraph


def convert(
    network: Network, example: Tensor, peers: Collection[str], folder: Path, calibration: Any
) -> None:
    """Changes the network. A peer whose name ends in -exp gets it with Mish written out."""
    warnings.simplefilter("ignore")
    if calibration:
        quantized = NetworkGraph(network, "single", calibration).model()
        (folder / "model-int8.onnx").write_bytes(quantized.SerializeToString())
    # A peer's file does not depend on its floating-point precision.
    peers = {name.removesuffix("-bf16").removesuffix("-fp16") for name in peers}
    if "ncnn" in peers:
        _export_ncnn(network, example, folder)
    for variant in ("", "-exp"):
        if variant:
            write_out_mish(network)
        readers = {name + variant for name in ("opencv4", "mnn", "openvino", "onnxruntime")}
        if readers & set(peers):
            _export_onnx(network, example, folder / f"model{variant}.onnx")
        if f"mnn{variant}" in peers:
            _convert_to_mnn(f"model{variant}", folder)


def _convert_to_mnn(stem: str, folder: Path) -> None:
    # MNN's own script would send usage data and install packages, so its library is called.
    program = "import sys, _tools; _tools.mnnconvert(sys.argv)"
    flags = ["-f", "ONNX", "--modelFile", f"{stem}.onnx", "--MNNModel", f"{stem}.mnn"]
    _run([sys.executable, "-c", program, *flags, "--bizCode", "peers"], folder)


def _export_ncnn(network: Network, example: Tensor, folder: Path) -> None:
    spec = importlib.util.find_spec("pnnx")
    if spec is None or spec.origin is None:
        raise SystemExit("ncnn's converter is missing: run `make peers`.")
    with torch.no_grad():
        torch.jit.trace(_AsTuple(network), example, check_trace=False).save(folder / "model.pt")
    shape = ",".join(map(str, example.shape))
    pnnx = Path(spec.origin).with_name("pnnx")
    _run([str(pnnx), "model.pt", f"inputshape=[{shape}]", "fp16=0"], folder)


class _AsTuple(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.network(images))


def _export_onnx(network: Network, example: Tensor, path: Path) -> None:
    heads = [f"head{index}" for index in range(len(network.heads))]
    with torch.no_grad():
        torch.onnx.export(
            network, (example,), path, input_names=["images"], output_names=heads,
            opset_version=18, dynamo=False,
        )  # fmt: skip


def _run(command: list[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
