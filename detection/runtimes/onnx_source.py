"""The ONNX graph that ONNX Runtime and OpenVINO start from."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from detection.errors import notify
from detection.export import onnx_network
from detection.extras import optional
from detection.models.network import Network
from detection.models.summary import head_sizes
from detection.models.tracing import fingerprint
from detection.runtimes.cache import cached
from detection.runtimes.protocol import BatchShape
from detection.structures import Size


def describe_int8(in_int8: int, convolutions: int) -> str:
    """From what a runtime reports of the graph that it really executes."""
    description = f"{in_int8} of {convolutions} convolutions in int8"
    if 2 * in_int8 < convolutions:
        notify(
            f"This runtime has only {description}. It computes the others in single precision, "
            "so int8 may be the slower."
        )
    return description


class OnnxSource:
    """Nothing is converted or quantised until a runtime finds its own cache entry missing."""

    def __init__(self, network: Network, precision: str, calibration: Any = None) -> None:
        self._network, self._precision, self._calibration = network, precision, calibration

    @cached_property
    def facts(self) -> dict[str, Any]:
        """All that decides the graph, for a cache's key."""
        facts = {"network": fingerprint(self._network), "precision": self._precision}
        if self._precision == "int8":
            facts |= self._calibration.facts | {"nncf": optional("nncf").__version__}
        return facts

    def graph(self) -> onnx.ModelProto:
        """From float images to raw head maps, with dynamic axes."""
        if self._precision != "int8":
            return onnx_network.network_model(self._network, self._precision)
        return cached(self.facts, ".onnx", self._quantize, onnx.load)

    def for_bytes(self, *, with_layers: bool = False) -> onnx.ModelProto:
        """From uint8 (batch, height, width, channels). `with_layers` makes each layer an output."""
        model = self.graph()
        onnx_network.take_bytes(model)
        if with_layers:
            onnx_network.expose_layers(model)
        return model

    def layer_of(self, node: str) -> str:
        """An optimiser names a head's convolution after the graph's output."""
        head = re.match(r"head([0-9]+)", node)
        return self._network.output_unit_names()[int(head[1])] if head else node

    def map_shapes(self, shape: BatchShape) -> list[tuple[int, ...]]:
        network = self._network
        grids = head_sizes(network, Size(shape[2], shape[1]))
        return [
            (shape[0], channels, grid.height, grid.width)
            for channels, grid in zip(network.head_channels, grids, strict=True)
        ]

    def _quantize(self, path: Path) -> None:
        from detection.export.quantization import quantize

        model = onnx_network.network_model(self._network, "single")
        onnx.save(quantize(model, self._network, self._calibration), path)
