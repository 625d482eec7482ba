"""From an image to its boxes: a checkpoint here, and in Ultralytics' own `predict`.

Both get the same decoded photographs, input shape, thresholds and number of threads. They take
turns, so that a slow spell of the machine falls on both. Ultralytics runs in another environment.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2

CONFIDENCE, IOU, PHOTOS = 0.25, 0.7, 8  # the thresholds are predict's defaults
_PAUSE_SECONDS = 0.1  # for the other side's threads to stop spinning


def photographs(folder: Path) -> list[Any]:
    """Reads the first few that are 640 x 480, as BGR."""
    images = (cv2.imread(str(path)) for path in sorted(folder.glob("*.jpg")))
    return [image for image in images if image.shape[:2] == (480, 640)][:PHOTOS]


def one_round(count_boxes: Callable[[Any], int], images: list[Any]) -> tuple[float, int]:
    """Returns the median milliseconds per image, and the number of boxes."""
    time.sleep(_PAUSE_SECONDS)
    count_boxes(images[0])
    seconds, boxes = [], 0
    for image in images:
        start = time.perf_counter()
        boxes += count_boxes(image)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds), boxes


def serve(args: argparse.Namespace) -> None:
    """Times a round of `predict` for each height on standard input."""
    import torch
    from ultralytics import YOLO

    model, images = YOLO(args.file), photographs(args.photos)

    def count_boxes(image: Any, height: int) -> int:
        torch.set_num_threads(args.threads)  # it would leave one core unused
        options = {"imgsz": (height, 640), "rect": False, "conf": CONFIDENCE, "iou": IOU}
        return len(model.predict(image, device="cpu", verbose=False, **options)[0].boxes)

    for line in sys.stdin:
        print(*one_round(partial(count_boxes, height=int(line)), images), flush=True)


def compare(args: argparse.Namespace, peer: subprocess.Popen[str], height: int) -> list[Any]:
    from detection import Detector

    def theirs() -> tuple[float, int]:
        print(height, file=peer.stdin, flush=True)
        ms, boxes = peer.stdout.readline().split()
        return float(ms), int(boxes)

    images = [cv2.cvtColor(image, cv2.COLOR_BGR2RGB) for image in photographs(args.photos)]
    options = {"head": "one-to-many", "confidence": CONFIDENCE, "iou": IOU, "threads": args.threads}
    sides = {"predict": theirs}
    for precision in ("fp32", "int16"):
        detector = Detector.load(
            args.file, precision=precision, image_size=(640, height), **options
        )
        sides[precision] = partial(one_round, lambda image, run=detector: len(run(image)), images)
    rounds = [{name: side() for name, side in sides.items()} for _ in range(1 + args.rounds)][1:]
    cells = []
    for name in sides:
        ms = statistics.median(times[name][0] for times in rounds)
        speed_up = statistics.median(times["predict"][0] / times[name][0] for times in rounds)
        cells.append(f"{ms:.1f} ms, {speed_up:.2f}x, {rounds[0][name][1]} boxes")
    return [f"640 x {height}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a checkpoint of YOLOv8 or later")
    parser.add_argument("photos", type=Path, help="a folder with photographs of 640 x 480")
    parser.add_argument("python", help="the interpreter of an environment with ultralytics")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args)
        return
    from tabulate import tabulate

    quiet = {"YOLO_OFFLINE": "true", "YOLO_VERBOSE": "false", "OMP_NUM_THREADS": str(args.threads)}
    command, pipe = [args.python, __file__, *sys.argv[1:], "--serve"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | quiet) as x:
        rows = [compare(args, x, height) for height in (480, 640)]
    print(tabulate(rows, ("Input", "Ultralytics", "yolometer FP32", "yolometer int16")))


if __name__ == "__main__":
    main()
