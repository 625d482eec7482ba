from dataclasses import replace

import cv2
import numpy as np
import pytest

from detection.benchmark.loader import load_batches, plan_batches
from detection.data.images import size_of
from detection.data.scenes import SHAPES, _draw, generated_scenes
from detection.processing.preprocessing import Resizer
from detection.structures import Size
from tests.support.checks import noise


def measured_box(box, size, resizer):
    """Draws the box, finds its edges in the resized image, and takes them back."""
    image = np.full((size[1], size[0], 3), 114, np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255
    resized, placement = resizer(image)

    cover = (resized[:, :, 0] - 114.0) / (255 - 114)  # grey edges give the fraction of a pixel
    edges = []
    for profile in (cover.max(axis=0), cover.max(axis=1)):
        centre = (profile * (np.arange(len(profile)) + 0.5)).sum() / profile.sum()
        edges.append((centre - profile.sum() / 2, centre + profile.sum() / 2))
    return placement.to_original(np.array(edges, np.float32).T.reshape(1, 4))[0]


@pytest.mark.parametrize("mode", ["letterbox", "rect", "stretch"])
@pytest.mark.parametrize("size", [(640, 427), (333, 500), (1571, 377), (97, 61)], ids=str)
def test_a_box_measured_in_the_input_comes_back_where_it_was(mode, size):
    width, height = size
    box = [width // 5, height // 4, width * 4 // 5, height * 5 // 6]
    blur = 1.3 if mode == "stretch" and width > 1280 else 0.3  # bilinear shrinking skips pixels
    assert measured_box(box, size, Resizer(mode, Size(640, 512), 32)) == pytest.approx(
        box, abs=blur
    )


@pytest.mark.parametrize(
    ("mode", "original", "resized", "canvas"),
    [
        ("letterbox", (640, 480), (896, 672), (896, 896)),
        ("rect", (640, 480), (896, 672), (928, 704)),
        ("rect", (427, 640), (598, 896), (640, 928)),
        ("stretch", (640, 480), (896, 896), (896, 896)),
        ("letterbox", (1, 5000), (1, 896), (896, 896)),
    ],
)
def test_shapes_follow_the_published_protocol(mode, original, resized, canvas):
    image, placement = Resizer(mode, Size(896, 896), 32)(np.zeros((*original[::-1], 3), np.uint8))
    assert (placement.resized, size_of(image)) == (resized, canvas)
    rows, columns = np.nonzero(image[:, :, 0] == 0)
    assert abs(rows.min() + rows.max() + 1 - canvas[1]) <= 1
    assert abs(columns.min() + columns.max() + 1 - canvas[0]) <= 1
    assert (image == 114).sum() == 3 * (canvas[0] * canvas[1] - resized[0] * resized[1])


@pytest.mark.parametrize("mode", ["letterbox", "rect"])
def test_a_box_comes_back_from_a_wide_photograph_within_half_a_pixel(mode):
    box = [3011, 97, 3702, 1533]
    assert measured_box(box, (3775, 1571), Resizer(mode, Size(1280, 1280), 64)) == pytest.approx(
        box, abs=0.5
    )


def test_letterbox_shrinks_by_area():
    image = noise(128, 128, 3)
    resized, _ = Resizer("letterbox", Size(32, 32), 32)(image)
    np.testing.assert_allclose(resized, image.reshape(32, 4, 32, 4, 3).mean((1, 3)), atol=0.51)


def test_boxes_are_clipped_to_the_image():
    placement = Resizer("letterbox", Size(128, 128), 32).place(Size(256, 128))
    boxes = placement.to_original(np.array([[-5, 10, 140, 120]], np.float32))
    assert boxes.tolist() == [[0, 0, 256, 128]]


@pytest.mark.parametrize(("mode", "workers"), [("letterbox", 0), ("rect", 2)])
def test_loader_gives_every_image_once_as_it_would_be_alone(mode, workers):
    samples = generated_scenes(11, seed=1).samples
    resizer = Resizer(mode, Size(160, 160), 32)
    batches = [
        batch
        for batch, _ in load_batches(samples, plan_batches(samples, resizer, 4), resizer, workers)
    ]
    assert sorted(index for batch in batches for index in batch.indices) == list(range(11))
    assert min(len(batch.indices) for batch in batches) < 4
    for batch in batches:
        assert batch.images.dtype == np.uint8
        for image, placement, index in zip(
            batch.images, batch.placements, batch.indices, strict=True
        ):
            alone, own_placement = resizer(samples[index].read())
            assert np.array_equal(image, alone)
            assert placement == own_placement


def test_scenes_are_seeded_varied_and_labelled_where_they_are_drawn(monkeypatch):
    monkeypatch.setattr("detection.data.scenes._draw", _draw)  # as imported, without the cache
    scenes = generated_scenes(24, seed=0).samples
    assert np.array_equal(scenes[2].read(), generated_scenes(3, seed=0).samples[2].read())
    assert scenes[2].annotations != generated_scenes(3, seed=1).samples[2].annotations
    annotations = [annotation for scene in scenes for annotation in scene.annotations]
    assert {annotation.category for annotation in annotations} == set(range(len(SHAPES)))
    assert set(np.digitize([entry.area for entry in annotations], [32**2, 96**2])) == {0, 1, 2}

    for scene in scenes[:8]:
        image = scene.read().astype(int)
        assert size_of(image) == scene.size
        x, y, width, height = scene.annotations[-1].box  # drawn last, so nothing hides it
        left, top = max(int(x) - 8, 0), max(int(y) - 8, 0)
        around = image[top : int(y + height) + 8, left : int(x + width) + 8]
        colour = image[int(y + height / 2), int(x + width / 2)]
        alike = (np.abs(around - colour).max(axis=2) <= 16).astype(np.uint8)
        drawn = np.add(cv2.boundingRect(alike), (left, top, 0, 0))
        np.testing.assert_allclose(drawn, (x, y, width, height), atol=4)


def test_a_limit_takes_the_same_images_whatever_their_order():
    dataset = generated_scenes(30, seed=0)
    backwards = replace(dataset, samples=dataset.samples[::-1])

    def names(source, count, seed=0):
        return {sample.name for sample in source.sample(count, seed).samples}

    assert names(dataset, 5) == names(backwards, 5) != names(dataset, 5, seed=1)
    assert names(dataset, 5) < names(dataset, 9) < names(dataset, 99)
    assert names(dataset, 5) != {sample.name for sample in dataset.samples[:5]}
