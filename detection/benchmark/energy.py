"""Energy counters: RAPL for the processor's packages, and NVML for an NVIDIA GPU."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

POWERCAP = Path("/sys/class/powercap")
_POLL_SECONDS = 10.0  # a RAPL counter wraps after some minutes at the soonest
_SHORTEST_SECONDS = 1.0  # NVML's counter moves about ten times a second


@dataclass(frozen=True)
class Energy:
    """The energy use of the whole processor or GPU, including idle power and other work."""

    source: str  # rapl or nvml
    joules_per_image: float
    watts: float


@dataclass(frozen=True)
class Counter:
    joules: Callable[[], float]
    wraps_at: float = math.inf


class Meter:
    """Sums energy counters, from the moment that it is created."""

    def __init__(self, source: str, counters: Sequence[Counter]) -> None:
        self._source, self._counters = source, counters
        self._last = [counter.joules() for counter in counters]
        self._start = self._polled = time.monotonic()
        self._joules = 0.0

    def poll(self) -> None:
        if time.monotonic() - self._polled > _POLL_SECONDS:
            self._read()

    def energy(self, images: int) -> Energy | None:
        self._read()
        seconds = self._polled - self._start
        if seconds < _SHORTEST_SECONDS or not 0 < self._joules < math.inf:
            return None
        return Energy(self._source, self._joules / images, self._joules / seconds)

    def _read(self) -> None:
        try:
            now = [counter.joules() for counter in self._counters]
        except Exception:  # a counter that fails must not cost the run
            now = [math.nan] * len(self._counters)
        for counter, before, after in zip(self._counters, self._last, now, strict=True):
            self._joules += after - before + (counter.wraps_at if after < before else 0)
        self._last, self._polled = now, time.monotonic()


def open_meters(device: str) -> list[Meter]:
    """Opens the energy meters that can be read on this machine."""
    meters = [_rapl(), _nvml(device) if device.startswith("cuda") else None]
    return [meter for meter in meters if meter]


def _rapl() -> Meter | None:
    """Opens the processor's RAPL meter, which most systems let only root read."""
    try:
        # Not psys, which holds the packages, nor their subzones, which are parts of them.
        zones = [
            zone
            for zone in sorted(POWERCAP.glob("intel-rapl:*"))
            if (zone / "name").read_text().startswith("package")
        ]
        counters = [
            Counter(partial(_joules, zone / "energy_uj"), _joules(zone / "max_energy_range_uj"))
            for zone in zones
        ]
        return Meter("rapl", counters) if counters else None
    except (OSError, ValueError):
        return None


def _joules(microjoules: Path) -> float:
    return int(microjoules.read_text()) / 1e6


def _nvml(device: str) -> Meter | None:
    try:
        import pynvml
        import torch
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        # NVML does not number the cards as CUDA does.
        uuid = torch.cuda.get_device_properties(device).uuid
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        millijoules = partial(pynvml.nvmlDeviceGetTotalEnergyConsumption, card)
        return Meter("nvml", [Counter(lambda: millijoules() / 1000)])
    except (pynvml.NVMLError, AssertionError, RuntimeError):  # also a torch without CUDA
        return None
