"""Runs the tests that need a GPU, then times the CUDA path against eager half precision."""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from tabulate import tabulate

from detection import Detector
from detection.benchmark.alignment.difference import Difference
from detection.cli.arguments import key_value_pairs
from detection.data.scenes import generated_scenes
from detection.processing.preprocessing import make_batch
from detection.utils.arrays import as_tensor

ROOT = Path(__file__).resolve().parent.parent
CASES = [("eager", "half"), ("compile", "half"), ("compile", "mixed"), ("compile", "bfloat16")]
RUNS_PER_ROUND = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="yolov4_p5.yaml")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--cases", type=int, default=len(CASES), help="how many of them to time")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("settings", nargs="*", metavar="KEY VALUE", help="config keys")
    args = parser.parse_args()
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    tests = [sys.executable, "-m", "pytest", "-m", "gpu"]
    status = 0 if args.no_tests else subprocess.run(tests, cwd=ROOT, check=False).returncode

    def load(runtime: str, precision: str) -> Detector:
        settings = {"system.device": args.device, "model.precision": precision}
        return Detector.load(
            args.config, None, runtime, settings=key_value_pairs(args.settings) | settings
        )

    reference = load("eager", "single")
    batch = make_batch([generated_scenes(1, 0).samples[0].read()], [0], reference.preprocessor)
    expected = reference.runtime(batch.images)
    detectors = {case: load(*case) for case in CASES[: args.cases]}
    # By the host's clock for all cases, since eager has no other. Each call waits for the device.
    seconds: dict[tuple[str, str], list[tuple[float, float]]] = {case: [] for case in detectors}
    for _ in range(args.rounds + 1):
        for case, detector in detectors.items():
            for _ in range(RUNS_PER_ROUND):
                start = time.perf_counter()
                maps = detector.runtime(batch.images)
                middle = time.perf_counter()
                detector.decoder(maps, batch.placements)
                seconds[case].append((middle - start, time.perf_counter() - middle))

    rows = []
    for case, detector in detectors.items():
        network, after = (
            1000 * statistics.median(stage_seconds)
            for stage_seconds in zip(*seconds[case][RUNS_PER_ROUND:], strict=True)
        )
        error = max(
            difference.relative
            for difference in map(
                Difference.between, map(as_tensor, detector.runtime(batch.images)), expected
            )
        )
        rows.append((*case, network, after, (rows[0][2] if rows else network) / network, error))
    card = reference.runtime.info.details.get("gpu", args.device)
    print(f"{args.config}, batch 1, {card}, torch {torch.__version__}\n")
    headers = "Runtime", "Precision", "Network ms", "Postprocess ms", "x eager", "Relative error"
    print(tabulate(rows, headers, "github", floatfmt=("", "", ".2f", ".2f", ".2f", ".1e")))
    raise SystemExit(status)


if __name__ == "__main__":
    main()
