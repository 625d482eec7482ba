"""Adding up an epoch's steps, and showing how training goes."""

import sys
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from detection.results.history import EpochRecord
from detection.structures import Size
from detection.training.learner import StepReport
from detection.training.loss import TERMS

_SMOOTHED_STEPS = 30  # by their median, which a step that compiles does not throw off
_LOG_SECONDS = 60.0  # between lines, where no terminal shows a bar
_ROW = "{:>7} {:>9} {:>7} {:>7} {:>7} {:>8} {:>8} {:>7} {:>7}"


@dataclass
class Tally:
    """Running totals over the current epoch's steps."""

    steps: int = 0
    losses: list[float] = field(default_factory=lambda: [0.0] * len(TERMS))
    gradient_norms: float = 0.0
    overflows: int = 0
    rate: float = 0.0
    seconds: float = 0.0
    data_seconds: float = 0.0

    def add(self, report: StepReport, data_seconds: float, step_seconds: float) -> None:
        self.steps += 1
        self.losses = [a + b for a, b in zip(self.losses, report.losses, strict=True)]
        self.gradient_norms += report.gradient_norm or 0.0
        self.overflows += report.gradient_norm is None
        self.rate = report.rate
        self.seconds += data_seconds + step_seconds
        self.data_seconds += data_seconds

    def record(self, epoch: int, steps: int, size: Size, memory: float | None) -> EpochRecord:
        taken = self.steps - self.overflows
        return EpochRecord(
            epoch=epoch,
            steps=steps,
            image_size=(size.width, size.height),
            losses={name: x / self.steps for name, x in zip(TERMS, self.losses, strict=True)},
            gradient_norm=self.gradient_norms / taken if taken else None,
            rate=self.rate,
            seconds=self.seconds,
            data_seconds=self.data_seconds,
            peak_memory_mb=memory,
        )


class Progress:
    """A bar with smoothed figures on standard error, and a row per epoch on standard output."""

    def __init__(self, done: int, total: int, epochs: int, *, is_shown: bool) -> None:
        self._epochs, self._is_shown, self._has_heading = epochs, is_shown, False
        self._left, self._logged = total - done, time.monotonic()
        self._latest: deque[tuple[float, ...]] = deque(maxlen=_SMOOTHED_STEPS)
        self._bar = tqdm(
            initial=done,
            total=total,
            bar_format="{percentage:3.0f}% {desc}",
            leave=False,
            dynamic_ncols=True,
            disable=None if is_shown else True,
        )

    def step(
        self, report: StepReport, data_seconds: float, step_seconds: float, memory: float | None
    ) -> None:
        self._latest.append((*report.losses, data_seconds, step_seconds))
        self._left -= 1
        box, objectness, label, data, step = np.median(self._latest, axis=0)
        text = (
            f"{tqdm.format_interval(self._left * (data + step))} left | box {box:.4f} "
            f"obj {objectness:.4f} cls {label:.4f} | data {data:.2f} s, step {step:.2f} s"
        )
        text += f" | {memory:,.0f} MB" if memory else ""
        self._bar.set_description_str(text, refresh=False)
        self._bar.update()
        is_due = time.monotonic() - self._logged > _LOG_SECONDS
        if self._is_shown and self._bar.disable and is_due and len(self._latest) > 2:
            print(text, file=sys.stderr, flush=True)
            self._logged = time.monotonic()

    def epoch(self, record: EpochRecord, *, is_best: bool) -> None:
        if not self._is_shown:
            return
        if not self._has_heading:
            titles = "Epoch", "Size", "Box", "Object", "Class", "Gradient", "Seconds", "AP", "AP50"
            tqdm.write(_ROW.format(*titles))
        row = _ROW.format(
            f"{record.epoch}/{self._epochs}",
            "{}x{}".format(*record.image_size),
            *(f"{value:.4f}" for value in record.losses.values()),
            "-" if record.gradient_norm is None else f"{record.gradient_norm:.3g}",
            f"{record.seconds:.1f}",
            *("-" if value is None else f"{value:.4f}" for value in (record.ap, record.ap50)),
        )
        tqdm.write(f"{row} *" if is_best else row)
        sys.stdout.flush()
        self._has_heading, self._logged = True, time.monotonic()

    def close(self) -> None:
        self._bar.close()
