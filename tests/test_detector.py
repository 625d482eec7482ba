from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from detection import Detector, InputError
from detection.data.images import read_image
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
        for actual, own in zip(pool.map(detector.candidates, batches), expected, strict=True):
            assert_same_candidates(actual, own)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("half", torch.float16), ("bfloat16", torch.bfloat16), ("mixed", torch.float32)],
)
def test_lower_precisions_run_as_named_and_decode_in_single(precision, dtype):
    batch = noise(1, 64, 64, 3)
    expected = Detector.load(settings=NARROW).candidates(batch)
    detector = Detector.load(settings=NARROW | {"model.precision": precision})
    assert (detector.runtime.info.name, detector.runtime.info.precision) == ("eager", precision)
    assert detector.runtime(torch.from_numpy(batch))[0].dtype == dtype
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
