"""Reading and checking images."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
from numpy.typing import NDArray

from detection.data.depth import Levels, PixelRange, nominal_range, to_8_bits
from detection.data.image_files import StoredImage, image_errors, open_image, pixels_of, turned
from detection.structures import Image, Size
from detection.utils.errors import InputError

IMAGE_SUFFIXES = {
    ".apng", ".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm",
    ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
}  # fmt: skip


@dataclass(frozen=True)
class Header:
    size: Size  # of the image that `read_image` gives
    orientation: int  # 1 where it is not turned
    is_certain: bool = True  # False if it may have been annotated turned or unturned
    is_animated: bool = False  # `read_image` gives its first frame
    levels: Levels | None = None  # of a deep image


class WrongSizeError(InputError):
    """An image's size is not the annotated one, whichever way it is turned."""


def size_of(image: Image) -> Size:
    return Size(image.shape[1], image.shape[0])


def is_image_name(name: str) -> bool:
    return Path(name).suffix.lower() in IMAGE_SUFFIXES and not name.startswith(".")


def read_image(
    path: Path, annotated_size: Size | None = None, pixel_range: PixelRange | None = None
) -> Image:
    """Reads an image as RGB, and applies its EXIF orientation.

    The orientation is not applied if only the unrotated image has `annotated_size`. Without
    `pixel_range`, a deep image is refused unless it uses the range of its type.
    """
    with open_image(path) as stored:
        return _upright_pixels(stored, path, annotated_size, pixel_range)


def decode_image(
    content: bytes | bytearray | memoryview, name: str, pixel_range: PixelRange | None = None
) -> Image:
    """Decodes an image file's bytes as `read_image` would. `name` is for error messages."""
    with open_image(Path(name), io.BytesIO(content)) as stored:
        return _upright_pixels(stored, Path(name), None, pixel_range)


def _upright_pixels(
    stored: StoredImage, path: Path, annotated_size: Size | None, pixel_range: PixelRange | None
) -> Image:
    _refuse_unusable(stored, path)
    orientation = _header(stored, path, annotated_size).orientation
    return turned(_as_rgb(stored.decode(), pixel_range, str(path)), orientation)


def _as_rgb(values: NDArray[Any], pixel_range: PixelRange | None, name: str) -> Image:
    if values.dtype != np.uint8:
        values = to_8_bits(values, pixel_range or nominal_range(values, name))
    return with_channels(values, 3)


def inspect_image(
    path: Path, annotated_size: Size | None = None, *, needs_pixels: bool = True
) -> Header:
    """Checks an image and returns its header, without decoding it where possible.

    It raises what `read_image` would with a pixel range, except for damage inside a JPEG whose end
    marker is intact. Without `needs_pixels`, any number of pages and bands will do.
    """
    with open_image(path) as stored:
        header = _header(stored, path, annotated_size)
        if stored.refusal and not needs_pixels:
            return header
        _refuse_unusable(stored, path)
        if stored.is_deep:
            return replace(header, levels=Levels.of(stored.decode()))
        stored.verify()
    return header


def deep_levels(paths: Iterable[Path]) -> Iterator[Levels]:
    """Yields the levels of those files that are readable deep images. It decodes no others."""
    for path in paths:
        with suppress(InputError), open_image(path) as stored:
            if stored.is_deep and not stored.refusal:
                yield Levels.of(stored.decode())


def _refuse_unusable(stored: StoredImage, path: Path) -> None:
    if stored.refusal:
        raise InputError(f"{path} {stored.refusal}")


def _header(stored: StoredImage, path: Path, annotated: Size | None) -> Header:
    orientation = stored.orientation
    shown = Size(*stored.size[::-1]) if orientation >= 5 else stored.size
    if annotated in (None, shown):
        is_certain = orientation == 1 or annotated not in (None, stored.size)
        return Header(shown, orientation, is_certain, stored.is_animated)
    if annotated == stored.size:
        return Header(stored.size, 1, is_animated=stored.is_animated)
    raise WrongSizeError(
        f"{path} is {shown}, but its annotation says {annotated}. "
        "Use the image that was annotated, or fix the annotation."
    )


def _from_pillow(image: PIL.Image.Image, pixel_range: PixelRange | None) -> Image:
    # Of 16-bit colour, Pillow keeps only the upper 8 bits. Until then, the file has all of them.
    is_unread = isinstance(image, PIL.ImageFile.ImageFile) and image.tile and not image.tell()
    if (
        is_unread
        and image.format in ("PNG", "PPM", "TIFF")
        and (file := getattr(image, "fp", None))
    ):
        file.seek(0)
        name = Path("the image")
        with open_image(name, io.BytesIO(file.read())) as stored:
            if stored.is_deep and not stored.refusal:
                return _upright_pixels(stored, name, None, pixel_range)
    with image_errors(Path("The image")):
        return _as_rgb(pixels_of(PIL.ImageOps.exif_transpose(image)), pixel_range, "the image")


def checked_image(array: object, pixel_range: PixelRange | None = None) -> Image:
    """Converts a PIL image, an RGB array (H, W, 3) or a grey array (H, W) to (H, W, channels)."""
    if isinstance(array, PIL.Image.Image):  # as an array, a palette's indices would pass for grey
        array = _from_pillow(array, pixel_range)
    image = np.asarray(array)
    if image.dtype == object:
        kind = "None" if array is None else f"a {type(array).__name__}"
        raise InputError(f"An image must be a path, bytes, a PIL image or an array, not {kind}.")
    if image.ndim == 2:
        image = image[:, :, None]
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
        raise InputError(
            f"An image must be uint8 of shape (height, width, 3) in RGB order, or (height, width); "
            f"this is {image.dtype} of shape {np.shape(image)}."
        )
    return np.ascontiguousarray(image)


def with_channels(image: Image, channels: int) -> Image:
    if image.shape[2] == channels:
        return image
    converted = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY if channels == 1 else cv2.COLOR_GRAY2RGB)
    return np.asarray(converted, np.uint8).reshape(*image.shape[:2], channels)
