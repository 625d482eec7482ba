"""Comparing two detectors on images: outputs, detections, and layer by layer."""

import copy
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from detection.benchmark.alignment.boxes import Listed, match_detections, match_lists
from detection.benchmark.alignment.difference import Difference
from detection.detector import Detector
from detection.processing.anchor_heads import YoloDecoder
from detection.processing.distance_heads import DistanceDecoder
from detection.processing.layouts import LayoutDecoder, columns_of
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Placement, Preprocessor
from detection.processing.torch_decoding import decode
from detection.structures import Image
from detection.utils.arrays import Array, as_array, as_tensor
from detection.utils.errors import InputError

_MOST_CANDIDATES = 20_000
_UNKNOWN_IOU = 0.45  # for a model that does not tell its NMS's: the lowest that is usual
_BOXES, _OBJECTNESS, _SCORES = "boxes", "objectness", "class scores"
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


@dataclass(frozen=True)
class Outputs:
    """A detector's outputs for a batch of one image. Any further rows are padding."""

    detector: Detector
    batch: Array
    placement: Placement
    tensors: list[Tensor]

    @classmethod
    def of(cls, detector: Detector, image: Image, preprocessor: Preprocessor) -> "Outputs":
        pixels, placement = preprocessor(image)
        batch = pixels[None].copy()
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
            return ("cxcywh", False, "none"), fields
        if isinstance(decoder, DistanceDecoder):
            table = as_tensor(decoder.candidates(self.tensors, self.placement.canvas)[0])
            return ("cxcywh", False, "none"), {_BOXES: table[:, :4], _SCORES: table[:, 5:]}
        if not isinstance(decoder, LayoutDecoder) or decoder.layout.nms != "yolometer":
            return None, {}
        layout, fields = decoder.layout, {}
        tables = layout.tables(list(map(as_array, self.tensors)), 0)
        wanted = (
            (_BOXES, layout.boxes, 4),
            (_OBJECTNESS, layout.objectness, 1),
            (_SCORES, layout.scores, decoder.classes),
        )
        for name, part, width in () if layout.labels else wanted:
            if part is not None:
                fields[name] = as_tensor(columns_of(tables, part, width))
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
    is_foreign = [model.preprocessing is not None for model in models]
    preprocessor = (subject if any(is_foreign) else reference).preprocessor
    result = Alignment(tolerance)
    slack = min(_SLACK_PER_TOLERANCE * tolerance, _MOST_SLACK)
    worst: tuple[tuple[float, int], Array, Array] | None = None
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
    if worst is not None and is_foreign[0] == is_foreign[1]:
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
    shapes = [{name: part.shape for name, part in side.items()} for side in (actual, expected)]
    if encoding != expected_encoding or shapes[0] != shapes[1]:
        return {}
    return {name: Difference.between(actual[name], expected[name], _FLOOR) for name in expected}


def _detections(subject: Outputs, reference: Outputs, slack: float) -> Counter[str]:
    if subject.heads() and reference.heads() and (thresholds := reference.detector.thresholds):
        return match_detections(subject.candidates(), reference.candidates(), thresholds, slack)
    return match_lists(subject.listed(), reference.listed(), slack)


def _compare_layers(
    subject: Detector, reference: Detector, batch: Array, its_batch: Array, result: Alignment
) -> None:
    if not (actual := subject.runtime.layer_outputs(batch)):
        return
    expected = reference.runtime.layer_outputs(its_batch)
    skipped: list[str] = []
    for name in max(expected, actual, key=len):
        if name in actual and name in expected:
            result.layers[name] = Difference.between(
                as_tensor(actual[name][:1]), as_tensor(expected[name][:1])
            )
            result.hidden[name], skipped = skipped, []
        else:
            skipped.append(name)
