"""Batches of resized images, prepared by torch's DataLoader."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from detection.data.dataset import Sample
from detection.data.resizing import Placement, Preprocessor
from detection.errors import InputError
from detection.machine import usable_cores
from detection.structures import Image
from detection.threads import without_opencv_threads


@dataclass(frozen=True)
class Batch:
    images: Tensor  # uint8 (batch, height, width, channels)
    placements: tuple[Placement, ...]
    indices: tuple[int, ...]  # of its images in whatever they were taken from
    preprocess_seconds: float  # resizing and stacking, without reading


def make_batch(images: Sequence[Image], indices: Sequence[int], resizer: Preprocessor) -> Batch:
    """The images must all resize to one shape."""
    start = time.perf_counter()
    resized, placements = zip(*map(resizer, images), strict=True)
    stacked = torch.from_numpy(np.stack(resized))
    return Batch(stacked, placements, tuple(indices), time.perf_counter() - start)


def plan_batches(
    samples: Sequence[Sample], resizer: Preprocessor, batch_size: int
) -> list[list[int]]:
    """Indices of usable images that share an input shape: none is padded for another's sake."""
    by_shape = defaultdict(list)
    for index, sample in enumerate(samples):
        if not sample.fault:
            by_shape[resizer.place(sample.size).canvas].append(index)
    return [
        indices[start : start + batch_size]
        for indices in by_shape.values()
        for start in range(0, len(indices), batch_size)
    ]


@dataclass(frozen=True)
class _Loaded:
    batch: Batch | None
    unreadable: dict[int, str]


@dataclass
class _Batches(Dataset[_Loaded]):
    samples: Sequence[Sample]
    plan: Sequence[Sequence[int]]
    resizer: Preprocessor

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, number: int) -> _Loaded:
        images, unreadable = {}, {}
        for index in self.plan[number]:
            try:
                images[index] = self.samples[index].read()
            except InputError as error:  # if raised in a worker, torch would bury it in a traceback
                unreadable[index] = str(error)
        batch = make_batch(list(images.values()), list(images), self.resizer) if images else None
        return _Loaded(batch, unreadable)


def load_batches(
    samples: Sequence[Sample], plan: Sequence[Sequence[int]], resizer: Preprocessor, workers: int
) -> Iterator[tuple[Batch | None, dict[int, str]]]:
    """For each planned batch: its readable images, and the faults of the others by index."""
    workers = min(workers, len(plan), usable_cores())
    batches = _Batches(samples, plan, resizer)
    # With a generator of its own, the loader leaves torch's random state alone.
    loader = DataLoader(batches, batch_size=None, num_workers=workers, generator=torch.Generator())
    with without_opencv_threads() if workers else nullcontext():
        loading = iter(loader)  # which starts the workers
    for loaded in loading:
        yield loaded.batch, loaded.unreadable
