"""Running a detector on the tiles of an image, one batch of them at a time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from detection.data.images import size_of
from detection.processing.preprocessing import Batch, Placement, Preprocessor, make_batch
from detection.processing.tile_merging import merge_tiles
from detection.processing.tiles import Tile, tiles_of
from detection.structures import BatchShape, Detections, Image, Size, Tiling

RunBatch = Callable[[Batch], tuple[Sequence[Detections], Sequence[float]]]
"""Detects objects in a batch, and also returns the seconds of each stage."""


@dataclass(frozen=True)
class Tiler:
    """Takes a preprocessor's place: it passes images on whole, and cuts them when they are run.

    So only one batch of tiles exists at a time, however large the image is.
    """

    tiling: Tiling
    preprocessor: Preprocessor  # the model's, for each tile
    batch_size: int
    mode = size = None
    is_lazy = True  # so a batch holds the image itself, and not a copy

    def place(self, original: Size) -> Placement:
        return Placement(original, original, original)

    def __call__(self, image: Image) -> tuple[Image, Placement]:
        return image, self.place(size_of(image))

    def detect(
        self, image: Image, run: RunBatch, threshold: float, per_tile: int | None
    ) -> tuple[Detections, list[float]]:
        """Returns the merged detections, and the seconds of each of `run`'s stages.

        Cutting counts in the first stage, and merging in the last.

        Args:
            threshold: That of `run`. Merging lowers some scores, so it applies again.
            per_tile: The most detections for each of the finest tiles.
        """
        found: dict[Tile, Detections] = {}
        stages = []
        for tiles in self._batches(size_of(image)):
            start = time.perf_counter()
            crops = [self._cut(image, tile) for tile in tiles]
            cutting = time.perf_counter() - start
            detections, (first, *rest) = run(
                make_batch(crops, range(len(crops)), self.preprocessor)
            )
            stages.append([first + cutting, *rest])
            for tile, crop, own in zip(tiles, crops, detections, strict=True):
                found[tile] = tile.located(own, size_of(crop))
        start, seconds, (merged, *others) = time.perf_counter(), np.sum(stages, 0), found.values()
        if others:
            merged = merge_tiles(found, size_of(image), self.tiling)
            limit = per_tile and per_tile * sum(tile.scale == 1 for tile in found)
            merged = merged[merged.scores > threshold][:limit]
        seconds[-1] += time.perf_counter() - start
        return merged, seconds.tolist()

    def input_shapes(self, image: Size) -> list[BatchShape]:
        """Returns the shapes of the batches that an image of this size gives."""
        sizes = dict.fromkeys((len(x), self._seen_size(x[0])) for x in self._batches(image))
        return [
            (count, *self.preprocessor(np.zeros((*size[::-1], 3), np.uint8))[0].shape)
            for count, size in sizes
        ]

    def _batches(self, image: Size) -> list[list[Tile]]:
        by_shape: dict[Size, list[Tile]] = {}
        for tile in tiles_of(image, self.tiling):
            shape = self.preprocessor.place(self._seen_size(tile)).canvas
            by_shape.setdefault(shape, []).append(tile)
        return [
            tiles[start : start + self.batch_size]
            for tiles in by_shape.values()
            for start in range(0, len(tiles), self.batch_size)
        ]

    def _seen_size(self, tile: Tile) -> Size:
        """A coarse tile is shrunk to the size of the finest, or of the input if that is larger."""
        size, scale = tile.size, tile.scale
        if self.preprocessor.size and scale > 1:
            resized = self.preprocessor.place(size).resized
            scale = min(scale, *(side / to for side, to in zip(size, resized, strict=True)))
        return Size(*(max(round(side / max(scale, 1)), 1) for side in size))

    def _cut(self, image: Image, tile: Tile) -> Image:
        pixels, size = tile.of(image), self._seen_size(tile)
        if size == tile.size:
            return pixels
        shrunk = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        return np.asarray(shrunk, np.uint8).reshape(size.height, size.width, -1)
