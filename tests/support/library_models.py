"""What the tests of Hugging Face and torchvision models share."""

import cv2
import numpy as np

from tests.support.checks import noise


def assert_same_detections(found, expected, image):
    """Compares with a library's dict of tensors, clipped. Near ties may come in any order."""
    boxes = expected["boxes"].numpy().clip(0, image.shape[1::-1] * 2)
    assert len(found) == len(boxes) > 0
    is_same = (
        (np.abs(found.boxes[:, None] - boxes).max(axis=2) < 0.01)
        & (np.abs(found.scores[:, None] - expected["scores"].numpy()) < 1e-4)
        & (found.labels[:, None] == expected["labels"].numpy())
    )
    assert np.flatnonzero(~is_same.any(axis=0)).tolist() == []
    assert np.flatnonzero(~is_same.any(axis=1)).tolist() == []


def write_dataset(root, names):
    """Writes three images of two shapes, each with an object of the first class."""
    for part in ("images", "labels"):
        (root / part).mkdir()
    for index, shape in enumerate([(60, 80), (80, 60), (60, 80)]):
        cv2.imwrite(str(root / "images" / f"{index}.png"), noise(*shape, 3, seed=index))
        (root / "labels" / f"{index}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    (root / "data.yaml").write_text(f"val: images\nnames: {names}\n")
    return root / "data.yaml"
