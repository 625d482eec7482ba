"""Comparing two detectors on images: outputs, detections, and layer by layer."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from detection.alignment.boxes import match_detections, match_lists
from detection.alignment.difference import Difference
from detection.alignment.outputs import Outputs
from detection.detector import Detector
from detection.errors import InputError
from detection.structures import Image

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
_FLOOR = 0.01  # without objects all scores are near 0, where runtimes only approximate a sigmoid


@dataclass
class Alignment:
    tolerance: float
    images: int = 0
    heads: dict[str, Difference] = field(default_factory=dict)  # or other dense outputs
    detections: Counter[str] = field(default_factory=Counter)
    layers: dict[str, Difference] = field(default_factory=dict)  # on the worst image, in order
    hidden: dict[str, list[str]] = field(default_factory=dict)  # unexposed layers before each

    @property
    def first_layer_past(self) -> str | None:
        return next(
            (
                name
                for name, difference in self.layers.items()
                if difference.relative > self.tolerance
            ),
            None,
        )

    @property
    def is_mostly_tied(self) -> bool:
        """Ties are rare. Where no outputs can be compared, many of them are a difference."""
        return not self.heads and self.detections["tied"] > self.detections["same"]

    @property
    def passes(self) -> bool:
        heads_agree = all(head.relative <= self.tolerance for head in self.heads.values())
        boxes_agree = not (self.detections["different"] or self.is_mostly_tied)
        return heads_agree and boxes_agree and not self.first_layer_past


def align(
    subject: Detector, reference: Detector, images: Iterable[Image], tolerance: float
) -> Alignment:
    """Compares outputs, detections and layers, as far as both sides have them.

    Two YOLOv4 networks get the reference's input bytes. Otherwise each side prepares its own.
    """
    models = subject.model, reference.model
    # A list of detections does not show how many classes there are.
    are_counted = all(x.class_names or x.postprocessing.nms == "yolometer" for x in models)
    if are_counted and subject.classes != reference.classes:
        raise InputError(
            f"The two sides have {subject.classes} and {reference.classes} classes. Compare one "
            "network; `sweep --models` compares different ones."
        )
    is_packaged = [model.preprocessing is not None for model in models]
    preprocessor = (subject if any(is_packaged) else reference).preprocessor
    result = Alignment(tolerance)
    slack = min(_SLACK_PER_TOLERANCE * tolerance, _MOST_SLACK)
    worst: tuple[tuple[float, int], Tensor, Tensor] | None = None
    for image in images:
        actual = Outputs.of(subject, image, preprocessor)
        expected = Outputs.of(reference, image, reference.preprocessor)
        differences = _differences(actual, expected)
        for name, difference in differences.items():
            result.heads[name] = difference.worst(result.heads.get(name, Difference()))
        largest = max((difference.relative for difference in differences.values()), default=0)
        counts = _detections(actual, expected, slack) if largest < torch.inf else Counter()
        result.detections += counts
        if worst is None or (largest, counts["different"]) > worst[0]:
            worst = (largest, counts["different"]), actual.batch, expected.batch
        result.images += 1
    # A network's layers end after their activations, and a file's before them.
    if worst is not None and is_packaged[0] == is_packaged[1]:
        _compare_layers(subject, reference, worst[1], worst[2], result)
    if not (result.heads or result.layers or result.detections):
        raise InputError(
            "Only detections can be compared for these models, and neither found any. Give --data "
            "images with objects that they know."
        )
    return result


def _differences(subject: Outputs, reference: Outputs) -> dict[str, Difference]:
    if subject.placement.canvas != reference.placement.canvas:
        raise InputError(
            f"The subject's input is {subject.placement.canvas}, and the reference's is "
            f"{reference.placement.canvas}. Give both the same --image-size and --resize."
        )
    if (actual := subject.heads()) and (expected := reference.heads()):
        if len(actual) != len(expected):
            raise InputError("The two sides have other heads. Compare one network.")
        differences = map(Difference.between, actual.values(), expected.values())
        return dict(zip(expected, differences, strict=True))
    if not (subject.is_finite and reference.is_finite):
        return {"values that are not finite": Difference(torch.inf, torch.inf)}
    (encoding, actual), (expected_encoding, expected) = subject.dense(), reference.dense()
    shapes = [{name: field.shape for name, field in side.items()} for side in (actual, expected)]
    if encoding != expected_encoding or shapes[0] != shapes[1]:
        return {}
    return {name: Difference.between(actual[name], expected[name], _FLOOR) for name in expected}


def _detections(subject: Outputs, reference: Outputs, slack: float) -> Counter[str]:
    if subject.heads() and reference.heads() and (thresholds := reference.detector.thresholds):
        return match_detections(subject.candidates(), reference.candidates(), thresholds, slack)
    return match_lists(subject.listed(), reference.listed(), slack)


def _compare_layers(
    subject: Detector, reference: Detector, batch: Tensor, its_batch: Tensor, result: Alignment
) -> None:
    if not (actual := subject.runtime.layer_outputs(batch)):
        return
    expected = reference.runtime.layer_outputs(its_batch)
    skipped: list[str] = []
    for name in max(expected, actual, key=len):
        if name in actual and name in expected:
            result.layers[name] = Difference.between(actual[name][:1], expected[name][:1])
            result.hidden[name], skipped = skipped, []
        else:
            skipped.append(name)
