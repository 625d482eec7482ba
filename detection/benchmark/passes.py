"""The two ways to go over images: each once for accuracy, or a few repeatedly for latency."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tqdm import tqdm

from detection.benchmark.measurement import Measurement
from detection.data.dataset import Sample
from detection.data.loader import load_batches, make_batch, plan_batches
from detection.detector import Detector

FEWEST_BATCHES = 5
_IMAGES_IN_MEMORY = 16


@dataclass(frozen=True)
class Budget:
    warmup: int
    iterations: int | None  # None measures until `seconds` have passed
    seconds: float

    def is_spent(self, batches: int, elapsed: float) -> bool:
        if self.iterations is not None:
            return batches >= self.iterations
        return batches >= FEWEST_BATCHES and elapsed >= self.seconds


def run_once(
    detector: Detector, samples: Sequence[Sample], batch_size: int, workers: int
) -> Measurement:
    measurement = Measurement(detector)
    with tqdm(total=len(samples), desc="Detecting", unit="image", leave=False, disable=None) as bar:
        for batch in load_batches(samples, detector.resizer, batch_size, workers):
            if not measurement.warmup_batches:
                measurement.warm_up(batch)
            measurement.measure(batch)
            bar.update(len(batch.indices))
    return measurement


def run_repeatedly(
    detector: Detector, samples: Sequence[Sample], batch_size: int, budget: Budget
) -> Measurement:
    """Full batches of the first few images, read beforehand. No worker competes for the cores."""
    samples = samples[: max(_IMAGES_IN_MEMORY, batch_size)]
    images = [sample.read() for sample in samples]
    plan = [
        list(itertools.islice(itertools.cycle(indices), batch_size))
        for indices in plan_batches(
            [sample.size for sample in samples], detector.resizer, batch_size
        )
    ]
    batches = (
        make_batch([images[index] for index in indices], indices, detector.resizer)
        for indices in itertools.cycle(plan)
    )
    shapes = {detector.resizer.place(sample.size).canvas for sample in samples}

    measurement = Measurement(detector)
    warmup = max(budget.warmup, len(plan)) if len(shapes) > 1 else budget.warmup
    for _ in tqdm(range(warmup), desc="Warming up", unit="batch", leave=False, disable=None):
        measurement.warm_up(next(batches))

    layout = "Measuring: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    total = budget.iterations or budget.seconds
    with tqdm(total=total, bar_format=layout, leave=False, disable=None) as bar:
        start, elapsed = time.perf_counter(), 0.0
        while not budget.is_spent(len(measurement.batch_sizes), elapsed):
            measurement.measure(next(batches))
            elapsed = time.perf_counter() - start
            bar.update(1 if budget.iterations else min(elapsed, total) - bar.n)
    return measurement
