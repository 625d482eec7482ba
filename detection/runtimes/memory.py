"""Estimating a job's memory, so that one that cannot fit is refused before it starts."""

import math
from collections.abc import Sequence

import psutil

from detection.config.settings import Settings
from detection.models.model import ModelInfo
from detection.runtimes.choice import is_on_cpu
from detection.runtimes.protocol import RuntimeOptions
from detection.structures import LayerSummary, Size
from detection.utils.distributed import world
from detection.utils.errors import InputError
from detection.utils.machine import available_memory

# Peak memory on a CPU, measured on P5, YOLOv4-tiny and Yolo-Fastest: activations in units of the
# largest layer's output, and weights in units of their FP32 size.
_INFERENCE = {"native": (1.8, 3.0), "openvino": (4.0, 2.5), "onnxruntime": (5.0, 2.5)}
_IN_TORCH = 3.5, 1.2
# In training, activations are in units of all layers' outputs together.
_KEPT, _RECOMPUTED, _TRAINED_WEIGHTS = 3.0, 1.1, 5.0
_USUAL_STRIDE = 128  # every multiple of it suits every published network


def require_memory(
    model: ModelInfo,
    settings: Settings,
    runtime: RuntimeOptions,
    batch_size: int = 1,
    *,
    is_loaded: bool = False,
) -> None:
    """Refuses to run a model on batches that the memory cannot hold.

    Args:
        is_loaded: The process may already hold the weights, and the memory of earlier runs.
    """
    size = settings.model.input_size
    # Another device reports a lack of its own memory itself.
    if not (model.summarize and is_on_cpu(runtime) and (layers := model.summarize(size))):
        return
    per_layer, per_weight = _INFERENCE.get(runtime.name, _IN_TORCH)
    copies = settings.benchmark.streams if settings.scenario else 1
    weights = 4 * per_weight * copies * sum(layer.parameters for layer in layers)
    image = 4 * per_layer * copies * max(math.prod(layer.shape) for layer in layers)
    held = psutil.Process().memory_info().rss if is_loaded else 0
    _require(settings, weights, image, size, batch_size, held)


def require_training_memory(
    layers: Sequence[LayerSummary], settings: Settings, size: Size, batch_size: int
) -> None:
    """Refuses to train on a CPU in micro-batches that the memory cannot hold."""
    stages = len(world().pipeline)
    is_lean = settings.model.recomputation_ckpts or settings.training.frozen
    outputs = sum(math.prod(layer.shape) for layer in layers)
    image = 4 * (_RECOMPUTED if is_lean else _KEPT) * outputs / stages
    weights = 4 * _TRAINED_WEIGHTS * sum(layer.parameters for layer in layers) / stages
    _require(settings, weights, image, size, batch_size)


def _require(
    settings: Settings, weights: float, image: float, size: Size, batch: int, held: int = 0
) -> None:
    allowed = settings.system.memory_mb << 20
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
