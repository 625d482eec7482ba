"""The YOLOv4 family: networks whose runtimes return one raw map per head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from detection.data.resizing import Placement
from detection.postprocess.batches import postprocess
from detection.postprocess.decoding import decode
from detection.postprocess.nms import Thresholds
from detection.structures import Detections, Head, Size


@dataclass
class YoloDecoder:
    """Decodes anchor-based heads, and applies the thresholds and NMS."""

    heads: tuple[Head, ...]
    thresholds: Thresholds

    def __call__(
        self, outputs: Sequence[Tensor], placements: Sequence[Placement]
    ) -> list[Detections]:
        maps = [raw[: len(placements)] for raw in outputs]  # a batch may have been padded
        return postprocess(maps, placements, self.heads, self.thresholds)

    def with_thresholds(self, confidence: float | None, iou: float | None) -> "YoloDecoder":
        return replace(self, thresholds=self.thresholds.changed(confidence, iou))

    def candidates(self, outputs: Sequence[Tensor], size: Size) -> Tensor:
        """Decodes every box of a batch, without thresholds: (batch, boxes, 5 + classes)."""
        return torch.stack([decode(maps, self.heads, size) for maps in zip(*outputs, strict=True)])
