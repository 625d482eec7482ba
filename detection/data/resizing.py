"""Fitting an image to the network's input, and taking boxes back to the image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from detection.data.images import size_of, with_channels
from detection.errors import InputError
from detection.structures import Image, Size

PADDING_GREY = 114


@dataclass(frozen=True)
class Placement:
    """Where an image lies in the network's input."""

    original: Size
    resized: Size
    canvas: Size
    is_centred: bool = True  # or else at the top left
    scale: float | None = None  # of both axes, for a model that was trained to ignore the rounding

    @property
    def corner(self) -> tuple[int, int]:
        """Left and top of the resized image."""
        if not self.is_centred:
            return 0, 0
        return (
            (self.canvas.width - self.resized.width) // 2,
            (self.canvas.height - self.resized.height) // 2,
        )

    def padded(self, resized: Image, value: int) -> Image:
        """Puts the resized image on a canvas of this value."""
        if self.canvas == self.resized:
            return resized
        left, top = self.corner
        canvas = np.full((*self.canvas[::-1], resized.shape[2]), value, np.uint8)
        canvas[top : top + self.resized.height, left : left + self.resized.width] = resized
        return canvas

    def to_original(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Maps (N, 4) x1, y1, x2, y2 from input pixels to the image's own, clipped to it."""
        # Each axis has its own scale, since the resized sides were rounded to whole pixels.
        pairs = self.original, self.corner, self.resized
        limits, corner, resized = np.array([(x, y, x, y) for x, y in pairs], float)
        mapped = (boxes - corner) * (1 / self.scale if self.scale else limits / resized)
        return np.minimum(np.maximum(mapped, 0), limits).astype(np.float32)


class Preprocessor(Protocol):
    """Makes a runtime's input from an image. It can be pickled, for the loader's workers."""

    @property
    def mode(self) -> str | None:
        """How images are resized, or None if the model sees to that itself."""

    @property
    def size(self) -> Size | None:
        """The input size that was asked for, or None likewise."""

    def place(self, original: Size) -> Placement:
        """Says where an image of this size will lie. Images with one canvas can share a batch."""

    def __call__(self, image: Image) -> tuple[NDArray[Any], Placement]:
        """Returns the input, and the transform that takes boxes back to the image."""


def rect_canvas(resized: Size, stride: int) -> Size:
    """Returns the `rect` input size: multiples of the stride, with at least half a stride spare."""
    return Size(*(math.ceil(side / stride + 0.5) * stride for side in resized))


@dataclass(frozen=True)
class Resizer:
    """The preprocessor of the YOLOv4 family: it scales, and pads with grey."""

    mode: str  # letterbox, rect or stretch
    size: Size
    stride: int  # the network's coarsest
    channels: int = 3

    def place(self, original: Size) -> Placement:
        if self.mode == "stretch":
            return Placement(original, self.size, self.size)
        scale = min(self.size.width / original.width, self.size.height / original.height)
        resized = Size(*(max(round(side * scale), 1) for side in original))
        if self.mode == "letterbox":
            return Placement(original, resized, self.size)
        return Placement(original, resized, rect_canvas(resized, self.stride))

    def unpadded(self, image: Image) -> tuple[Image, Placement]:
        placement = self.place(size_of(image))
        resized = placement.resized
        image = with_channels(image, self.channels)
        if resized != placement.original:
            # As published: Darknet stretches bilinearly, Scaled-YOLOv4 shrinks by area.
            shrinks = self.mode != "stretch" and max(resized) < max(placement.original)
            interpolation = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
            scaled = cv2.resize(image, resized, interpolation=interpolation)
            image = np.asarray(scaled, np.uint8).reshape(resized.height, resized.width, -1)
        return image, placement

    def __call__(self, image: Image) -> tuple[Image, Placement]:
        image, placement = self.unpadded(image)
        return placement.padded(image, PADDING_GREY), placement


def check_input_size(size: Size, stride: int) -> None:
    """Refuses a size that a network with this coarsest stride cannot take."""
    if size.width % stride or size.height % stride or min(size) < 1:
        nearest = Size(*(max(round(side / stride), 1) * stride for side in size))
        raise InputError(
            f"The image size {size} is not a multiple of the network's largest stride, {stride}. "
            f"The nearest valid size is {nearest}."
        )


def preprocess_batch(
    images: Sequence[Image], preprocessor: Preprocessor
) -> tuple[NDArray[Any], tuple[Placement, ...]]:
    """Preprocesses images that all resize to one shape, and stacks the results."""
    resized, placements = zip(*map(preprocessor, images), strict=True)
    # Bytes may still be the caller's own image, so only a preprocessor's floats are not copied.
    is_ready = len(resized) == 1 and resized[0].dtype != np.uint8
    return resized[0][None] if is_ready else np.stack(resized), placements
