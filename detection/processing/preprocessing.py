"""Fitting an image to a network's input, and mapping boxes back to the image."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from detection.config.settings import Settings
from detection.data.images import size_of, with_channels
from detection.data.scenes import scene_images
from detection.structures import Image, Size
from detection.utils.errors import InputError

PADDING_GREY = 114
ZERO_PADDING = -1  # as a padding: the input is zero there, whatever pixel value that stands for
# Up and down round to six places first, or the longer side could end a pixel off the input's.
_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "nearest": round,
    "up": lambda side: math.ceil(round(side, 6)),
    "down": lambda side: math.floor(round(side, 6)),
}
_OPENCV_FILTERS = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_PILLOW_FILTERS = {
    "pillow-bilinear": PIL.Image.Resampling.BILINEAR,
    "pillow-bicubic": PIL.Image.Resampling.BICUBIC,
}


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
    """Makes a runtime's input from an image."""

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

    @classmethod
    def of_yolov4(cls, resize: str) -> "Preprocessing":
        """Returns the usual way: Darknet stretches bilinearly, Scaled-YOLOv4 shrinks by area."""
        return cls(resize, filter="bilinear" if resize == "stretch" else "area")

    def overruled_by(self, settings: Settings) -> "Preprocessing":
        """Applies a given `inference.resize`, and the `preprocess.` keys that are not auto."""
        changes: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in asdict(settings.preprocess).items()
            if value != "auto"
        }
        if "inference.resize" in settings.given:
            changes["resize"] = settings.inference.resize
        return replace(self, **changes)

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
            value = "zeros" if self.padding == ZERO_PADDING else self.padding
            parts.append(f"{place} on padding of {value}")
        return ", ".join(parts)


IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class Normalisation:
    """How bytes become a network's input: (byte + offset) x scale, for each of its channels."""

    offset: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1 / 255,)
    is_reversed: bool = False  # it takes the channels in reverse order


class _Resizing:
    """Resizes an image as its preprocessing says. Subclasses pad it and choose its number type."""

    preprocessing: Preprocessing
    size: Size | None
    stride: int  # the input's sides are multiples of it
    channels: int

    def place(self, original: Size) -> Placement:
        size, how = self.size, self.preprocessing
        if size is None:
            return Placement(original, original, original)
        if how.resize == "stretch":
            return Placement(original, size, size)
        if how.resize == "short-side":
            sides = with_short_side(original, min(size), how)
            resized = Size(*(max(side // self.stride, 1) * self.stride for side in sides))
            return Placement(original, resized, resized)
        scale = min(size.width / original.width, size.height / original.height)
        resized = Size(*(max(_ROUNDINGS[how.rounding](side * scale), 1) for side in original))
        if how.resize == "rect":  # multiples of the stride, with at least half a stride spare
            size = Size(*(math.ceil(side / self.stride + 0.5) * self.stride for side in resized))
        is_centred, is_cut = how.alignment == "centre", how.rounding == "down"
        return Placement(original, resized, size, is_centred, scale if is_cut else None)

    def unpadded(self, image: Image) -> tuple[Image, Placement]:
        placement = self.place(size_of(image))
        image = with_channels(image, self.channels)
        return _resized(image, placement, self.preprocessing), placement


# The fingerprint of an int8 run holds the `repr` of these two, so their fields must not change.
@dataclass
class Resizer(_Resizing):
    """Resizes and pads to uint8 (height, width, channels), which a YOLOv4 network scales itself."""

    mode: str  # letterbox, rect or stretch
    size: Size
    stride: int
    channels: int = 3

    def __post_init__(self) -> None:
        self.preprocessing = Preprocessing.of_yolov4(self.mode)

    def __call__(self, image: Image) -> tuple[Image, Placement]:
        image, placement = self.unpadded(image)
        return placement.padded(image, PADDING_GREY), placement

    def converted(self, canvas: Image) -> Image:
        """Makes the input from an image that already has its size."""
        return canvas


@dataclass
class FloatPreprocessor(_Resizing):
    """Resizes, pads and normalises an image, and gives it the input's layout and number type."""

    preprocessing: Preprocessing
    size: Size | None  # None with the resize mode `none`. With short-side, a square of that side
    stride: int = 1
    channels: int = 3
    dtype: str = "float32"
    is_channels_last: bool = field(default=False, repr=False)
    # Of an integer input, whose level q stands for step x (q - zero).
    step: float = field(default=1.0, repr=False)
    zero: int = field(default=0, repr=False)

    @property
    def mode(self) -> str:
        return self.preprocessing.resize

    def __call__(self, image: Image) -> tuple[NDArray[Any], Placement]:
        resized, placement = self.unpadded(image)
        if (padding := self.preprocessing.padding) != ZERO_PADDING:
            return self.converted(placement.padded(resized, padding)), placement
        sides = zip(placement.corner, placement.resized, placement.canvas, strict=True)
        across, down = ((start, whole - start - length) for start, length, whole in sides)
        margins = (down, across, (0, 0)) if self.is_channels_last else ((0, 0), down, across)
        return np.pad(self.converted(resized), margins, constant_values=self.zero), placement

    def converted(self, canvas: Image) -> NDArray[Any]:
        """Makes the input from an image that already has its size."""
        is_bgr, tables = self.preprocessing.channel_order == "bgr", self._tables[: self.channels]
        if self.is_channels_last:
            pixels = (
                cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR) if is_bgr and len(tables) > 1 else canvas
            )
            result = cv2.LUT(pixels, np.ascontiguousarray(tables.T[None])).reshape(canvas.shape)
            return result.view(self.dtype)
        planes = cv2.split(canvas)
        result = np.empty((self.channels, *canvas.shape[:2]), tables.dtype)
        for plane, table, target in zip(
            planes[:: -1 if is_bgr else 1], tables, result, strict=True
        ):
            cv2.LUT(plane, table, target)
        return result.view(self.dtype)

    @cached_property
    def _tables(self) -> NDArray[Any]:
        """Each channel's 256 results. Those in FP16 pass through OpenCV as integers."""
        how = self.preprocessing
        values = (np.arange(256) * how.scale - np.c_[list(how.mean)]) / np.c_[list(how.std)]
        if "int" in self.dtype:
            limits = np.iinfo(self.dtype)
            values = np.rint(values / self.step + self.zero).clip(limits.min, limits.max)
        return values.astype(self.dtype).view("int16" if self.dtype == "float16" else self.dtype)


class BytePreprocessor(FloatPreprocessor):
    """Stops at uint8 (height, width, channels), for a runtime that applies the normalisation."""

    def converted(self, canvas: Image) -> Image:
        return canvas

    @property
    def normalisation(self) -> Normalisation:
        how = self.preprocessing
        offset = tuple(-mean / how.scale for mean in how.mean)
        scale = tuple(how.scale / std for std in how.std)
        return Normalisation(offset, scale, how.channel_order == "bgr")


def check_input_size(size: Size, stride: int) -> None:
    """Refuses a size that a network with this coarsest stride cannot take."""
    if size.width % stride or size.height % stride or min(size) < 1:
        nearest = Size(*(max(round(side / stride), 1) * stride for side in size))
        raise InputError(
            f"The image size {size} is not a multiple of the network's largest stride, {stride}. "
            f"The nearest valid size is {nearest}."
        )


@dataclass(frozen=True)
class Batch:
    """Preprocessed images of one shape."""

    images: NDArray[Any]  # the preprocessor's results, stacked
    placements: tuple[Placement, ...]
    indices: tuple[int, ...]  # of its images in whatever they were taken from
    preprocess_seconds: float  # resizing and stacking, without reading


def make_batch(
    images: Sequence[Image], indices: Iterable[int], preprocessor: Preprocessor
) -> Batch:
    """Preprocesses images that all resize to one shape, and stacks the results."""
    start = time.perf_counter()
    resized, placements = zip(*map(preprocessor, images), strict=True)
    # An image that needed no resizing is still the caller's own, and is copied.
    is_ready = len(resized) == 1 and not np.may_share_memory(resized[0], images[0])
    is_ready = (is_ready and resized[0].flags.carray) or getattr(preprocessor, "is_lazy", False)
    stacked = resized[0][None] if is_ready else np.stack(resized)
    return Batch(stacked, placements, tuple(indices), time.perf_counter() - start)


def sample_batch(
    count: int, size: Size, channels: int, seed: int = 0, resize: str = "stretch"
) -> NDArray[np.float32]:
    """Generates scenes as a network input: (count, channels, height, width), from 0 to 1."""
    resizer = Resizer(resize, size, 1, channels)
    images = make_batch(scene_images(count, seed), range(count), resizer).images
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2) / np.float32(255), np.float32)


def with_short_side(original: Size, short: float, how: Preprocessing) -> Size:
    """DETR rounds the short side and truncates the long one. torchvision rounds both down."""
    least, most, longest = min(original), max(original), how.long_side
    if how.rounding == "down":
        scale = min(short / least, (longest or math.inf) / most)
        return Size(*(max(int(side * scale), 1) for side in original))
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
