"""Images with more than 8 bits, pages or bands: read whole and on one scale, or refused."""

import json
import shutil
import struct
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from detection import Detector, InputError
from detection.data.factory import build_dataset
from detection.data.images import read_image
from detection.models.calibration import build_calibration
from detection.models.opening import open_model
from detection.training.data import build_training_data
from tests.support.checks import noise

PIXELS = noise(3, 4, 3).repeat(16, axis=0).repeat(16, axis=1)
GREY = PIXELS[:, :, 0]


def save(path, values):
    """Writes RGB or grey values in the format of the extension."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    plain = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if Path(path).suffix == ".tif" else []
    assert cv2.imwrite(str(path), values[..., ::-1] if values.ndim == 3 else values, plain)


def write_tiff(path, values, bits, photometric=1, extra=()):
    """An uncompressed TIFF of one strip, with tags that no library at hand would write."""
    height, width, bands = np.atleast_3d(values).shape
    data = np.packbits(values.reshape(-1, 1) >> np.arange(bits)[::-1] & 1).tobytes()
    tags = {
        256: width,
        257: height,
        258: bits,
        262: photometric,
        273: 8,
        277: bands,
        279: len(data),
    }
    entries = sorted((tags | dict(extra)).items())
    table = b"".join(struct.pack(">HHIHxx", tag, 3, 1, value) for tag, value in entries)
    header = b"MM\0*" + struct.pack(">I", 8 + len(data))
    Path(path).write_bytes(header + data + struct.pack(">H", len(entries)) + table + bytes(4))


def deepen(squares, convert, suffix=".png"):
    """Replaces the dataset's images by deep ones."""
    for path in list(squares.images.iterdir()):
        values = convert(read_image(path).astype(np.uint16))
        path.unlink()
        save(path.with_suffix(suffix), values)
    squares.annotations.write_text(squares.annotations.read_text().replace(".png", suffix))


def config_for(**settings):
    keys = {key.replace("__", "."): value for key, value in settings.items()}
    return open_model("demo.yaml", keys, "test").settings


def pixels_of(dataset):
    return [sample.read() for sample in dataset.samples]


def dataset_in(folder, **settings):
    return build_dataset(config_for(dataset__path=str(folder), **settings))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pnm"])
@pytest.mark.parametrize("pixels", [PIXELS, GREY], ids=["colour", "grey"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_datasets_depth_is_found(name, pixels, bits):
    lower = noise(*pixels.shape, seed=1) >> (16 - bits)
    save(f"set/{name}", pixels.astype(np.uint16) << (bits - 8) | lower)
    (image,) = pixels_of(dataset_in("set"))
    np.testing.assert_array_equal(image, np.broadcast_to(np.atleast_3d(pixels), PIXELS.shape))


@pytest.mark.parametrize("pixels", [PIXELS, GREY], ids=["colour", "grey"])
@pytest.mark.parametrize(
    "factor", [np.float32(1 / 255), np.float32(1), np.float64(1 / 255), np.int32(16), np.int16(4)]
)
def test_tiffs_of_other_types(pixels, factor):
    save("set/a.tif", pixels.astype(factor.dtype) * factor)
    (image,) = pixels_of(dataset_in("set"))
    np.testing.assert_array_equal(image, np.broadcast_to(np.atleast_3d(pixels), PIXELS.shape))


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_depth_that_the_file_states_holds_for_a_dark_image_too(bits):
    dark = GREY // 16
    values = dark.astype(np.uint16) << (bits - 8)
    write_tiff("a.tif", values, bits)
    Path("a.pgm").write_bytes(b"P5 64 48 %d " % (2**bits - 1) + values.astype(">u2").tobytes())
    for name in ("a.tif", "a.pgm"):
        np.testing.assert_array_equal(read_image(Path(name))[:, :, 0], dark)


@pytest.mark.parametrize("bits", [12, 16])
def test_a_dark_image_stays_dark_in_any_subset(bits):
    for number in range(4):
        save(f"set/{number}.png", (PIXELS >> 4 * bool(number)).astype(np.uint16) << (bits - 8))
    for seed in range(4):
        dataset = dataset_in("set", dataset__limit=1, system__seed=seed)
        expected = PIXELS if dataset.samples[0].name == "0.png" else PIXELS >> 4
        np.testing.assert_array_equal(pixels_of(dataset), [expected])


def test_one_image_of_another_depth_does_not_blacken_the_others():
    for number in range(12):
        save(f"set/{number}.png", PIXELS * np.uint16(16 if number else 256))
    with pytest.raises(InputError, match=r"11 of the images.*--pixel-range=0,4095"):
        dataset_in("set")


def test_dark_8_bit_images_that_were_widened_stay_dark():
    save("set/a.png", (PIXELS // 16).astype(np.uint16) * 257)
    np.testing.assert_array_equal(pixels_of(dataset_in("set")), [PIXELS // 16])
    np.testing.assert_array_equal(read_image(Path("set/a.png")), PIXELS // 16)


def test_a_hot_pixel_or_missing_data_does_not_decide_the_range():
    for folder, values, stray in [
        ("hot", GREY * np.uint16(16), 0xFFFF),
        ("missing", GREY / np.float32(255), np.nan),
    ]:
        values[0, 0] = stray
        save(f"{folder}/a.tif", values)
        np.testing.assert_array_equal(pixels_of(dataset_in(folder))[0][1:, :, 0], GREY[1:])


def test_12_bit_colour_is_scored_and_its_range_is_kept_for_detect(cli, squares):
    deepen(squares, lambda values: values * 16)
    result = cli(*squares.words)
    assert result.record["accuracy"]["ap"] == pytest.approx(1)
    assert "0 to 4095" in result.err
    save("dark.png", cv2.imread(squares.images / "0.png", -1) // 16)
    found = cli("detect", "dark.png", "--config", result.folder / "config.yaml")
    assert "dark.png: nothing" in found.out


@pytest.mark.parametrize(
    ("convert", "ends"),
    [
        (lambda values: values * 4 + 29000, "29000,30020"),
        (lambda values: values * 8, "0,2040"),
        (lambda values: values.astype(np.int32) * 4096, "0,1044480"),
        (lambda values: values / np.float32(127.5) - 1, "-1,1"),
    ],
    ids=["thermal", "11 bits", "20 bits", "normalised"],
)
def test_a_range_that_the_images_do_not_show_must_be_given(cli, squares, convert, ends):
    deepen(squares, convert, ".tif")
    result = cli(*squares.words)
    assert result.status == 2
    assert f"from {ends.replace(',', ' to ')}," in result.err
    assert "--pixel-range" in result.err
    result = cli(*squares.words, f"--pixel-range={ends}")
    assert result.record["accuracy"]["ap"] == pytest.approx(1)


def test_another_range_is_another_dataset():
    save("set/a.png", PIXELS * np.uint16(16))
    ranges = [], [0, 4095], [0, 8191]
    digests = [dataset_in("set", dataset__pixel_range=ends).images_digest() for ends in ranges]
    assert digests[0] == digests[1] != digests[2]


def test_detect_maps_all_its_files_alike_and_an_odd_one_costs_no_other(cli, squares):
    image = read_image(squares.images / "0.png").astype(np.uint16)
    save("set/bright.png", image * 16)
    save("set/dark.png", image)
    result = cli("detect", "set", *squares.model, "--class-name-path", squares.names)
    assert "bright.png: 1 red, 1 green" in result.out or "bright.png: 1 green, 1 red" in result.out
    assert "dark.png: nothing" in result.out
    result = cli("detect", "set/dark.png", *squares.model, "--pixel-range", "0,255")
    assert "dark.png: 1" in result.out
    save("thermal.png", image + 30000)
    result = cli("detect", "thermal.png", squares.images / "2.png", *squares.model)
    assert (result.status, "--pixel-range" in result.err, "2.png: 1" in result.out) == (
        2,
        True,
        True,
    )


def test_a_detector_is_told_the_range_and_never_guesses_it_from_one_image(squares):
    path = Path("a.png")
    save(path, read_image(squares.images / "2.png") * np.uint16(16))
    unaware = Detector.load(squares.cfg, squares.weights)
    told = Detector.load(squares.cfg, squares.weights, settings={"dataset.pixel_range": (0, 4095)})
    with PIL.Image.open(path) as opened:
        for source in (path, path.read_bytes(), opened):
            with pytest.raises(InputError, match=r"0 to 4080.*dataset\.pixel_range"):
                unaware(source)
            assert len(told(source, confidence=0.5)) == 1


def test_training_and_validation_share_the_wider_range():
    for split, pixels in (("train", PIXELS), ("val", PIXELS >> 2)):
        save(f"set/images/{split}/a.png", pixels * np.uint16(16))
        Path(f"set/labels/{split}").mkdir(parents=True)
        Path(f"set/labels/{split}/a.txt").write_text("0 0.5 0.5 0.25 0.25\n")
    data = build_training_data(config_for(dataset__path="set"), download=False, is_resumed=False)
    np.testing.assert_array_equal(pixels_of(data.training), [PIXELS])
    np.testing.assert_array_equal(pixels_of(data.validation), [PIXELS >> 2])
    assert data.settings["dataset.pixel_range"] == [0, 4095]


def test_calibration_images_are_mapped_too():
    save("set/a.png", PIXELS * np.uint16(16))
    for settings, expected in (({}, PIXELS), ({"dataset__pixel_range": [0, 16383]}, PIXELS >> 2)):
        calibration = build_calibration(config_for(int8__calibration="set", **settings), None)
        np.testing.assert_array_equal(pixels_of(calibration.dataset), [expected])


@pytest.mark.parametrize("orientation", [3, 6, 7])
@pytest.mark.parametrize("bands", [1, 3])
def test_a_deep_tiff_is_turned_once(orientation, bands):
    values = PIXELS[:, :, :bands] * np.uint16(257)
    write_tiff("a.tif", values, 16, 1 if bands == 1 else 2, {274: orientation})
    shown = {3: PIXELS[::-1, ::-1], 6: np.rot90(PIXELS, -1), 7: np.rot90(PIXELS)[:, ::-1]}
    np.testing.assert_array_equal(read_image(Path("a.tif"))[..., 0], shown[orientation][..., 0])


def test_pages_are_refused_where_a_model_would_see_only_the_first(cli, squares):
    folder = Path("set")
    folder.mkdir()
    cv2.imwritemulti("set/a.tiff", [PIXELS[:, :, band].copy() for band in range(3)])
    (folder / "a.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    shutil.copy(squares.names, folder / "classes.txt")
    for words in (["--data", folder], ["detect", folder]):
        result = cli(*words, *squares.model)
        assert (result.status, "has 3 pages" in result.err) == (2, True)
    found = [{"image_id": "a", "category_id": 0, "bbox": [16, 12, 32, 24], "score": 0.9}]
    Path("found.json").write_text(json.dumps(found))
    assert cli("score", "found.json", "--data", folder).status == 0


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("steps", [(1, 2, 4), (8, 1)], ids=["pyramid", "thumbnail first"])
def test_smaller_pages_are_not_other_images(steps, dtype):
    values = PIXELS[:, :, ::-1] * dtype(np.iinfo(dtype).max // 255)
    cv2.imwritemulti("a.tif", [values[::step, ::step].copy() for step in steps])
    np.testing.assert_array_equal(read_image(Path("a.tif")), PIXELS)


@pytest.mark.parametrize(("bands", "bits"), [(2, 8), (3, 16), (5, 8), (13, 16)])
def test_bands_are_counted(bands, bits):
    write_tiff("a.tif", noise(8, 8, bands), bits)
    with pytest.raises(InputError, match=f"has {bands} bands"):
        read_image(Path("a.tif"))


def test_a_datasets_gif_and_avif_images_are_scored(cli, squares):
    for number, suffix in ((0, ".gif"), (1, ".avif")):
        Path("set").mkdir(exist_ok=True)
        PIL.Image.open(squares.images / "2.png").save(f"set/{number}{suffix}")
        Path(f"set/{number}.txt").write_text("0 0.75 0.625 0.5 0.25\n")
    result = cli(*squares.model, "--class-name-path", squares.names, "--data", "set")
    assert result.record["data"]["images"] == 2
    assert result.record["accuracy"]["ap"] == pytest.approx(1)
