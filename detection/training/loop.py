"""The loop over epochs and steps, with validation and checkpoints."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from torch import Tensor

from detection.evaluation.metrics import Accuracy
from detection.results.history import EpochRecord
from detection.runtimes import torch_network
from detection.structures import Size
from detection.training.augmentation import Augmentation
from detection.training.batches import Batching, Epoch
from detection.training.examples import Examples
from detection.training.learner import Learner
from detection.training.progress import Progress, Tally
from detection.training.saving import BEST, KEPT, Saver, TrainState, require_finite, weights_in
from detection.utils.distributed import Group
from detection.utils.machine import peak_memory_mb

Validate = Callable[[Mapping[str, Tensor]], Accuracy | None]
"""Validates weights. All ranks call it, and the main process gets the accuracy."""


@dataclass(frozen=True)
class Schedule:
    """What each epoch trains on, and when to validate and save. See the config keys."""

    epochs: int
    image_sizes: Sequence[Size]
    augmentation: Augmentation
    batching: Batching
    plain_epochs: int = 0
    validate_epochs: int = 1
    keep_epochs: int = 0
    save_steps: int = 0
    workers: int = 0
    seed: int = 0

    def epoch(self, number: int, examples: Examples) -> Epoch:
        """Returns the data of an epoch. `number` counts from 0."""
        size = self.image_sizes[number * len(self.image_sizes) // self.epochs]
        is_plain = number >= self.epochs - self.plain_epochs
        augmentation = self.augmentation.plain() if is_plain else self.augmentation
        return Epoch(examples, augmentation, self.batching, size, self.seed, number)


@dataclass(frozen=True)
class Training:
    learner: Learner
    examples: Examples
    schedule: Schedule
    saver: Saver
    position: TrainState
    everyone: Group
    validate: Validate | None
    on_epoch: Callable[[EpochRecord], None]  # called on the main process

    def score_start(self) -> None:
        """Validates the starting weights, and saves them as the best so far."""
        history, state = self.position.history, self._state()
        accuracy = self._accuracy(state)
        history.starting_ap = accuracy.ap if accuracy else None
        if history.starting_ap is not None and self.everyone.is_main:
            self.saver.save_weights(BEST, state)
            history.start_was_saved = True

    def run(self) -> None:
        """Trains from the current state to the end of the schedule."""
        epochs, done = self.schedule.epochs, self.position.history.epochs
        steps = self.schedule.batching.steps_for(len(self.examples))
        so_far = len(done) * steps + self.position.tally.steps
        progress = Progress(so_far, epochs * steps, epochs, is_shown=self.everyone.is_main)
        with closing(progress):
            while len(done) < epochs:
                epoch = self.schedule.epoch(len(done), self.examples)
                self._take_steps(epoch, progress)
                self._end(epoch, progress)

    def _take_steps(self, epoch: Epoch, progress: Progress) -> None:
        position, tally = self.position, self.position.tally
        asked = time.perf_counter()
        for batches in epoch.load(tally.steps, self.schedule.workers):
            loaded = time.perf_counter()
            report = self.learner.step(batches, epoch.number * len(epoch) + tally.steps)
            seconds = loaded - asked, time.perf_counter() - loaded
            position.steps += 1
            tally.add(report, *seconds)
            progress.step(report, *seconds, self._memory_mb())
            if _is_due(tally.steps, self.schedule.save_steps) and tally.steps < len(epoch):
                state = self._state()
                if self.everyone.is_main:
                    self.saver.save_last(state, position)
            asked = time.perf_counter()

    def _end(self, epoch: Epoch, progress: Progress) -> None:
        position, schedule, number = self.position, self.schedule, epoch.number + 1
        record = position.tally.record(number, position.steps, epoch.size, self._memory_mb())
        state = self._state()
        is_due = _is_due(number, schedule.validate_epochs) or number == schedule.epochs
        if is_due and (accuracy := self._accuracy(state)):
            record = replace(record, ap=accuracy.ap, ap50=accuracy.ap50)
        position.history.epochs.append(record)
        position.tally = Tally()
        if not self.everyone.is_main:
            return
        is_best = position.history.best is record and not position.history.start_is_best
        # `last` comes last: if it is missed, the epoch is repeated and writes the others again.
        if is_best:
            self.saver.save_weights(BEST, state)
        if _is_due(number, schedule.keep_epochs):
            self.saver.save_weights(KEPT.format(number), state)
        self.saver.save_last(state, position)
        progress.epoch(record, is_best=is_best and record.ap is not None)
        self.on_epoch(record)

    def _accuracy(self, state: Mapping[str, Tensor]) -> Accuracy | None:
        return self.validate(self.everyone.broadcast(weights_in(state))) if self.validate else None

    def _state(self) -> dict[str, Tensor]:
        require_finite(state := self.learner.state())
        return state

    def _memory_mb(self) -> float | None:
        return torch_network.peak_memory_mb(self.learner.device) or peak_memory_mb()


def _is_due(count: int, every: int) -> bool:
    return bool(every) and count % every == 0
