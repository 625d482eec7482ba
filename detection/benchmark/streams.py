"""The system that LoadGen tests: detectors that answer its queries, each on a thread of its own."""

import itertools
import queue
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import Any, NoReturn

from detection.benchmark.measurement import Measurement
from detection.benchmark.passes import Budget, images_in_memory, warmed_up
from detection.data.dataset import Sample
from detection.detector import Detector
from detection.processing.preprocessing import make_batch
from detection.utils.threads import torch_threads_initializer

_PACE_SECONDS = 1.0


class Streams:
    """Answers LoadGen's queries, with one detector for each stream.

    A query's `index` selects an image. Without `queued`, it is answered within `issue`.
    """

    def __init__(
        self,
        detectors: Sequence[Detector],
        samples: Sequence[Sample],
        batch_size: int,
        budget: Budget,
        complete: Callable[[Sequence[Any]], None],
        give_up: Callable[[Exception], NoReturn],
        queued: bool,
    ) -> None:
        self._detectors, self._samples, self._batch_size = detectors, samples, batch_size
        self._budget, self._complete, self._give_up = budget, complete, give_up
        self._queued = queued
        self._images = list(images_in_memory(samples, batch_size).items())
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(len(detectors), initializer=torch_threads_initializer())
        self._all_warm = threading.Barrier(len(detectors))
        self._ready = threading.Barrier(len(detectors) + 1)
        self._warm: dict[Detector, Measurement] = {}
        self._paces: list[float] = []
        self.count, self.images = len(detectors), len(self._images)

    def __enter__(self) -> "Streams":
        for detector in self._detectors:
            if self._queued:
                self._pool.submit(copy_context().run, self._guarded, self._serve, detector)
            else:
                self._warm_up(detector)
        if self._queued:
            self._ready.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.put(None)
        self._pool.shutdown()

    @property
    def images_per_second(self) -> float:
        """The expected throughput of all streams together, with full batches."""
        return sum(self._paces)

    def begin(self) -> None:
        self._measurement = self._warm[self._detectors[0]].afresh()
        self._measurement.begin()
        self._first: float | None = None
        self._last = 0.0

    def end(self) -> tuple[Measurement, float]:
        """Returns the measurement, and the seconds from the first query to the last answer."""
        self._measurement.end(streams=self.count)
        return self._measurement, self._last - (self._first or 0.0)

    def issue(self, queries: Sequence[Any]) -> None:
        self._first = self._first or time.perf_counter()
        if self._queued:
            for query in queries:
                self._queue.put(query)
            return
        for start in range(0, len(queries), self._batch_size):
            batch = queries[start : start + self._batch_size]
            self._guarded(self._answer, self._detectors[0], batch)

    def _guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self._give_up(error)

    def _warm_up(self, detector: Detector) -> None:
        with self._lock:  # compilers are not safe on several threads
            warm, batches = warmed_up(detector, self._samples, self._batch_size, self._budget)
        self._warm[detector] = warm
        self._all_warm.wait()  # so that the pace is that of streams which share the machine
        times: list[float] = []
        for batch in itertools.takewhile(lambda _: sum(times) < _PACE_SECONDS, batches):
            times.append(sum(warm.run(batch).seconds))
        self._paces.append(self._batch_size / statistics.median(times))

    def _serve(self, detector: Detector) -> None:
        self._warm_up(detector)
        self._ready.wait()
        while (first := self._queue.get()) is not None:
            waiting = [first]
            try:
                while len(waiting) < self._batch_size:
                    waiting.append(self._queue.get_nowait())
            except queue.Empty:
                pass
            self._answer(detector, waiting)
        self._queue.put(None)  # for the next stream

    def _answer(self, detector: Detector, queries: Sequence[Any]) -> None:
        """Runs a batch of queries. A short one is padded, to avoid compiling another shape."""
        chosen = itertools.cycle([self._images[query.index] for query in queries])
        indices, images = zip(*itertools.islice(chosen, self._batch_size), strict=True)
        outcome = self._warm[detector].run(make_batch(images, indices, detector.feeder))
        real = slice(len(queries))
        with self._lock:
            self._measurement.add(
                replace(outcome, indices=indices[real], found=outcome.found[real])
            )
            self._last = time.perf_counter()
        self._complete(queries)
