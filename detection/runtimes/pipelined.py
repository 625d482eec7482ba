"""A network cut across ranks. The first rank runs the job, and the others serve it."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import ScheduleGPipe

from detection.models.model import Model
from detection.models.yolov4.network import Network
from detection.runtimes import torch_network
from detection.runtimes.pipeline_stage import NetworkStage
from detection.runtimes.protocol import Runtime, RuntimeInfo, RuntimeOptions, Span
from detection.structures import BatchShape
from detection.utils.arrays import Array, as_tensor
from detection.utils.distributed import Group, world
from detection.utils.errors import InputError


def start(model: Model, options: RuntimeOptions) -> Runtime:
    if options.shapes_vary:
        raise InputError(
            "A pipeline needs one fixed shape, and --resize rect gives each image its own. "
            "Give --resize letterbox."
        )
    wanted, device = model.settings.model, torch.device(options.device)
    shape = wanted.micro_batch_size, *wanted.input_size[::-1], wanted.input_channels
    return PipelinedRuntime(
        model.network(), options.pipeline_splits, shape, world().pipeline, options.precision, device
    )


class PipelinedRuntime(Runtime):
    """Runs a network as a pipeline. Each image is a micro-batch, so the stages overlap."""

    def __init__(
        self,
        network: Network,
        splits: Sequence[str],
        shape: BatchShape,
        pipeline: Group,
        precision: str,
        device: torch.device,
    ) -> None:
        self._batch_size, height, width, channels = shape
        self._pipeline, self._precision, self._device = pipeline, precision, device
        self._threads = torch.get_num_threads()
        one = 1, channels, height, width
        self._stage = NetworkStage(network.eval(), splits, one, pipeline, precision, device)
        self._schedule = ScheduleGPipe(self._stage.as_pipeline_stage(), self._batch_size)

    @property
    def info(self) -> RuntimeInfo:
        details = {"pipeline": f"{len(self._pipeline)} stages"}
        details |= torch_network.describe_device(self._device)
        return RuntimeInfo("eager", self._precision, str(self._device), self._threads, details)

    def __call__(self, images: Array) -> list[Tensor]:
        self._another_batch_follows(True)
        padding = images[:1].repeat(self._batch_size - len(images), axis=0)
        batch = (
            as_tensor(np.concatenate([images, padding])).to(self._device).permute(0, 3, 1, 2) / 255
        )
        self._step(batch.contiguous())
        maps = [
            torch.empty(self._batch_size, *shape[1:], device=self._device)
            for shape in self._stage.shapes[-1]
        ]
        for raw in maps:
            dist.recv(raw, self._pipeline.ranks[-1], self._pipeline.handle)
        torch_network.wait_for(self._device)
        return [raw[: len(images)] for raw in maps]

    def serve(self) -> None:
        """Runs a later stage's part of each batch, until the first stage calls `dismiss`."""
        while self._another_batch_follows(False):
            for raw in self._step() or ():
                dist.send(raw, self._pipeline.ranks[0], self._pipeline.handle)

    def dismiss(self) -> None:
        self._another_batch_follows(False)

    def profile(self, images: Array, runs: int) -> list[list[Span]]:
        raise InputError(
            "A pipeline cannot be profiled. To use --profile-dir, run in a single process."
        )

    def peak_device_memory_mb(self) -> float | None:
        return torch_network.peak_memory_mb(self._device)

    def _another_batch_follows(self, says_so: bool) -> bool:
        return bool(self._pipeline.sum(torch.tensor([int(says_so)])))

    @torch.no_grad()
    def _step(self, *batch: Tensor) -> Sequence[Tensor] | None:
        with torch_network.on_device(self._device, 1):
            return self._schedule.step(*batch)
