"""Reading and checking images."""

import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps

from detection.errors import InputError
from detection.structures import Image, Size

IMAGE_SUFFIXES = {
    ".bmp",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
MOST_PIXELS = 500_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF")  # told by content
_ORIENTATION_TAG = 0x0112
# For each EXIF orientation: whether to transpose, and then the steps down and across.
_TURNS = {
    2: (False, 1, -1), 3: (False, -1, -1), 4: (False, -1, 1), 5: (True, 1, 1),
    6: (True, 1, -1), 7: (True, -1, -1), 8: (True, -1, 1),
}  # fmt: skip
_pillow_settings = threading.Lock()


@dataclass(frozen=True)
class Header:
    size: Size  # of the image that `read_image` gives
    orientation: int  # 1 where it is not turned
    is_certain: bool = True  # False if it may have been annotated turned or unturned
    is_dim: bool = False  # of 16 bits it uses 12 or fewer


class WrongSizeError(InputError):
    """An image's size is not the annotated one, whichever way it is turned."""


def size_of(image: Image) -> Size:
    return Size(image.shape[1], image.shape[0])


def is_image_name(name: str) -> bool:
    return Path(name).suffix.lower() in IMAGE_SUFFIXES and not name.startswith(".")


def read_image(path: Path, annotated_size: Size | None = None) -> Image:
    """Reads an image as RGB, and applies its EXIF orientation.

    The orientation is not applied if only the unrotated image has `annotated_size`.
    """
    return _upright_pixels(path, annotated_size)


def decode_image(content: bytes | bytearray | memoryview, name: str) -> Image:
    """Decodes an image file's bytes as `read_image` would. `name` is for error messages."""
    return _upright_pixels(Path(name), None, io.BytesIO(content))


def _upright_pixels(
    path: Path, annotated_size: Size | None, content: io.BytesIO | None = None
) -> Image:
    with _opened(path, content) as file:
        tagged, wanted = _tagged_orientation(file), _header(file, path, annotated_size).orientation
        is_turned = file.format == "TIFF"  # by Pillow itself
        image = _pixels(file, path)
    if not is_turned:
        return _turn(image, wanted)
    return image if wanted == tagged else _turn(image, {6: 8, 8: 6}.get(tagged, tagged))


def inspect_image(path: Path, annotated_size: Size | None = None) -> Header:
    """Checks an image and returns its header, without decoding it where possible.

    It raises what `read_image` would, except for damage inside a JPEG whose end marker is intact.
    """
    with _opened(path) as file:
        header = _header(file, path, annotated_size)
        if file.mode.startswith("I"):
            return replace(header, is_dim=_pixels(file, path).max() < 16)
        if file.format == "PNG":
            file.verify()  # its checksums, which decoding does not look at
        elif not (file.format == "JPEG" and _has_jpeg_ending(path)):
            _pixels(file, path)
    return header


def _has_jpeg_ending(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-2, os.SEEK_END)
        return file.read() == b"\xff\xd9"


@contextmanager
def _opened(path: Path, content: io.BytesIO | None = None) -> Iterator[PIL.Image.Image]:
    # Pillow's own limit is below what cameras take, and it can only be set for the whole process.
    with _pillow_settings, warnings.catch_warnings(action="ignore"):
        limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
        try:
            with PIL.Image.open(content or path, formats=_FORMATS) as file:
                if file.width * file.height > MOST_PIXELS:
                    raise InputError(
                        f"{path} is {Size(*file.size)}, more than the limit of {MOST_PIXELS:,} "
                        "pixels. Cut it into tiles."
                    )
                yield file
        except InputError:
            raise
        except Exception as error:  # a damaged file can end in any error
            if reason := getattr(error, "strerror", None):
                raise InputError(f"Cannot read {path}: {reason}. Check the path.") from None
            raise InputError(
                f"{path} is not an image, or is cut short or damaged. Replace or remove it."
            ) from None
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = limit


def _tagged_orientation(file: PIL.Image.Image) -> int:
    try:
        # PNG's own method would decode all the pixels, to look behind them.
        orientation = PIL.Image.Image.getexif(file).get(_ORIENTATION_TAG)
    except Exception:  # viewers show an image whose tags are damaged as it is stored
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _header(file: PIL.Image.Image, path: Path, annotated: Size | None) -> Header:
    orientation, reported = _tagged_orientation(file), Size(*file.size)
    swapped = Size(file.height, file.width) if orientation >= 5 else reported
    shown, stored = (reported, swapped) if file.format == "TIFF" else (swapped, reported)
    if annotated in (None, shown):
        return Header(shown, orientation, orientation == 1 or annotated not in (None, stored))
    if annotated == stored:
        return Header(stored, 1)
    raise WrongSizeError(
        f"{path} is {shown}, but its annotation says {annotated}. "
        "Use the image that was annotated, or fix the annotation."
    )


def _pixels(file: PIL.Image.Image, path: Path) -> Image:
    if not file.mode.startswith(("I", "F")):
        return np.asarray(file if file.mode == "RGB" else file.convert("RGB"))
    values = np.asarray(file)  # Pillow's conversion would clip these at 255
    if file.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
        raise InputError(
            f"{path} has 32-bit values, whose range is unknown. Save it with 8 or 16 bits per "
            "channel."
        )
    return with_channels((values >> 8).astype(np.uint8)[:, :, None], 3)


def _turn(image: Image, orientation: int) -> Image:
    if orientation not in _TURNS:
        return image
    transposes, down, across = _TURNS[orientation]
    return np.ascontiguousarray((image.swapaxes(0, 1) if transposes else image)[::down, ::across])


def checked_image(array: object) -> Image:
    """Converts a PIL image, an RGB array (H, W, 3) or a grey array (H, W) to (H, W, channels)."""
    if isinstance(array, PIL.Image.Image):  # as an array, a palette's indices would pass for grey
        array = _pixels(PIL.ImageOps.exif_transpose(array), Path("The image"))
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
