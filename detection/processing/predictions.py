"""Checking the detections that a user's own code gives for one image."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.structures import Detections
from detection.utils.arrays import is_tensor
from detection.utils.errors import InputError

_FIELDS = ("boxes", "scores", "labels")
_EXPECTED = (
    "Expected Detections or (boxes, scores, labels): boxes (N, 4) as x1, y1, x2, y2 in the image's "
    "pixels, scores (N,) from 0 to 1, and labels (N,) as indices into the class names."
)


def on_host(value: Any) -> Any:
    """Converts a tensor, or the tensors in a tuple, list or dict, to NumPy."""
    if is_tensor(value):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, Mapping):
        return {key: on_host(part) for key, part in value.items()}
    return [on_host(part) for part in value] if isinstance(value, tuple | list) else value


def as_detections(
    prediction: Any, classes: int, subject: str, *, are_corners: bool = True
) -> Detections:
    """Checks a prediction, and copies it into `Detections`, best first.

    Args:
        prediction: `Detections`, (boxes, scores, labels), or a dict with those three keys.
        classes: The number of classes that the labels may index.
        subject: The start of the error message, such as "The callable returned".
        are_corners: Whether the boxes are known to be x1, y1, x2, y2, and are checked as such.
    """
    try:
        boxes, scores, labels = _arrays(prediction)
        _check_values(boxes if are_corners else boxes[:0], scores, labels, classes)
    except ValueError as fault:
        raise InputError(f"{subject} {fault}. {_EXPECTED}") from None
    found = Detections(boxes.astype(np.float32), scores.astype(np.float32), labels.astype(np.int64))
    return found[np.argsort(-found.scores, kind="stable")]


def _arrays(prediction: Any) -> list[NDArray[np.float64]]:
    if isinstance(prediction, Detections):
        prediction = vars(prediction)
    if isinstance(prediction, Mapping):
        if missing := [name for name in _FIELDS if name not in prediction]:
            raise ValueError(f"a dict without {' and '.join(missing)}")
        prediction = [prediction[name] for name in _FIELDS]
    if not isinstance(prediction, tuple | list):
        kind = type(prediction).__name__
        raise ValueError("None" if prediction is None else f"an object of type {kind}")
    if len(prediction) != len(_FIELDS):
        raise ValueError(f"a sequence of length {len(prediction)}")

    boxes, scores, labels = map(_numbers, _FIELDS, prediction)
    if not (boxes.size or scores.size or labels.size):
        return [np.zeros((0, 4)), np.zeros(0), np.zeros(0)]
    if scores.ndim != 1 or (boxes.shape, labels.shape) != ((len(scores), 4), scores.shape):
        raise ValueError(f"the shapes {boxes.shape}, {scores.shape} and {labels.shape}")
    return [boxes, scores, labels]


def _numbers(name: str, values: Any) -> NDArray[np.float64]:
    try:
        array = np.asarray(on_host(values))
    except (ValueError, TypeError):
        raise ValueError(f"{name} whose rows differ in length") from None
    if array.size and array.dtype.kind not in "fiu":
        raise ValueError(f"{name} that are not numbers")
    if not (np.abs(numbers := array.astype(np.float64)) <= np.finfo(np.float32).max).all():
        raise ValueError(f"{name} that are not finite")
    return numbers


def _check_values(
    boxes: NDArray[np.float64],
    scores: NDArray[np.float64],
    labels: NDArray[np.float64],
    classes: int,
) -> None:
    if len(wrong := labels[(labels % 1 != 0) | (labels < 0) | (labels >= classes)]):
        raise ValueError(f"the label {wrong[0]:g}, but the classes are 0 to {classes - 1}")
    if len(wrong := scores[(scores < 0) | (scores > 1)]):
        raise ValueError(f"the score {wrong[0]:g}")
    if len(wrong := boxes[(boxes[:, 2:] < boxes[:, :2]).any(axis=1)]):
        box = ", ".join(f"{side:g}" for side in wrong[0])
        raise ValueError(f"the box ({box}), which may be x, y, width, height")
