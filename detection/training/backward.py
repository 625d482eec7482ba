"""Forward and backward over a step's micro-batches, on a whole network or through a pipeline."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from detection.models.yolov4.mish import write_out_mish
from detection.models.yolov4.network import Network
from detection.runtimes.pipeline_stage import NetworkStage
from detection.runtimes.torch_network import autocast
from detection.utils.distributed import Group, World
from detection.utils.errors import notify

Objective = Callable[[Sequence[Tensor], int], Tensor]
"""From the maps of the micro-batch with that number to what is to be differentiated."""


class Backward(Protocol):
    own: nn.Module  # what this rank trains, under the network's own names

    def __call__(self, inputs: Sequence[Tensor], objective: Objective) -> None:
        """Adds to the gradients, and averages them over the replicas after the last input."""


class WholeBackward:
    def __init__(
        self,
        network: Network,
        replicas: Group,
        precision: str,
        device: torch.device,
        compiled: bool,
    ) -> None:
        self.own: nn.Module = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._precision, self._device = precision, device
        self._replicated = _replicated(self.own, replicas)
        if compiled:
            write_out_mish(network)
            logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # about CUDA
            notify("Compiling with Inductor. That takes minutes for each input size.")
        self._forward = (
            torch.compile(self._replicated, dynamic=False) if compiled else self._replicated
        )

    def __call__(self, inputs: Sequence[Tensor], objective: Objective) -> None:
        no_sync = getattr(self._replicated, "no_sync", nullcontext)
        for number, images in enumerate(inputs):
            with no_sync() if number < len(inputs) - 1 else nullcontext():
                with autocast(self._device, self._precision):
                    maps = self._forward(images)
                objective(maps, number).backward()


class PipelinedBackward:
    def __init__(self, stage: NetworkStage, world: World, micro_batches: int) -> None:
        from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

        self.own: nn.Module = stage.part
        self._is_first = world.pipeline.is_main
        self._objective: Objective
        # 1F1B holds fewer activations at once, and needs a micro-batch for each stage.
        kind = Schedule1F1B if micro_batches >= len(world.pipeline) else ScheduleGPipe
        self._schedule = kind(
            stage.as_pipeline_stage(_replicated(stage, world.replicas)),
            micro_batches,
            loss_fn=lambda maps, number: self._objective(maps, int(number)),
            scale_grads=False,
        )

    def __call__(self, inputs: Sequence[Tensor], objective: Objective) -> None:
        self._objective = objective
        images = [torch.cat(list(inputs)).contiguous()] if self._is_first else []
        self._schedule.step(*images, target=torch.arange(len(inputs)))


def _replicated(module: nn.Module, replicas: Group) -> nn.Module:
    """Wraps a module in DistributedDataParallel, if there are several replicas.

    Each replica's batch norms keep separate statistics, and the first replica's are saved.
    """
    if len(replicas) == 1 or not any(parameter.requires_grad for parameter in module.parameters()):
        return module
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    unsynced: dict[str, Any] = {
        "forward_sync_buffers" if is_renamed else "broadcast_buffers": False
    }
    return DistributedDataParallel(module, process_group=replicas.handle, **unsynced)
