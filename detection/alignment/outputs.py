"""What a detector gave for one image, in the forms in which two of them can be compared."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from detection.alignment.boxes import Listed
from detection.data.resizing import Placement, Preprocessor
from detection.detector import Detector
from detection.postprocess.decoding import decode
from detection.postprocess.layouts import LayoutDecoder
from detection.postprocess.nms import Thresholds
from detection.sources.yolov4 import YoloDecoder
from detection.structures import Image

_MOST_CANDIDATES = 20_000
_UNKNOWN_IOU = 0.45  # for a model that does not tell its NMS's: the lowest that is usual
_BOXES, _OBJECTNESS, _SCORES = "boxes", "objectness", "class scores"


@dataclass(frozen=True)
class Outputs:
    """A detector's outputs for a batch of one image. Any further rows are padding."""

    detector: Detector
    batch: Tensor
    placement: Placement
    tensors: list[Tensor]

    @classmethod
    def of(cls, detector: Detector, image: Image, preprocessor: Preprocessor) -> "Outputs":
        pixels, placement = preprocessor(image)
        batch = torch.tensor(pixels[None])
        tensors = [torch.as_tensor(output).cpu() for output in detector.runtime(batch)]
        return cls(detector, batch, placement, tensors)

    @property
    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.tensors)

    def heads(self) -> dict[str, Tensor]:
        """The raw maps of anchor-based heads, if the model gives those."""
        if not isinstance(decoder := self.detector.decoder, YoloDecoder):
            return {}
        pairs = enumerate(zip(decoder.heads, self.tensors, strict=True))
        return {f"head {i}, stride {head.stride}": raw[0].float() for i, (head, raw) in pairs}

    def candidates(self) -> Tensor:
        """Every box of such heads, as `decode` gives them."""
        assert isinstance(self.detector.decoder, YoloDecoder)
        maps = list(self.heads().values())
        return decode(maps, self.detector.decoder.heads, self.placement.canvas)

    def dense(self) -> tuple[object, dict[str, Tensor]]:
        """The outputs whose rows have a fixed order, after what says how they are encoded.

        Boxes and scores are apart, since an error in scores would vanish beside pixels. A model
        without NMS of ours has none: it selects its best rows, so a tie changes their order.
        """
        decoder = self.detector.decoder
        if isinstance(decoder, YoloDecoder):
            parts = self.candidates().split([4, 1, self.detector.classes], dim=1)
            fields = dict(zip((_BOXES, _OBJECTNESS, _SCORES), parts, strict=True))
            return ("centres", False, "none"), fields
        if not isinstance(decoder, LayoutDecoder) or decoder.layout.nms != "yolometer":
            return None, {}
        layout, fields = decoder.layout, {}
        wanted = (
            (_BOXES, layout.boxes, 4),
            (_OBJECTNESS, layout.objectness, 1),
            (_SCORES, layout.scores, decoder.classes),
        )
        for name, field, width in () if layout.labels else wanted:
            if field is not None:
                tensor = self.tensors[field.output]
                table = (tensor[0] if layout.has_batch_axis else tensor).flatten(1)
                table = table.T if layout.is_transposed else table
                fields[name] = table[:, field.column : field.column + width]
        return (layout.box_format, layout.in_fractions, layout.activation), fields

    def listed(self) -> Listed:
        """The detections, and the boxes that just failed to be among them."""
        decoder, built_in = self.detector.decoder, self.detector.model.postprocessing
        (kept,) = decoder(self.tensors, [self.placement])
        thresholds = decoder.thresholds
        if built_in.nms == "model" or thresholds is None:
            asked = thresholds or Thresholds()
            is_full = len(kept) >= min(
                asked.max_detections, built_in.max_detections or len(kept) + 1
            )
            cut = max(asked.score, built_in.score or 0, built_in.objectness or 0)
            lowest = max(cut, float(kept.scores.min()) if is_full else 0)
            return Listed(kept, kept, lowest, built_in.iou or _UNKNOWN_IOU)
        score = 0.0 if built_in.nms == "none" else thresholds.score / 2
        lenient = copy.copy(decoder)
        lenient.thresholds = Thresholds(0, score, 1, None, _MOST_CANDIDATES)  # type: ignore[misc]
        (candidates,) = lenient(self.tensors, [self.placement])
        is_cut = built_in.nms == "none" and len(candidates)  # by the model, to its best rows
        return Listed(kept, candidates, float(candidates.scores.min()) if is_cut else score)
