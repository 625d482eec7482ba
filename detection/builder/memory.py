"""Estimating a job's memory, so that one that cannot fit is refused before it starts."""

import math
from collections.abc import Mapping
from typing import Any

import psutil

from detection.distributed import world
from detection.errors import InputError
from detection.machine import available_memory, cuda_is_available
from detection.runtimes.selection import prefers_cuda
from detection.sources.components import ModelInfo
from detection.structures import Size, as_size

# Peak memory on a CPU, measured on P5, YOLOv4-tiny and Yolo-Fastest: activations in units of the
# largest layer's output, and weights in units of their FP32 size.
_INFERENCE = {"native": (1.8, 3.0), "openvino": (4.0, 2.5), "onnxruntime": (5.0, 2.5)}
_IN_TORCH = 3.5, 1.2
# In training, activations are in units of all layers' outputs together.
_KEPT, _RECOMPUTED, _TRAINED_WEIGHTS = 3.0, 1.1, 5.0
_USUAL_STRIDE = 128  # every multiple of it suits every published network


def require_memory(model: ModelInfo, batch_size: int = 1, *, is_loaded: bool = False) -> None:
    """Refuses to run a model on batches that the memory cannot hold.

    Args:
        is_loaded: The process may already hold the weights, and the memory of earlier runs.
    """
    settings = model.settings
    if not model.summarize or (runtime := _runtime_on_cpu(settings)) is None:
        return
    per_layer, per_weight = _INFERENCE.get(runtime, _IN_TORCH)
    size = as_size(settings["model.image_size"])
    if not (layers := model.summarize(size)):
        return
    copies = settings["benchmark.streams"] if settings["benchmark.scenario"] != "none" else 1
    weights = 4 * per_weight * copies * sum(layer.parameters for layer in layers)
    image = 4 * per_layer * copies * max(math.prod(layer.shape) for layer in layers)
    held = psutil.Process().memory_info().rss if is_loaded else 0
    _require(settings, weights, image, size, batch_size, held)


def require_training_memory(model: ModelInfo, size: Size, batch_size: int) -> None:
    """Refuses to train on micro-batches that the memory cannot hold."""
    settings = model.settings
    if not model.summarize or _runtime_on_cpu(settings) is None:
        return
    layers, stages = model.summarize(size), len(world().pipeline)
    is_lean = settings["model.recomputation_ckpts"] or settings["training.frozen"]
    outputs = sum(math.prod(layer.shape) for layer in layers)
    image = 4 * (_RECOMPUTED if is_lean else _KEPT) * outputs / stages
    weights = 4 * _TRAINED_WEIGHTS * sum(layer.parameters for layer in layers) / stages
    _require(settings, weights, image, size, batch_size)


def _runtime_on_cpu(settings: Mapping[str, Any]) -> str | None:
    """None on another device, which reports a lack of its own memory itself."""
    name, precision = settings["system.runtime"], settings["model.precision"]
    device = settings["system.device"].lower()
    if device == "auto":
        is_cuda = prefers_cuda(name, precision, settings["system.provider"])
        device = "cuda" if is_cuda and cuda_is_available() else "cpu"
    if name == "auto":
        by_precision = {"int8": "openvino"} | dict.fromkeys(("auto", "single", "int16"), "native")
        name = by_precision.get(precision, "eager")
    return name if device == "cpu" else None


def _require(
    settings: Mapping[str, Any], weights: float, image: float, size: Size, batch: int, held: int = 0
) -> None:
    allowed = settings["system.memory_mb"] << 20
    room = allowed or held + available_memory() / world().local_size
    if (needed := weights + batch * image) <= room:
        return
    images = 0.9 * (room - weights) / image  # that fit, with a margin
    scale = math.sqrt(max(images, 0) / batch)
    width, height = (int(side * scale) // _USUAL_STRIDE * _USUAL_STRIDE for side in size)
    fixes = [f"--batch-size {int(images)}"] if images >= 1 else []
    if min(width, height):
        fixes.append(f"--image-size {width}" + (f"x{height}" if width != height else ""))
    raise InputError(
        f"A batch of {batch} at {size} needs about {needed / 2**30:,.1f} GB of memory, and "
        f"{room / 2**30:,.1f} GB is {'allowed' if allowed else 'available'}. "
        f"Use {' or '.join(fixes) or 'a smaller model, size or batch'}. To try it anyway, set "
        f"`system.memory_mb {math.ceil(needed / 2**20)}`."
    )
