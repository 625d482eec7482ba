"""Reading and checking images."""

from pathlib import Path

import cv2
import numpy as np

from detection.errors import InputError
from detection.structures import Image, Size


def size_of(image: Image) -> Size:
    return Size(image.shape[1], image.shape[0])


def read_image(path: Path, annotated_size: Size | None = None) -> Image:
    """RGB, turned as its EXIF tag says unless only the unturned image has the annotated size."""
    try:
        data = np.fromfile(path, np.uint8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    image = _decode(data, cv2.IMREAD_COLOR, path)
    if annotated_size not in (None, size_of(image)):
        image = _decode(data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION, path)
        if size_of(image) != annotated_size:
            raise InputError(
                f"{path} is {size_of(image)}, but its annotation says {annotated_size}, so the "
                "boxes would not fit. Use the images that were annotated, or mend the annotation."
            )
    return image


def _decode(data: Image, flags: int, path: Path) -> Image:
    try:
        image = cv2.imdecode(data, flags)
    except cv2.error:
        image = None
    if image is None:
        raise InputError(f"{path} is not an image, or is damaged. Replace or remove it.")
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), np.uint8)


def checked_image(array: object) -> Image:
    """A user's array, (H, W, 3) RGB or (H, W) grey, as a contiguous (H, W, channels) image."""
    image = np.asarray(array)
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
