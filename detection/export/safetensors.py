"""Exporting a YOLOv4 network as a safetensors file that opens without a config."""

from pathlib import Path

import torch

from detection.models.opening import open_model
from detection.models.yolov4.checkpoints.safetensors_file import write_tensors
from detection.models.yolov4.model import YoloV4Model
from detection.models.yolov4.network import Network
from detection.processing.preprocessing import sample_batch
from detection.utils.errors import InputError


def export_safetensors(model: YoloV4Model, path: Path) -> list[str]:
    """Writes the file, and checks it by loading it. Returns the lines to print."""
    is_fused, network = model.settings.model.fuse_batch_norm, model.network()
    description = model.description(fused=is_fused)
    write_tensors(path, network.state_dict(), description)
    alone = {"model.weights": str(path), "model.fuse_batch_norm": is_fused}
    if not _are_identical(open_model(None, alone, "The export").network(), network, model):
        raise InputError("The exported file does not match the original model, so it was not kept.")
    state = "folded" if is_fused else "not folded"
    return [
        f"Batch norms are {state}. The file loads with --weights alone, without a config.",
        "Checked by loading the file again: its tensors, anchors and outputs match the original "
        "model exactly.",
    ]


@torch.no_grad()
def _are_identical(copy: Network, source: Network, model: YoloV4Model) -> bool:
    images = torch.from_numpy(sample_batch(1, model.preprocessor.size, source.input_channels))
    copy_tensors, source_tensors = (
        [*network.state_dict().values(), *network(images)] for network in (copy, source)
    )
    return (
        copy.heads == source.heads
        and len(copy_tensors) == len(source_tensors)
        and all(map(torch.equal, copy_tensors, source_tensors))
    )
