import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import torch

from detection import Detections, Detector, InputError
from detection.data.images import read_image
from detection.data.scenes import generated_scenes
from tests.support.checks import NARROW, assert_same_candidates, noise


def test_paths_arrays_and_lists_give_boxes_in_the_images_own_pixels(squares, runtime):
    detector = Detector.load(squares.cfg, squares.weights, runtime)
    path = squares.images / "2.png"
    mirrored = read_image(path)[:, ::-1]
    mirrored.flags.writeable = False
    found = detector(path)
    np.testing.assert_allclose(found.boxes, [[96, 192, 192, 288]], atol=1e-3)
    assert (found.labels.tolist(), found.scores[0]) == ([0], pytest.approx(1, abs=1e-3))

    from_text, from_array, empty = detector([str(path), mirrored, np.zeros((9, 9), np.uint8)])
    np.testing.assert_array_equal(from_text.boxes, found.boxes)
    np.testing.assert_allclose(from_array.boxes, [[0, 192, 96, 288]], atol=1e-3)
    assert (len(empty), detector([])) == (0, [])


def test_an_image_does_not_depend_on_its_batch(runtime):
    detector = Detector.load(runtime=runtime, settings=NARROW)
    batch = noise(3, 64, 96, 3)
    alone = np.concatenate([detector.candidates(image[None]) for image in batch])
    assert_same_candidates(detector.candidates(batch), alone)


def test_threads_share_one_detector(runtime):
    detector = Detector.load(runtime=runtime, settings=NARROW)
    batches = [noise(1, 32 * (1 + seed % 3), 64, 3, seed=seed) for seed in range(12)]
    expected = [detector.candidates(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(detector.candidates, batches), expected, strict=True):
            assert_same_candidates(actual, wanted)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("half", torch.float16), ("bfloat16", torch.bfloat16), ("mixed", torch.float32)],
)
def test_lower_precisions_run_as_named_and_decode_in_single(precision, dtype):
    batch = noise(1, 64, 64, 3)
    expected = Detector.load(settings=NARROW).candidates(batch)
    detector = Detector.load(settings=NARROW | {"model.precision": precision})
    assert (detector.runtime.info.name, detector.runtime.info.precision) == ("eager", precision)
    assert detector.runtime(batch)[0].dtype == dtype
    actual = detector.candidates(batch)
    assert actual.dtype == np.float32
    assert 1e-6 < np.abs(actual - expected)[..., 4:].mean() < 0.02


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda detector: detector(np.zeros((8, 8, 3), np.float32)), "must be uint8"),
        (lambda detector: detector(noise(3, 8, 8)), r"shape \(3, 8, 8\)"),
        (lambda detector: detector("absent.jpg"), "Cannot read absent.jpg"),
        (lambda detector: detector.candidates(noise(32, 32, 3)), r"\(B, H, W, 3\)"),
        (lambda detector: detector.candidates(noise(1, 32, 40, 3)), "40 x 32 is not a multiple"),
    ],
)
def test_bad_images_are_refused(squares, call, message):
    with pytest.raises(InputError, match=message):
        call(Detector.load(squares.cfg, squares.weights))


def test_thresholds_of_a_call_give_what_detect_finds(cli):
    image = generated_scenes(1, 5).samples[0].read()
    cv2.imwrite("scene.png", image[:, :, ::-1])
    folder = cli("detect", "scene.png", "--config", "demo.yaml", "--threshold", 0.01).folder
    expected = json.loads((folder / "detections.json").read_text())["files"][0]["detections"]
    detector = Detector.load("demo.yaml")
    found = detector("scene.png", confidence=0.01, iou=0.45)
    assert found.names == [entry["name"] for entry in expected]
    np.testing.assert_allclose(found.boxes, [entry["box"] for entry in expected], atol=0.01)
    assert len(detector("scene.png").above(0.01)) > len(found)  # and the call changed nothing
    assert len(Detector.load("demo.yaml", confidence=0.01, iou=0.45)(image)) == len(found)


@pytest.mark.parametrize(
    ("options", "batches"),
    [({}, [8, 2]), (dict(batch_size=4), [4, 4, 2]), (dict(resize="rect"), [6, 2, 2])],
)
def test_a_list_runs_in_batches_and_keeps_its_order(
    squares, runtime, monkeypatch, options, batches
):
    detector = Detector.load(squares.cfg, squares.weights, runtime, **options)
    paths = sorted(squares.images.iterdir()) * 2
    alone, sizes, run = list(map(detector, paths)), [], detector.runtime.above
    monkeypatch.setattr(detector.runtime, "above", lambda x, y: sizes.append(len(x)) or run(x, y))
    for actual, expected in zip(detector(paths), alone, strict=True):
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)
    assert sizes == batches


def test_bytes_are_an_image_and_are_turned_as_a_file_is(squares):
    detector, exif = Detector.load(squares.cfg, squares.weights), PIL.Image.Exif()
    exif[0x0112] = 3
    PIL.Image.open(squares.images / "2.png").save("turned.png", exif=exif)
    found = detector(Path("turned.png").read_bytes())
    np.testing.assert_allclose(found.boxes, [[0, 96, 96, 192]], atol=1e-3)
    with pytest.raises(InputError, match="The list's item 1 is not an image"):
        detector(["turned.png", b"not an image"])


def test_keywords_are_config_keys(squares):
    detector = Detector.load(
        squares.cfg, squares.weights, "eager", precision="bfloat16", device=torch.device("cpu"),
        threads=np.int64(1), image_size=(96, 64), resize="stretch", class_names=("a", "b"), max_detections=2,
    )  # fmt: skip
    assert str(detector.runtime.info) == "eager, BF16, cpu, 1 thread"
    assert detector.preprocessor.size == (96, 64)
    assert (detector.class_names, detector.thresholds.max_detections) == (("a", "b"), 2)
    with pytest.raises(InputError, match=r"confidence=: .* from 0 to 1, not 25"):
        detector(noise(8, 8, 3), confidence=25)
    assert "random weights" in repr(Detector.load(squares.cfg, "seeded"))


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (1, [1]), (-1, [2]), (np.int64(0), [0]), (slice(1, None), [1, 2]), ([2, 0], [2, 0]), ([], []),
        (np.array([True, False, True]), [0, 2]),
    ],
)  # fmt: skip
def test_detections_are_indexed_sliced_and_masked(index, rows):
    boxes, scores = np.arange(12, dtype=np.float32).reshape(3, 4), np.float32([0.9, 0.8, 0.7])
    found = Detections(boxes, scores, np.array([2, 0, 1]), ["b", "c", "a"])
    assert found[index].boxes.tolist() == [boxes[row].tolist() for row in rows]
    assert found[index].names == ["abc"[row] for row in rows]
    assert [image.names for image in found] == [["a"], ["b"], ["c"]]
    with pytest.raises(TypeError, match="one value per detection"):
        found[found.names == "a"]
