"""Tiles in each job, with the demo model on mosaics of generated scenes."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from detection import Detector, Run, compare, evaluate, measure_latency, tune
from detection.config.settings import Settings
from detection.data import image_files
from detection.data.factory import build_dataset
from detection.data.images import read_image
from detection.data.scenes import SHAPES, generated_scenes, scene_images
from detection.processing.small_objects import in_crops
from detection.results.drawing import visible_part
from detection.structures import Size
from tests.jobs.test_tune import timed  # noqa: F401

MODEL = ("demo.yaml", "--imgsz", 256, "inference.plot_output", False)


@pytest.fixture(scope="module")
def mosaics(tmp_path_factory):
    """Two images of 5 x 4 scenes each, at half their size."""
    folder, images, objects = tmp_path_factory.mktemp("mosaics"), [], []
    scenes = iter(generated_scenes(40, 3).samples)
    for number in (1, 2):
        canvas = np.full((2560, 3200, 3), 114, np.uint8)
        for top, left in 640 * np.array(list(np.ndindex(4, 5))):
            scene = next(scenes)
            canvas[top : top + scene.size.height, left : left + scene.size.width] = scene.read()
            for label in scene.annotations:
                box = (np.add(label.box, (left, top, 0, 0)) / 2).tolist()
                objects.append(
                    dict(
                        id=len(objects) + 1,
                        image_id=number,
                        category_id=label.category + 1,
                        bbox=box,
                        area=box[2] * box[3],
                        iscrowd=0,
                    )
                )
        half = cv2.resize(canvas, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        cv2.imwrite(folder / f"{number}.png", half[..., ::-1])
        images.append(dict(id=number, file_name=f"{number}.png", width=1600, height=1280))
    categories = [dict(id=number, name=name) for number, name in enumerate(SHAPES, 1)]
    content = dict(images=images, annotations=objects, categories=categories)
    (folder / "labels.json").write_text(json.dumps(content))
    return folder / "labels.json"


def test_a_run_with_tiny_objects_prints_the_command_that_finds_them(cli, mosaics):
    plain = cli(*MODEL, "--data", mosaics)
    assert "under 8 pixels across" in plain.err
    (command,) = (x for x in plain.out.splitlines() if x.endswith("--tile 256"))
    tiled = cli(*shlex.split(command)[1:], "report.html", True)
    assert "under 8 pixels" not in tiled.err
    assert tiled.record["accuracy"]["ap"] > 0.45 > 0.25 > plain.record["accuracy"]["ap"]
    # 8 x 7, 4 x 3 and 2 x 2 tiles, and the whole image.
    assert tiled.record["protocol"]["tiles"]["per_image"] == 73
    assert "per image, 73" in (tiled.folder / "report.html").read_text()
    assert (tiled.record["batch_sizes"], tiled.record["latency_ms"]["total"]["count"]) == (
        [1, 1],
        2,
    )
    assert len(json.loads((tiled.folder / "detections.json").read_text())) > 2 * 300
    assert (
        "tile size none and 256 x 256"
        in compare(plain.folder, tiled.folder).to_dict()["protocol_differences"]
    )
    assert "under 8 pixels" not in cli(*MODEL, "dataset.scenes", 8).err


def test_an_image_that_fits_in_a_tile_is_run_as_without_tiles():
    detector = Detector.load("demo.yaml", image_size=256)
    for image in scene_images(3):
        plain, tiled = detector(image), detector(image, tile=640)
        assert len(plain) > 3
        for name in ("boxes", "scores", "labels"):
            assert np.array_equal(getattr(plain, name), getattr(tiled, name))


def test_a_call_detect_and_an_export_give_the_detections_of_the_run(cli, mosaics):
    run = Run.open(cli(*MODEL, "--data", mosaics, "--tile", 400, "--tile-overlap", 0.3).folder)
    threshold, photo = run.operating_point().threshold, mosaics.with_name("1.png")
    rows = json.loads((run.folder / "detections.json").read_text())
    scores = sorted(x["score"] for x in rows if x["image_id"] == 1 and x["score"] > threshold)
    assert len(scores) > 50

    words = shlex.split(run.commands["detect"].replace("IMAGES", str(photo)))[1:]
    (entry,) = json.loads((cli(*words).folder / "detections.json").read_text())["files"]
    again = json.loads((cli("detect", run.folder, photo).folder / "detections.json").read_text())
    assert again["files"] == [entry]
    exported = cli("export", run.folder, "--output", "deploy.onnx")
    deployed = Detector.load("deploy.onnx")
    script = exported.out.split("To run it:")[1].replace("photo.jpg", str(photo))
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert printed.count("[") == len(scores)
    for found in ([x["score"] for x in entry["detections"]], deployed(photo).scores):
        assert sorted(found) == pytest.approx(scores, abs=1e-3)
    assert (deployed.tiling.size, deployed.tiling.overlap) == ((400, 400), 0.3)
    assert Detector.load("deploy.onnx", tile=0).tiling is None
    assert Detector.load("deploy.onnx", tile=(512, 320)).tiling.size == (512, 320)


def test_tiles_are_batched_and_timed_as_one_image(mosaics, monkeypatch):
    detector, sizes = Detector.load("demo.yaml", image_size=128, runtime="eager"), []
    call = type(detector.runtime).__call__
    monkeypatch.setattr(
        type(detector.runtime),
        "__call__",
        lambda x, batch: sizes.append(len(batch)) or call(x, batch),
    )
    brief = {"benchmark.warmup": 1, "benchmark.settle_seconds": 0}
    run = measure_latency(detector, mosaics, tile=640, batch_size=4, iterations=2, settings=brief)
    assert sizes[-9:] == [4, 4, 2] * 3  # 3 x 3 tiles, and the whole image
    assert (run.record.batch_sizes, run.record.protocol.tiles.most) == ([1, 1], 10)
    assert detector.tiling is None


def test_a_callable_is_evaluated_in_tiles(mosaics):
    model = Detector.load("demo.yaml", image_size=256, confidence=0.05)
    wrapped = Detector.from_callable(model, SHAPES)
    assert evaluate(wrapped, mosaics, tile=256).ap == pytest.approx(
        evaluate(model, mosaics, tile=256).ap, abs=0.005
    )


@pytest.mark.thorough
@pytest.mark.usefixtures("timed")
def test_tune_takes_tiles_only_where_objects_are_tiny(cli, mosaics):
    cli("export", "demo.yaml", "--imgsz", 256, "--outputs", "decoded", "--output", "demo.onnx")
    fixed = {"benchmark.iterations": 10, "benchmark.settle_seconds": 0, "model.image_size": 256}
    fixed |= {"system.runtime": "onnxruntime", "model.precision": "fp32", "benchmark.warmup": 1}
    tuning = tune("demo.onnx", mosaics, min_ap=0.3, settings=fixed)
    assert evaluate(detector := Detector.load(tuning.path), mosaics).ap > 0.25
    assert detector.tiling.size == tuning.run.record.protocol.tiles.size
    plain = tune("demo.onnx", "generated", min_ap=0.3, settings=fixed | {"dataset.scenes": 8})
    assert "tiles" not in (plain.folder / "sweep.json").read_text()


def test_crops_keep_the_pixels_under_their_labels(mosaics):
    dataset = build_dataset(Settings.of({"dataset.path": str(mosaics)}), class_names=None)
    whole = dataset.samples[0].read()
    for crop in in_crops(dataset, Size(300, 200)).samples[:8]:
        left, top = map(int, crop.name.partition("@")[2].split(","))
        assert np.array_equal(crop.read(), whole[top : top + 200, left : left + 300])
        boxes = [np.subtract(x.box, (left, top, 0, 0)) for x in dataset.samples[0].annotations]
        inside = [x for x in boxes if min(x) >= 0 and x[0] + x[2] <= 300 and x[1] + x[3] <= 200]
        kept = np.array([x.box for x in crop.annotations if x.counts])
        assert all(abs(kept - box).max(axis=1).min() < 1e-6 for box in inside)


def test_the_report_crops_to_where_small_objects_are():
    cluster = [(5000 + 30 * n, 3000, 12, 12) for n in range(5)]
    part = visible_part(Size(8000, 6000), [(10, 10, 12, 12), *cluster])
    assert (part.size, part.left < 5000, part.right > 5132, part.top < 3000 < part.bottom) == (
        (640, 480),
        True,
        True,
        True,
    )
    assert visible_part(Size(8000, 6000), [(10, 10, 900, 900)]).size == (8000, 6000)
    assert visible_part(Size(640, 480), [(10, 10, 4, 4)]).size == (640, 480)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA", "CMYK"])
def test_an_image_that_is_read_in_strips_has_the_same_pixels(mode, monkeypatch):
    path = Path("a.tif")
    PIL.Image.fromarray(scene_images(1)[0]).convert(mode).save(path)
    monkeypatch.setattr(image_files, "_STRIP_PIXELS", 50_000)
    with PIL.Image.open(path) as image:
        assert np.array_equal(read_image(path), image.convert("RGB"))
