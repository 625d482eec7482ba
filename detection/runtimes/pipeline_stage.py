"""This rank's stage of a network, as torch.distributed.pipelining takes it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detection.models.yolov4.network import Network
from detection.models.yolov4.staging import cut_into_stages, shapes_between
from detection.runtimes.torch_network import autocast
from detection.utils.distributed import Group


class NetworkStage(nn.Module):
    """One pipeline stage. Values between stages are contiguous FP32, in any precision."""

    def __init__(
        self,
        network: Network,
        splits: Sequence[str],
        shape: Sequence[int],
        pipeline: Group,
        precision: str,
        device: torch.device,
    ) -> None:
        """`shape` is a micro-batch's: (images, channels, height, width)."""
        super().__init__()
        stages = cut_into_stages(network, splits)
        self.shapes = shapes_between(stages, shape)
        self.part = stages[pipeline.place].to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._pipeline, self._precision, self._device = pipeline, precision, device

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with autocast(self._device, self._precision):
            outputs = self.part(*(x.contiguous(memory_format=torch.channels_last) for x in inputs))
        sent = [output.float().contiguous() for output in outputs]
        if not torch.is_grad_enabled():
            return tuple(sent)
        # The next stage sends a gradient for each, even for the output of frozen layers.
        return tuple(x if x.requires_grad else x.detach().requires_grad_() for x in sent)

    def as_pipeline_stage(self, wrapped: nn.Module | None = None) -> Any:
        """Wraps this as a PipelineStage. Passing the shapes saves torch a run on dummy values."""
        from torch.distributed.pipelining import PipelineStage  # it takes seconds to import

        place, learns = self._pipeline.place, wrapped is not None

        def examples(boundary: int) -> tuple[Tensor, ...]:
            return tuple(
                torch.empty(shape, device="meta", requires_grad=learns and boundary > 0)
                for shape in self.shapes[boundary]
            )

        return PipelineStage(
            self if wrapped is None else wrapped,
            place,
            len(self._pipeline),
            self._device,
            examples(place),
            examples(place + 1),
            group=self._pipeline.handle,
        )
