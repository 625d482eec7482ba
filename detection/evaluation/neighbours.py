"""Neighbouring frames of a video are alike, so they are resampled together, in blocks."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset
from detection.evaluation.overlaps import Boxes, Overlaps
from detection.evaluation.results import Results

_FEWEST_BLOCKS, _LEFT_OVER, _SAME_OBJECT = 8, 0.1, 0.3


def block_length(objects: Results, images: int) -> int:
    """Estimates how many images in a row show the same objects. It is 1 for unrelated images.

    The lag is found at which objects are hardly more often still in place than far away in time.
    """
    boxes, longest = Boxes.of_results(objects), max(images // _FEWEST_BLOCKS, 1)

    def persistence(lag: int) -> float:
        later = replace(boxes, image=(boxes.image + lag) % images).by_class()
        return len(np.unique(Overlaps.of(boxes.by_class(), later, _SAME_OBJECT).first)) / len(boxes)

    if longest == 1:
        return 1
    lasting, lag = min(persistence(images // 2), persistence(images // 3)), 1
    while lag < longest and persistence(lag) >= lasting + _LEFT_OVER * (1 - lasting):
        lag = math.ceil(1.2 * lag)
    return min(2 * lag - 1, longest)


def blocks_of(dataset: Dataset) -> NDArray[np.int64] | None:
    """Numbers each image's block from 0. Returns None if the images are independent."""
    length, images = (
        dataset.reference.block_images if dataset.reference else 1,
        len(dataset.samples),
    )
    return np.arange(images) * max(images // length, 1) // images if length > 1 else None
