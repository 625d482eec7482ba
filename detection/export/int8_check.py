"""Checking that a runtime computes a quantised graph correctly."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from detection.export.int8_tolerance import Int8Errors, relative_error
from detection.export.onnx_network import INPUT
from detection.export.session import open_session
from detection.models.network import Network

Array = NDArray[Any]


@torch.no_grad()
def int8_errors(
    maps: Sequence[Array], images: Array, network: Network, quantized: bytes
) -> Int8Errors:
    """Measures the head maps that a runtime computed from the `quantized` graph for `images`.

    The images are float32 (batch, channels, height, width), from 0 to 1.
    """
    exact = [raw.numpy() for raw in network(torch.from_numpy(images))]
    reference = open_session(quantized).run(None, {INPUT: images})
    return Int8Errors(relative_error(maps, exact), relative_error(reference, exact))


def opencv_verdict(
    exported: onnx.ModelProto, images: Array, network: Network, quantized: bytes
) -> str:
    """Runs an int8 export in the installed OpenCV. Returns a sentence on whether it is correct."""
    name = f"OpenCV {cv2.__version__}"
    if int(cv2.__version__.partition(".")[0]) < 5:
        return (
            f"The model was NOT checked in OpenCV: the check needs OpenCV 5, but {name} is "
            "installed."
        )
    model = onnx.ModelProto()
    model.CopyFrom(exported)
    heads = [f"head{index}" for index in range(len(network.heads))]
    others = [output.name for output in model.graph.output if output.name not in heads]
    if others:
        model.graph.output.extend(
            onnx.helper.make_tensor_value_info(head, onnx.TensorProto.FLOAT, None) for head in heads
        )
    try:
        reader = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
        reader.setInput(images)
        maps = reader.forward(heads + others)[: len(heads)]
    except cv2.error as error:
        cause = str(error).strip().rpartition("error: ")[2].partition("\n")[0][:120]
        return f"The model does NOT run in {name} ({cause}). For OpenCV, export in FP32."
    errors = int8_errors(maps, images, network, quantized)
    if not errors.is_acceptable:
        return f"The model gives WRONG results in {name}: {errors}. For OpenCV, export in FP32."
    return f"Checked in {name}: {errors}."
