"""Times the native engine beside other CPU runtimes, at every precision that the processor has.

All get the same weights, input and threads. Each runtime has a process of its own. They take turns,
one each per round, so that a noisy machine slows them alike. `make peers` installs the peers and
runs this.
"""

import argparse
import random
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from peer_runtimes import worker
from peer_runtimes.cases import READERS_OF_FILES, Case, prepare
from peer_runtimes.contestant import Contestant
from tabulate import tabulate
from tqdm import trange

from detection import Detections, Detector, evaluate
from detection.cli.arguments import COMMAND_LINE, key_value_pairs
from detection.models.opening import open_model
from detection.utils.machine import instruction_sets, processor_name
from detection.utils.threads import default_threads

TOLERANCE = 5e-3  # on raw outputs in FP32, which moves a probability by 0.5 % at most
OTHER_NETWORK = 0.1  # more than a rough approximation of Mish explains
HARDWARE = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"},
}
# The switches that there are. MNN, ncnn and ONNX Runtime have none, and keep their advantage.
AVX2_ONLY = {
    # The engine's AVX2 build uses AVX-VNNI where there is one, so the peers may too.
    "ONEDNN_MAX_CPU_ISA": "AVX2_VNNI" if "avx_vnni" in instruction_sets() else "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "OPENCV_CPU_DISABLE": "AVX512F,AVX512-COMMON,AVX512-SKX",
}
UNLIMITED = ("mnn", "ncnn", "onnxruntime")


def is_fp32(name: str) -> bool:
    return not name.endswith(("16", "int8"))


def usable_peers(avx2_only: bool, is_file: bool) -> list[str]:
    present = set() if avx2_only else set(instruction_sets())
    lacking = [name for name, flags in HARDWARE.items() if not flags & present]
    return [
        name
        for name in peers_of(is_file)
        if not (avx2_only and name.startswith(UNLIMITED))
        and not any(precision in name for precision in lacking)
    ]


def peers_of(is_file: bool) -> list[str]:
    if is_file:
        return [x for x in worker.RUNTIMES if x.startswith(READERS_OF_FILES) and "-exp" not in x]
    return [name for name in worker.RUNTIMES if not name.startswith("native")]


def errors(contestant: Contestant, case: Case) -> tuple[float, float]:
    """The root mean square and the largest difference from the reference."""
    differences = case.compared(contestant.head_maps(case.images)) - case.compared(case.reference)
    return float(np.sqrt(np.mean(differences**2))), float(np.abs(differences).max())


def average_precision(contestant: Contestant, case: Case, data: str) -> float | None:
    def detect(image: np.ndarray) -> Detections:
        resized, placement = case.preprocessor(image)
        return case.decode(contestant.head_maps(resized[None]), placement)

    if case.class_names is None:
        raise SystemExit("AP needs the model's class names. Set model.class_name_path.")
    scenes = {"dataset.scenes": 200}  # as the demo is scored
    return evaluate(Detector.from_callable(detect, case.class_names), data, settings=scenes).ap


def report(title: str, case: Case, contestants: list[Contestant], data: str | None) -> None:
    native, int16, *peers = contestants
    error = {entry: errors(entry, case) for entry in contestants}
    rows = [
        (
            entry.name,
            entry.version,
            *(f"{1000 * pick(entry.seconds):.1f}" for pick in (statistics.median, min, max)),
            f"{entry.median / int16.median:.2f}",
            f"{entry.peak_mb:.0f}" if entry.peak_mb else "-",
            *(f"{value:.1e}" for value in error[entry]),
            f"{average_precision(entry, case, data):.4f}" if data else "-",
        )
        for entry in sorted(contestants, key=lambda entry: entry.median)
    ]
    headers = ("Runtime", "Version", "Median ms", "Min", "Max", "x int16", "Peak MB")
    print(f"{title}, {len(native.seconds)} rounds on {processor_name()}\n")
    print(tabulate(rows, (*headers, "RMS error", "Largest", "AP"), "github", disable_numparse=True))
    print(f"\nThe errors are differences from {case.meaning_of_errors} in FP32.")
    in_fp32 = [entry for entry in contestants if is_fp32(entry.name)]
    if rough := [entry.name for entry in in_fp32 if not error[entry][1] <= TOLERANCE]:
        print(
            f"In FP32 but beyond the tolerance of {TOLERANCE}, and still timed: {', '.join(rough)}"
        )
    if native.name in rough or not all(error[entry][1] <= OTHER_NETWORK for entry in in_fp32):
        raise SystemExit("The outputs do not agree, so the times mean nothing.")
    for mode, rivals, which in (
        (int16, [native], "our FP32"),
        (int16, peers, "the best peer at any precision"),
        (native, in_fp32[1:], "the best peer in FP32"),
    ):
        if best := min(rivals, key=lambda entry: entry.median, default=None):
            print(
                f"{mode.name} is {best.median / mode.median:.2f}x as fast as {best.name}, {which}"
            )


def parse_arguments() -> argparse.Namespace:
    others = ",".join(peers_of(is_file=False))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", help="default: yolov4_p5.yaml, unless --weights is ONNX")
    parser.add_argument("--weights", help="or an ONNX file. Default: those in weights/, or random")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--peers", type=lambda text: text.split(","),
                        help=f"some of {others}; default: all that fit")  # fmt: skip
    parser.add_argument("--data", help="a dataset on which to score each row")
    parser.add_argument("--calibration", help="images for int8. Default: 4 generated scenes")
    parser.add_argument("--avx2", action="store_true", help="limit every side that can be to AVX2")
    parser.add_argument("--opencv4-python", default=".venv-opencv4/bin/python")
    parser.add_argument("settings", nargs="*", metavar="KEY VALUE", help="config keys")
    args = parser.parse_args()
    is_file = (args.weights or "").lower().endswith(".onnx")
    args.config = args.config or (None if is_file else "yolov4_p5.yaml")
    args.peers = args.peers or usable_peers(args.avx2, is_file)
    if unknown := set(args.peers) - set(peers_of(is_file)):
        parser.error(f"these are no peers for this model: {', '.join(unknown)}")
    if "opencv4" in args.peers and not Path(args.opencv4_python).exists():
        parser.error(
            f"{args.opencv4_python} is missing: run `make peers`, or give --opencv4-python"
        )
    return args


def main() -> None:
    args = parse_arguments()
    settings = key_value_pairs(args.settings) | {"system.threads": args.threads}
    settings |= {"system.device": "cpu"} | ({"model.weights": args.weights} if args.weights else {})
    model = open_model(args.config, settings, COMMAND_LINE)
    job = {
        "config": args.config,
        "weights": model.settings.model.weights,
        "settings": settings,
        "threads": args.threads,
        "instruction_set": "avx2" if args.avx2 else "auto",
    }
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        case = prepare(model, job, args.peers, args.calibration, folder)

        def start(name: str, stack: ExitStack) -> Contestant:
            python = args.opencv4_python if name == "opencv4" else sys.executable
            return Contestant(name, python, folder, AVX2_ONLY if args.avx2 else {}, stack)

        for name in filter(lambda name: name.startswith("compile"), args.peers):
            with (
                ExitStack() as once
            ):  # fills the cache, so that the compiler's memory is not counted
                start(name, once)
        contestants = [start(name, stack) for name in ("native", "native-int16", *args.peers)]
        for turn in trange(args.rounds, desc="Rounds", leave=False, disable=None):
            for contestant in random.Random(turn).sample(contestants, len(contestants)):
                contestant.take_turn()
        title = f"{model.name} at {case.preprocessor.size}, batch 1, {args.threads} threads"
        report(f"{title}, AVX2 only" if args.avx2 else title, case, contestants, args.data)


if __name__ == "__main__":
    main()
