"""Assignment and loss, against plain loops and against Scaled-YOLOv4's own figures."""

import itertools
import math

import numpy as np
import pytest
import torch

from detection.processing.torch_decoding import decode
from detection.structures import Head, Size
from detection.training.loss import Loss

IMAGE = Size(96, 64)


def loss_of(loss, maps, targets, image=IMAGE):
    grids = [Size(raw.shape[3], raw.shape[2]) for raw in maps]
    assigned = loss.assign(targets, grids, image)
    return loss(maps, assigned, [len(level) for level in assigned], len(maps[0]))


def test_the_reference_terms(reference):
    stored = np.load(reference / "scaled-yolov4" / "loss.npz")
    heads = [
        Head(tuple(map(tuple, anchors.tolist())), stride)
        for anchors, stride in zip(stored["anchors"], (8, 16, 32), strict=True)
    ]
    maps = [
        torch.tensor(stored[p]).permute(0, 1, 4, 2, 3).flatten(1, 2) for p in ("p3", "p4", "p5")
    ]
    targets = torch.tensor(stored["targets"]).float()
    terms = loss_of(Loss(tuple(heads)), maps, targets, Size(256, 128))
    np.testing.assert_allclose(terms, stored["box_obj_cls"], atol=1e-4, rtol=0)


def ciou(a, b):
    """Of two boxes as centre x, centre y, width, height."""
    low, high = ([[box[i] + s * box[i + 2] / 2 for box in (a, b)] for i in (0, 1)] for s in (-1, 1))
    overlap = math.prod(max(min(high[i]) - max(low[i]), 0) for i in (0, 1))
    iou = overlap / (a[2] * a[3] + b[2] * b[3] - overlap)
    diagonal = sum((max(high[i]) - min(low[i])) ** 2 for i in (0, 1))
    v = 4 / math.pi**2 * (math.atan(a[2] / a[3]) - math.atan(b[2] / b[3])) ** 2
    return iou - math.dist(a[:2], b[:2]) ** 2 / diagonal - v * v / (1 - iou + v)


def cross_entropy(probability, wanted):
    return -(wanted * np.log(probability) + (1 - wanted) * np.log(1 - probability))


def plain_loss(heads, maps, targets, weights, smoothing):
    total = np.zeros(3)
    for head, raw, weight in zip(heads, maps, weights, strict=True):
        rows, columns = raw.shape[2:]
        found = np.stack([decode([level], [head], IMAGE) for level in raw]).astype(float)
        found = found.reshape(len(raw), len(head.anchors), rows, columns, -1)
        wanted, boxes, classes = np.zeros(found.shape[:4]), [], []
        reach = (head.scale_xy - 1) / 2
        for image, label, *box in targets.tolist():
            box = np.array(box) * [*IMAGE, *IMAGE]
            x, y = box[:2] / head.stride
            for a, row, column in itertools.product(*map(range, found.shape[1:4])):
                ratios = box[2:] / head.anchors[a]
                is_in_line = row == int(y) or column == int(x)
                is_near = -reach < x - column < 1 + reach and -reach < y - row < 1 + reach
                if max(*ratios, *1 / ratios) < 4 and is_in_line and is_near:
                    place = int(image), a, row, column
                    boxes.append(ciou(found[place][:4], box))
                    wanted[place] = max(wanted[place], boxes[-1])
                    one_hot = np.arange(found.shape[4] - 5) == label
                    smooth = one_hot * (1 - smoothing) + smoothing / 2
                    classes.append(cross_entropy(found[place][5:], smooth))
        total[0] += 0.05 * (1 - np.mean(boxes)) if boxes else 0
        total[1] += weight * cross_entropy(found[..., 4], wanted).mean()
        total[2] += 0.5 * np.mean(classes) if boxes and found.shape[4] > 6 else 0
    return total * 3 / len(heads)


@pytest.mark.parametrize(
    ("strides", "weights", "convention", "classes", "smoothing"),
    [
        ((8, 16, 32), (4, 1, 0.4), (2.0, "squared"), 3, 0.0),
        ((32, 16), (1, 4), (1.0, "exponential"), 2, 0.1),
        ((8,), (4,), (1.4, "exponential"), 1, 0.0),
        ((4, 8, 16, 32), (5.6, 1.4, 0.56, 0.14), (2.0, "squared"), 2, 0.0),
    ],
)
def test_crowded_targets_against_loops(strides, weights, convention, classes, smoothing):
    heads = tuple(Head(((s, 2 * s), (3 * s, s)), s, *convention) for s in strides)
    maps = [torch.randn(2, 2 * (5 + classes), 64 // s, 96 // s) for s in strides]
    targets = torch.rand(24, 6)
    targets[:, :2] = (targets[:, :2] * torch.tensor([2, classes])).floor()
    targets[:, 4:] = 0.03 + 0.6 * targets[:, 4:] ** 2
    terms = loss_of(Loss(heads, label_smoothing=smoothing), maps, targets)
    np.testing.assert_allclose(
        terms, plain_loss(heads, maps, targets, weights, smoothing), rtol=1e-4
    )


@pytest.mark.parametrize("sizes", ["squared", "exponential"])
@pytest.mark.parametrize("objects", [0, 1])
def test_extreme_outputs_and_empty_images_give_finite_gradients(sizes, objects):
    raw = (80 * torch.randn(1, 7, 8, 12)).requires_grad_()
    targets = torch.tensor([[0, 1, 1.0, 0.3, 0.1, 0.1]])[:objects]
    terms = loss_of(Loss((Head(((8, 8),), 8, 2.0, sizes),)), [raw], targets)
    terms.sum().backward()
    assert raw.grad.isfinite().all()
    assert bool(terms[0] > 0) == bool(objects)
