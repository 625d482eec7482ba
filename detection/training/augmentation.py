"""Mosaic, affine, flip and HSV augmentation of an image with its boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from detection.data.images import size_of
from detection.processing.preprocessing import PADDING_GREY
from detection.structures import Image, Size

SMALLEST_SIDE = 2.0  # pixels. Smaller objects are not trained on
_LEAST_VISIBLE = 0.2  # of a box's area


class Example(NamedTuple):
    image: Image
    boxes: NDArray[np.float64]  # (N, 4): x1, y1, x2, y2 in pixels
    labels: NDArray[np.int64]


@dataclass(frozen=True)
class Augmentation:
    """The augmentation settings. See the config keys of the same names."""

    mosaic: float = 1.0
    translate: float = 0.5
    scale: float = 0.5
    degrees: float = 0.0
    flip: float = 0.5
    hsv: tuple[float, ...] = (0.015, 0.7, 0.4)

    def plain(self) -> "Augmentation":
        """Returns a copy without mosaic and affine augmentation, as in evaluation."""
        return replace(self, mosaic=0.0, translate=0.0, scale=0.0, degrees=0.0)

    def __call__(
        self, tiles: Sequence[Example], size: Size, random: np.random.RandomState
    ) -> Example:
        """Augments one tile, or four as a mosaic. No tile may be larger than `size`."""
        canvas = _centred(tiles[0], size) if len(tiles) == 1 else _mosaic(tiles, size)
        image, boxes, labels = _warped(canvas, self._matrix(canvas, size, random), size)
        return Example(self._recoloured(image, random), boxes, labels)

    def _matrix(
        self, canvas: Example, size: Size, random: np.random.RandomState
    ) -> NDArray[np.float64]:
        angle = np.radians(random.uniform(-self.degrees, self.degrees))
        cos, sin = np.cos(angle), np.sin(angle)
        linear = np.array([[cos, -sin], [sin, cos]]) * (1 + random.uniform(-self.scale, self.scale))
        linear[0] *= -1 if random.rand() < self.flip else 1
        centre = np.array(size) * (0.5 + random.uniform(-self.translate, self.translate, 2))
        return np.column_stack([linear, centre - linear @ size_of(canvas.image) / 2])

    def _recoloured(self, image: Image, random: np.random.RandomState) -> Image:
        if not any(self.hsv):
            return image
        gains = 1 + random.uniform(-1, 1, 3) * self.hsv
        table = np.arange(256)[:, None] * gains
        table[:, 0] = table[:, 0].round() % 180  # OpenCV's hues
        table = table.round().clip(0, 255).astype(np.uint8)
        if image.shape[2] == 1:
            return table[image, 2]
        changed = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table[None])
        return np.asarray(cv2.cvtColor(changed, cv2.COLOR_HSV2RGB), np.uint8)


def _centred(tile: Example, size: Size) -> Example:
    width, height = size_of(tile.image)
    return _pasted([tile], [((size.width - width) // 2, (size.height - height) // 2)], size)


def _mosaic(tiles: Sequence[Example], size: Size) -> Example:
    """Pastes four tiles on a canvas of twice the size, so that they meet at its centre."""
    corners = []
    for number, tile in enumerate(tiles):
        width, height = size_of(tile.image)
        corners.append((size.width - width * (number % 2), size.height - height * (number // 2)))
    return _pasted(tiles, corners, Size(2 * size.width, 2 * size.height))


def _pasted(tiles: Sequence[Example], corners: Sequence[tuple[int, int]], size: Size) -> Example:
    canvas = np.full((size.height, size.width, tiles[0].image.shape[2]), PADDING_GREY, np.uint8)
    boxes = []
    for tile, (left, top) in zip(tiles, corners, strict=True):
        width, height = size_of(tile.image)
        canvas[top : top + height, left : left + width] = tile.image
        boxes.append(tile.boxes + np.tile((left, top), 2))
    return Example(
        canvas, np.concatenate(boxes), np.concatenate([example.labels for example in tiles])
    )


def _warped(example: Example, matrix: NDArray[np.float64], size: Size) -> Example:
    """Applies an affine transform, and drops boxes that end up tiny or mostly outside."""
    linear, shift = matrix[:, :2], matrix[:, 2]
    # OpenCV puts whole coordinates at the centres of pixels, boxes at their corners.
    for_pixels = np.column_stack([linear, shift + linear @ (0.5, 0.5) - 0.5])
    image = cv2.warpAffine(example.image, for_pixels, size, borderValue=(PADDING_GREY,) * 3)

    points = example.boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ linear.T + shift
    whole = np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1)
    boxes = whole.clip(0, np.tile(size, 2))
    sides, whole_sides = (corners[:, 2:] - corners[:, :2] for corners in (boxes, whole))
    kept = (sides >= SMALLEST_SIDE).all(axis=1)
    kept &= sides.prod(axis=1) >= _LEAST_VISIBLE * whole_sides.prod(axis=1)
    pixels = np.asarray(image, np.uint8).reshape(size.height, size.width, -1)
    return Example(pixels, boxes[kept], example.labels[kept])
