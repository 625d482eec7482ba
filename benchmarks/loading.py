"""Whether an accuracy run reports the latency that --benchmark does, and what loading costs it."""

import argparse
import statistics
import time

from tabulate import tabulate

from detection import Detector, evaluate, measure_latency


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--config", "--weights", "--data"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    detector = Detector.load(args.config, args.weights, threads=args.threads)
    rounds = []
    for _ in range(args.rounds):
        start = time.perf_counter()
        run = evaluate(detector, args.data).record
        per_image = 1000 * (time.perf_counter() - start) / run.data.images
        benchmark = measure_latency(detector, args.data, seconds=1).record
        rounds.append((run.latency_ms, benchmark.latency_ms, per_image))
    table = []
    for stage in ("preprocess", "network", "postprocess", "total"):
        pairs = [(run[stage].p50, benchmark[stage].p50) for run, benchmark, _ in rounds]
        medians = map(statistics.median, zip(*pairs, strict=True))
        table.append((stage, *medians, statistics.median(a / b for a, b in pairs)))
    print(tabulate(table, ("", "Accuracy run, ms", "Benchmark, ms", "Ratio"), "github", ".2f"))
    print(f"The whole evaluation takes {statistics.median(x for *_, x in rounds):.1f} ms an image.")


if __name__ == "__main__":
    main()
