"""Bad conditions that a dataset may lack, applied to its images as they are read."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from detection.data.dataset import Dataset
from detection.structures import Image
from detection.utils.arrays import Array

# For each severity. docs/failures.md has the same table.
_STRENGTHS = {
    "dark": (0.55, 0.35, 0.2, 0.1, 0.05),  # multiplies the pixel values
    "blur": (1, 1.75, 2.75, 4, 6),  # a Gaussian's sigma in pixels, at a long side of 640
    "noise": (8, 15, 25, 40, 60),  # a Gaussian's sigma, of 255
    "jpeg": (30, 18, 10, 6, 3),  # the quality
}
_SENSOR_NOISE = 3  # a sigma, of 255. Darkness alone loses next to nothing of an image
_ROWS = 256  # at a time, so that the noise of a huge image takes little memory


@dataclass(frozen=True)
class _Corrupted:
    read: Callable[[], Image]
    corruption: str
    seed: tuple[int, int]

    def __call__(self) -> Image:
        image, (name, _, severity) = self.read(), self.corruption.partition(":")
        strength = _STRENGTHS[name][int(severity) - 1]
        result: Array
        if name == "dark":
            result = self._noisy(image, strength, _SENSOR_NOISE)
        elif name == "blur":
            result = cv2.GaussianBlur(image, (0, 0), strength * max(image.shape) / 640)
        elif name == "jpeg":
            quality = [cv2.IMWRITE_JPEG_QUALITY, int(strength)]
            encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), quality)[1]
            result = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))[..., ::-1]
        else:
            result = self._noisy(image, 1, strength)
        return np.ascontiguousarray(result, np.uint8)

    def _noisy(self, image: Image, gain: float, sigma: float) -> Image:
        random, result = np.random.RandomState(self.seed), image.copy()  # its stream is frozen
        for rows in (result[top : top + _ROWS] for top in range(0, len(result), _ROWS)):
            rows[:] = random.normal(gain * rows.astype(float), sigma).round().clip(0, 255)
        return result


def corrupted(dataset: Dataset, corruption: str, seed: int) -> Dataset:
    """An image's noise depends only on the seed and its name, so a subset gets the same pixels."""
    samples = (
        replace(x, read=_Corrupted(x.read, corruption, (seed, zlib.crc32(ascii(x.name).encode()))))
        for x in dataset.samples
    )
    return replace(dataset, samples=tuple(samples), corruption=corruption)


def uncorrupted(dataset: Dataset) -> Dataset:
    """Returns the dataset with its images as they are stored."""
    samples = (
        replace(x, read=x.read.read) if isinstance(x.read, _Corrupted) else x
        for x in dataset.samples
    )
    return replace(dataset, samples=tuple(samples), corruption="")
