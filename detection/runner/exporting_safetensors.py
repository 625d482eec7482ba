"""Exporting a model as a safetensors file that loads without a config."""

from pathlib import Path

import torch

from detection.builder.network import build_network, description_of
from detection.builder.parts import build_resizer
from detection.builder.setup import Setup, resolve_setup
from detection.checkpoints.safetensors_file import write_tensors
from detection.data.scenes import sample_batch
from detection.errors import InputError
from detection.models.network import Network


def export_safetensors(setup: Setup, path: Path) -> list[str]:
    """Writes the file, and checks it by loading it. Returns the lines to print."""
    is_fused, network = setup.settings["model.fuse_batch_norm"], build_network(setup)
    description = description_of(setup, fused=is_fused)
    write_tensors(path, network.state_dict(), description)
    alone = {"model.weights": str(path), "model.fuse_batch_norm": is_fused}
    if not _are_identical(build_network(resolve_setup(None, alone, "The export")), network, setup):
        raise InputError("The exported file does not match the original model, so it was not kept.")
    state = "folded" if is_fused else "not folded"
    return [
        f"Batch norms are {state}. The file loads with --weights alone, without a config.",
        "Checked by loading the file again: its tensors, anchors and outputs match the original "
        "model exactly.",
    ]


@torch.no_grad()
def _are_identical(copy: Network, source: Network, setup: Setup) -> bool:
    images = torch.from_numpy(
        sample_batch(1, build_resizer(setup.config, source).size, source.input_channels)
    )
    copy_tensors, source_tensors = (
        [*network.state_dict().values(), *network(images)] for network in (copy, source)
    )
    return (
        copy.heads == source.heads
        and len(copy_tensors) == len(source_tensors)
        and all(map(torch.equal, copy_tensors, source_tensors))
    )
