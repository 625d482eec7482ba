"""The two ways to go over images: each once for accuracy, or a few repeatedly for latency."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from detection.benchmark.journal import Journal
from detection.benchmark.loader import Loaded, load_batches, plan_batches
from detection.benchmark.measurement import Measurement
from detection.config.options import VARYING_RESIZES
from detection.data.dataset import Sample
from detection.detector import Detector, Outcome
from detection.processing.preprocessing import Batch, Preprocessor, make_batch
from detection.structures import Image
from detection.utils.distributed import ALONE, Group, world
from detection.utils.errors import InputError, naming_images
from detection.utils.machine import physical_cores, usable_cores
from detection.utils.progress import progress_bar

_WINDOW_BATCHES, _WINDOW_SECONDS = 3, 0.25
_SETTLED = 0.97  # of the window before
FEWEST_BATCHES = 5
IMAGES_IN_MEMORY = 16  # a benchmark cycles through this many
_PIXELS_IN_MEMORY = 350_000_000


def warm_up(run: Callable[[], float], fewest: int, seconds: float, cycle: int = 1) -> bool | None:
    """Calls `run`, which returns its duration, `fewest` times and then for at most `seconds`.

    Windows hold whole cycles of input shapes. Returns whether the times settled, or None if there
    was no time to tell.
    """
    times = [run() for _ in range(fewest)]
    window = times[cycle:]  # a shape's first run is always slow
    medians: list[float] = []
    spent = 0.0
    while spent < seconds:
        window.append(run())
        spent += window[-1]
        is_full = len(window) >= _WINDOW_BATCHES and sum(window) >= _WINDOW_SECONDS
        if is_full and len(window) % cycle == 0:
            medians.append(statistics.median(window))
            window = []
            if len(medians) > 1 and medians[-1] >= _SETTLED * medians[-2]:
                return True
    return False if len(medians) > 1 else None


@dataclass(frozen=True)
class Budget:
    warmup: int
    iterations: int | None  # None measures until `seconds` have passed
    seconds: float
    settle_seconds: float = 0.0  # the longest that warming up goes on while times still fall
    fewest: int = FEWEST_BATCHES

    def is_spent(self, batches: int, elapsed: float) -> bool:
        if self.iterations is not None:
            return batches >= self.iterations
        return batches >= self.fewest and elapsed >= self.seconds


def accuracy_pass(
    detector: Detector,
    samples: Sequence[Sample],
    batch_size: int,
    workers: int,
    *,
    journal: Journal | None = None,
    skip_bad: bool = False,
    replicas: Group = ALONE,
    title: str = "Detecting",
) -> Measurement:
    """Runs and times each image once. What the journal holds is taken from there.

    Replicas take the batches in turn, with no padding. The main process has the journal and the
    result.
    """
    measurement = Measurement(detector)
    for outcome in journal.outcomes if journal else ():
        measurement.add(outcome)
    done = replicas.broadcast(measurement.found.keys() | measurement.skipped.keys())
    plan = [
        indices
        for indices in plan_batches(samples, detector.feeder, batch_size)
        if indices[0] not in done
    ]
    measurement.skipped |= {
        index: sample.fault for index, sample in enumerate(samples) if sample.fault
    }

    local_batches = _outcomes(measurement, samples, plan[replicas.place :: len(replicas)], workers)
    local_outcomes = []
    first = len(measurement.found) + len(measurement.skipped)
    with progress_bar(
        hidden=not replicas.is_main,
        desc=title,
        initial=first,
        total=len(samples),
        unit="image",
    ) as bar:
        for _ in plan[:: len(replicas)]:
            local_outcomes.append(next(local_batches, Outcome()))
            for outcome in replicas.gather(local_outcomes[-1]):
                _keep(outcome, journal, skip_bad)
                if replicas.is_main:
                    measurement.add(outcome)
                bar.update(len(outcome.indices) + len(outcome.skipped))
    measurement.end(batches_are_alike=detector.feeder.mode not in (*VARYING_RESIZES, None))
    measurement.join(replicas, local_outcomes)
    if replicas.is_main and not measurement.found:
        raise InputError(f"No image can be read. {next(iter(measurement.skipped.values()))}")
    return measurement


def _outcomes(
    measurement: Measurement, samples: Sequence[Sample], plan: Sequence[list[int]], workers: int
) -> Iterator[Outcome]:
    detector = measurement.detector
    info = detector.runtime.info
    busy = 1 if info.device != "cpu" else info.threads or usable_cores()  # a callable may take all
    overlap = (busy + workers) * world().local_size <= physical_cores()
    if detector.tiling:  # reading is a small part of the time
        workers = 0
    if workers and not overlap:  # the network's cores are idle while images are loaded
        workers = max(workers, busy)
    batches = load_batches(
        samples, plan, detector.feeder, workers, overlap=overlap, on_image=measurement.look_at
    )
    if detector.tiling:  # its images may be so large that only one fits in memory
        yield from map(partial(_outcome, measurement, samples), batches)
    else:
        for loaded, (following, _) in itertools.pairwise(itertools.chain(batches, [(None, {})])):
            yield _outcome(measurement, samples, loaded, following)


def _outcome(
    measurement: Measurement,
    samples: Sequence[Sample],
    loaded: Loaded,
    following: Batch | None = None,
) -> Outcome:
    (batch, unreadable), detector = loaded, measurement.detector
    if batch is None:
        return Outcome(skipped=unreadable)
    with _naming(batch, samples):
        if not measurement.warmup_batches:
            width, height = detector.tiling.size if detector.tiling else (None, None)
            # On a copy, since a callable may draw on its image.
            measurement.warm_up(replace(batch, images=batch.images[:, :height, :width].copy()))
            measurement.begin()
        if following:
            detector.runtime.announce(following.images)
        return replace(measurement.run(batch), skipped=unreadable)


def _keep(outcome: Outcome, journal: Journal | None, skip_bad: bool) -> None:
    if outcome.skipped and not skip_bad:
        index, fault = next(iter(outcome.skipped.items()))
        if journal:
            journal.add_unreadable(index)
        raise InputError(
            f"{fault} Or add --skip-bad, which scores it as an image with no detections."
        )
    if journal and (outcome.indices or outcome.skipped):
        journal.add(outcome)


def _naming(batch: Batch, samples: Sequence[Sample]) -> AbstractContextManager[None]:
    return naming_images([samples[index].name for index in batch.indices])


def spanning_shapes(samples: Sequence[Sample], preprocessor: Preprocessor) -> list[Sample]:
    """Picks the few images of a benchmark so that their sizes are spread as the dataset's are."""

    def work(sample: Sample) -> tuple[int, int]:
        return math.prod(preprocessor.place(sample.size).canvas), math.prod(sample.size)

    ranked = sorted((sample for sample in samples if not sample.fault), key=work)
    count = min(IMAGES_IN_MEMORY, len(ranked))
    return [ranked[(2 * place + 1) * len(ranked) // (2 * count)] for place in range(count)]


def images_in_memory(samples: Sequence[Sample], batch_size: int) -> dict[int, Image]:
    """Reads the first few readable images, and returns them by index. Of huge ones, fewer."""
    images: dict[int, Image] = {}
    pixels = 0
    for index, sample in enumerate(samples[: max(IMAGES_IN_MEMORY, batch_size)]):
        if not sample.fault:
            pixels += math.prod(sample.size)
            if pixels > _PIXELS_IN_MEMORY and len(images) >= batch_size:
                break
            images[index] = sample.read()
    return images


def warmed_up(
    detector: Detector, samples: Sequence[Sample], batch_size: int, budget: Budget
) -> tuple[Measurement, Iterator[Batch]]:
    """Warms a detector up. Returns the measurement, and endless batches of preloaded images."""
    images = images_in_memory(samples, batch_size)
    samples = samples[: max(images) + 1]
    plan = [
        list(itertools.islice(itertools.cycle(indices), batch_size))
        for indices in plan_batches(samples, detector.feeder, batch_size)
    ]
    batches = (
        make_batch([images[index] for index in indices], indices, detector.feeder)
        for indices in itertools.cycle(plan)
    )
    shapes = {detector.feeder.place(sample.size).canvas for sample in samples}
    cycle = len(plan) if len(shapes) > 1 and not detector.tiling else 1

    measurement = Measurement(detector)
    with progress_bar(desc="Warming up", unit="batch") as bar:

        def run() -> float:
            bar.update()
            with _naming(batch := next(batches), samples):
                return measurement.warm_up(batch)

        fewest = max(budget.warmup, cycle)
        measurement.warmup_settled = warm_up(run, fewest, budget.settle_seconds, cycle)
    return measurement, batches


def latency_pass(
    detector: Detector,
    samples: Sequence[Sample],
    batch_size: int,
    budget: Budget,
    replicas: Group = ALONE,
) -> Measurement:
    """Times full batches of a few images that were read beforehand, with no worker running."""
    measurement, batches = warmed_up(detector, samples, batch_size, budget)
    layout = "Measuring: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    total = budget.iterations or budget.seconds
    replicas.gather(None)  # so that they start together
    local_outcomes: list[Outcome] = []
    with progress_bar(hidden=not replicas.is_main, total=total, bar_format=layout) as bar:
        measurement.begin()
        start, elapsed = time.perf_counter(), 0.0
        while not budget.is_spent(len(measurement.batch_sizes), elapsed):
            with _naming(batch := next(batches), samples):
                outcome = measurement.run(batch)
            measurement.add(outcome)
            local_outcomes.append(replace(outcome, found=()))
            elapsed = time.perf_counter() - start
            bar.update(1 if budget.iterations else min(elapsed, total) - bar.n)
        measurement.end()
    for place, rank_outcomes in enumerate(replicas.gather(local_outcomes)):
        for outcome in rank_outcomes if place != replicas.place else ():
            measurement.add_times(outcome)
    measurement.join(replicas, local_outcomes)
    return measurement
