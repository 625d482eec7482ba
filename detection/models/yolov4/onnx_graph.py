"""A YOLOv4 network as the ONNX graph that runtimes take."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import cv2
import numpy as np
import onnx

from detection.models.exported.outline import Port, Signature
from detection.models.onnx.builder import INPUT
from detection.models.onnx.graph import LAYER_PREFIX, OnnxGraph
from detection.models.yolov4.network import Network
from detection.models.yolov4.summary import head_sizes
from detection.models.yolov4.to_onnx import BYTES, network_model, take_bytes
from detection.models.yolov4.tracing import fingerprint
from detection.processing.anchor_heads import YoloDecoder
from detection.processing.nms import Thresholds
from detection.structures import BatchShape, Size
from detection.utils.arrays import Array

if TYPE_CHECKING:  # it is slow to import
    from detection.models.calibration import Calibration


class NetworkGraph(OnnxGraph):
    """Converts a network on demand. As in every runtime, it takes bytes with the channels last."""

    def __init__(
        self, network: Network, precision: str, calibration: "Calibration | None" = None
    ) -> None:
        self.network, precision = network, "single" if calibration else precision
        super().__init__(
            name="the network",
            load=partial(network_model, network, precision),
            source={"network": fingerprint(network), "precision": precision},
            signature=Signature(Port(INPUT, "float32", (None, network.input_channels, None, None))),
            outputs=[f"head{index}" for index in range(len(network.heads))],
            classes=network.classes,
            decode=YoloDecoder(network.heads, Thresholds()),
            calibration=calibration,
        )

    @property
    def dtype(self) -> str:
        return "uint8"

    def runnable(self, *, with_layers: bool = False) -> onnx.ModelProto:
        model = super().runnable(with_layers=with_layers)
        take_bytes(model)
        return model

    def input_shapes(self, shape: BatchShape) -> dict[str, tuple[int, ...]]:
        return {BYTES: shape}

    def feed(self, images: Array) -> dict[str, Array]:
        return {BYTES: images}

    def planes(self, images: Array) -> Array:
        return images.transpose(0, 3, 1, 2) / np.float32(255)

    def output_shapes(self, shape: BatchShape) -> list[tuple[int, ...]]:
        grids = head_sizes(self.network, Size(shape[2], shape[1]))
        return [
            (shape[0], channels, grid.height, grid.width)
            for channels, grid in zip(self.network.head_channels, grids, strict=True)
        ]

    def layer_of(self, node: str) -> str:
        """Returns a node's layer. An optimiser renames a head's convolution after its output."""
        head = re.match(r"head([0-9]+)", node)
        return self.network.output_unit_names()[int(head[1])] if head else node

    @contextmanager
    def explaining(self, runtime: str, shape: BatchShape | None = None) -> Iterator[None]:
        yield  # a failure on a graph of our own is a bug, and no fault of the user's

    def _layers(self, model: onnx.ModelProto) -> dict[str, str]:
        (layers,) = (entry.value for entry in model.metadata_props if entry.key == "layers")
        return {LAYER_PREFIX + name: value for name, value in json.loads(layers).items()}

    def _heads(self, model: onnx.ModelProto) -> list[str]:
        heads = tuple(f"{name}." for name in self.network.output_unit_names())
        names = (node.name for node in model.graph.node)
        return [name for name in names if name.startswith(heads) or name in self.outputs]

    def _probes(self, model: onnx.ModelProto) -> dict[str, str]:
        return {name: name for name in self.outputs}

    def _trial_batch(self, shape: BatchShape | None) -> Array:
        assert self.calibration is not None
        image = self.calibration.resizer(self.calibration.samples[0].read())[0]
        if shape:
            image = cv2.resize(image, (shape[2], shape[1])).reshape(shape[1:]).astype(np.uint8)
        return image[None].repeat(shape[0] if shape else 1, axis=0)
