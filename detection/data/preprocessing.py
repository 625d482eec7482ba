"""Each family's preprocessing as data, and the preprocessor that applies it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from detection.data.images import size_of, with_channels
from detection.data.resizing import PADDING_GREY, Placement, rect_canvas
from detection.structures import Image, Size

_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "nearest": round,
    "up": math.ceil,
    "down": math.floor,
}
_OPENCV_FILTERS = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_PILLOW_FILTERS = {
    "pillow-bilinear": PIL.Image.Resampling.BILINEAR,
    "pillow-bicubic": PIL.Image.Resampling.BICUBIC,
}


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a network's input. The keys under `preprocess.` explain the fields.

    A pixel becomes (value x scale - mean) / std. `mean` and `std` are in the channels' order.
    """

    resize: str = "letterbox"  # or rect, stretch, short-side or none
    channel_order: str = "rgb"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    padding: int = PADDING_GREY
    alignment: str = "centre"
    filter: str = "bilinear"
    long_side: int = 0  # with short-side: the most pixels of the other side. 0 is no limit
    rounding: str = "nearest"  # of the resized sides: nearest, up or down

    def overruled_by(self, settings: Mapping[str, Any]) -> "Preprocessing":
        """Applies `inference.resize` and the keys under `preprocess.` that are not `auto`."""
        changes: dict[str, Any] = {
            key.removeprefix("preprocess."): tuple(value) if isinstance(value, list) else value
            for key, value in settings.items()
            if key.startswith("preprocess.") and value != "auto"
        }
        return replace(self, resize=settings.get("inference.resize", self.resize), **changes)

    def __str__(self) -> str:
        scale = "/255" if math.isclose(self.scale, 1 / 255) else f" x {self.scale:g}"
        parts = [self.channel_order.upper() + (" 0 to 255" if self.scale == 1 else scale)]
        if any(self.mean) or set(self.std) != {1}:
            mean, std = (" ".join(f"{x:g}" for x in values) for values in (self.mean, self.std))
            parts.append(f"mean {mean}, std {std}")
        if self.resize != "none":
            parts.append(f"{self.filter} filter")
        if self.resize in ("letterbox", "rect"):
            place = "centred" if self.alignment == "centre" else "top left"
            parts.append(f"{place} on padding of {self.padding}")
        return ", ".join(parts)


IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class FloatPreprocessor:
    """Resizes, pads and normalises an image to floating point (channels, height, width)."""

    preprocessing: Preprocessing
    size: Size | None  # None with the resize mode `none`. With short-side, a square of that side
    stride: int = 1  # the input's sides are multiples of it
    channels: int = 3
    dtype: str = "float32"

    @property
    def mode(self) -> str:
        return self.preprocessing.resize

    def place(self, original: Size) -> Placement:
        size, how = self.size, self.preprocessing
        if size is None:
            return Placement(original, original, original)
        if how.resize == "stretch":
            return Placement(original, size, size)
        if how.resize == "short-side":
            sides = _with_short_side(original, min(size), how.long_side)
            resized = Size(*(max(side // self.stride, 1) * self.stride for side in sides))
            return Placement(original, resized, resized)
        scale = min(size.width / original.width, size.height / original.height)
        # Rounded to six places first, or the longer side could end a pixel off the input's.
        scaled = (_ROUNDINGS[how.rounding](round(side * scale, 6)) for side in original)
        resized = Size(*(max(side, 1) for side in scaled))
        canvas = size if how.resize == "letterbox" else rect_canvas(resized, self.stride)
        is_centred, is_cut = how.alignment == "centre", how.rounding == "down"
        return Placement(original, resized, canvas, is_centred, scale if is_cut else None)

    def __call__(self, image: Image) -> tuple[NDArray[Any], Placement]:
        placement = self.place(size_of(image))
        resized = _resized(with_channels(image, self.channels), placement, self.preprocessing)
        planes = cv2.split(placement.padded(resized, self.preprocessing.padding))
        if self.preprocessing.channel_order == "bgr":
            planes = planes[::-1]
        result = np.empty((self.channels, *placement.canvas[::-1]), self._tables.dtype)
        for plane, table, target in zip(planes, self._tables, result, strict=False):
            cv2.LUT(plane, table, target)
        return result.view(self.dtype), placement

    @cached_property
    def _tables(self) -> NDArray[Any]:
        """Each channel's 256 results. Those in FP16 pass through OpenCV as integers."""
        how = self.preprocessing
        values = (np.arange(256) * how.scale - np.c_[list(how.mean)]) / np.c_[list(how.std)]
        return values.astype(self.dtype).view("int16" if self.dtype == "float16" else self.dtype)


def _with_short_side(original: Size, short: float, longest: int) -> Size:
    """DETR's rule: the short side is rounded, and the long one is truncated."""
    least, most = min(original), max(original)
    if longest and most / least * short > longest:
        short = longest * least / most
    if least == round(short):
        return original
    sides = max(round(short), 1), int(short * most / least)
    return Size(*sides) if original.width < original.height else Size(*sides[::-1])


def _resized(image: Image, placement: Placement, how: Preprocessing) -> Image:
    size = placement.resized
    if size == placement.original:
        return image
    if how.filter in _PILLOW_FILTERS:  # unlike OpenCV's, these antialias
        pillow_image = PIL.Image.fromarray(image.squeeze(2) if image.shape[2] == 1 else image)
        scaled = np.asarray(pillow_image.resize(size, _PILLOW_FILTERS[how.filter]))
    else:
        is_area = how.filter == "area" and max(size) < max(placement.original)
        usual = _OPENCV_FILTERS.get(how.filter, cv2.INTER_LINEAR)
        scaled = cv2.resize(image, size, interpolation=cv2.INTER_AREA if is_area else usual)
    return np.asarray(scaled, np.uint8).reshape(size.height, size.width, -1)
