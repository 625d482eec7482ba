"""Whether the machine was fit to measure on: other load, drift, and the energy that it took."""

import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from detection.benchmark.energy import Energy, Meter
from detection.benchmark.statistics import median_interval

_SHORTEST_SECONDS = 2.0  # the system counts processor time in hundredths of a second
_MOST_CROWDING = 0.1  # of the time that the run's threads need
_MOST_DRIFT = 0.1
_MOST_WAITING = 0.95


@dataclass(frozen=True)
class Conditions:
    """The machine's load and drift during a run. None means that it could not be measured."""

    seconds: float
    other_load: float | None  # in cores: other processes, and other guests of a virtual machine
    busy: bool
    drift: float | None  # the network's median in the last third over that in the first, minus 1
    drifted: bool
    waited: float | None = None  # seconds lost in waiting for a core, also in a short run

    def crowding(self, timed_seconds: float, cores: int) -> float:
        """Returns the time that the run took, over the time in which it had its cores."""
        if self.waited is None:
            fraction = (self.other_load or 0.0) / cores if self.busy else 0.0
        else:
            fraction = self.waited / max(self.seconds, timed_seconds)
        return 1 / (1 - min(fraction, _MOST_WAITING))

    def warnings(self) -> list[str]:
        warnings = []
        if self.busy:
            warnings.append(
                f"The machine was busy: other work used {self.other_load or 0:.1f} CPU cores "
                "during the run, so the measured latency is too high. Measure again when it is "
                "idle."
            )
        if self.drifted:
            warnings.append(
                f"The latency drifted by {self.drift or 0:+.0%} from the first third of the run to "
                "the last. Thermal throttling or other work may be the cause. Measure again, or "
                "for longer."
            )
        return warnings


class Watch:
    """Monitors background load and energy, from the moment that it is created."""

    def __init__(self, meters: Sequence[Meter] = ()) -> None:
        self._process, self._meters = psutil.Process(), meters
        has_affinity = hasattr(self._process, "cpu_affinity")
        self._cores = self._process.cpu_affinity() if has_affinity else None
        self._start, self._others = time.monotonic(), self._others_seconds()
        self._threads = _thread_seconds()
        self._images = 0

    def count(self, images: int) -> None:
        self._images += images
        for meter in self._meters:
            meter.poll()

    def energy(self) -> list[Energy] | None:
        readings = [meter.energy(self._images) for meter in self._meters if self._images]
        return [reading for reading in readings if reading] or None

    def conditions(self, network_seconds: Sequence[float], threads: int) -> Conditions:
        """Returns the load and drift so far.

        `network_seconds` are in run order. Pass none if the batches cannot be compared.
        """
        seconds = time.monotonic() - self._start
        others = max(self._others_seconds() - self._others, 0.0)
        waited = self._waited(seconds, others)
        if seconds < _SHORTEST_SECONDS:
            return Conditions(seconds, None, False, None, False, waited)
        load = others / seconds
        cores = len(self._cores or psutil.cpu_times(percpu=True))
        # Even on cores that the run leaves free, much other work takes cache and memory from it.
        tolerated = min(max(cores - threads, 0) + _MOST_CROWDING * threads, cores / 2)
        return Conditions(seconds, load, load > tolerated, *drift_of(network_seconds), waited)

    def _waited(self, seconds: float, others: float) -> float | None:
        """Returns how long the run's average thread waited for a core that other work held."""
        if not (now := _thread_seconds()):
            return None
        spent = [np.subtract(total, self._threads.get(name, 0)) for name, total in now.items()]
        running, queued = np.sum(spent, axis=0).clip(min=0).tolist()
        threads = max((running + queued) / seconds, 1.0)
        return min(queued, others) / threads  # the rest was spent behind its own threads

    def _others_seconds(self) -> float:
        per_core = psutil.cpu_times(percpu=True)
        kinds = ("user", "nice", "system", "irq", "softirq", "steal")
        busy = sum(
            getattr(times, kind, 0.0)
            for core, times in enumerate(per_core)
            for kind in kinds
            if self._cores is None or core in self._cores or max(self._cores) >= len(per_core)
        )
        for process in (self._process, *self._process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                busy -= sum(process.cpu_times()[:4])  # with its children that have ended
        return busy


def _thread_seconds() -> dict[str, list[float]]:
    """Returns how long each thread has run, and has waited for a core. Only Linux tells."""
    seconds = {}
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has ended
            nanoseconds = (thread / "schedstat").read_text().split()[:2]
            seconds[thread.name] = [int(count) / 1e9 for count in nanoseconds]
    return seconds


def drift_of(samples: Sequence[float]) -> tuple[float | None, bool]:
    """Returns the median's drift from the first third to the last, and its significance.

    It is significant if it is large, and the two thirds' confidence intervals do not overlap.
    """
    third = len(samples) // 3
    first, last = samples[:third], samples[len(samples) - third :]
    early, late = median_interval(first), median_interval(last)
    if early is None or late is None:
        return None, False
    drift = statistics.median(last) / statistics.median(first) - 1
    return drift, abs(drift) > _MOST_DRIFT and (early[1] < late[0] or late[1] < early[0])
