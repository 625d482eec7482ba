"""A dataset's images and boxes at the size at which they are trained on."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Sample
from detection.processing.preprocessing import Resizer
from detection.structures import Image, Size
from detection.training.augmentation import Example
from detection.utils.errors import InputError, counted
from detection.utils.machine import usable_cores
from detection.utils.progress import progress_bar


class Examples:
    """The training images and their boxes, without crowd, difficult and zero-area objects."""

    def __init__(
        self, samples: Sequence[Sample], labels: Mapping[int, int], resizer: Resizer
    ) -> None:
        """`labels` maps a category's index to a class. `resizer` has the largest image size."""
        self._samples = [sample for sample in samples if not sample.fault]
        self._objects = [_objects_of(sample, labels) for sample in self._samples]
        self._resizer = resizer
        self._kept: list[Image] = []
        if not any(len(labels) for _, labels in self._objects):
            raise InputError(
                "There is no labelled object in the "
                f"{counted(len(self._samples), 'training image')}. Check --data or --train-data, "
                "and that the labels are where the dataset's format expects them."
            )

    def __len__(self) -> int:
        return len(self._samples)

    def keep_in_memory(self, megabytes: int) -> None:
        """Caches as many resized images as fit in `megabytes`. Forked workers share them."""
        size = self._resizer.size
        count = min(megabytes * 2**20 // (size.width * size.height * 3), len(self))
        with ThreadPoolExecutor(usable_cores()) as pool:
            images = pool.map(self._read, range(count))
            self._kept = list(
                progress_bar(images, desc="Reading", total=count, unit="image", delay=1)
            )

    def at(self, index: int, size: Size) -> Example:
        """Returns an image with its boxes, resized as in evaluation but not padded."""
        image = self._kept[index] if index < len(self._kept) else self._read(index)
        if size != self._resizer.size:
            image = replace(self._resizer, size=size).unpadded(image)[0]
        fractions, labels = self._objects[index]
        return Example(image, fractions * np.tile(image.shape[1::-1], 2), labels)

    def box_sizes(self, size: Size) -> NDArray[np.float64]:
        """(N, 2): every object's width and height in the pixels of an input of that size."""
        resizer = replace(self._resizer, size=size)
        return np.concatenate([
            (boxes[:, 2:] - boxes[:, :2]) * resizer.place(sample.size).resized
            for sample, (boxes, _) in zip(self._samples, self._objects, strict=True)
        ])  # fmt: skip

    def _read(self, index: int) -> Image:
        return self._resizer.unpadded(self._samples[index].read())[0]


def _objects_of(
    sample: Sample, labels: Mapping[int, int]
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Returns the boxes, as corners in fractions of the image, and their classes."""
    objects = [
        annotation
        for annotation in sample.annotations
        if annotation.counts and annotation.category in labels
    ]
    boxes = np.array([annotation.box for annotation in objects], float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes = (boxes / np.tile(sample.size, 2)).clip(0, 1)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return boxes[has_area], np.array(
        [labels[annotation.category] for annotation in objects], np.int64
    )[has_area]
