"""The YOLOv4 family: networks whose runtimes return one raw map per head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from detection.arrays import ArrayOrTensor, as_array, as_tensor
from detection.data.resizing import Placement
from detection.postprocess.batches import postprocess
from detection.postprocess.nms import Thresholds
from detection.structures import Detections, Head, Size


@dataclass
class YoloDecoder:
    """Decodes anchor-based heads, and applies the thresholds and NMS."""

    heads: tuple[Head, ...]
    thresholds: Thresholds

    def __call__(
        self, outputs: Sequence[ArrayOrTensor], placements: Sequence[Placement]
    ) -> list[Detections]:
        maps = [raw[: len(placements)] for raw in outputs]  # a batch may have been padded
        return postprocess(maps, placements, self.heads, self.thresholds)

    def with_thresholds(self, confidence: float | None, iou: float | None) -> "YoloDecoder":
        return replace(self, thresholds=self.thresholds.changed(confidence, iou))

    def candidates(self, outputs: Sequence[ArrayOrTensor], size: Size) -> NDArray[np.float32]:
        """Decodes every box of a batch, without thresholds: (batch, boxes, 5 + classes)."""
        from detection.postprocess.decoding import decode

        images = zip(*map(as_tensor, outputs), strict=True)
        return np.stack([as_array(decode(maps, self.heads, size)) for maps in images])
