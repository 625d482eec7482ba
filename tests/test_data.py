import json
from dataclasses import replace

import cv2
import numpy as np
import PIL.Image
import pytest
import torch

from detection import InputError
from detection.data.coco import find_annotation_file, read_coco
from detection.data.images import read_image, size_of
from detection.data.loader import load_batches
from detection.data.resizing import Resizer
from detection.data.scenes import SHAPES, generated_scenes
from detection.structures import Size
from tests.support.checks import noise


@pytest.mark.parametrize("mode", ["letterbox", "rect", "stretch"])
@pytest.mark.parametrize("size", [(640, 427), (333, 500), (1571, 377), (97, 61)], ids=str)
def test_a_box_measured_in_the_input_comes_back_where_it_was(mode, size):
    width, height = size
    box = [width // 5, height // 4, width * 4 // 5, height * 5 // 6]
    image = np.full((height, width, 3), 114, np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255
    resized, placement = Resizer(mode, Size(640, 512), 32)(image)

    cover = (resized[:, :, 0] - 114.0) / (255 - 114)  # grey edges give the fraction of a pixel
    edges = []
    for profile in (cover.max(axis=0), cover.max(axis=1)):
        centre = (profile * (np.arange(len(profile)) + 0.5)).sum() / profile.sum()
        edges.append((centre - profile.sum() / 2, centre + profile.sum() / 2))
    measured = np.array(edges, np.float32).T.reshape(1, 4)
    blur = 1.3 if mode == "stretch" and width > 1280 else 0.3  # bilinear shrinking skips pixels
    np.testing.assert_allclose(placement.to_original(measured)[0], box, atol=blur)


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
    batches = list(load_batches(samples, resizer, 4, workers))
    assert sorted(index for batch in batches for index in batch.indices) == list(range(11))
    assert min(len(batch.indices) for batch in batches) < 4
    for batch in batches:
        assert batch.images.dtype == torch.uint8
        for image, placement, index in zip(
            batch.images, batch.placements, batch.indices, strict=True
        ):
            alone, own_placement = resizer(samples[index].read())
            assert np.array_equal(image, alone)
            assert placement == own_placement


def test_scenes_are_seeded_varied_and_labelled_where_they_are_drawn():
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


def test_images_are_rgb_and_turned_to_fit_their_annotation(tmp_path):
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[:, :20, 0] = 255
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    path = tmp_path / "größe.jpg"
    PIL.Image.fromarray(pixels).save(path, exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(read_image(path), np.rot90(pixels, -1), atol=8)
    np.testing.assert_allclose(read_image(path, Size(40, 20)), pixels, atol=8)
    with pytest.raises(InputError, match="annotation says 80 x 40"):
        read_image(path, Size(80, 40))


@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
@pytest.mark.parametrize("name", ["cut.jpg", "cut.png"])
def test_a_truncated_image_is_an_error(tmp_path, name, kept):
    path = tmp_path / name
    PIL.Image.fromarray(noise(200, 200, 3)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match="damaged"):
        read_image(path)


@pytest.mark.parametrize(
    ("annotations", "images", "given"),
    [
        ("d/annotations/instances_val2017.json", "d/val2017", "d"),
        ("d/coco/annotations/instances_val2017.json", "d/coco/images/val2017", "d"),
        (
            "d/annotations/instances_default.json",
            "d/images",
            "d/annotations/instances_default.json",
        ),
        ("d/_annotations.coco.json", "d", "d"),
    ],
)
def test_usual_layouts_are_found(squares, tmp_path, annotations, images, given):
    (tmp_path / images).parent.mkdir(parents=True, exist_ok=True)
    squares.images.rename(tmp_path / images)
    (tmp_path / annotations).parent.mkdir(parents=True, exist_ok=True)
    squares.annotations.rename(tmp_path / annotations)
    dataset = read_coco(find_annotation_file(tmp_path / given, "instances_val2017.json"))
    assert size_of(dataset.samples[1].read()) == (256, 128)


def test_several_annotation_files_are_listed_not_guessed(squares):
    (squares.annotations.parent / "instances_train.json").touch()
    assert find_annotation_file(squares.data, "instances_val.json") == squares.annotations
    with pytest.raises(InputError, match=r"instances_train\.json, instances_val\.json"):
        find_annotation_file(squares.data, "instances_val2017.json")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c.pop("categories"), "no list 'categories'"),
        (lambda c: c["images"].clear(), "lists no images"),
        (lambda c: c["images"][1].pop("file_name"), r"images\[1\] has no 'file_name'"),
        (lambda c: c["images"][1].update(id=100), "several images have the id 100"),
        (lambda c: c["annotations"][2].update(image_id=5), r"annotations\[2\].*image_id 5"),
        (lambda c: c["annotations"][2].update(category_id=5), "category_id 5"),
        (lambda c: c["annotations"][2].update(bbox=[1, 2, 3]), "bbox must be"),
        (lambda c: c["annotations"][2].update(bbox=[1, 2, -3, 4]), "negative or not finite"),
        (lambda c: c["annotations"].append(None), r"annotations\[7\] cannot be used"),
    ],
)
def test_a_faulty_annotation_file_names_the_entry(squares, damage, message):
    content = json.loads(squares.annotations.read_text())
    damage(content)
    squares.annotations.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        read_coco(squares.annotations)
