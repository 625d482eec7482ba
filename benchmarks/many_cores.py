"""Simulates the engine on more cores than this machine has, from the time of each of its tasks.

The work is cut for each number of threads, and run on one. The tasks of a phase are then dealt out
as the engine does it: a thread takes its own share, and then helps the others. Caches, memory
bandwidth and clock speed are taken to stay as they are, so real speed-ups will be lower. Only
the engine's own work counts: not preprocessing, NMS, or what it leaves to ONNX Runtime.
"""

import argparse
import heapq
from dataclasses import replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

from detection import Detector
from detection.data.images import read_image
from detection.models.naming import with_first_argument
from detection.models.opening import open_model
from detection.processing.preprocessing import make_batch
from detection.runtimes import native
from detection.runtimes.choice import settled

_BARRIER_SECONDS = 1e-6  # for each phase: a few cache lines pass between the cores


def phase_seconds(tasks: list[float], threads: int) -> float:
    edges = [len(tasks) * thread // threads for thread in range(threads + 1)]
    shares = [tasks[edges[thread] : edges[thread + 1]][::-1] for thread in range(threads)]
    free = [(0.0, thread) for thread in range(threads)]
    for _ in tasks:
        clock, thread = free[0]
        share = next(filter(None, shares[thread:] + shares[:thread]))
        heapq.heapreplace(free, (clock + share.pop(), thread))
    return max(free)[0] + _BARRIER_SECONDS * (threads > 1)


def measure(name: str, args: argparse.Namespace) -> list[str]:
    settings = {"system.runtime": "native", "model.precision": args.precision}
    model = settled(open_model(*with_first_argument(name, settings), "The benchmark"))
    options = Detector(model).runtime_options
    images = make_batch([read_image(Path(args.image))], [0], model.preprocessor).images
    seconds = []
    for threads in (1, *args.threads):
        runtime = native.start(model, replace(options, threads=threads))
        assert isinstance(runtime, native.NativeRuntime)
        runtime.above(images, args.conf)
        runs = [runtime.time_tasks(images) for _ in range(args.runs)]
        phases = [np.min(times, axis=0).tolist() for times in zip(*runs, strict=True)]
        waits = [phase_seconds(tasks, threads) - sum(tasks) / threads for tasks in phases]
        total = sum(waits) + sum(map(sum, phases)) / threads
        seconds.append((total, sum(waits) / total))
        for place in np.argsort(waits)[::-1][: args.worst if threads == args.threads[-1] else 0]:
            tasks = phases[place]
            print(
                f"phase {place}: {len(tasks)} tasks, {sum(tasks):.6f} s, idle {waits[place]:.6f} s"
            )
    cells = [f"{seconds[0][0] / total:.1f}x, {idle:.0%} idle" for total, idle in seconds[1:]]
    return [model.info.name, f"{1000 * seconds[0][0]:.1f}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--precision", default="int16")
    parser.add_argument("--conf", type=float, default=0.25)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--worst", type=int, default=0, help="list the phases that idle most")
    args = parser.parse_args()
    rows = [measure(name, args) for name in args.models]
    print(tabulate(rows, ("Model", "1 thread, ms", *args.threads), "github"))


if __name__ == "__main__":
    main()
