"""Batches of resized images, prepared by torch's DataLoader."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from detection.data.dataset import Sample
from detection.data.resizing import Placement, Resizer
from detection.errors import InputError
from detection.structures import Image, Size


@dataclass(frozen=True)
class Batch:
    images: Tensor  # uint8 (batch, height, width, channels)
    placements: tuple[Placement, ...]
    indices: tuple[int, ...]  # of its images in whatever they were taken from
    preprocess_seconds: float  # resizing and stacking, without reading


def make_batch(images: Sequence[Image], indices: Sequence[int], resizer: Resizer) -> Batch:
    """The images must all resize to one shape."""
    start = time.perf_counter()
    resized, placements = zip(*map(resizer, images), strict=True)
    stacked = torch.from_numpy(np.stack(resized))
    return Batch(stacked, placements, tuple(indices), time.perf_counter() - start)


def plan_batches(sizes: Sequence[Size], resizer: Resizer, batch_size: int) -> list[list[int]]:
    """Indices of images that share an input shape, so that none is padded for another's sake."""
    by_shape = defaultdict(list)
    for index, size in enumerate(sizes):
        by_shape[resizer.place(size).canvas].append(index)
    return [
        indices[start : start + batch_size]
        for indices in by_shape.values()
        for start in range(0, len(indices), batch_size)
    ]


class _Batches(Dataset[Batch | InputError]):
    def __init__(self, samples: Sequence[Sample], resizer: Resizer, batch_size: int) -> None:
        self.samples = samples
        self.resizer = resizer
        self.plan = plan_batches([sample.size for sample in samples], resizer, batch_size)

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, number: int) -> Batch | InputError:
        indices = self.plan[number]
        try:
            return make_batch([self.samples[i].read() for i in indices], indices, self.resizer)
        except InputError as error:
            return error  # if raised in a worker, torch would bury its message in a traceback


def load_batches(
    samples: Sequence[Sample], resizer: Resizer, batch_size: int, workers: int
) -> Iterator[Batch]:
    """Every sample once. The last batch of each shape may be short."""
    batches = _Batches(samples, resizer, batch_size)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(workers, len(batches), cores or 1)
    if workers:
        cv2.setNumThreads(0)  # OpenCV's thread pool does not survive a fork
    for batch in DataLoader(batches, batch_size=None, num_workers=workers):
        if isinstance(batch, InputError):
            raise batch
        yield batch
