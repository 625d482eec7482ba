"""What follows from an exported file's reading: its classes, its decoder and its own thresholds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from detection.config.settings import Settings
from detection.data.class_names import UNUSED
from detection.models.exported.family import Family, FamilyMatch
from detection.models.labels import fitted_classes
from detection.models.model import Decoder
from detection.processing.anchor_heads import YoloDecoder
from detection.processing.distance_heads import DistanceDecoder
from detection.processing.layouts import LayoutDecoder
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Placement
from detection.structures import Detections, DistanceHead, Head, Postprocessing
from detection.utils.arrays import ArrayOrTensor, as_array
from detection.utils.errors import InputError, counted, listing, notify

_CERTAIN = 30.0  # a logit
_YOLOV7_ANCHORS = (
    "model.anchors.p3width 12,19,40 model.anchors.p3height 16,36,28 "
    "model.anchors.p4width 36,76,72 model.anchors.p4height 75,55,146 "
    "model.anchors.p5width 142,192,459 model.anchors.p5height 110,243,401"
)


@dataclass
class _AnchorsFirstDecoder(YoloDecoder):
    """For maps of the shape (batch, anchors, rows, columns, 5 + classes)."""

    def __call__(
        self, outputs: Sequence[ArrayOrTensor], placements: Sequence[Placement]
    ) -> list[Detections]:
        moved = [np.array(as_array(raw).transpose(0, 1, 4, 2, 3), order="C") for raw in outputs]
        for raw in moved if moved[0].shape[2] == 6 else ():
            raw[:, :, 5] = _CERTAIN  # YOLOv7 does not train the class of a one-class model
        maps = [raw.reshape(len(raw), -1, *raw.shape[3:]) for raw in moved]
        return super().__call__(maps, placements)


def classes_of(
    family: Family, fit: FamilyMatch, settings: Settings
) -> tuple[int, tuple[str, ...] | None]:
    """Returns the number of labels, and their names if the user or the file gives them."""
    file, count = fit.file, fit.classes
    names = file.class_names
    if count and (by_label := file.sidecars.names_by_label):
        names = [by_label.get(label, UNUSED) for label in range(count)]
    if _distance_heads(family, fit):
        count = file.length(fit.outputs[1], 1)
    elif family.name == "yolometer-raw":
        count = file.length(fit.outputs[0], 1) // len(_heads(family, fit, settings)[0].anchors) - 5
    elif count is None and file.own and file.own.classes:
        count = file.own.classes
    elif count is None and file.graph.classes:
        count = file.graph.classes
    elif count is None and family.layout and (family.layout.nms == "none" or family.class_operator):
        count = len(names) if names else file.count_classes(family.class_operator)
    if not settings.model.class_names:
        if names and count and len(names) != count:
            raise InputError(
                f"If {file.path} is read as {family.name}, it has outputs for "
                f"{counted(count, 'class', 'classes')}, but lists "
                f"{counted(len(names), 'class name')}. Check --family, or give the names with "
                "--class-name-path."
            )
        if not names and "names" in file.graph.metadata:
            notify(f"The class names in {file.path} are not a plain list, so they are ignored.")
    count = count or (len(names) if names else None)
    return fitted_classes(settings, names or file.label_file, count, family.background)


def decoder_for(
    family: Family, fit: FamilyMatch, classes: int, settings: Settings
) -> Callable[[Thresholds], Decoder]:
    """Returns a function that makes the decoder for the outputs in `fit`, given thresholds."""
    file = fit.file
    unread = [port.name for i, port in enumerate(file.graph.outputs) if i not in fit.outputs]
    gives_more = any(
        file.rank(i) == 4 for i in range(len(file.graph.outputs)) if i not in fit.outputs
    )
    if file.task != "detect" or gives_more or (unread and family.name == "torchvision"):
        also = f"its output {listing(unread)}" if unread else "its keypoints"
        notify(
            f"Only the boxes of {file.path.name} are scored, not {also}. The latency includes "
            "computing both."
        )
    if layout := family.layout:
        return partial(LayoutDecoder, layout, classes)
    if heads := _distance_heads(family, fit):
        return partial(DistanceDecoder, heads, not _is_one_to_one(fit))
    kind = YoloDecoder if family.name == "yolometer-raw" else _AnchorsFirstDecoder
    return partial(kind, _heads(family, fit, settings))


def postprocessing_of(family: Family, fit: FamilyMatch) -> Postprocessing:
    """Describes the file's built-in postprocessing, and the thresholds fixed in its graph."""
    file, layout = fit.file, family.layout
    if _distance_heads(family, fit):
        return Postprocessing("none" if _is_one_to_one(fit) else "yolometer", has_objectness=False)
    if layout is None:
        return Postprocessing()
    done = Postprocessing(layout.nms, bool(layout.objectness), max_detections=layout.best)
    declared = file.graph.outputs[fit.outputs[layout.boxes.output]].shape
    if layout.labels and layout.has_batch_axis and declared and layout.nms != "yolometer":
        done = replace(done, max_detections=declared[1])
    if layout.nms == "model" and (fixed := file.graph.nms):
        limit = done.max_detections or fixed.max_detections
        done = replace(done, score=fixed.score, iou=fixed.iou, max_detections=limit)
    if file.own and (exported := file.own.thresholds):
        objectness = exported.objectness if file.own.heads else None
        done = replace(done, score=max(exported.score, done.score or 0), objectness=objectness)
    return done


def _is_one_to_one(fit: FamilyMatch) -> bool:
    return fit.file.own is not None and fit.file.own.is_one_to_one


def _distance_heads(family: Family, fit: FamilyMatch) -> tuple[DistanceHead, ...]:
    """Returns the heads of a file that gives the raw maps of anchor-free ones."""
    own = fit.file.own
    heads = own.distance_heads if own and family.name == "yolometer-raw" else ()
    if heads and [fit.file.length(x, 1) for x in fit.outputs[::2]] != [4 * x.bins for x in heads]:
        raise InputError(f"{fit.file.path} does not fit its metadata. Export it again.")
    return heads


def _heads(family: Family, fit: FamilyMatch, settings: Settings) -> tuple[Head, ...]:
    file = fit.file
    if family.name == "yolometer-raw":
        if file.own is None or len(file.own.heads) != len(fit.outputs):
            raise InputError(
                f"{file.path} has lost the metadata with its anchors. Export it again."
            )
        return file.own.heads
    heads = []
    for output in fit.outputs:
        stride = max(round(file.trial_size.height / file.length(output, 2)), 1)
        name, count = f"p{stride.bit_length() - 1}", file.length(output, 1)
        level = f"model.anchors.{name}"
        are_given = {f"{level}width", f"{level}height"} <= settings.given
        widths, heights = settings.model.anchors.of_level(name) if are_given else ([], [])
        if (len(widths), len(heights)) != (count, count):
            raise InputError(
                f"{file.path} outputs raw head maps, and does not contain its anchors. Export it "
                f"with --grid, or set {count} values each for {level}width and {level}height, and "
                "likewise for the other heads. The anchors of the published yolov7.pt are: "
                f"{_YOLOV7_ANCHORS}"
            )
        heads.append(Head(tuple(zip(widths, heights, strict=True)), stride))
    return tuple(heads)
