"""Choosing a runtime, for any model. `network_selection` has the part that needs torch."""

from typing import TYPE_CHECKING

from detection.errors import InputError
from detection.extras import optional, require
from detection.runtimes.protocol import Runtime, RuntimeOptions

if TYPE_CHECKING:  # they need torch, and the optional onnx
    from detection.models.network import Network
    from detection.runtimes.graph_source import GraphSource


def prefers_cuda(name: str, precision: str, provider: str) -> bool:
    """Returns whether a runtime resolves the device `auto` to CUDA, if CUDA is available."""
    if name in ("native", "openvino") or precision in ("int8", "int16"):
        return False
    if name != "onnxruntime":
        return True
    provider = provider.lower().removesuffix("executionprovider")
    if provider != "auto":
        return provider in ("cuda", "tensorrt")
    require("--runtime onnxruntime", "onnxruntime")
    return "CUDAExecutionProvider" in optional("onnxruntime").get_available_providers()


def refuse_others_keys(options: RuntimeOptions) -> None:
    """Raises InputError if a setting belongs to a different runtime than the chosen one."""
    owners = {"provider": "onnxruntime", "hint": "openvino", "instruction_set": "native"}
    for key, owner in owners.items():
        is_set = getattr(options, key) != (default := getattr(RuntimeOptions, key))
        if is_set and options.name != owner and (options.name, owner) != ("auto", "native"):
            raise InputError(
                f"system.{key} only applies to --runtime {owner}. Use that runtime, or add "
                f"`system.{key} {default}` to the command, which also overrides a config file."
            )


def onnx_reader(network: "Network | GraphSource", options: RuntimeOptions) -> Runtime:
    """Starts ONNX Runtime or OpenVINO, whichever is named."""
    require(f"--runtime {options.name}", "onnx", options.name)
    if options.name == "openvino":
        from detection.runtimes.open_vino import OpenVinoRuntime

        return OpenVinoRuntime(network, options)
    from detection.runtimes.onnx_runtime import OnnxRuntime

    return OnnxRuntime(network, options)
