"""The memory that a forward and backward pass adds, with and without recomputation checkpoints.

Each case runs in a new process. It needs Linux, where a process can reset its own peak.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from detection.cli.arguments import key_value_pairs
from detection.models.opening import open_model
from detection.models.yolov4.recomputation import recompute_in_backward
from detection.utils.errors import notices
from detection.utils.machine import peak_memory_mb


def one_step(config: str, settings: dict[str, Any]) -> tuple[float, float, list[Any]]:
    """Megabytes added to the peak (gradients included), seconds, and the gradients."""
    notices.disabled = True
    model = open_model(config, settings | {"model.fuse_batch_norm": False}, "The settings")
    network, size = model.network().train(), model.settings.model.input_size
    recompute_in_backward(network, model.settings.model.recomputation_ckpts)
    shape = model.settings.model.micro_batch_size, network.input_channels, size.height, size.width
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0))

    Path("/proc/self/clear_refs").write_text("5")  # the peak becomes the present size
    before, start = peak_memory_mb() or 0, time.perf_counter()
    torch.stack([raw.square().mean() for raw in network(images)]).sum().backward()
    added, seconds = (peak_memory_mb() or 0) - before, time.perf_counter() - start
    return added, seconds, [parameter.grad.numpy() for parameter in network.parameters()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="yolov4_p5.yaml")
    parser.add_argument("settings", nargs="*", metavar="KEY VALUE", help="config keys")
    args = parser.parse_args()
    settings = key_value_pairs(args.settings)

    cases = {"none": settings | {"model.recomputation_ckpts": []}, "the config's": settings}
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        results = [pool.submit(one_step, args.config, case).result() for case in cases.values()]
    rows = [(name, *result[:2]) for name, result in zip(cases, results, strict=True)]
    print(tabulate(rows, ("Checkpoints", "Added MB", "Seconds"), "github", ("", ".0f", ".1f")))
    (plain_mb, _, plain), (recomputed_mb, _, recomputed) = results
    difference = max(abs(a - b).max() for a, b in zip(plain, recomputed, strict=True))
    print(f"\nRecomputation needs {recomputed_mb / plain_mb:.0%} of the memory.")
    print(f"The largest difference between gradients is {difference:g}.")


if __name__ == "__main__":
    main()
