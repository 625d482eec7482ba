"""Image files of every kind, against the pixels that were saved."""

import io
import os
import signal
import struct
import threading
import warnings
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from detection import InputError
from detection.data import images
from detection.data.images import inspect_image, read_image, size_of
from detection.processing.preprocessing import Resizer
from detection.structures import Size
from tests.support.checks import noise

PIXELS = noise(3, 4, 3).repeat(16, axis=0).repeat(16, axis=1)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, "RGB") for name in ("größe.JPG", "a.png", "a.webp", "a.BMP", "a.tif")),
        *(("a.png", mode) for mode in ("P", "RGBA")),
        ("a.tiff", "RGBA"),
        ("a.jpg", "CMYK"),
        ("a.tiff", "CMYK"),
    ],
)
def test_colour_images(name, mode):
    image = PIL.Image.fromarray(PIXELS).convert(mode, palette=PIL.Image.Palette.ADAPTIVE)
    if mode == "RGBA":
        image.putalpha(100)
    image.save(
        name, quality=100, subsampling=0, lossless=True
    ) if "tif" not in name else image.save(name)
    np.testing.assert_allclose(read_image(Path(name)), PIXELS, atol=2)
    assert inspect_image(Path(name)).size == (64, 48)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("bits", [8, 16])
def test_grey_and_16_bit_images(name, channels, bits):
    pixels = PIXELS[:, :1, :channels]  # one pixel wide
    cv2.imwrite(name, pixels[:, :, ::-1] * (np.uint16(257) if bits == 16 else np.uint8(1)))
    np.testing.assert_array_equal(read_image(Path(name)), np.broadcast_to(pixels, (48, 1, 3)))


def test_a_pil_image_is_read_as_its_file_would_be():
    image = PIL.Image.fromarray(PIXELS).convert("P", palette=PIL.Image.Palette.ADAPTIVE)
    image.getexif()[0x0112] = 6
    np.testing.assert_allclose(images.checked_image(image), np.rot90(PIXELS, -1), atol=2)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_resolved_against_the_annotated_size(name, orientation):
    image, path = PIL.Image.fromarray(PIXELS), Path(name)
    image.getexif()[0x0112] = orientation
    options = {} if "tif" in name else dict(quality=100, subsampling=0, lossless=True)
    image.save(path, exif=image.getexif(), **options)
    shown = np.asarray(PIL.ImageOps.exif_transpose(image))
    for annotated, expected in [
        (None, shown),
        (size_of(shown), shown),
        (Size(64, 48), PIXELS if orientation > 4 else shown),
    ]:
        np.testing.assert_allclose(read_image(path, annotated), expected, atol=2)
        assert inspect_image(path, annotated).size == size_of(expected)
    assert inspect_image(path, Size(64, 48)).is_certain == (orientation not in (2, 3, 4))
    with pytest.raises(InputError, match="annotation says 80 x 40"):
        read_image(path, Size(80, 40))


@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.bmp", "a.tiff"])
def test_a_truncated_image_is_found_before_inference(name, kept):
    path = Path(name)
    PIL.Image.fromarray(noise(200, 200, 3)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    for read in (inspect_image, read_image):
        with pytest.raises(InputError, match="damaged"):
            read(path)


def test_a_png_with_a_wrong_checksum_is_found_before_inference():
    data = bytearray(cv2.imencode(".png", noise(50, 50, 3))[1])
    data[len(data) // 2] ^= 1
    Path("a.png").write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        inspect_image(Path("a.png"))


def test_100_megapixels_open_and_more_than_the_limit_do_not(monkeypatch, recwarn):
    PIL.Image.new("L", (12_000, 8_400), 77).save("big.jpg")
    resized, _ = Resizer("letterbox", Size(320, 320), 32)(read_image(Path("big.jpg")))
    assert (resized[160, 160].tolist(), recwarn.list) == ([77] * 3, [])
    monkeypatch.setattr("detection.data.image_files.MOST_PIXELS", 10**8)
    with pytest.raises(InputError, match="limit of 100,000,000 pixels"):
        read_image(Path("big.jpg"))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.bmp", "a.webp", "a.gif", "a.avif"])
def test_pillows_own_limit_neither_applies_nor_changes(name, monkeypatch, recwarn):
    PIL.Image.new("RGB", (64, 48), (0, 0, 255)).save(name, lossless=True)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 100)
    seen, load = [], PIL.Image.Image.load

    def spy(image):
        seen.append(PIL.Image.MAX_IMAGE_PIXELS)
        return load(image)

    monkeypatch.setattr(PIL.Image.Image, "load", spy)
    np.testing.assert_allclose(read_image(Path(name)), np.full((48, 64, 3), (0, 0, 255)), atol=3)
    assert (set(seen) <= {100}, recwarn.list) == (True, [])


@pytest.mark.parametrize(
    "header",
    [
        b"P5 30000 30000 255 ",
        b"GIF89a\x30\x75\x30\x75\0\0\0,\0\0\0\0\1\0\1\0\0\2",
        b"RIFF\x16\0\0\0WEBPVP8X\x0a\0\0\0\0\0\0\0\x2f\x75\0\x2f\x75\0",
        b"II*\0"
        + struct.pack("<IH" + "HHII" * 2 + "I", 8, 2, 256, 4, 1, 30000, 257, 4, 1, 30000, 0),
    ],
    ids=["pgm", "gif", "webp", "tiff"],
)
def test_a_bomb_is_refused_by_its_header(header):
    with pytest.raises(InputError, match="30000 x 30000, more than the limit"):
        images.decode_image(header, "bomb")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_read_in_progress_disturbs_neither_a_fork_nor_other_threads(monkeypatch):
    PIL.Image.fromarray(PIXELS).save("a.png")
    is_reading, may_finish, load = threading.Event(), threading.Event(), PIL.Image.Image.load

    def held(image):
        if threading.current_thread() is reader:
            is_reading.set()
            may_finish.wait()
        return load(image)

    monkeypatch.setattr(PIL.Image.Image, "load", held)
    reader = threading.Thread(target=read_image, args=[Path("a.png")])
    with warnings.catch_warnings(record=True, action="always") as warned:
        reader.start()
        is_reading.wait()
        warnings.warn("the host's", stacklevel=1)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                os._exit(int((read_image(Path("a.png")) != PIXELS).any()))
            finally:
                os._exit(1)
        may_finish.set()
        reader.join()
    assert os.waitpid(child, 0)[1] == 0
    assert "the host's" in [str(warning.message) for warning in warned]


def test_damaged_exif_tags_neither_warn_nor_fail():
    content = io.BytesIO()
    PIL.Image.fromarray(PIXELS).save(content, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0abc")
    with warnings.catch_warnings(action="error"):
        assert images.decode_image(content.getvalue(), "a").shape == PIXELS.shape
