"""Boxes only where there is a detection, and bytes as the input. ONNX Runtime gives the answers."""

import numpy as np
import pytest

from detection import Detector
from detection.data.scenes import scene_images
from detection.engine import graph as ops
from detection.structures import DistanceHead
from tests.support.checks import noise
from tests.support.random_graphs import Builder, native_runtime, plain_outputs
from tests.support.random_heads import assert_same_at_cells, normalised, random_detector
from tests.support.small_yolos import FAMILIES, Yolo, assert_same_detections


def operations(runtime):
    return [type(step.operation).__name__ for step in runtime._graph.steps]


@pytest.mark.parametrize("precision", ["single", "int16"])
def test_random_heads_agree_at_every_cell_that_passes(instruction_set, precision):
    kinds, paths = set(), set()
    for seed in range(24):
        model, images, parts = random_detector(seed)
        options = {
            "instruction_set": instruction_set,
            "precision": precision,
            "threads": 1 + seed % 3,
        }
        runtime = native_runtime(model, **parts, **options)
        expected = plain_outputs(model, normalised(images, parts["normalisation"]))
        for threshold in (0.9, 0.999999, 1e-9, 0.7, 0.97):
            runtime._arena.fill(np.nan)  # so that a cell that was not computed shows
            found = runtime.above(images, threshold)
            assert_same_at_cells(found, expected, parts["heads"], threshold, precision)
            for selection in runtime._plans[images.shape].selections.values():
                paths.add((selection.is_dense(0), len(selection.cells(0)) > 0))
        kinds.update(operations(runtime))
    assert paths == {(True, True), (False, True), (False, False)}
    assert {"SparseConvolution", "ImageConvolution", "Attention"} <= kinds


def test_each_corner_and_edge_in_each_image_of_a_batch(instruction_set):
    g, height, width = Builder((2, 3, 9, 13)), 9, 13
    boxes = g("Relu", g.conv("x", 12, (3, 3), pads=[1] * 4))
    boxes = g.conv(g("Relu", g.conv(boxes, 20, (5, 3), pads=[2, 1] * 2)), 4)
    model = g.model(boxes, g("Conv", "x", np.eye(3)[:1, :, None, None]))
    heads = (DistanceHead(1, 1),)
    runtime = native_runtime(model, heads=heads, instruction_set=instruction_set)
    for row, column in np.ndindex(3, 3):
        x = -abs(g.random.normal(3, 1, g.input_shape)).astype(np.float32) - 1
        x[column % 2, 0, row * (height // 2), column * (width // 2)] = 5
        runtime._arena.fill(np.nan)
        found = runtime.above(x, 0.5)
        assert sorted(map(len, found[1].cells)) == [0, 1]
        assert_same_at_cells(found, plain_outputs(model, x), heads, 0.5)
        assert np.isfinite(found[0]).sum() < found[0].size / 2 or not row + column


@pytest.mark.parametrize("kind", FAMILIES)
def test_detections_are_the_dense_paths(instruction_set, kind):
    (yolo := Yolo(kind)).write(batch=2)
    settings = {"system.instruction_set": instruction_set}
    detector = Detector.load("model.onnx", family=FAMILIES[kind], settings=settings)
    images = list(noise(2, 128, 128, 3))
    for count in (1, 8, 250):
        confidence = yolo.threshold(images[1], count)
        found = detector(images, confidence=confidence)
        assert_same_detections(found[1], yolo.detections(images[1], confidence))
        np.testing.assert_array_equal(
            detector(images[1], confidence=confidence).boxes, found[1].boxes
        )
    assert not any(map(len, detector(images, confidence=1)))


def test_a_darknet_head_computes_only_its_objectness_everywhere(built_engine):
    native, eager = (Detector.load("demo.yaml", runtime=x) for x in ("native", "eager"))
    for image in scene_images(4, 1):
        expected = eager(image, confidence=0.3)
        assert_same_detections(
            native(image, confidence=0.3), (expected.boxes, expected.scores, expected.labels)
        )
    assert "SparseConvolution" in operations(native.runtime)
    assert native.runtime.info.details["sparse"].startswith("sparse head at threshold 0.3 (100 %")
    native(image, confidence=0)
    assert "sparse" not in native.runtime.info.details


def test_a_score_that_is_not_finite_reaches_the_decoder(instruction_set):
    g = Builder((1, 3, 8, 8))
    model = g.model(g.conv("x", 4), g("Conv", "x", np.ones((11, 3, 1, 1))))
    runtime = native_runtime(model, heads=(DistanceHead(1, 1),), instruction_set=instruction_set)
    x = np.full(g.input_shape, -9, np.float32)
    x[0, 0, 0, 1:4] = np.nan, np.inf, -np.inf
    assert runtime.above(x, 0.5)[1].cells[0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("precision", ["single", "int16"])
def test_a_convolution_moves_before_the_upsampling_that_feeds_it(
    instruction_set, precision, is_first
):
    g = Builder((2, 3, 6, 10))
    small, large = g.conv("x", 40, strides=[2, 2]), g("Relu", g.conv("x", 33))
    larger = g(
        "Resize",
        small,
        "",
        [1.0, 1, 2, 2],
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    joined = g("Concat", *(larger, large)[:: 1 if is_first else -1], axis=1)
    model = g.model(g("Relu", g.conv(joined, 35)), g("Add", g.conv(joined, 33), large))
    runtime = native_runtime(model, instruction_set=instruction_set, precision=precision)
    x = g.random.normal(0, 1, g.input_shape).astype(np.float32)
    for found, expected in zip(runtime(x), plain_outputs(model, x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 if precision == "single" else 2e-3)
    assert not any(isinstance(x.operation, ops.Upsample) for x in runtime._graph.steps)
