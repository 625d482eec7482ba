"""What surrounds the native engine: loading, pre- and postprocessing, threads, memory and NMS."""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from detection import Detector
from detection.benchmark.passes import Budget, latency_pass
from detection.data.scenes import generated_scenes
from detection.processing.torch_decoding import per_class_nms
from detection.utils.errors import notices
from detection.utils.machine import proc_field

Rows = list[tuple[str, str]]


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def load(args: argparse.Namespace, **settings: Any) -> Detector:
    keys = {key.replace("__", "."): value for key, value in settings.items()}
    return Detector.load(args.config, args.weights, "native", settings=keys)


def stages_and_threads(args: argparse.Namespace) -> Rows:
    seconds, two = timed(lambda: load(args, system__threads=2))
    samples = generated_scenes(args.rounds, 0).samples
    with two.being_timed():
        stages = latency_pass(two, samples, 1, Budget(1, args.rounds, 0)).seconds
    share = 1 - sum(stages["network"]) / sum(stages["total"])
    singles = [load(args, system__threads=1) for _ in range(2)]
    batch = two.preprocessor(samples[0].read())[0][None]
    ratios, ceilings = [], []
    with ThreadPoolExecutor(2) as pool:
        for _ in range(args.rounds + 1):
            alone = timed(lambda: singles[0].runtime(batch))[0]
            ratios.append(alone / timed(lambda: two.runtime(batch))[0])
            # Two engines that share no work and never wait: what the machine's two cores give.
            apart = pool.map(lambda single: timed(lambda: single.runtime(batch))[0], singles)
            ceilings.append(sum(alone / seconds for seconds in apart))
    return [
        ("Loading and packing, after the imports", f"{seconds:.2f} s"),
        ("Preprocess and postprocess, of the total", f"{share:.2%}"),
        ("Two threads against one", f"{statistics.median(ratios[1:]):.2f}x"),
        ("Two separate one-thread engines against one", f"{statistics.median(ceilings[1:]):.2f}x"),
    ]


def memory(args: argparse.Namespace) -> Rows:
    size = {"model__image_size": args.memory_size} if args.memory_size else {}
    detector = load(args, system__threads=2, inference__resize="rect", **size)
    random, scene = np.random.default_rng(0), generated_scenes(1, 0).samples[0].read()
    shapes, resident = set(), []
    for _ in range(args.images):
        image = scene[: random.integers(100, 360), : random.integers(100, 480)]
        detector(image)
        shapes.add(detector.preprocessor(image)[1].canvas)
        resident.append(int((proc_field("self/status", "VmRSS") or "0").split()[0]) / 1024)
    tenth = args.images // 10
    title = f"Resident after {tenth} and {args.images} images, {len(shapes)} shapes"
    title += f" within {detector.preprocessor.size}"
    return [(title, f"{resident[tenth - 1]:.0f} MB, {resident[-1]:.0f} MB")]


def nms(args: argparse.Namespace) -> Rows:
    from torchvision.ops import batched_nms

    rows, generator = [], torch.Generator().manual_seed(0)
    for layout, objects in (("scattered", 30_000), ("around 100 objects", 100)):
        sides = torch.rand(objects, 4, generator=generator) * torch.tensor([800, 800, 90, 90]) + 10
        sides = sides.repeat(30_000 // objects, 1) + torch.rand(30_000, 4, generator=generator)
        boxes = torch.cat([sides[:, :2], sides[:, :2] + sides[:, 2:]], dim=1)
        for classes in (1, 80):
            labels = torch.randint(classes, [30_000], generator=generator)
            case = boxes, torch.randperm(30_000, generator=generator) / 30_000, labels, 0.65
            (native, kept), (peer, expected) = (
                min((timed(run) for _ in range(3)), key=lambda result: result[0])
                for run in (
                    lambda c=case: per_class_nms(*c, 300),
                    lambda c=case: batched_nms(*c)[:300],
                )
            )
            verdict = "the same" if torch.equal(kept, expected) else "DIFFERENT"
            figures = f"{1000 * native:.1f} ms against torchvision's {1000 * peer:.1f}, {verdict}"
            rows.append((f"NMS of 30,000 boxes, {layout}, classes: {classes}", figures))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="yolov4_p5.yaml")
    parser.add_argument("--weights")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--images", type=int, default=500, help="for the memory's flatness")
    parser.add_argument("--memory-size", help="a smaller input size, to make that part quicker")
    args = parser.parse_args()
    notices.disabled = True
    resident = memory(args)  # first, while the heap holds nothing of other detectors
    rows = [*stages_and_threads(args), *resident, *nms(args)]
    print(tabulate(rows, ("What", "Measured"), "github"))


if __name__ == "__main__":
    main()
