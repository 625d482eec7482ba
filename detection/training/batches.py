"""The augmented images of each optimiser step.

All that is random about an image follows from the seed, the epoch and its place in the epoch. So
a step's images are the same on any number of workers and ranks, and after a resume.
"""

import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from detection.structures import Size
from detection.training.augmentation import Augmentation, Example
from detection.training.examples import Examples
from detection.utils.distributed import Group
from detection.utils.errors import InputError
from detection.utils.machine import usable_cores
from detection.utils.threads import without_opencv_threads


class MicroBatch(NamedTuple):
    images: Tensor  # uint8 (batch, height, width, channels)
    targets: Tensor  # (N, 6): image, class, then centre x, centre y, width, height as fractions


@dataclass(frozen=True)
class Batching:
    micro_batch_size: int
    accumulation: int = 1
    replicas: int = 1
    replica: int = 0

    @classmethod
    def among(cls, replicas: Group, micro_batch_size: int, accumulation: int) -> "Batching":
        return cls(micro_batch_size, accumulation, len(replicas), replicas.place)

    @property
    def images_per_step(self) -> int:
        return self.micro_batch_size * self.accumulation * self.replicas

    def steps_for(self, images: int) -> int:
        """Returns the steps per epoch. The last step is padded from the start of the epoch."""
        return math.ceil(images / self.images_per_step)


@dataclass
class Epoch(Dataset[list[MicroBatch] | str]):
    """One epoch. An item is this replica's micro-batches for a step, or an error message."""

    examples: Examples
    augmentation: Augmentation
    batching: Batching
    size: Size
    seed: int
    number: int

    def __post_init__(self) -> None:
        random = np.random.RandomState([self.seed, self.number])
        self._order = random.permutation(len(self.examples))

    def __len__(self) -> int:
        return self.batching.steps_for(len(self.examples))

    def __getitem__(self, step: int) -> list[MicroBatch] | str:
        count = self.batching.images_per_step // self.batching.replicas
        first = step * self.batching.images_per_step + self.batching.replica * count
        places = np.arange(first, first + count).reshape(self.batching.accumulation, -1)
        try:
            return [self._collated([self._example(place) for place in row]) for row in places]
        except InputError as error:  # if raised in a worker, torch would bury it in a traceback
            return str(error)

    def load(self, first_step: int, workers: int) -> Iterator[list[MicroBatch]]:
        steps = range(first_step, len(self))
        workers = min(workers, len(steps), usable_cores())
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            collate_fn=_as_arrays,
            worker_init_fn=_leave_quietly_on_sigterm,
        )
        with without_opencv_threads():
            with _sigterm_held_back():
                loading = iter(loader)  # which starts the workers
            for loaded in loading:
                if isinstance(loaded, str):
                    raise InputError(loaded)
                yield [MicroBatch(*map(torch.from_numpy, arrays)) for arrays in loaded]

    def _example(self, place: int) -> Example:
        random = np.random.RandomState([self.seed, self.number, place])
        indices = [self._order[place % len(self._order)]]
        if random.rand() < self.augmentation.mosaic:
            indices = list(random.permutation([*indices, *random.choice(self._order, 3)]))
        tiles = [self.examples.at(index, self.size) for index in indices]
        return self.augmentation(tiles, self.size, random)

    def _collated(self, examples: list[Example]) -> MicroBatch:
        rows = []
        for number, (_, boxes, labels) in enumerate(examples):
            centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
            image = np.full(len(labels), number)
            rows.append(np.column_stack([image, labels, centres / self.size, sizes / self.size]))
        images = np.stack([example.image for example in examples])
        return MicroBatch(torch.from_numpy(images), torch.from_numpy(np.concatenate(rows)).float())


def _as_arrays(step: Any) -> Any:
    """Converts tensors to arrays, which need no /dev/shm (often tiny) to leave a worker."""
    return step if isinstance(step, str) else [[x.numpy() for x in batch] for batch in step]


def _leave_quietly_on_sigterm(_: int) -> None:
    """Makes a worker exit cleanly on SIGTERM, which torch would report as a crash."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


@contextmanager
def _sigterm_held_back() -> Iterator[None]:
    """Blocks SIGTERM while workers start, so that none is killed before it has a handler."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
