"""Opening an image file by its content, and decoding its pixels as they are stored.

`PIL.Image.open` applies a pixel limit that is below what cameras take, and that can only be changed
for the whole process. So each format's class is called directly, and the limit is ours.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile

from detection.data import tiff
from detection.structures import Size
from detection.utils.errors import InputError
from detection.utils.process_state import without_warnings

MOST_PIXELS = 500_000_000
# What cameras write beside a JPEG, and other images that cannot be read.
RAW_SUFFIXES = {
    ".arw", ".cr2", ".cr3", ".crw", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw",
}  # fmt: skip
UNSUPPORTED_SUFFIXES = RAW_SUFFIXES | {
    ".dcm", ".dds", ".exr", ".fits", ".heic", ".heif", ".hif", ".j2k", ".jp2", ".jpx", ".jxl",
    ".jxr", ".pcx", ".pfm", ".psd", ".qoi", ".tga",
}  # fmt: skip
# For each EXIF orientation: whether to transpose, and then the steps down and across.
_TURNS = {
    2: (False, 1, -1), 3: (False, -1, -1), 4: (False, -1, 1), 5: (True, 1, 1),
    6: (True, 1, -1), 7: (True, -1, -1), 8: (True, -1, 1),
}  # fmt: skip
_FORMATS: dict[bytes, type[ImageFile]] = {
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,  # of a phone's MPO, this reads the photograph
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
    b"P": PpmImagePlugin.PpmImageFile,
    b"\0": AvifImagePlugin.AvifImageFile,
}
_STRIP_PIXELS = 16_000_000
_PNG_BIT_DEPTH = 24  # the byte's offset


@dataclass(frozen=True)
class StoredImage:
    """An open image file, whose header has been read."""

    size: Size  # before the orientation is applied
    orientation: int  # 1 where it is not turned
    decode: Callable[[], NDArray[Any]]  # (H, W, 1 or 3), not turned; uint8 unless it is deep
    verify: Callable[[], object]  # raises if it is damaged, and decodes only if it must
    is_deep: bool = False  # it has more than 8 bits, and does not state its range
    is_animated: bool = False
    refusal: str = ""  # why its pixels cannot be used, although the file is sound


class _LargeTiff(TiffImagePlugin.TiffImageFile):
    def load_prepare(self) -> None:
        # Pillow applies its limit again, unless the memory is there already.
        size = self.tag_v2[Tag.ImageWidth], self.tag_v2[Tag.ImageLength]
        self.im = PIL.Image.new(self.mode, size, None).im
        super().load_prepare()


@contextmanager
def open_image(path: Path, content: IO[bytes] | None = None) -> Iterator[StoredImage]:
    """Opens `content`, or else the file. Any error in the block becomes an InputError."""
    with image_errors(path), content or path.open("rb") as stream:
        is_tiff = tiff.is_tiff(_bytes_at(stream, 0, 4))
        yield _open_tiff(stream, path) if is_tiff else _open_other(stream, path)


@contextmanager
def image_errors(path: Path) -> Iterator[None]:
    """Turns what a decoder raises into an InputError that names the file."""
    try:
        with without_warnings():  # Pillow warns of damaged tags, which do not matter here
            yield
    except (InputError, MemoryError):
        raise
    except PIL.Image.DecompressionBombError as error:
        raise InputError(f"{path} is too large for Pillow. {error} Save it as PNG.") from None
    except Exception as error:  # a damaged file can end in any error
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
            raise InputError(
                f"{path} is in a format that is not supported. Convert it to JPEG or PNG."
            ) from None
        raise InputError(
            f"{path} is not an image, or is cut short or damaged. Replace or remove it."
        ) from None


def pillow_file(stream: IO[bytes], path: Path) -> ImageFile:
    """Opens any supported format but TIFF."""
    prefix = _bytes_at(stream, 0, 4)
    (opener,) = (opener for start, opener in _FORMATS.items() if prefix.startswith(start))
    file = opener(stream)
    check_size(Size(*file.size), path)
    return file


def check_size(size: Size, path: Path) -> None:
    if size.width * size.height > MOST_PIXELS:
        raise InputError(
            f"{path} is {size}, more than the limit of {MOST_PIXELS:,} pixels. Split it into "
            "several files."
        )


def _open_other(stream: IO[bytes], path: Path) -> StoredImage:
    try:
        file = pillow_file(stream, path)
    except PIL.Image.DecompressionBombError:
        if _bytes_at(stream, 8, 4) != b"WEBP":
            raise
        # Pillow's WebP class applies the limit itself. OpenCV also applies the orientation.
        check_size(_webp_size(stream), path)
        pixels = _by_opencv(stream, cv2.IMREAD_COLOR)
        return StoredImage(Size(*pixels.shape[1::-1]), 1, lambda: pixels, lambda: None)
    is_deep = _is_deep(file, stream)

    def decode() -> NDArray[Any]:
        if is_deep and file.mode in ("RGB", "RGBA"):  # Pillow would drop the lower 8 bits
            return _by_opencv(stream, cv2.IMREAD_UNCHANGED)
        values = pixels_of(file)
        return values if is_deep or values.dtype == np.uint8 else (values >> 8).astype(np.uint8)

    def verify() -> None:
        if file.format == "PNG":
            file.verify()  # its checksums, which decoding does not look at
        elif not (file.format == "JPEG" and _has_jpeg_ending(stream)):
            decode()

    is_animated = getattr(file, "is_animated", False)
    return StoredImage(Size(*file.size), _orientation(file), decode, verify, is_deep, is_animated)


def _webp_size(stream: IO[bytes]) -> Size:
    """Returns an upper bound. Only the extended format, VP8X, has sides of more than 14 bits."""
    header = _bytes_at(stream, 0, 30)
    if header[12:16] != b"VP8X":
        return Size(1 << 14, 1 << 14)
    return Size(*(int.from_bytes(header[at : at + 3], "little") + 1 for at in (24, 27)))


def _is_deep(file: ImageFile, stream: IO[bytes]) -> bool:
    if file.format == "PNG":
        return _bytes_at(stream, _PNG_BIT_DEPTH, 1) == b"\x10"
    if file.format == "PPM":  # Pillow scales by any other maximum that the header states
        arguments = file.tile[0].args
        is_full = arguments == "I;16B" or (isinstance(arguments, tuple) and 0xFFFF in arguments)
        return is_full or file.mode == "F"
    return False


def _open_tiff(stream: IO[bytes], path: Path) -> StoredImage:
    page, *others = tiff.full_pages(stream)
    check_size(page.size, path)
    tagged = page.tags.get(Tag.Orientation)
    orientation = tagged if tagged in _TURNS else 1
    is_packed = 8 < page.bits < 16  # its range is known, and OpenCV widens it to 16 bits
    # Of more than 8 bits, Pillow is right only for unsigned 16-bit grey, and for CMYK.
    is_unsigned = page.tags.get(Tag.SampleFormat, (1,))[0] == 1
    is_plain = page.bits == 16 and is_unsigned and page.photometric in (1, 5)
    needs_opencv = page.bits > 8 and not is_plain

    def decode() -> NDArray[Any]:
        if needs_opencv:
            values = _by_opencv(stream, cv2.IMREAD_UNCHANGED, page.index)
        else:
            stream.seek(0)
            file = _LargeTiff(stream)
            file.seek(page.index)
            file.getexif()[Tag.Orientation] = orientation  # and not one from its XMP
            values = pixels_of(file)
        values = _unturned(values, orientation)  # both libraries turn a TIFF themselves
        return (values >> 8).astype(np.uint8) if is_packed else values

    is_deep = page.bits >= 16 and page.photometric != 5
    refusal = _tiff_refusal(page, 1 + len(others))
    return StoredImage(page.size, orientation, decode, decode, is_deep, refusal=refusal)


def _tiff_refusal(page: tiff.Page, pages: int) -> str:
    if pages > 1:
        return (
            f"has {pages} pages, and does not say whether they are channels or separate images. "
            "Save them as one RGB image, or each as a file of its own."
        )
    if page.is_multiband:
        return (
            f"has {page.bands} bands, and a model takes grey or RGB. Save the bands that it was "
            "trained on as an RGB image."
        )
    is_half = page.bits == 16 and 3 in page.tags.get(Tag.SampleFormat, ())
    if page.bits > 8 and (page.is_planar or page.bands == 2 or page.photometric == 0 or is_half):
        return (
            f"has {page.bits} bits in a layout that is not supported: planar bands, grey with "
            "alpha, white as zero, or FP16. Save it as PNG, or as a plain grey or RGB TIFF."
        )
    return ""


def pixels_of(image: PIL.Image.Image) -> NDArray[Any]:
    """Returns uint8 RGB, or the one channel of a deep image, which Pillow would clip at 255."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)[:, :, None]
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    width, height = image.size
    if (rows := max(_STRIP_PIXELS // max(width, 1), 1)) >= height:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    pixels = np.empty((height, width, 3), np.uint8)  # at once, Pillow would hold two more copies
    for top in range(0, height, rows):
        pixels[top : top + rows] = pixels_of(image.crop((0, top, width, min(top + rows, height))))
    return pixels


def _by_opencv(stream: IO[bytes], flags: int, page: int = 0) -> NDArray[Any]:
    stream.seek(0)
    content = np.frombuffer(stream.read(), np.uint8)
    values = (
        cv2.imdecodemulti(content, flags, range=(page, page + 1))[1][0]
        if page
        else cv2.imdecode(content, flags)
    )
    if values is None:
        raise ValueError("OpenCV could not decode it")
    return values[:, :, None] if values.ndim == 2 else np.ascontiguousarray(values[:, :, 2::-1])


def _orientation(file: PIL.Image.Image) -> int:
    try:
        # PNG's own method would decode all the pixels, to look behind them.
        orientation = PIL.Image.Image.getexif(file).get(Tag.Orientation)
    except Exception:  # viewers show an image whose tags are damaged as it is stored
        return 1
    return int(orientation) if orientation in _TURNS else 1


def turned(image: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Applies an EXIF orientation."""
    if orientation not in _TURNS:
        return image
    transposes, down, across = _TURNS[orientation]
    return np.ascontiguousarray((image.swapaxes(0, 1) if transposes else image)[::down, ::across])


def _unturned(image: NDArray[Any], orientation: int) -> NDArray[Any]:
    return turned(image, {6: 8, 8: 6}.get(orientation, orientation))


def _has_jpeg_ending(stream: IO[bytes]) -> bool:
    return _bytes_at(stream, stream.seek(-2, os.SEEK_END), 2) == b"\xff\xd9"


def _bytes_at(stream: IO[bytes], offset: int, count: int) -> bytes:
    """Reads some bytes, and goes back to the start."""
    stream.seek(offset)
    found = stream.read(count)
    stream.seek(0)
    return found
