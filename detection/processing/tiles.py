"""Cutting a large image into overlapping tiles, at several levels of detail."""

import math
from itertools import count
from typing import NamedTuple

import numpy as np

from detection.structures import Detections, Image, Size, Tiling

# A level is left out if the whole image is less than this much larger than one of its tiles.
_LEAST_STEP = 1.5


class Tile(NamedTuple):
    """A part of an image, in its pixels. `scale` is its size over that of the finest tiles."""

    left: int
    top: int
    right: int
    bottom: int
    scale: float = 1.0

    @property
    def size(self) -> Size:
        return Size(self.right - self.left, self.bottom - self.top)

    def of(self, image: Image) -> Image:
        """Returns a view of its pixels."""
        return image[self.top : self.bottom, self.left : self.right]

    def located(self, found: Detections, seen: Size) -> Detections:
        """Maps detections to the whole image, from a copy of the tile at the size `seen`."""
        boxes = found.boxes * np.tile(np.divide(self.size, seen), 2) + self[:2] * 2
        return Detections(boxes.astype(np.float32), found.scores, found.labels)


def tiles_of(image: Size, tiling: Tiling) -> list[Tile]:
    """Lists the tiles, the finest first. Unless the levels are limited, the whole image is last."""
    whole = max(side / tile for side, tile in zip(image, tiling.size, strict=True))
    if whole <= 1:
        return [Tile(0, 0, *image)]
    tiles: list[Tile] = []
    for level in range(tiling.levels) if tiling.levels else count():
        if level and whole < _LEAST_STEP * 2**level:
            return [*tiles, Tile(0, 0, *image, whole)]
        columns, rows = (
            _spans(side, tile << level, tiling.overlap)
            for side, tile in zip(image, tiling.size, strict=True)
        )
        tiles += [Tile(x1, y1, x2, y2, 2**level) for y1, y2 in rows for x1, x2 in columns]
    return tiles


def _spans(length: int, tile: int, overlap: float) -> list[tuple[int, int]]:
    """Covers a side from end to end. What is to spare widens all overlaps, and pads nothing."""
    if length <= tile:
        return [(0, length)]
    steps = math.ceil((length - tile) / math.floor(tile * (1 - overlap)))
    starts = (step * (length - tile) // steps for step in range(steps + 1))
    return [(start, start + tile) for start in starts]
