"""The network stage of ONNX files, against a bare ONNX Runtime session with the same threads."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from tabulate import tabulate

from detection import Detector
from detection.benchmark.passes import Budget, latency_pass
from detection.data.scenes import generated_scenes
from detection.utils.extras import optional

_RUNS = 10  # in a round, after two that do not count
_PAUSE_SECONDS = 0.3  # for the other session's threads to stop spinning


def bare_seconds(session: Any, inputs: dict[str, Any]) -> float:
    seconds = []
    for _ in range(2 + _RUNS):
        start = time.perf_counter()
        session.run(None, inputs)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:])


def measure(path: Path, threads: int, rounds: int) -> list[str]:
    """Alternates the two, so that a slow spell of the machine falls on both."""
    ort = optional("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    detector = Detector.load(weights=path, runtime="onnxruntime", device="cpu", threads=threads)
    samples = generated_scenes(4, 0).samples
    images, *others = session.get_inputs()
    inputs = {images.name: detector.preprocessor(samples[0].read())[0][None]}
    inputs |= {other.name: [list(detector.preprocessor.size)] for other in others}
    medians: dict[str, list[float]] = {}
    for _ in range(rounds):
        time.sleep(_PAUSE_SECONDS)
        medians.setdefault("bare", []).append(bare_seconds(session, inputs))
        time.sleep(_PAUSE_SECONDS)
        with detector.being_timed():
            stages = latency_pass(detector, samples, 1, Budget(2, _RUNS, 0)).seconds
        for name, seconds in stages.items():
            medians.setdefault(name, []).append(statistics.median(seconds))
    ratios = [
        network / bare for network, bare in zip(medians["network"], medians["bare"], strict=True)
    ]
    low, middle, high = statistics.quantiles(ratios)
    names = "bare", "network", "preprocess", "postprocess"
    times = [f"{1000 * statistics.median(medians[name]):.2f}" for name in names]
    return [path.name, *times, f"{middle:.3f} ({low:.3f} to {high:.3f})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    rows = [measure(path, args.threads, args.rounds) for path in args.files]
    headers = "File", "Bare ms", "Network", "Preprocess", "Postprocess", "Ratio (quartiles)"
    print(tabulate(rows, headers, disable_numparse=True))


if __name__ == "__main__":
    main()
