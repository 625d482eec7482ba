"""Comparing two detectors on images: heads, detections, and layer by layer."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from detection.alignment.boxes import match_detections
from detection.alignment.difference import Difference
from detection.detector import Detector
from detection.errors import InputError
from detection.postprocess.decoding import decode
from detection.sources.yolov4 import YoloDecoder
from detection.structures import Image, Size

# Relative errors that rounding alone explains, by the coarser side's precision.
TOLERANCES = {
    "single": 1e-4,
    "int16": 1e-2,
    "mixed": 2e-2,
    "half": 2e-2,
    "bfloat16": 0.15,
    "int8": 0.4,
}
_SLACK_PER_TOLERANCE, _MOST_SLACK = 50, 0.75


@dataclass
class Alignment:
    tolerance: float
    images: int = 0
    heads: dict[str, Difference] = field(default_factory=dict)  # the worst over the images
    detections: Counter[str] = field(default_factory=Counter)
    layers: dict[str, Difference] = field(default_factory=dict)  # on the worst image, in order
    hidden: dict[str, list[str]] = field(default_factory=dict)  # unexposed layers before each

    @property
    def first_layer_past(self) -> str | None:
        return next(
            (name for name, each in self.layers.items() if each.relative > self.tolerance), None
        )

    @property
    def passes(self) -> bool:
        heads_agree = all(each.relative <= self.tolerance for each in self.heads.values())
        return heads_agree and not self.detections["different"] and not self.first_layer_past


def align(
    subject: Detector, reference: Detector, images: Iterable[Image], tolerance: float
) -> Alignment:
    """Both get the reference's input bytes."""
    our_decoder, their_decoder = _decoder(subject), _decoder(reference)
    if (len(our_decoder.heads), subject.classes) != (len(their_decoder.heads), reference.classes):
        raise InputError("The two sides have other heads or classes. Compare one network.")
    result = Alignment(tolerance)
    slack = min(_SLACK_PER_TOLERANCE * tolerance, _MOST_SLACK)
    worst: tuple[float, Tensor] | None = None
    for image in images:
        resized, placement = reference.preprocessor(image)
        batch = torch.tensor(resized[None])
        ours, theirs = (
            [raw[0].cpu() for raw in side.runtime(batch)] for side in (subject, reference)
        )
        differences = list(map(Difference.between, ours, theirs))
        for index, (head, difference) in enumerate(
            zip(their_decoder.heads, differences, strict=True)
        ):
            name = f"head {index}, stride {head.stride}"
            result.heads[name] = difference.worst(result.heads.get(name, Difference()))
        largest = max(difference.relative for difference in differences)
        if largest < torch.inf:
            result.detections += _detections(
                our_decoder, their_decoder, ours, theirs, placement.canvas, slack
            )
        if worst is None or largest > worst[0]:
            worst = largest, batch
        result.images += 1
    if worst is not None:
        _compare_layers(subject, reference, worst[1], result)
    return result


def _decoder(detector: Detector) -> YoloDecoder:
    if not isinstance(detector.decoder, YoloDecoder):
        raise InputError(f"{detector.model.name} has no heads to compare.")
    return detector.decoder


def _detections(
    subject: YoloDecoder,
    reference: YoloDecoder,
    ours: list[Tensor],
    theirs: list[Tensor],
    size: Size,
    slack: float,
) -> Counter[str]:
    candidates = decode(ours, subject.heads, size), decode(theirs, reference.heads, size)
    return match_detections(*candidates, reference.thresholds, slack)


def _compare_layers(
    subject: Detector, reference: Detector, batch: Tensor, result: Alignment
) -> None:
    if not (ours := subject.runtime.layer_outputs(batch)):
        return
    theirs = reference.runtime.layer_outputs(batch)
    skipped: list[str] = []
    for name in max(theirs, ours, key=len):
        if name in ours and name in theirs:
            result.layers[name] = Difference.between(ours[name], theirs[name])
            result.hidden[name], skipped = skipped, []
        else:
            skipped.append(name)
