"""Tiles: the grid, and merging, with detectors that see only their tile."""

import tracemalloc
from itertools import product

import cv2
import numpy as np
import pytest

from detection import Detections, Detector, InputError
from detection.processing.tile_merging import merge_tiles
from detection.processing.tiles import tiles_of
from detection.structures import Size, Tiling

TILE = 160


def blobs(image):
    """A perfect detector of separate shapes. Each channel is a class."""
    assert max(image.shape) <= TILE
    rows = [
        (x, y, x + width, y + height, label)
        for label in range(3)
        for x, y, width, height, _ in cv2.connectedComponentsWithStats(
            (image[..., label] > 0).astype(np.uint8)
        )[2][1:]
    ]
    table = np.reshape(rows, (-1, 5))
    return table[:, :4], np.full(len(table), 0.9), table[:, 4]


def scattered(random, size, draw):
    """Shapes from 3 pixels to most of the image, some on its edges, and some 1 pixel apart."""
    image, objects = np.zeros((3, *size[::-1]), np.uint8), []
    for largest in [max(size)] * 3 + [2 * TILE] * 20 + [TILE // 2] * 60 + [12] * 200:
        sides = np.minimum(np.exp(random.uniform(np.log(3), np.log(largest), 2)), size).astype(int)
        if largest > TILE:
            sides = np.minimum(sides + largest // 8, size)
        x, y = random.integers(-10, size - sides + 10).clip(0, size - sides)
        label = random.integers(3)
        if objects and random.random() < 0.3:
            _, y, x, _, label = objects[random.integers(len(objects))]
            x += 1
        right, bottom = x + sides[0], y + sides[1]
        is_free = not image[label, max(y - 1, 0) : bottom + 1, max(x - 1, 0) : right + 1].any()
        is_apart = all(
            other[4] != label or not overlaps((x, y, right, bottom), other) for other in objects
        )
        if is_free and is_apart and right <= size[0] and bottom <= size[1]:
            image[label, y:bottom, x:right] = draw(*sides)
            objects.append((x, y, right, bottom, label))
    return np.ascontiguousarray(image.transpose(1, 2, 0)), objects


def overlaps(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def rectangle(width, height):
    return np.full((height, width), 255, np.uint8)


def ellipse(width, height):
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    return 255 * (
        (x**2 + y**2 <= 1) | (abs(x) <= 1 / (width - 1.1)) | (abs(y) <= 1 / (height - 1.1))
    )


def listed(found):
    return sorted(
        (*box, label) for box, label in zip(found.boxes.tolist(), found.labels, strict=True)
    )


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("shape", [rectangle, ellipse])
def test_every_object_comes_out_once_and_exactly(shape, seed):
    random = np.random.default_rng(seed)
    image, objects = scattered(random, random.integers(40, 6 * TILE, 2), shape)
    settings = {"tiles.overlap": random.choice([0.1, 0.2, 0.5]), "tiles.levels": seed % 3}
    found = Detector.from_callable(blobs, list("rgb"), tile=TILE, settings=settings)(image)
    assert listed(found) == sorted(objects)
    assert found.scores == pytest.approx(0.9)


def test_an_object_is_whole_at_every_place_along_an_edge():
    detector = Detector.from_callable(blobs, list("rgb"), tile=TILE)
    for start, length in product(range(100, 170, 3), (4, 31, 33, 64, 130)):
        image = np.zeros((300, 300, 3), np.uint8)
        image[start : start + length, start : start + length, 1] = 255
        assert listed(detector(image)) == [(start, start, start + length, start + length, 1)]


def seen_by_tiles(boxes, size, tiling, random):
    """Each tile finds its part of each box, a little off, with any score."""
    found = {}
    for tile in tiles_of(size, tiling):
        parts = boxes + random.normal(0, 0.3 * tile.scale, boxes.shape)
        parts = parts.clip(tile[:2] * 2, tile[2:4] * 2)
        parts = parts[(parts[:, 2:] - parts[:, :2]).min(axis=1) > 2]
        scores = random.uniform(0.05, 1, len(parts)).astype(np.float32)
        found[tile] = Detections(parts.astype(np.float32), scores, np.zeros(len(parts), np.int64))
    return found


@pytest.mark.parametrize("seed", range(5))
def test_a_threshold_before_merging_equals_one_after(seed):
    random, size = np.random.default_rng(seed), Size(900, 700)
    corners, tiling = random.uniform(0, 650, (80, 2)), Tiling(Size(TILE, TILE), 0.2, 0, 0.5)
    boxes = np.hstack([corners, corners + np.exp(random.uniform(2, 5.5, (80, 2)))])
    found = seen_by_tiles(boxes, size, tiling, random)
    everything = merge_tiles(found, size, tiling)
    for threshold in (0.2, 0.5, 0.8):
        confident = {tile: detections.above(threshold) for tile, detections in found.items()}
        merged = merge_tiles(confident, size, tiling).above(threshold)
        assert listed(merged) == listed(everything.above(threshold)) != []


def test_objects_that_overlap_each_other_stay_apart():
    size, tiling = Size(600, 600), Tiling(Size(TILE, TILE), 0.2, 0, 0.5)
    # A row of people, one inside a larger one, and all across an edge.
    boxes = np.array(
        [[110 + 12 * n, 120, 140 + 12 * n, 200] for n in range(8)] + [[90, 90, 400, 420]]
    )
    found = seen_by_tiles(boxes, size, tiling, np.random.default_rng(0))
    merged = merge_tiles(
        {k: Detections(x.boxes, 0 * x.scores + 0.9, x.labels) for k, x in found.items()},
        size,
        tiling,
    )
    assert np.array(sorted(merged.boxes.tolist())) == pytest.approx(
        np.array(sorted(boxes.tolist())), abs=2
    )


@pytest.mark.parametrize("seed", range(20))
def test_each_level_covers_the_image_with_full_tiles_that_overlap(seed):
    random = np.random.default_rng(seed)
    size, tile = (Size(*random.integers(32, most, 2).tolist()) for most in (3000, 500))
    overlap = random.uniform(0.05, 0.75)
    tiles = tiles_of(size, Tiling(tile, overlap, 0, 0.5))
    assert tiles[-1][:4] == (0, 0, *size)
    for scale, axis in product({x.scale for x in tiles}, (0, 1)):
        spans = sorted({x[axis:4:2] for x in tiles if x.scale == scale})
        length = round(min(tile[axis] * scale, size[axis]))
        assert (spans[0][0], spans[-1][1]) == (0, size[axis])
        assert {end - start for start, end in spans} == {length}
        assert (np.diff([start for start, _ in spans]) <= (1 - overlap) * length).all()


def test_memory_does_not_grow_with_the_tiles():
    detector = Detector.from_callable(lambda _: ([], [], []), ["a"], tile=256)
    image = np.zeros((4000, 4000, 3), np.uint8)
    tracemalloc.start()
    detector(image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.nbytes / 10


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tile": 8}, "from 32 to 16384"),
        ({"tile": -640}, "from 32 to 16384"),
        ({"tile": True}, "from 32 to 16384"),
        ({"tile": 640, "settings": {"tiles.overlap": 0}}, "0.05 to 0.75"),
        ({"settings": {"tiles.levels": 2}}, "no effect without tiles"),
        ({"settings": {"system.threads": 1}}, "only the settings of tiles"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        Detector.from_callable(blobs, list("rgb"), **keywords)
