"""Objects that resizing shrinks to a few pixels, and crops of a dataset in which they keep them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from detection.data.dataset import Annotation, Dataset, Sample
from detection.processing.preprocessing import Preprocessor
from detection.processing.tiles import Tile
from detection.structures import Image, Size

TINY_PIXELS = 8  # the finest stride of most detectors
_MANY, _SHRUNK = 0.25, 1.5
_MOSTLY_INSIDE, _MOST_CROPS = 0.7, 64


def tiny_fraction(dataset: Dataset, preprocessor: Preprocessor, categories: set[int]) -> float:
    """Returns the fraction of the objects that shrinking makes tiny, or 0 unless they are many."""
    tiny = objects = 0
    for sample in dataset.samples:
        boxes = [x.box for x in sample.annotations if x.counts and x.category in categories]
        if boxes and not sample.fault:
            shrinking = math.prod(sample.size) / math.prod(preprocessor.place(sample.size).resized)
            least = TINY_PIXELS**2 * shrinking if shrinking >= _SHRUNK**2 else 0
            tiny += sum(width * height < least for _, _, width, height in boxes)
            objects += len(boxes)
    return tiny / objects if tiny >= _MANY * objects > 0 else 0.0


def in_crops(dataset: Dataset, size: Size) -> Dataset:
    """Replaces each image with a few crops of this size, around objects where it has any.

    They stand in for tiles where a few typical inputs are needed, as for calibration.
    """
    count, random = -(-_MOST_CROPS // max(len(dataset.samples), 1)), np.random.RandomState(0)
    crops = []
    for sample in dataset.samples:
        if sample.fault:
            continue
        sides = np.minimum(size, sample.size)
        objects = np.reshape([x.box for x in sample.annotations if x.counts], (-1, 4))
        centres = random.permutation(objects[:, :2] + objects[:, 2:] / 2)
        centres = centres if len(centres) else random.uniform(0, sample.size, (count, 2))
        most = min(count, math.ceil(math.prod(sample.size) / sides.prod()))
        corners = (centres[:most] - sides / 2).clip(0, sample.size - sides).astype(int)
        crops += [_crop(sample, Tile(*x.tolist(), *(x + sides).tolist())) for x in corners]
    return replace(dataset, samples=tuple(crops) or dataset.samples)


def _crop(sample: Sample, tile: Tile) -> Sample:
    labels = []
    for label in sample.annotations:
        x, y, width, height = label.box
        xs = np.clip([x - tile.left, x + width - tile.left], 0, tile.size.width).tolist()
        ys = np.clip([y - tile.top, y + height - tile.top], 0, tile.size.height).tolist()
        if (part := Annotation.of_corners(xs, ys, label.category)).area:
            is_cut = part.area < _MOSTLY_INSIDE * width * height
            labels.append(replace(part, crowd=label.crowd, difficult=label.difficult or is_cut))
    where = f"@{tile.left},{tile.top}"
    return replace(
        sample,
        id=f"{sample.id}{where}",
        name=sample.name + where,
        size=tile.size,
        annotations=tuple(labels),
        read=partial(_read, sample.read, tile),
    )


def _read(read: Callable[[], Image], tile: Tile) -> Image:
    return tile.of(read()).copy()
