"""A reproducible generator of labelled scenes: overlapping shapes of all sizes, among clutter."""

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Annotation, Category, Dataset, Sample
from detection.structures import Image, Size

SHAPES = ("ellipse", "rectangle", "triangle", "star", "cross")
_SIZES = (Size(640, 480), Size(640, 427), Size(480, 640), Size(640, 360), Size(512, 512))
_SMALLEST, _LARGEST = 14, 320  # pixels across: COCO's small, medium and large all occur
_MOST_HIDDEN = 0.4  # of a shape's box, by the boxes of all the shapes drawn over it
_FRACTION_BITS = 4  # of OpenCV's fixed-point coordinates


@dataclass(frozen=True)
class _Shape:
    category: int
    outline: NDArray[np.float64]  # (points, 2): x, y

    @property
    def corners(self) -> NDArray[np.float64]:
        return np.concatenate([self.outline.min(axis=0), self.outline.max(axis=0)])


def generated_scenes(count: int, seed: int) -> Dataset:
    """Generates a dataset of `count` scenes. Each depends only on the seed and its index."""
    samples = []
    for index in range(count):
        size, shapes = _lay_out(_random(seed, index))
        annotations = tuple(_annotation(shape) for shape in shapes)
        name = f"scene_{index:05}"
        samples.append(Sample(index + 1, name, size, annotations, partial(_draw, seed, index)))
    categories = tuple(Category(index + 1, name) for index, name in enumerate(SHAPES))
    used = frozenset(label.category for sample in samples for label in sample.annotations)
    return Dataset("generated", f"seed {seed}", categories, tuple(samples), used)


def scene_images(count: int, seed: int = 0) -> list[Image]:
    """Draws the first scenes of a seed, without their labels."""
    return [_draw(seed, index) for index in range(count)]


# The annotations are quoted because NumPy imports `random` at its first use, which is slow.
def _random(seed: int, index: int) -> "np.random.RandomState":
    return np.random.RandomState([seed, index])  # unlike Generator's, its stream is frozen


def _annotation(shape: _Shape) -> Annotation:
    left, top, right, bottom = shape.corners.tolist()
    width, height = right - left, bottom - top
    return Annotation((left, top, width, height), shape.category, width * height)


def _lay_out(random: "np.random.RandomState") -> tuple[Size, list[_Shape]]:
    size = _SIZES[random.randint(len(_SIZES))]
    shapes: list[_Shape] = []
    hidden = np.zeros(0)
    for _ in range(random.randint(3, 15)):
        shape = _random_shape(random, size)
        more_hidden = hidden + [_covered(earlier, shape) for earlier in shapes]
        if (more_hidden <= _MOST_HIDDEN).all():
            shapes.append(shape)
            hidden = np.append(more_hidden, 0)
    return size, shapes


def _covered(lower: _Shape, upper: _Shape) -> float:
    a, b = lower.corners, upper.corners
    overlap = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(min=0)
    return float(overlap.prod() / (a[2:] - a[:2]).prod())


def _random_shape(random: "np.random.RandomState", size: Size) -> _Shape:
    category = random.randint(len(SHAPES))
    across = np.exp(random.uniform(np.log(_SMALLEST), np.log(_LARGEST)))
    angle = random.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    outline = (_unit_outline(SHAPES[category]) * [1, random.uniform(0.65, 1)]) @ rotation
    outline = (outline - outline.min(axis=0)) * across / 2
    return _Shape(category, outline + random.uniform(0, np.array(size) - outline.max(axis=0)))


def _unit_outline(name: str) -> NDArray[np.float64]:
    """Within the unit circle."""
    if name == "cross":
        arm = np.array([0.3 - 0.3j, 0.95 - 0.3j, 0.95 + 0.3j])
        points = np.concatenate([arm * 1j**quarter for quarter in range(4)])
    else:
        count = {"ellipse": 64, "rectangle": 4, "triangle": 3, "star": 10}[name]
        points = np.exp(2j * np.pi * (np.arange(count) + 0.5) / count)
        if name == "star":
            points[::2] *= 0.45
    return np.stack([points.real, points.imag], axis=1)


def _draw(seed: int, index: int) -> Image:
    random = _random(seed, index)
    size, shapes = _lay_out(random)
    patches = random.randint(60, 196, (4, 5, 3)).astype(np.uint8)
    image = cv2.resize(patches, size, interpolation=cv2.INTER_CUBIC)
    for _ in range(random.randint(10, 40)):
        path = random.uniform(0, size) + random.normal(0, 30, (random.randint(2, 6), 2)).cumsum(0)
        colour, thickness = random.randint(0, 256, 3).tolist(), random.randint(1, 3)
        cv2.polylines(image, [path.astype(np.int32)], False, colour, thickness, cv2.LINE_AA)
    for shape in shapes:
        colour = random.randint(0, 256, 3)
        colour[random.randint(3)] = random.choice([0, 255])  # far from any background
        # OpenCV puts whole coordinates at the centres of pixels, boxes at their corners.
        points = np.round((shape.outline - 0.5) * (1 << _FRACTION_BITS)).astype(np.int32)
        cv2.fillPoly(image, [points], colour.tolist(), cv2.LINE_AA, _FRACTION_BITS)
    return (image + random.randint(-8, 9, image.shape)).clip(0, 255).astype(np.uint8)
