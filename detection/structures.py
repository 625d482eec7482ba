"""The small types that travel between the parts of the program."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

Image = NDArray[np.uint8]
"""(height, width, channels): RGB, or one channel of grey."""


class Size(NamedTuple):
    """A width and a height in pixels."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width} x {self.height}"


@dataclass(frozen=True)
class Head:
    """How to read one raw head map of shape (batch, anchors x (5 + classes), rows, columns).

    With s = sigmoid(t), a centre is (scale_xy s - (scale_xy - 1) / 2 + cell) x stride. A size is
    (2 s)^2 x anchor when `sizes` is "squared", and exp(t) x anchor when it is "exponential".
    With "yolox" it is exponential too, and a centre is (t + cell) x stride.
    """

    anchors: tuple[tuple[float, float], ...]  # width, height in input pixels
    stride: int
    scale_xy: float = 2.0
    sizes: Literal["squared", "exponential", "yolox"] = "squared"


@dataclass(frozen=True)
class DistanceHead:
    """How to read one level of an anchor-free head, which has two maps: boxes, then classes.

    The first holds the distances from a cell's centre to its box's left, top, right and bottom,
    in cells. Each is the mean of a softmax over `bins` channels, or with one bin the value itself.
    The second holds a logit for each class.
    """

    stride: int
    bins: int


@dataclass(frozen=True)
class SparseMap:
    """A level's scores, with each image's cells that may hold a detection, in reading order.

    At other cells, the level's maps hold nothing of use.
    """

    values: NDArray[np.float32]
    cells: list[NDArray[np.int32]]


@dataclass(frozen=True)
class LayerSummary:
    """A layer's output shape, parameters and arithmetic, for one image."""

    name: str
    kind: str
    shape: tuple[int, ...]  # channels, height, width
    parameters: int
    flops: int  # of convolutions only, computed directly; a multiply-add counts as two


@dataclass(frozen=True, eq=False)
class Detections:
    """The detections in one image. A detector sorts them by descending score. N may be 0.

    An index, a slice, a list of indices or a boolean mask gives `Detections` again:
    `found[:5]`, `found[found.labels == 0]`.

    Attributes:
        boxes: float32 (N, 4): x1, y1, x2, y2 in the image's pixels.
        scores: float32 (N,): confidences from 0 to 1. For YOLOv4, objectness x class probability.
        labels: int64 (N,): indices into the model's classes.
        class_names: The model's name for each label, if known. See also `names`.
    """

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    labels: NDArray[np.int64]
    class_names: Sequence[str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, kind in (("boxes", np.float32), ("scores", np.float32), ("labels", None)):
            if isinstance(given := getattr(self, name), list | tuple):
                empty = np.zeros((0, 4) if name == "boxes" else 0, kind or np.int64)
                object.__setattr__(self, name, np.array(given, kind) if given else empty)
        count = len(self.scores)
        shapes = self.boxes.shape, self.scores.shape, self.labels.shape
        if shapes != ((count, 4), (count,), (count,)):
            raise ValueError(f"boxes, scores and labels must be (N, 4), (N,), (N,), not {shapes}")

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: SupportsIndex | slice | ArrayLike) -> "Detections":
        if isinstance(index, bool | np.bool_):  # as from comparing the list `names` with a name
            raise TypeError(
                "A boolean mask needs one value per detection, as in numpy.array(found.names) == "
                '"cat".'
            )
        rows = np.arange(len(self))[index].reshape(-1)  # type: ignore[index]
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], self.class_names)

    @property
    def names(self) -> list[str]:
        """The class name of each detection, or "class N" where the names are not known."""
        known = self.class_names
        return [known[label] if known else f"class {label}" for label in self.labels.tolist()]

    def above(self, threshold: float) -> "Detections":
        """Returns the detections with at least this confidence.

        Args:
            threshold: The lowest score that is kept.
        """
        return self[self.scores >= threshold]


def as_size(size: int | list[int]) -> Size:
    """Reads an image size from the config: one side, or the width and the height."""
    return Size(size, size) if isinstance(size, int) else Size(*size)


def size_as_setting(size: Size) -> int | list[int]:
    """The inverse of `as_size`."""
    return size.width if size.width == size.height else list(size)


@dataclass(frozen=True)
class Postprocessing:
    """What a model does to its boxes itself, and the thresholds that are fixed in it, if known."""

    nms: str = "yolometer"  # whose NMS applies: "yolometer", "model", or "none" if it needs none
    has_objectness: bool = True
    score: float | None = None
    iou: float | None = None
    max_detections: int | None = None
    objectness: float | None = None


@dataclass(frozen=True)
class Tuned:
    """The runtime and the precision that a model was measured in, and that its export asks for."""

    runtime: str
    precision: str


@dataclass(frozen=True)
class Tiling:
    """How a large image is cut into tiles. The keys under `tiles.` explain the fields."""

    size: Size
    overlap: float
    levels: int
    merge_iou: float

    def __str__(self) -> str:
        return f"tiles of {self.size}"

    def as_settings(self) -> dict[str, Any]:
        """The same values under their config keys."""
        values = vars(self) | {"size": size_as_setting(self.size)}
        return {f"tiles.{name}": value for name, value in values.items()}


BatchShape = tuple[int, ...]  # the batch's size, then the shape that a preprocessor gives
