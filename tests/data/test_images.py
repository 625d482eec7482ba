"""Image files of every kind, against the pixels that were saved."""

from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from detection import InputError
from detection.data import images
from detection.data.images import inspect_image, read_image, size_of
from detection.data.resizing import Resizer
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


def test_12_bits_in_16_are_noticed():
    for name, factor in (("dim.png", 16), ("full.png", 257)):
        cv2.imwrite(name, PIXELS[:, :, 0].astype(np.uint16) * factor)
    assert inspect_image(Path("dim.png")).is_dim
    assert not inspect_image(Path("full.png")).is_dim


def test_a_pil_image_is_read_as_its_file_would_be():
    image = PIL.Image.fromarray(PIXELS).convert("P", palette=PIL.Image.Palette.ADAPTIVE)
    image.getexif()[0x0112] = 6
    np.testing.assert_allclose(images.checked_image(image), np.rot90(PIXELS, -1), atol=2)


def test_floating_point_images_are_refused():
    cv2.imwrite("a.tiff", PIXELS[:, :, 0] / np.float32(255))
    with pytest.raises(InputError, match="32-bit"):
        read_image(Path("a.tiff"))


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
    monkeypatch.setattr(images, "MOST_PIXELS", 10**8)
    with pytest.raises(InputError, match="limit of 100,000,000 pixels"):
        read_image(Path("big.jpg"))
