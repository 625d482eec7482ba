"""Tiles: AP and time beside SAHI's and supervision's, and the cost of very large images.

All sides get the same model, decoded images, tile size, confidence threshold and threads. They take
turns on each image, so that a slow spell of the machine falls on all. The peers run in another
environment, with their own defaults otherwise. AP is pycocotools', on 1,000 detections per image
and class.
"""

import argparse
import contextlib
import io
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

CONFIDENCE = 0.01  # below this, the peers' merging takes minutes
Rows = list[list[float]]  # x1, y1, x2, y2, score, label


def timed(detect: Callable[[Any], Rows], path: str) -> tuple[float, Rows]:
    image = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
    time.sleep(0.2)  # for the other side's threads to stop spinning
    start = time.perf_counter()
    rows = detect(image)
    return time.perf_counter() - start, rows


def serve(args: argparse.Namespace) -> None:
    """Runs the peer and the image that each line of standard input names."""
    answers, sys.stdout = sys.stdout, sys.stderr
    import supervision
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction
    from ultralytics import YOLO

    yolo, tile = YOLO(args.model, task="detect"), args.tile
    wrapped = AutoDetectionModel.from_pretrained(
        "ultralytics", args.model, confidence_threshold=CONFIDENCE, device="cpu"
    )

    def by_sahi(image: Any) -> Rows:
        result = get_sliced_prediction(image, wrapped, tile, tile, verbose=0)
        found = result.object_prediction_list
        return [[*map(float, x.bbox.to_xyxy()), float(x.score.value), x.category.id] for x in found]

    def in_tile(pixels: Any) -> Any:
        (result,) = yolo(np.ascontiguousarray(pixels[..., ::-1]), conf=CONFIDENCE, device="cpu")
        return supervision.Detections.from_ultralytics(result)

    def by_supervision(image: Any) -> Rows:
        found = supervision.InferenceSlicer(in_tile, slice_wh=tile)(image)
        return np.column_stack([found.xyxy, found.confidence, found.class_id]).tolist()

    for name, path in map(json.loads, sys.stdin):
        result = timed({"SAHI": by_sahi, "supervision": by_supervision}[name], path)
        print(json.dumps(result), file=answers, flush=True)


def coco_ap(truth: Any, found: dict[int, Rows]) -> float:
    from pycocotools.cocoeval import COCOeval

    ids = sorted(truth.getCatIds())
    results = [
        {"image_id": i, "category_id": ids[int(c)], "bbox": [x, y, r - x, b - y], "score": score}
        for i, rows in found.items()
        for x, y, r, b, score, c in rows
    ]
    scorer = COCOeval(truth, truth.loadRes(results), "bbox")
    scorer.params.maxDets = [1000]
    scorer.evaluate()
    scorer.accumulate()
    precision = scorer.eval["precision"][:, :, :, 0, 0]
    return float(precision[precision >= 0].mean())


def ours(detector: Any, image: Any) -> Rows:
    found = detector(image)
    return np.column_stack([found.boxes, found.scores, found.labels]).tolist()


def beside_peers(args: argparse.Namespace, peer: subprocess.Popen[str]) -> list[list[Any]]:
    from pycocotools.coco import COCO

    from detection import Detector

    def theirs(name: str, path: str) -> Any:
        print(json.dumps([name, path]), file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline())

    load = partial(Detector.load, args.model, confidence=CONFIDENCE, threads=args.threads)
    sides = {name: partial(theirs, name) for name in ("SAHI", "supervision")}
    for name, detector in {
        "yolometer FP32": load(tile=args.tile),
        "yolometer int16": load(tile=args.tile, precision="int16"),
        "No tiles": load(),
    }.items():
        sides[name] = partial(timed, partial(ours, detector))
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(next((args.data / "annotations").glob("*.json")))
        paths = {i: str(next(args.data.rglob(x["file_name"]))) for i, x in truth.imgs.items()}
        for side in sides.values():
            side(next(iter(paths.values())))
        runs = {i: {name: side(path) for name, side in sides.items()} for i, path in paths.items()}
        return [
            [
                name,
                coco_ap(truth, {i: run[name][1] for i, run in runs.items()}),
                np.mean([run[name][0] for run in runs.values()]),
            ]
            for name in sides
        ]


def growing(args: argparse.Namespace) -> list[list[Any]]:
    """Times ever larger images, which repeat one of the dataset's."""
    from detection import Detector

    detector, rows = Detector.load(args.model, tile=args.tile, threads=args.threads), []
    photo = cv2.cvtColor(cv2.imread(str(next(args.data.rglob("*.jpg")))), cv2.COLOR_BGR2RGB)
    detector(photo)
    for side in args.sides:
        image = photo[np.ix_(*(np.arange(side) % length for length in photo.shape[:2]))]
        start = time.perf_counter()
        count, seconds = len(detector(image)), time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        rows.append([side, count, seconds, 1e9 * seconds / side**2, peak])
        del image
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an Ultralytics model of COCO's classes, as .onnx or .pt")
    parser.add_argument("data", type=Path, help="a COCO folder of large images")
    parser.add_argument("--python", help="an interpreter with sahi, supervision and ultralytics")
    parser.add_argument("--sides", type=int, nargs="*", default=[3500, 7000, 14000])
    parser.add_argument("--tile", type=int, default=640)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args)
        return
    from tabulate import tabulate

    if args.sides:
        headers = ("Side", "Detections", "Seconds", "ms per megapixel", "Peak MB")
        print(tabulate(growing(args), headers, floatfmt=".1f"))
    if args.python:
        quiet = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
        command, pipe = [args.python, __file__, *sys.argv[1:], "--serve"], subprocess.PIPE
        env = os.environ | quiet | {"OMP_NUM_THREADS": str(args.threads)}
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env) as peer:
            rows = beside_peers(args, peer)
        print(tabulate(rows, ("", "AP", "Seconds per image"), floatfmt=".3f"))


if __name__ == "__main__":
    main()
