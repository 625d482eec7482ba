"""Recognising the head of a YOLO in an ONNX file, so that our decoder can replace its own.

Exporters write the decoding in many ways, so its nodes are not matched. Instead, the file is given
made-up values in place of its last convolutions'. A head is recognised if our decoder then finds
the same detections in those values as the file does.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper

from detection._version import __version__
from detection.models.model import Decoder
from detection.models.onnx.inspection import GraphView, pruned
from detection.models.onnx.reading import with_more_outputs
from detection.models.onnx.sessions import run_once
from detection.processing.anchor_heads import YoloDecoder
from detection.processing.distance_heads import DistanceDecoder
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Placement
from detection.structures import Detections, DistanceHead, Head, Postprocessing, Size
from detection.utils.arrays import Array
from detection.utils.cache import recall, remember
from detection.utils.errors import InputError

_MOST_CONVOLUTIONS, _MARGIN = 15, 4000  # the second keeps boxes from being clipped
_FEW, _MANY = 15, 600  # objects
_ABSENT, _CERTAIN, _SIGMOID_OF_1 = -30.0, 30.0, 0.7310586  # logits
_EVERYTHING = Thresholds(objectness=0, score=0.0005, iou=1, max_detections=10_000)
_SIZES: tuple[Literal["squared", "exponential", "yolox"], ...] = "squared", "exponential", "yolox"
Maps = dict[str, Array]


@dataclass(frozen=True)
class RecognisedHead:
    """The raw maps of a file's head, and how to decode them.

    Attributes:
        maps: Those that the decoder reads, in its order. Each joins some convolutions' values.
        best: The most detections that a one-to-one head was seen to give.
    """

    maps: tuple[tuple[str, ...], ...]
    heads: tuple[Head, ...] = ()
    distance_heads: tuple[DistanceHead, ...] = ()
    is_one_to_one: bool = False
    best: int | None = None

    @property
    def outputs(self) -> list[str]:
        return [f"yolometer/map{number}" for number in range(len(self.maps))]

    def decoder(self, thresholds: Thresholds, built_in: Postprocessing | None = None) -> Decoder:
        """`built_in` is what the file's own decoding applies."""
        if built_in:
            built_in = replace(built_in, max_detections=built_in.max_detections or self.best)
        if self.heads:
            return YoloDecoder(self.heads, thresholds, None, built_in)
        needs_nms = not self.is_one_to_one
        return DistanceDecoder(self.distance_heads, needs_nms, thresholds, None, built_in)

    def cut(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Returns a copy of the model that ends in the raw maps."""
        nodes = [
            helper.make_node("Concat", parts, [name], name, axis=1)
            if len(parts) > 1
            else helper.make_node("Identity", parts, [name], name)
            for name, parts in zip(self.outputs, self.maps, strict=True)
        ]
        outputs = [
            helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in self.outputs
        ]
        return pruned(model, [*model.graph.node, *nodes], model.graph.input, outputs)


@dataclass(frozen=True)
class HeadTrial:
    """A file in FP32, with what is needed to run and to read it.

    Attributes:
        inputs: Some for a batch, at `size`.
        shapes: Those of its last convolutions' values, for these inputs.
        outputs: The names of those that the decoder reads.
        has_objectness: Its outputs keep the objectness apart from the classes.
    """

    name: str
    model: onnx.ModelProto
    inputs: Mapping[str, Array]
    size: Size
    shapes: Mapping[str, tuple[int, ...]]
    outputs: Sequence[str]
    decoder: Callable[[Thresholds], Decoder]
    classes: int
    has_objectness: bool
    is_one_to_one: bool

    def recognise(self) -> RecognisedHead | None:
        """Returns None unless a known head gives what the file gives."""
        blank = {name: np.zeros(shape, np.float32) for name, shape in self.shapes.items()}
        levels = defaultdict(list)
        for name, raw in blank.items():
            stride = self.size.height // raw.shape[2] if raw.ndim == 4 else 0
            if not stride or (raw.shape[3] * stride, raw.shape[2] * stride) != self.size:
                return None
            levels[stride].append(name)
        if len(counts := set(map(len, levels.values()))) != 1 or max(counts) > 3:
            return None
        for order in itertools.permutations(range(max(counts))):
            parts = {x: tuple(levels[x][i] for i in order) for x in sorted(levels)}
            for head in self._candidates(parts, blank):
                if checked := self._checked(head, blank):
                    return checked
        return None

    def _candidates(
        self, levels: Mapping[int, tuple[str, ...]], blank: Maps
    ) -> Iterator[RecognisedHead]:
        """Yields the heads that fit each stride's convolutions, taken in this order."""
        widths = {tuple(blank[name].shape[1] for name in parts) for parts in levels.values()}
        first, fields = min(widths), 5 + self.classes
        if widths == {(first[0], self.classes)} and first[0] % 4 == 0:
            maps = tuple((name,) for parts in levels.values() for name in parts)
            binned = tuple(DistanceHead(stride, first[0] // 4) for stride in levels)
            yield RecognisedHead(maps, (), binned, self.is_one_to_one)
        is_joined = all(len(x) == 1 and x[0] % fields == 0 for x in widths)
        has_anchors = is_joined or widths == {(4, 1, self.classes)}
        if has_anchors and self.has_objectness and not self.is_one_to_one:
            bare = RecognisedHead(tuple(levels.values()))
            measured = self._measure_anchors(bare, list(levels), blank)
            for sizes in _SIZES if measured else ():
                unused: Any = {"scale_xy": 1.0} if sizes == "yolox" else {}
                heads = (replace(x, sizes=sizes, **unused) for x in measured)
                yield replace(bare, heads=tuple(heads))

    def _measure_anchors(self, head: RecognisedHead, strides: list[int], blank: Maps) -> list[Head]:
        """Puts an object on each anchor of the first cell. Logits of 0 give the anchor's size."""
        maps, score = [np.full_like(raw, _ABSENT) for raw in _joined(head, blank)], 10.0
        counts = [raw.shape[1] // (5 + self.classes) for raw in maps]
        for raw, count in zip(maps, counts, strict=True):
            for first in np.arange(count) * (5 + self.classes):
                raw[:, first : first + 6, 0, 0] = 1, 0, 0, 0, (score := 0.9 * score), _CERTAIN
        boxes = self._of_file(head, maps, blank).boxes.astype(float) - _MARGIN
        if len(boxes) != sum(counts):
            return []
        heads = []
        for stride, own in zip(strides, np.split(boxes, np.cumsum(counts)), strict=False):
            anchors = tuple(map(tuple, (own[:, 2:] - own[:, :2]).round(3).tolist()))
            centre = float(own[0, 0] + own[0, 2]) / 2 / stride
            heads.append(Head(anchors, stride, round((centre - 0.5) / (_SIGMOID_OF_1 - 0.5), 2)))
        return heads

    def _checked(self, head: RecognisedHead, blank: Maps) -> RecognisedHead | None:
        """Compares on a few objects, and then on more than a one-to-one head would keep."""
        for count in (_FEW, max(_MANY, self.classes)):
            maps = self._with_objects(head, blank, count)
            expected = self._of_file(head, maps, blank)
            actual = head.decoder(_EVERYTHING)(maps, [self._placement])[0]
            if self.is_one_to_one and count > _FEW and len(expected) < len(actual):
                head, actual = replace(head, best=len(expected)), actual[: len(expected)]
            is_same = (
                len(expected) == len(actual) > 0
                and np.array_equal(expected.labels, actual.labels)
                and np.allclose(expected.scores, actual.scores, rtol=1e-3, atol=1e-6)
                and np.allclose(expected.boxes, actual.boxes, rtol=0, atol=0.05)
            )
            if not is_same:
                return None
        return head

    def _with_objects(self, head: RecognisedHead, blank: Maps, count: int) -> list[Array]:
        """Makes maps with objects of each class on each level, whose scores are all distinct."""
        random = np.random.default_rng(0)
        maps = [random.normal(0, 1.5, x.shape).astype(np.float32) for x in _joined(head, blank)]
        levels = maps if head.heads else maps[1::2]
        scores = random.permutation(np.geomspace(0.001, 0.9, count))
        for level, raw in enumerate(levels):
            # The fields are the classes, after a box and an objectness if it has anchors.
            fields = raw.reshape(len(raw), -1, 5 * bool(head.heads) + self.classes, raw[0, 0].size)
            fields[:, :, 4 * bool(head.heads) :] = _ABSENT
            places = random.permutation(fields.shape[1] * fields.shape[3])
            for number, place in zip(range(level, count, len(levels)), places, strict=False):
                anchor, cell = divmod(place, fields.shape[3])
                score = scores[number]
                if head.heads:
                    objectness = score ** random.uniform(0.2, 0.8)
                    fields[:, anchor, 4, cell], score = _logit(objectness), score / objectness
                fields[:, anchor, number % self.classes - self.classes, cell] = _logit(score)
        return maps

    def _of_file(self, head: RecognisedHead, maps: Sequence[Array], blank: Maps) -> Detections:
        """Returns what the file detects if its last convolutions give these maps."""
        given: Maps = {}
        for parts, raw in zip(head.maps, maps, strict=True):
            ends = np.cumsum([blank[name].shape[1] for name in parts])
            given |= dict(zip(parts, np.split(raw, ends, axis=1), strict=False))
        graph = self.model.graph
        tail = pruned(
            self.model,
            [node for node in graph.node if not given.keys() & node.output],
            [*graph.input, *(helper.make_tensor_value_info(x, 1, None) for x in given)],
            [value for value in graph.output if value.name in self.outputs],
        )
        values = run_once(self.name, tail, {**self.inputs, **given})
        return self.decoder(_EVERYTHING)([values[x] for x in self.outputs], [self._placement])[0]

    @property
    def _placement(self) -> Placement:
        around = Size(*(side + 2 * _MARGIN for side in self.size))
        return Placement(around, around, self.size)


def shapes_of_last_convolutions(
    name: str, model: onnx.ModelProto, inputs: Mapping[str, Array]
) -> dict[str, tuple[int, ...]]:
    """Returns none where they cannot be those of a head."""
    nodes = GraphView(model).last_convolutions()
    probes = {f"probe:{node.output[0]}": node.output[0] for node in nodes}
    if not 0 < len(nodes) <= _MOST_CONVOLUTIONS or any(x.op_type != "Conv" for x in nodes):
        return {}
    computed = run_once(name, with_more_outputs(model, probes), inputs)
    return {value: computed[probe].shape for probe, value in probes.items()}


@dataclass(frozen=True)
class _Note:
    head: RecognisedHead | None


def recognised_head(
    reading: Mapping[str, object], trial: Callable[[], HeadTrial]
) -> RecognisedHead | None:
    """Returns the head of a file in this reading, from the cache if it was tried before."""
    key = {**reading, "note": "its head", "yolometer": __version__}
    if (note := recall(key, _Note)) is None:
        try:
            note = _Note(trial().recognise())
        except InputError:  # the file, or its decoder, rejects the made-up values
            note = _Note(None)
        remember(key, asdict(note))
    return note.head


def _joined(head: RecognisedHead, values: Maps) -> list[Array]:
    return [np.concatenate([values[name] for name in parts], axis=1) for parts in head.maps]


def _logit(probability: float) -> float:
    return math.log(probability / (1 - probability))
