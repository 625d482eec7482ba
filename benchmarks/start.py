"""Time and memory of a fresh process that loads a model and detects in one photograph.

For an ONNX file, a bare ONNX Runtime script runs beside it, which resizes the photograph and
decodes nothing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

OURS = """
from detection import Detector
Detector.load(weights=file, runtime=runtime)(photo, confidence=0.25, iou=0.45)
"""
COMMAND = """
from detection.cli.main import main
assert main(["detect", photo, "--weights", file, "--runtime", runtime]) == 0
"""
BARE = """
import cv2, numpy as np, onnxruntime
onnxruntime.disable_telemetry_events()
session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
images, *sizes = sorted(session.get_inputs(), key=lambda port: -len(port.shape))
height, width = (side if isinstance(side, int) else 640 for side in images.shape[-2:])
batch = cv2.dnn.blobFromImage(cv2.imread(photo), 1 / 255, (width, height), swapRB=True)
batch = batch.astype(np.float16 if "float16" in images.type else np.float32, copy=False)
inputs = {port.name: np.array([[width, height]]) for port in sizes}
session.run(None, inputs | {images.name: batch if len(images.shape) == 4 else batch[0]})
"""
BEFORE = "import sys; file, photo, runtime = sys.argv[1:]"
AFTER = "print('torch' in sys.modules or 'torchvision' in sys.modules)"


class Start(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all threads
    peak_mb: float
    has_torch: bool


def start(script: str, arguments: list[str], folder: Path, cache: str) -> Start:
    """Runs a script to its exit. Bytecode is kept between runs, as in an installed package."""
    variables = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "YOLOMETER_HOME": str(folder / cache),
        "ORT_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-c", f"{BEFORE}{script}{AFTER}", *arguments]
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE) as child:
        assert child.stdout
        words = child.stdout.read().split()
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
    if status:
        sys.exit(f"This script failed:{script}")
    peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Start(seconds, usage.ru_utime + usage.ru_stime, peak_mb, words[-1] == b"True")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="an ONNX file or a checkpoint")
    parser.add_argument("photo", type=Path)
    parser.add_argument("--runtime", nargs="+", default=["auto"])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    paths = [str(path.absolute()) for path in (args.file, args.photo)]
    is_onnx = args.file.suffix == ".onnx"
    cases = {"Bare ONNX Runtime": (BARE, "onnxruntime", False)} if is_onnx else {}
    for runtime in args.runtime:
        cases[f"Detector, {runtime}"] = OURS, runtime, False
        cases[f"Detector, {runtime}, empty cache"] = OURS, runtime, True
        cases[f"yolometer detect, {runtime}"] = COMMAND, runtime, False

    starts: dict[str, list[Start]] = {title: [] for title in cases}
    with tempfile.TemporaryDirectory() as folder:
        # The cases take turns, so that a busy spell slows them alike. Round 0 fills the caches.
        for number in range(args.rounds + 1):
            for title, (script, runtime, is_first) in cases.items():
                cache = f"cache-{runtime}-{number}" if is_first else "cache"
                result = start(script, [*paths, runtime], Path(folder), cache)
                if number:
                    starts[title].append(result)
    table = [
        (
            title,
            statistics.median(run.seconds for run in runs),
            min(run.seconds for run in runs),
            statistics.median(run.cpu_seconds for run in runs),
            round(max(run.peak_mb for run in runs)),
            "yes" if any(run.has_torch for run in runs) else "no",
        )
        for title, runs in starts.items()
    ]
    titles = "", "Median, s", "Fastest, s", "CPU time, s", "Peak, MB", "Imports torch"
    print(tabulate(table, titles, "github", ".2f"))


if __name__ == "__main__":
    main()
