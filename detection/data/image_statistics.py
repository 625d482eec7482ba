"""How bright and how sharp an image is."""

from typing import NamedTuple

import cv2

from detection.structures import Image

_SIDE = 320


class ImageStatistics(NamedTuple):
    brightness: float  # the mean grey, from 0 to 255
    sharpness: float  # the Laplacian's standard deviation over the grey's, so darkness is no blur

    @classmethod
    def of(cls, image: Image) -> "ImageStatistics":
        """Measures a copy of one size, so that images of any size compare, and it is quick."""
        size = [max(round(side * _SIDE / max(image.shape)), 1) for side in image.shape[1::-1]]
        small = cv2.resize(image, size)
        grey = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY) if small.ndim == 3 else small
        mean, contrast = (x.item() for x in cv2.meanStdDev(grey))
        edges = cv2.meanStdDev(cv2.Laplacian(grey, cv2.CV_16S))[1].item()
        return cls(mean, edges / max(contrast, 1))
