"""The whole call, from a photograph to its boxes, on the engine and on its peers.

Each case runs in a process of its own, with our preprocessing and NMS. They take turns, so that a
slow spell of the machine falls on all. A case is RUNTIME:PRECISION, and the first is the subject.
With `@PYTHON` at its end, it runs in another installation, such as an earlier release.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tabulate import tabulate

_PAUSE_SECONDS = 0.05  # for the other cases' threads to stop spinning
# It uses only the documented interface, so that every release can run it.
_WORKER = """
import json, sys, time
import cv2
from detection import Detector
cv2.setNumThreads(0)
keywords, confidence, paths = json.loads(sys.argv[1])
detector = Detector.load(**keywords)
images = [cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB) for path in paths]
for _ in sys.stdin:
    seconds = []
    for image in images[:2] + images:
        start = time.perf_counter()
        detector(image, confidence=confidence)
        seconds.append(time.perf_counter() - start)
    print(json.dumps(seconds[2:]), flush=True)
"""


def start(model: str, case: str, args: argparse.Namespace) -> "subprocess.Popen[str]":
    case, _, python = case.partition("@")
    runtime, precision = case.split(":")
    keywords = {"runtime": runtime, "precision": precision, "threads": args.threads}
    keywords |= {"config" if model.endswith((".yaml", ".cfg")) else "weights": model}
    keywords |= {"calibration": args.calibration} if precision == "int8" else {}
    photographs = sorted(map(str, Path(args.images).rglob("*.jpg")))
    chosen = photographs[:: max(len(photographs) // args.count, 1)][: args.count]
    job = json.dumps([keywords, args.conf, chosen])
    command = [python or sys.executable, "-P", "-c", _WORKER, job]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def median_seconds(worker: "subprocess.Popen[str]") -> float:
    assert worker.stdin is not None
    assert worker.stdout is not None
    time.sleep(_PAUSE_SECONDS)
    print(file=worker.stdin, flush=True)
    return statistics.median(json.loads(worker.stdout.readline()))


def measure(model: str, args: argparse.Namespace) -> list[str]:
    workers = [start(model, case, args) for case in args.cases]
    rounds = [list(map(median_seconds, workers)) for _ in range(1 + args.rounds)][1:]
    for worker in workers:
        worker.communicate()
    cells = [f"{1000 * statistics.median(times):.1f}" for times in zip(*rounds, strict=True)]
    for place in range(1, len(cells)):
        low, middle, high = statistics.quantiles(times[place] / times[0] for times in rounds)
        cells[place] += f", {middle:.2f}x ({low:.2f} to {high:.2f})"
    return [Path(model).name, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a folder of photographs")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--cases", nargs="+", default=["native:int16", "openvino:int8"])
    parser.add_argument("--calibration", help="other photographs, for int8")
    parser.add_argument("--conf", type=float, default=0.25)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--count", type=int, default=12, help="photographs in a round")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    rows = [measure(model, args) for model in args.models]
    print("Milliseconds, and the time relative to the first case, with its quartiles")
    print(tabulate(rows, ("Model", *args.cases), "github", disable_numparse=True))


if __name__ == "__main__":
    main()
