"""How well anchors fit a dataset's boxes, and anchors that fit better."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from detection.models.yolov4.darknet.rewriting import Anchors
from detection.structures import Head
from detection.training.augmentation import SMALLEST_SIDE
from detection.training.loss import size_mismatch
from detection.utils.errors import notify

_ENOUGH_COVERED = 0.98


@dataclass(frozen=True, order=True)
class AnchorFit:
    covered: float  # the fraction of boxes that match an anchor
    closeness: float  # the mean of 1 / mismatch with the nearest anchor

    @classmethod
    def of(cls, sizes: NDArray[np.float64], anchors: Anchors, most_mismatch: float) -> "AnchorFit":
        flat = torch.tensor(
            [anchor for head_anchors in anchors for anchor in head_anchors], dtype=torch.float64
        )
        nearest = size_mismatch(torch.from_numpy(sizes), flat).amin(dim=1)
        return cls(float((nearest < most_mismatch).double().mean()), float((1 / nearest).mean()))

    def __str__(self) -> str:
        return f"{self.covered:.1%} of the boxes match an anchor, mean fit {self.closeness:.2f}"


def checked_anchors(
    sizes: NDArray[np.float64], heads: Sequence[Head], most_mismatch: float, refit: bool, seed: int
) -> Anchors:
    """Returns the anchors to train with, and warns if too many boxes match none.

    They are the heads' anchors, or with `refit` better ones if any are found. `sizes` are the
    boxes' widths and heights in pixels.
    """
    anchors: Anchors = [head.anchors for head in heads]
    before = AnchorFit.of(sizes, anchors, most_mismatch)
    if not refit:
        if before.covered < _ENOUGH_COVERED:
            notify(
                f"{1 - before.covered:.1%} of the boxes match no anchor's size, so the model will "
                "hardly learn them. Add --auto-anchors, or change --image-size."
            )
        return anchors
    fitted = fit_anchors(sizes, heads, seed)
    if fitted is None or (after := AnchorFit.of(sizes, fitted, most_mismatch)) <= before:
        notify(f"The anchors are kept, since no better ones were found: {before}.")
        return anchors
    notify(f"The anchors are refitted: {after} (before: {before}).")
    return fitted


def fit_anchors(sizes: NDArray[np.float64], heads: Sequence[Head], seed: int) -> Anchors | None:
    """Fits anchors by k-means on log sizes. The smallest go to the finest head.

    Logarithms are used because fit is a ratio. Returns None if there are too few boxes.
    """
    count = sum(len(head.anchors) for head in heads)
    logs = np.log(sizes[(sizes >= SMALLEST_SIDE).all(axis=1)]).astype(np.float32)
    if len(logs) < count:
        return None
    cv2.setRNGSeed(seed)
    criteria = cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_MAX_ITER, 100, 1e-4
    centres = cv2.kmeans(logs, count, np.empty(0), criteria, 10, cv2.KMEANS_PP_CENTERS)[2]
    ordered = np.exp(np.asarray(centres, float)[centres.sum(axis=1).argsort()]).round(1).tolist()
    anchors: list[list[tuple[float, float]]] = [[] for _ in heads]
    for index in sorted(range(len(heads)), key=lambda index: heads[index].stride):
        anchors[index] = [tuple(ordered.pop(0)) for _ in heads[index].anchors]
    return anchors
