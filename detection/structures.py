"""The small types that travel between the parts of the program."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]
"""(height, width, channels): RGB, or one channel of grey."""


class Size(NamedTuple):
    """In pixels."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width} x {self.height}"


@dataclass(frozen=True)
class Head:
    """How to read one raw head map of shape (batch, anchors x (5 + classes), rows, columns).

    With s = sigmoid(t), a centre is (scale_xy s - (scale_xy - 1) / 2 + cell) x stride. A size is
    (2 s)^2 x anchor when `sizes` is "squared", and exp(t) x anchor when it is "exponential".
    """

    anchors: tuple[tuple[float, float], ...]  # width, height in input pixels
    stride: int
    scale_xy: float = 2.0
    sizes: Literal["squared", "exponential"] = "squared"


@dataclass(frozen=True, eq=False)
class Detections:
    """What was found in one image, best first. Empty arrays when nothing was."""

    boxes: NDArray[np.float32]  # (N, 4): x1, y1, x2, y2 in pixels
    scores: NDArray[np.float32]  # (N,): objectness x class probability
    labels: NDArray[np.int64]  # (N,): indices into the model's classes

    def __post_init__(self) -> None:
        count = len(self.scores)
        shapes = self.boxes.shape, self.scores.shape, self.labels.shape
        if shapes != ((count, 4), (count,), (count,)):
            raise ValueError(f"boxes, scores and labels must be (N, 4), (N,), (N,), not {shapes}")

    def __len__(self) -> int:
        return len(self.scores)

    def above(self, threshold: float) -> "Detections":
        """Those that score at least `threshold`."""
        kept = self.scores >= threshold
        return Detections(self.boxes[kept], self.scores[kept], self.labels[kept])
