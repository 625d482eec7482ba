"""Augmentation, batches, anchors, the optimiser and averages."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from detection.data.dataset import Annotation, Sample
from detection.processing.preprocessing import Resizer
from detection.structures import Head, Size
from detection.training.anchors import checked_anchors
from detection.training.augmentation import Augmentation
from detection.training.averaging import MovingAverage
from detection.training.batches import Batching, Epoch
from detection.training.examples import Examples
from detection.training.optimizing import Recipe, apply_schedule, build_optimizer
from tests.support.checks import narrow_p5

SIZE = Size(128, 96)


def painted(number):
    """One rectangle on black, in the colour channel of its class. Only its box counts."""
    width, height = [(200, 120), (90, 160), (256, 192)][number % 3]
    box = 10 + 3 * number, 20, 50, 70
    image = np.zeros((height, width, 3), np.uint8)
    image[20:90, box[0] : box[0] + 50, number % 3] = 255
    objects = Annotation(box, number % 3, 1), Annotation((0, 0, 9, 9), 0, 1, crowd=True)
    return Sample(number, "", Size(width, height), objects, partial(np.copy, image))


def examples(mode="letterbox", channels=3):
    resizer = Resizer(mode, Size(160, 128), 32, channels)
    return Examples([painted(n) for n in range(7)], {0: 0, 1: 1, 2: 2}, resizer)


@pytest.mark.parametrize("mode", ["letterbox", "stretch"])
@pytest.mark.parametrize("mosaic", [0, 1])
def test_boxes_stay_on_their_objects(mode, mosaic):
    augmentation = Augmentation(mosaic=mosaic, translate=0.2, hsv=(0, 0, 0))
    images, targets = Epoch(examples(mode), augmentation, Batching(40), SIZE, 0, 0)[0][0]
    assert len(targets) >= 30
    for image, label, *box in targets.tolist():
        pixels = images[int(image)].int()
        is_object = pixels[..., int(label)] - pixels[..., int(label) - 1] > 127
        x, y, width, height = np.array(box) * [*SIZE, *SIZE]
        left, right, top, bottom = x - width / 2, x + width / 2, y - height / 2, y + height / 2
        inside = is_object[
            math.ceil(top + 1) : int(bottom - 1), math.ceil(left + 1) : int(right - 1)
        ]
        assert inside.all()
        if not mosaic:
            rows, columns = is_object.nonzero().T
            extent = [columns.min(), columns.max() + 1, rows.min(), rows.max() + 1]
            np.testing.assert_allclose(extent, [left, right, top, bottom], atol=1.01)


def test_without_augmentation_an_image_is_as_in_evaluation_or_mirrored():
    source = Resizer("letterbox", Size(160, 128), 32)(painted(0).read())[0]
    one = Examples([painted(0)], {0: 0}, Resizer("letterbox", Size(160, 128), 32))
    plain = Augmentation(hsv=(0, 0, 0)).plain()
    images = Epoch(one, plain, Batching(12), Size(160, 128), 0, 0)[0][0].images.numpy()
    kinds = [((image == source).all(), (image[:, ::-1] == source).all()) for image in images]
    assert set(kinds) == {(True, False), (False, True)}


@pytest.mark.parametrize("channels", [1, 3])
def test_colours_change_within_their_gains(channels):
    plain = Augmentation(flip=0, hsv=(0, 0, 0.4)).plain()
    images = Epoch(examples(channels=channels), plain, Batching(30), Size(160, 160), 0, 0)[0][
        0
    ].images
    greys = images[:, 0, 0, 0].int()  # of the padding, 114
    assert 0.6 * 114 - 1 <= greys.min() < 95 < 135 < greys.max() <= 1.4 * 114 + 1


def test_a_step_has_the_same_images_however_they_are_shared_out():
    def images(batching, workers=0, epoch=0, kept=0):
        source = examples()
        source.keep_in_memory(kept)
        step = next(Epoch(source, Augmentation(), batching, SIZE, 5, epoch).load(1, workers))
        return torch.cat([batch.images for batch in step])

    whole = images(Batching(4))
    assert torch.equal(images(Batching(2, 2), workers=1, kept=10), whole)
    assert torch.equal(torch.cat([images(Batching(1, 2, 2, rank)) for rank in (0, 1)]), whole)
    assert not torch.equal(images(Batching(4), epoch=1), whole)


def test_anchors_are_checked_and_refitted_by_stride(caplog):
    centres = np.array([[6, 12], [40, 20], [90, 200], [400, 300]])
    sizes = centres.repeat(50, axis=0) * np.random.default_rng(0).uniform(0.95, 1.05, (200, 2))
    heads = [Head(((30, 30), (40, 40)), 32), Head(((20, 20), (25, 25)), 16)]
    assert checked_anchors(sizes, heads, 4, False, 0) == [head.anchors for head in heads]
    assert "50.0% of the boxes match no anchor's size" in caplog.text
    coarse, fine = checked_anchors(sizes, heads, 4, True, 0)
    np.testing.assert_allclose([*fine, *coarse], centres, rtol=0.02)


def test_groups_decay_and_schedule():
    network = narrow_p5()
    recipe = Recipe(layer_decay=0.5, warmup_steps=10, total_steps=111, images_per_step=16)
    optimizer = build_optimizer(network, network, recipe)
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    for module in network.modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_kernel = isinstance(module, nn.Conv2d) and name == "weight"
            assert groups[parameter]["weight_decay"] == 0.0005 / 4 * is_kernel

    head, stem = network.output_units()[0].conv, network.backbone.stem.conv
    seen = []
    for step in (0, 5, 10, 60, 110):
        apply_schedule(optimizer, recipe, step)
        seen.append(
            [*(groups[p]["lr"] for p in (head.weight, head.bias)), groups[head.bias]["momentum"]]
        )
    expected = [
        [0, 0.1, 0.9],
        [0.005, 0.055, 0.9185],
        *([lr, lr, 0.937] for lr in (0.01, 0.00525, 0.0005)),
    ]
    np.testing.assert_allclose(seen, expected)
    assert groups[stem.weight]["lr"] == pytest.approx(0.0005 / 2**9)


def test_the_moving_average_forgets_fast_at_first():
    live = {"weight": torch.zeros(1), "count": torch.tensor(0)}
    average = MovingAverage(live, 0.5)
    for tensor in live.values():
        tensor += 1
    average.update(0)
    assert (average.tensors["weight"], average.tensors["count"]) == (pytest.approx(0.9), 1)
    average.update(1000)
    assert average.tensors["weight"] == pytest.approx(0.95)
