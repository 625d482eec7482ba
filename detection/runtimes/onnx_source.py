"""A network of ours as the ONNX graph that ONNX Runtime and OpenVINO start from."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray

from detection.export import onnx_network
from detection.extras import optional
from detection.models.network import Network
from detection.models.summary import head_sizes
from detection.models.tracing import fingerprint
from detection.runtimes.cache import cached
from detection.runtimes.graph_source import Compile, GraphSource
from detection.runtimes.protocol import BatchShape
from detection.structures import Size


class OnnxSource(GraphSource):
    """Converts a YOLOv4 network to an ONNX graph, and quantises it if asked."""

    def __init__(self, network: Network, precision: str, calibration: Any = None) -> None:
        self._network, self._precision, self._calibration = network, precision, calibration

    @cached_property
    def facts(self) -> dict[str, Any]:
        entries = {"network": fingerprint(self._network), "precision": self._precision}
        if self._precision == "int8":
            entries |= self._calibration.facts | {"nncf": optional("nncf").__version__}
        return entries

    def graph(self) -> onnx.ModelProto:
        """Returns the graph from float images to raw head maps, with dynamic axes."""
        if self._precision != "int8":
            return onnx_network.network_model(self._network, self._precision)
        return cached(self.facts, ".onnx", self._quantize, onnx.load)

    def for_bytes(self, *, with_layers: bool = False) -> onnx.ModelProto:
        """Returns the graph with a uint8 (batch, height, width, channels) input.

        `with_layers` makes each layer an output too.
        """
        model = self.graph()
        onnx_network.take_bytes(model)
        if with_layers:
            onnx_network.expose_layers(model)
        return model

    def runnable(self, *, with_layers: bool = False) -> onnx.ModelProto:
        return self.for_bytes(with_layers=with_layers)

    def input_shapes(self, shape: BatchShape) -> dict[str, tuple[int, ...]]:
        return {onnx_network.BYTES: shape}

    def feed(self, images: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {onnx_network.BYTES: images}

    def int8_fault(self, compile_graph: Compile, shape: BatchShape | None) -> str | None:
        """Runs one calibration image, and measures both runtimes against the FP32 network."""
        from detection.export.int8_check import int8_errors

        image = self._calibration.resizer(self._calibration.samples[0].read())[0]
        if shape:
            image = cv2.resize(image, (shape[2], shape[1])).reshape(shape[1:]).astype(np.uint8)
        batch = image[None].repeat(shape[0] if shape else 1, axis=0)
        maps = [raw[:1] for raw in compile_graph(None)(batch)]
        scaled = batch[:1].transpose(0, 3, 1, 2) / np.float32(255)
        errors = int8_errors(maps, scaled, self._network, self.graph().SerializeToString())
        return None if errors.is_acceptable else str(errors)

    def layer_of(self, node: str) -> str:
        """Returns a node's layer. An optimiser renames a head's convolution after its output."""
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
