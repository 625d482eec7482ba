"""What the runtimes cost through us: a first start, a start from the cache, and time per image.

For ONNX Runtime and OpenVINO, the time in our measuring loop stands beside the library's own, with
a bare session on the same graph. The two take turns, in blocks.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tabulate import tabulate

from detection import Detector
from detection.benchmark.passes import Budget, latency_pass
from detection.cli.arguments import key_value_pairs
from detection.data.scenes import generated_scenes
from detection.utils.errors import notices
from detection.utils.extras import optional

RUN = Path(__file__).resolve().parent.parent / "run.py"
BLOCK_SECONDS, SETTLE_SECONDS = 0.5, 0.2


def compile_seconds(words: list[str], home: Path) -> float:
    output = home / "run"
    flags = ["--benchmark", "--iterations", "1", "--output", str(output), "--force"]
    environment = os.environ | {
        "YOLOMETER_HOME": str(home),
        "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
    }
    command = [sys.executable, RUN, *flags, *words, "benchmark.warmup", "1"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return json.loads((output / "result.json").read_text())["startup_seconds"]["compile"]


def bare_run(name: str, detector: Detector) -> Callable[[], object]:
    graph = detector.runtime._source.runnable().SerializeToString()
    images = detector.preprocessor(generated_scenes(1, 0).samples[0].read())[0][None]
    library, threads = optional(name), detector.runtime.info.threads
    if name == "onnxruntime":
        options = library.SessionOptions()
        options.intra_op_num_threads = threads
        session = library.InferenceSession(graph, options, ["CPUExecutionProvider"])
        return lambda: session.run(None, {"bytes": images})
    core = detector.runtime._core
    (model := core.read_model(graph)).reshape(list(images.shape))
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([images], share_inputs=True, share_outputs=True)


def timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def milliseconds(
    name: str, detector: Detector, rounds: int
) -> tuple[float, float | None, float | None]:
    """Ours, the bare library's, and the median ratio of neighbouring blocks."""
    samples = generated_scenes(1, 0).samples
    bare = bare_run(name, detector) if name in ("onnxruntime", "openvino") else None
    seconds = latency_pass(detector, samples, 1, Budget(1, 1, 0)).seconds["network"][0]
    count, measured, bare_times = max(round(BLOCK_SECONDS / seconds), 1), [], []
    for _ in range(rounds):
        time.sleep(SETTLE_SECONDS)
        with detector.being_timed():
            measurement = latency_pass(detector, samples, 1, Budget(0, count, 0))
        measured.append(1000 * statistics.median(measurement.seconds["network"]))
        if bare:
            time.sleep(SETTLE_SECONDS)
            bare_times.append(1000 * statistics.median(timed(bare) for _ in range(count)))
    if not bare:
        return statistics.median(measured), None, None
    ratios = [a / b for a, b in zip(measured, bare_times, strict=True)]
    return statistics.median(measured), statistics.median(bare_times), statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="yolov4_p5.yaml")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--runtimes", default="compile,onnxruntime,openvino")
    parser.add_argument("settings", nargs="*", metavar="KEY VALUE", help="config keys")
    args, rows = parser.parse_args(), []
    notices.disabled = True
    for name in args.runtimes.split(","):
        with tempfile.TemporaryDirectory() as home:
            words = ["--config", args.config, "--runtime", name, "--cpu", *args.settings]
            first, second = (compile_seconds(words, Path(home)) for _ in range(2))
            os.environ["YOLOMETER_HOME"] = home
            settings = key_value_pairs(args.settings) | {"system.device": "cpu"}
            detector = Detector.load(args.config, None, name, settings=settings)
            rows.append(
                (name, first, second, second / first, *milliseconds(name, detector, args.rounds))
            )
    headers = "Runtime", "First start s", "From cache s", "Ratio", "Ours ms", "Bare ms", "Ratio"
    print(tabulate(rows, headers, "github", floatfmt=".2f", missingval="-"))


if __name__ == "__main__":
    main()
