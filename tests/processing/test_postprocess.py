import math

import numpy as np
import pytest
import torch

from detection import Detections, InputError
from detection.processing import nms
from detection.processing.anchor_heads import postprocess
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import Placement
from detection.processing.torch_decoding import decode, per_class_nms, select_detections
from detection.processing.torchvision_nms import nms_by_torchvision
from detection.structures import Head, Size

HEAD = Head(((10, 20), (30, 40)), stride=8)


def iou(a, b):
    width = max(min(a[2], b[2]) - max(a[0], b[0]), 0)
    height = max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return width * height / (areas - width * height)


def naive_selection(candidates, thresholds):
    rows = [row for row in candidates if row[4] > thresholds.objectness]
    if thresholds.max_boxes:
        rows = sorted(rows, key=lambda row: -row[4])[: thresholds.max_boxes]
    scored = [
        (objectness * probability, label, (x - w / 2, y - h / 2, x + w / 2, y + h / 2))
        for x, y, w, h, objectness, *classes in rows
        for label, probability in enumerate(classes)
        if objectness * probability > thresholds.score
    ]
    kept = []
    for score, label, box in sorted(scored, key=lambda entry: -entry[0]):
        if all(other != label or iou(box, better) <= thresholds.iou for _, other, better in kept):
            kept.append((score, label, box))
    return kept[: thresholds.max_detections]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "thresholds",
    [
        Thresholds(),
        Thresholds(iou=0.1, max_detections=20),  # so few survive that NMS must look further
        Thresholds(objectness=0.5, score=0.25, iou=0.4),
        Thresholds(max_boxes=17),
        Thresholds(max_detections=1),
    ],
    ids=str,
)
def test_selection_equals_naive_nms(seed, thresholds):
    random = np.random.default_rng(seed)
    # Eighths are exact in FP32, and give many ties.
    columns = [random.uniform(0, 60, (150, 2)), random.uniform(20, 50, (150, 2))]
    candidates = np.hstack([*columns, random.integers(0, 9, (150, 4)) / 8]).astype(np.float32)
    found = select_detections(torch.from_numpy(candidates), thresholds)
    scores, labels, boxes = zip(*naive_selection(candidates.tolist(), thresholds), strict=True)
    assert found.labels.tolist() == list(labels)
    assert found.scores.tolist() == list(scores)
    np.testing.assert_allclose(found.boxes, boxes, atol=1e-4)


@pytest.mark.parametrize("limit", [1, 7, 300, 10_000])
@pytest.mark.parametrize(("classes", "iou"), [(1, 0.5), (5, 0.0), (5, 0.65), (2, 1.0)])
def test_compiled_nms_keeps_what_torchvision_keeps(built_engine, classes, iou, limit):
    """On a coarse grid, so that scores tie, IoUs meet the threshold exactly and boxes are flat."""
    corners = torch.randint(0, 20, (3000, 2)) / 10
    boxes = torch.cat([corners, corners + torch.randint(0, 9, (3000, 2)) / 10], dim=1)
    case = boxes, torch.randint(1, 200, [3000]) / 200, torch.randint(classes, [3000]), iou, limit
    assert nms.compiled
    assert torch.equal(per_class_nms(*case), nms_by_torchvision(*case))


def test_nothing_caps_the_boxes_before_nms():
    """The one distinct box is the worst of 5,001."""
    candidates = torch.tensor([[50, 50, 20, 20, 0.9, 1]] * 5000 + [[500, 500, 20, 20, 0.01, 1]])
    assert select_detections(candidates, Thresholds()).scores == pytest.approx([0.9, 0.01])


def test_no_candidates_give_empty_detections():
    candidates = decode([torch.full((14, 2, 3), -20.0)], [HEAD], Size(24, 16), 0.001)
    found = select_detections(candidates, Thresholds())
    assert (len(found), found.boxes.shape, found.labels.dtype) == (0, (0, 4), np.int64)


def test_one_cell_in_darknets_older_convention():
    raw = torch.full((7, 2, 3), -20.0)
    raw[:, 1, 2] = torch.tensor([0, math.log(3), 0, math.log(3), 0, math.log(3), 0])
    (row,) = decode([raw], [Head(((30, 40),), 8, 1.2, "exponential")], Size(24, 16), 0.001).tolist()
    assert row == pytest.approx([2.5 * 8, 1.8 * 8, 30, 3 * 40, 0.5, 0.75, 0.5])


def test_one_cell_decoded_by_hand():
    raw = torch.full((14, 2, 3), -20.0)
    raw[7:, 1, 2] = torch.tensor([0, math.log(3), 0, math.log(3), 0, math.log(3), 0])
    (row,) = decode([raw], [HEAD], Size(24, 16), 0.001).tolist()
    assert row == pytest.approx([2.5 * 8, 2 * 8, 30, 1.5**2 * 40, 0.5, 0.75, 0.5])


def test_threshold_before_decoding_keeps_the_same_rows():
    maps = [3 * torch.randn(14, 4, 6), 3 * torch.randn(14, 2, 3)]
    everything = decode(maps, [HEAD, HEAD], Size(48, 32))
    some = decode(maps, [HEAD, HEAD], Size(48, 32), 0.4)
    assert 0 < len(some) < len(everything) == 60
    torch.testing.assert_close(some, everything[everything[:, 4] > 0.4])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_low_precision_maps_are_decoded_in_single(dtype):
    raw = torch.randn(14, 1, 400).to(dtype)  # centres up to 3200, where half has steps of 2
    expected = decode([raw.float()], [HEAD], Size(3200, 8))
    torch.testing.assert_close(decode([raw], [HEAD], Size(3200, 8)), expected, atol=0, rtol=0)


@pytest.mark.parametrize(("channel", "value"), [(4, math.nan), (4, -math.inf), (6, math.nan)])
def test_non_finite_output_is_an_error(channel, value):
    raw = torch.zeros(14, 2, 3)
    raw[channel, 0, 0] = value
    with pytest.raises(InputError, match="not finite"):
        decode([raw], [HEAD], Size(24, 16), 0.001)


def test_detections_refuse_arrays_that_disagree():
    with pytest.raises(ValueError, match=r"\(N, 4\)"):
        Detections(np.zeros((2, 4), np.float32), np.zeros(3, np.float32), np.zeros(3, np.int64))


@pytest.mark.parametrize("seed", range(12))
def test_compiled_decoding_finds_what_torch_finds(built_engine, seed):
    random, size = np.random.default_rng(seed), Size(96, 64)
    heads = [Head(((9, 14), (30, 21)), 8, 1.1, "exponential"), Head(((40, 50),), 32)]
    maps = [3 * torch.randn(2, 2 * 12, 8, 12) - 2, 3 * torch.randn(2, 12, 2, 3)]
    maps = [raw.contiguous(memory_format=torch.channels_last) if seed % 2 else raw for raw in maps]
    cuts = random.choice([0, 0.001, 0.3, 0.995], 2)
    thresholds = Thresholds(*cuts, 0.5, [None, 20][seed % 3 == 0], random.choice([7, 300, 10**9]))
    placement = Placement(size, size, size)
    for index, actual in enumerate(postprocess(maps, [placement] * 2, heads, thresholds)):
        candidates = decode([raw[index] for raw in maps], heads, size, thresholds.min_objectness)
        expected = select_detections(candidates, thresholds)
        assert actual.labels.tolist() == expected.labels.tolist()
        np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-5)
        np.testing.assert_allclose(actual.boxes, placement.to_original(expected.boxes), atol=2e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("field", [0, 3, 4, 6])
def test_compiled_decoding_refuses_what_is_not_finite(field, value):
    raw, size = torch.zeros(1, 7, 2, 2), Size(64, 64)
    raw[0, field, 1, 0] = value
    with pytest.raises(InputError, match="not finite"):
        postprocess([raw], [Placement(size, size, size)], [Head(((9, 9),), 32)], Thresholds())
