"""Measures how the rules of other evaluation tools change AP, for docs/measuring.md.

    python benchmarks/ap_differences.py FOLDER

FOLDER holds:

    coco/annotations/instances_val2017.json
    coco/images/val2017/, coco/labels/val2017/, coco/val2017.txt    the same data with YOLO labels
    detectors/yolov8n.onnx, detectors/yolov8n_int8.onnx, detectors/yolov5n_fp16.onnx
    darknet/yolov4-tiny.cfg, darknet/yolov4-tiny.weights, darknet/coco.names

Neither Ultralytics nor Darknet is run. Their rules are applied to the networks' raw outputs.
"""

import argparse
import contextlib
import copy
import io
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tabulate import tabulate
from torchvision.ops import box_convert, box_iou

from detection import Detector, evaluate, score
from detection.processing.nms import survivors
from detection.processing.preprocessing import PADDING_GREY, Placement
from detection.structures import Image, Size
from detection.utils.extras import optional

Array = NDArray[np.floating[Any]]
Indices = NDArray[np.int64]
Integration = Literal["101 points", "11 points", "all points", "trapezoid", "trapezoid to recall 1"]
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
LOWEST_CONFIDENCE = 0.001
NO_LIMIT = 100_000


@dataclass(frozen=True)
class Rules:
    """An evaluation protocol. The defaults are yolometer's."""

    other_resizing: bool = False  # resize as the other tool does
    confidence: float = LOWEST_CONFIDENCE
    best_class_only: bool = False
    nms_iou: float = 0.65
    nms_distance: Literal["pixels", "fractions"] | None = None  # the units of DIoU; None is IoU
    per_image: int = 300
    per_class: int = 100
    clip: bool = True
    second_choice: bool = True  # a detection whose best object is taken may match another
    integration: Integration = "101 points"


@dataclass(frozen=True)
class Boxes:
    """One image's boxes as x1, y1, x2, y2 in its pixels, with their scores and class numbers."""

    corners: Array
    scores: Array
    labels: Indices

    def __getitem__(self, index: Any) -> "Boxes":
        return Boxes(self.corners[index], self.scores[index], self.labels[index])


@dataclass(frozen=True)
class Candidates:
    """One image's detections before NMS and clipping, the most confident first."""

    boxes: Boxes
    is_best_class: NDArray[np.bool_]
    size: Size


Network = Callable[[Image, bool], Candidates]


def to_corners(centred: Array) -> Array:
    return np.asarray(box_convert(torch.tensor(centred), "cxcywh", "xyxy").numpy())


def to_candidates(centred: Array, scores: Array, placement: Placement) -> Candidates:
    """Converts a network's (N, 4) boxes and (N, classes) scores to the image's pixels."""
    rows, labels = np.nonzero(scores > LOWEST_CONFIDENCE)
    order = np.argsort(-scores[rows, labels], kind="stable")
    rows, labels = rows[order], labels[order]
    scale = np.tile(np.divide(placement.original, placement.resized), 2)
    corners = (to_corners(centred[rows]) - np.tile(placement.corner, 2)) * scale
    boxes = Boxes(corners.astype(np.float32), scores[rows, labels], labels)
    return Candidates(boxes, scores[rows].argmax(1) == labels, placement.original)


def yolov8n(folder: Path) -> Network:
    """Letterboxes to 640. Ultralytics and yolometer resize in the same way."""
    session = optional("onnxruntime").InferenceSession(folder / "detectors/yolov8n.onnx")

    def run(image: Image, _other_resizing: bool) -> Candidates:
        size = Size(image.shape[1], image.shape[0])
        resized = Size(*(math.ceil(side * 640 / max(size)) for side in size))
        placement = Placement(size, resized, Size(640, 640))
        padded = placement.padded(np.asarray(cv2.resize(image, resized), np.uint8), PADDING_GREY)
        batch = padded.transpose(2, 0, 1)[None].astype(np.float32) / 255
        rows = session.run(None, {"images": batch})[0][0].T
        return to_candidates(rows[:, :4], rows[:, 4:], placement)

    return run


def load_tiny(folder: Path, **settings: Any) -> Detector:
    files = folder / "darknet"
    return Detector.load(
        files / "yolov4-tiny.cfg",
        files / "yolov4-tiny.weights",
        class_names=files / "coco.names",
        **settings,
    )


def yolov4_tiny(folder: Path) -> Network:
    """Stretches to 416. Darknet's bilinear filter aligns the corner pixels; OpenCV's does not."""
    detector, canvas = load_tiny(folder), Size(416, 416)

    def run(image: Image, align_corners: bool) -> Candidates:
        resized: NDArray[Any] = cv2.resize(image, canvas)
        if align_corners:
            planes = torch.tensor(image).permute(2, 0, 1)[None].float()
            planes = torch.nn.functional.interpolate(
                planes, canvas, mode="bilinear", align_corners=True
            )
            resized = planes[0].permute(1, 2, 0).round().byte().contiguous().numpy()
        rows = np.asarray(detector.candidates(resized[None]))[0]
        placement = Placement(Size(image.shape[1], image.shape[0]), canvas, canvas)
        return to_candidates(rows[:, :4], rows[:, 4:5] * rows[:, 5:], placement)

    return run


def ious(first: Array, second: Array) -> Array:
    return np.asarray(box_iou(torch.tensor(first), torch.tensor(second)).numpy())


def distance_nms(boxes: Boxes, units: Sequence[int], threshold: float) -> Indices:
    """NMS on DIoU with an exponent of 0.6, which is Darknet's `nms_kind=greedynms`."""
    kept = np.ones(len(boxes.scores), bool)
    for label in np.unique(boxes.labels):
        members = np.flatnonzero(boxes.labels == label)
        corners = boxes.corners[members] / np.tile(units, 2)
        low, high = corners[:, :2], corners[:, 2:]
        centres = (low + high) / 2
        distance = np.square(centres[:, None] - centres).sum(2)
        diagonal = np.square(np.maximum(high[:, None], high) - np.minimum(low[:, None], low)).sum(2)
        overlaps = np.triu(ious(corners, corners) - (distance / diagonal) ** 0.6 > threshold, 1)
        for member, suppressed in zip(members, overlaps, strict=True):
            if kept[member]:
                kept[members[suppressed]] = False
    return np.flatnonzero(kept)


def postprocess(candidates: Candidates, rules: Rules) -> Boxes:
    """Applies the confidence threshold, NMS, the limit per image and clipping."""
    chosen = candidates.boxes.scores > rules.confidence
    if rules.best_class_only:
        chosen &= candidates.is_best_class
    boxes = candidates.boxes[chosen]
    if rules.nms_distance is None:
        kept = survivors(boxes.corners, boxes.scores, boxes.labels, rules.nms_iou, rules.per_image)
    else:
        units = candidates.size if rules.nms_distance == "fractions" else (1, 1)
        kept = distance_nms(boxes, units, rules.nms_iou)[: rules.per_image]
    boxes = boxes[kept]
    if rules.clip:
        return replace(boxes, corners=boxes.corners.clip(0, np.tile(candidates.size, 2)))
    return boxes


def true_positives(found: Array, objects: Array, second_choice: bool) -> NDArray[np.bool_]:
    """Matches one class in one image, in order of confidence. Returns (detections, thresholds)."""
    matched = np.zeros((len(found), len(IOU_THRESHOLDS)), bool)
    if not len(found) or not len(objects):
        return matched
    overlaps = ious(found, objects)
    for column, threshold in enumerate(IOU_THRESHOLDS):
        free = np.ones(len(objects), bool)
        for row in np.flatnonzero(overlaps.max(1) >= threshold):
            best = (overlaps[row] * free if second_choice else overlaps[row]).argmax()
            if free[best] and overlaps[row, best] >= threshold:
                matched[row, column], free[best] = True, False
    return matched


def average_precision(matched: NDArray[np.bool_], objects: int, method: Integration) -> float:
    """Integrates one class's precision-recall curve. `matched` is in order of confidence."""
    if not len(matched):
        return 0.0
    recall = matched.cumsum() / objects
    precision = matched.cumsum() / np.arange(1, len(matched) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if method == "all points":
        return float(envelope[matched].sum() / objects)
    grid = np.linspace(0, 1, 11 if method == "11 points" else 101)
    if method in ("11 points", "101 points"):
        return float(np.append(envelope, 0)[np.searchsorted(recall, grid)].mean())
    zero_at = recall[-1] if method == "trapezoid" else 1
    curve = np.interp(grid, [0, *recall, zero_at], [1, *envelope, 0])
    return float(np.trapezoid(curve, grid))


class Experiment:
    """A network on the dataset. Its outputs are kept, so that trying other rules is cheap."""

    def __init__(self, folder: Path, network: Network) -> None:
        self.network = network
        self.files = sorted((folder / "coco/images/val2017").glob("*.jpg"))
        self.labels = folder / "coco/labels/val2017"
        self.candidates = cache(self._candidates)

    def _candidates(self, other_resizing: bool) -> list[Candidates]:
        images = (cv2.imread(str(file), cv2.IMREAD_COLOR_RGB) for file in self.files)
        return [self.network(np.asarray(image), other_resizing) for image in images]

    def detections(self, rules: Rules) -> list[Boxes]:
        return [postprocess(image, rules) for image in self.candidates(rules.other_resizing)]

    def objects(self, file: Path, size: Size) -> Boxes:
        labels = self.labels / f"{file.stem}.txt"
        words = labels.read_text().split() if labels.exists() else []
        rows = np.array(words, float).reshape(-1, 5)
        corners = to_corners(rows[:, 1:]) * np.tile(size, 2)
        return Boxes(corners, np.ones(len(rows)), rows[:, 0].astype(np.int64))

    def on_yolo_labels(self, rules: Rules) -> tuple[float, float]:
        """Returns AP and AP50 by any rules."""
        sizes = [image.size for image in self.candidates(False)]
        truths = list(map(self.objects, self.files, sizes))
        detections = self.detections(rules)
        table = []
        for label in np.unique(np.concatenate([truth.labels for truth in truths])):
            found = [image[image.labels == label][: rules.per_class] for image in detections]
            objects = [truth.corners[truth.labels == label] for truth in truths]
            matched = np.concatenate([
                true_positives(boxes.corners, corners, rules.second_choice)
                for boxes, corners in zip(found, objects, strict=True)
            ])  # fmt: skip
            order = np.argsort(-np.concatenate([boxes.scores for boxes in found]), kind="stable")
            count = sum(map(len, objects))
            table.append([average_precision(x, count, rules.integration) for x in matched[order].T])
        return float(np.mean(table)), float(np.mean(table, 0)[0])

    def as_results(self, rules: Rules, category_ids: list[int]) -> list[dict[str, Any]]:
        """Returns the detections as a COCO results list."""
        return [
            {
                "image_id": int(file.stem),
                "category_id": category_ids[label],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": confidence,
            }
            for file, boxes in zip(self.files, self.detections(rules), strict=True)
            for (x1, y1, x2, y2), confidence, label in zip(
                boxes.corners.tolist(), boxes.scores.tolist(), boxes.labels, strict=True
            )
        ]


def show(title: str, rows: Iterable[Sequence[Any]], headers: Sequence[str]) -> None:
    print(tabulate(list(rows), [title, *headers], "github", floatfmt=".4f"), end="\n\n", flush=True)


def show_steps(
    title: str, measure: Callable[[Rules], Sequence[float]], steps: dict[str, dict[str, Any]]
) -> None:
    """Prints AP and AP50 after each step. A step keeps the changes of those before it."""
    rules = Rules()
    rows = [("yolometer's defaults", *measure(rules))]
    for name, changes in steps.items():
        rules = replace(rules, **changes)
        rows.append((name, *measure(rules)))
    show(title, rows, ["AP", "AP50"])


def pycocotools_summary(
    content: dict[str, Any], results: list[dict[str, Any]], **params: Any
) -> list[float]:
    """Returns AP, AP50, APs, APm and APl, as pycocotools prints them."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = copy.deepcopy(content)
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), "bbox")
        vars(evaluation.params).update(params)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return list(evaluation.stats[[0, 1, 3, 4, 5]])


def show_pycocotools(content: dict[str, Any], results: list[dict[str, Any]]) -> None:
    """Prints the effect of each change to the annotations or to the script, on its own."""
    objects = content["annotations"]
    by_area = sorted(objects, key=lambda x: -x["area"])
    variants = {
        "Unchanged": objects,
        "Crowds dropped": [x for x in objects if not x["iscrowd"]],
        "Crowds as plain boxes": [x | {"iscrowd": 0} for x in objects],
        "Area of the box": [x | {"area": x["bbox"][2] * x["bbox"][3]} for x in objects],
        "The largest object has id 0": [x | {"id": number} for number, x in enumerate(by_area)],
    }
    rows = [
        (name, *pycocotools_summary(content | {"annotations": annotations}, results))
        for name, annotations in variants.items()
    ]
    rows.append(("maxDets 300", *pycocotools_summary(content, results, maxDets=[1, 10, 300])))
    confident = [x for x in results if x["score"] > 0.5]
    images = sorted({x["image_id"] for x in confident})
    rows.append(("Confidence 0.5", *pycocotools_summary(content, confident)))
    name = f"Confidence 0.5, only the {len(images)} images with detections"
    rows.append((name, *pycocotools_summary(content, confident, imgIds=images)))
    show("pycocotools, YOLOv8n", rows, ["AP", "AP50", "APs", "APm", "APl"])


def show_subsets(results: list[dict[str, Any]], annotations: Path) -> None:
    """Prints the mean AP of 30 random samples of 50 images, and the classes in them."""
    runs = [score(results, annotations, limit=50, settings={"system.seed": x}) for x in range(30)]
    aps = np.array([run.ap for run in runs], float)
    classes = [sum(row["ap"] is not None for row in run.per_class()) for run in runs]
    row = "50 images", np.mean(aps), np.std(aps), np.mean(classes)
    show("Subsets, YOLOv8n", [row], ["Mean AP", "Standard deviation", "Classes with objects"])


def show_whole_runs(folder: Path, annotations: Path) -> None:
    """Prints the effects that need the network to run again."""
    onnx = folder / "detectors/yolov8n.onnx"
    fp16 = onnx.with_stem("yolov5n_fp16")
    detectors: dict[str, Callable[[], Detector]] = {
        "YOLOv8n": lambda: Detector.load(weights=onnx),
        "YOLOv8n, stretch": lambda: Detector.load(weights=onnx, resize="stretch"),
        "YOLOv8n, int8": lambda: Detector.load(weights=onnx.with_stem("yolov8n_int8")),
        "YOLOv5n, FP16": lambda: Detector.load(weights=fp16, runtime="onnxruntime"),
        "YOLOv5n, FP32": lambda: Detector.load(weights=fp16, precision="fp32"),
        "YOLOv4-tiny, stretch": lambda: load_tiny(folder),
        "YOLOv4-tiny, letterbox": lambda: load_tiny(folder, resize="letterbox"),
        "YOLOv4-tiny, rect": lambda: load_tiny(folder, resize="rect"),
    }
    rows = []
    for name, load in detectors.items():
        accuracy = evaluate(load(), annotations).to_dict()["accuracy"]
        rows.append((name, accuracy["ap"], accuracy["ap50"]))
    show("Whole runs", rows, ["AP", "AP50"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    annotations = folder / "coco/annotations/instances_val2017.json"
    content = json.loads(annotations.read_text())
    category_ids = sorted(category["id"] for category in content["categories"])
    v8, tiny = Experiment(folder, yolov8n(folder)), Experiment(folder, yolov4_tiny(folder))

    def on_coco(experiment: Experiment, rules: Rules) -> tuple[float, float]:
        run = score(experiment.as_results(rules, category_ids), annotations)
        accuracy = run.to_dict()["accuracy"]
        return accuracy["ap"], accuracy["ap50"]

    show_steps("yolo val, YOLOv8n", v8.on_yolo_labels, {
        "NMS IoU 0.7": {"nms_iou": 0.7},
        "No limit per class": {"per_class": NO_LIMIT},
        "No clipping": {"clip": False},
        "Trapezoid rule (8.4.190)": {"integration": "trapezoid"},
        "No second choice in matching": {"second_choice": False},
        "Curve extended to recall 1 (8.3.200)": {"integration": "trapezoid to recall 1"},
    })  # fmt: skip
    show_steps("darknet detector map, YOLOv4-tiny", tiny.on_yolo_labels, {
        "NMS IoU 0.45": {"nms_iou": 0.45},
        "Confidence 0.005": {"confidence": 0.005},
        "No limits": {"per_image": NO_LIMIT, "per_class": NO_LIMIT},
        "DIoU in NMS": {"nms_distance": "fractions"},
        "Darknet's filter": {"other_resizing": True},
        "No clipping": {"clip": False},
        "No second choice in matching": {"second_choice": False},
        "All points": {"integration": "all points"},
        "With -points 11": {"integration": "11 points"},
    })  # fmt: skip
    show_steps("darknet detector valid, YOLOv4-tiny", lambda rules: on_coco(tiny, rules), {
        "NMS IoU 0.6, no limit per image": {"nms_iou": 0.6, "per_image": NO_LIMIT},
        "DIoU in NMS": {"nms_distance": "pixels"},
        "Darknet's filter": {"other_resizing": True},
    })  # fmt: skip
    single_changes = {
        "Unchanged": Rules(),
        "Confidence 0.25": Rules(confidence=0.25),
        "NMS IoU 0.45": Rules(nms_iou=0.45),
        "Best class only": Rules(best_class_only=True),
        "100 per image": Rules(per_image=100),
    }
    rows = [(name, *on_coco(v8, rules)) for name, rules in single_changes.items()]
    show("Postprocessing, YOLOv8n", rows, ["AP", "AP50"])
    results = v8.as_results(Rules(), category_ids)
    show_pycocotools(content, results)
    show_subsets(results, annotations)
    show_whole_runs(folder, annotations)


if __name__ == "__main__":
    main()
