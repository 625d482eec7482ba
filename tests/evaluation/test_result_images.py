"""Two images are never matched to one."""

import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from detection import Detector, InputError, evaluate, score
from tests.support.exports import write
from tests.support.scored import results, write_truth

BOX, ELSEWHERE = [10, 10, 40, 40], [55, 55, 40, 40]
NO_REPORT = {"report.html": False}


@pytest.fixture
def run():
    """A run over day/ and night/, which finds the object of each image but two at night."""
    for folder, shade in (("day", 200), ("night", 20)):
        for kind in ("images", "labels"):
            Path("all", kind, folder).mkdir(parents=True)
        for n in range(4):
            PIL.Image.new("L", (100, 100), shade + n).save(f"all/images/{folder}/{n}.png")
            write(Path(f"all/labels/{folder}/{n}.txt"), "0 0.3 0.3 0.4 0.4\n")

    def detect(image):
        return ([], [], []) if image[0, 0, 0] in (20, 21) else ([[10, 10, 50, 50]], [0.9], [0])

    return evaluate(Detector.from_callable(detect, ["a"]), "all", output="run", settings=NO_REPORT)


HALF = pytest.approx(51 / 101)


@pytest.mark.parametrize("source", ["run", "run/detections.json", "copy.json"])
def test_a_run_over_two_folders_is_scored_on_one_of_them(run, source):
    shutil.copy("run/detections.json", "copy.json")
    night = score(source, "all/images/night")
    assert night.ap == HALF
    assert any("left out: day/" in notice or "/day/" in notice for notice in night.notices)
    assert score(source, "all/images/day").ap == pytest.approx(1)


def test_a_runs_split_and_its_higher_classes_need_not_be_in_the_other_labels(run):
    write(Path("all.yaml"), "path: all\nval: [images/day, images/night]\nnames: [a, b]\n")
    found = json.loads(Path("run/detections.json").read_text())
    found.append(found[-1] | {"category_id": 1, "bbox": ELSEWHERE})
    score(found, "all.yaml", output="named", settings=NO_REPORT)
    assert score("named", "all/images/night").ap == score(found, "all/images/night").ap == HALF


def test_a_copy_of_one_folder_is_told_by_content_or_refused(run):
    for kind in ("images", "labels"):
        shutil.copytree(f"all/{kind}/night", f"copy/{kind}")
    assert score("run", "copy").ap == HALF
    with pytest.raises(InputError, match=r"day/2\.png and night/2\.png could both be"):
        score(json.loads(Path("run/detections.json").read_text()), "copy")


def test_one_folders_detections_are_not_scored_on_the_others_namesakes(run):
    by_day = {f"all/images/day/{n}.png": ([[10, 10, 50, 50]], [0.9], [0]) for n in range(4)}
    listed = results([(name, 0, BOX, 0.9) for name in by_day])
    write(Path("all/labels/day/0.txt"), "0 0.3 0.3 0.4 0.41\n")
    score(by_day, "all/images/day", output="by-day", settings=NO_REPORT)
    for source in (by_day, listed, "by-day"):
        with pytest.raises(InputError, match=r"other image.*names"):
            score(source, "all/images/night")
        assert score(source, "all/images/night", image_ids="names").ap == pytest.approx(1)


def dataset(*names):
    content = json.loads(Path(write_truth([(0, 1, BOX)], range(len(names)))).read_text())
    for image, name in zip(content["images"], names, strict=True):
        image["file_name"] = name
    return write(Path("truth.json"), content)


def named(*rows):
    return [
        dict(image_id=image_id, file_name=name, category_id=1, bbox=box, score=0.9)
        for image_id, name, box in rows
    ]


def test_of_two_files_with_one_stem_the_extension_tells():
    found = named((7, "a.png", BOX), (8, "a.jpg", ELSEWHERE))
    assert score(found, dataset("a.jpg")).ap == 0
    assert score(found, dataset("a.png")).ap == pytest.approx(1)
    assert score(found[:1], dataset("a.jpg")).ap == pytest.approx(1)


@pytest.mark.parametrize(
    ("found", "names", "message"),
    [
        (named((7, "a.png", BOX), (8, "a.bmp", BOX)), ["a.jpg"], "could both be"),
        (named((7, "a.jpg", BOX), (8, "a.jpg", BOX)), ["a.jpg"], "several image ids"),
        (named((0, "day/a.jpg", BOX)), ["night/a.jpg"], "other images"),
        (named((0, "x.jpg", ELSEWHERE)), ["a.jpg"], "other images"),
        (named((0, "x.jpg", BOX), (0, "y.jpg", BOX)), ["a.jpg"], "other images"),
        (results([("07", 1, BOX, 0.9), ("007", 1, BOX, 0.9)]), ["7.jpg"], "could both be"),
        (results([("a", 1, BOX, 0.9)]), ["a.jpg", "a.png"], "image ids that"),
    ],
)
def test_images_that_may_be_others_are_refused(found, names, message):
    with pytest.raises(InputError, match=message):
        score(found, dataset(*names))


@pytest.mark.parametrize(
    ("found", "names"),
    [
        (named((0, "renamed.jpg", BOX)), ["a.jpg"]),
        (named((5, "/content/export/a.jpg", BOX)), ["val/a.jpg"]),
        (named((5, "images/val2017/a.jpg", BOX)), ["val/a.jpg"]),
        (named((0, "a.jpg", BOX)), ["day/a.jpg", "night/a.jpg"]),
        (named((5, "cafe\u0301.jpg", BOX)), ["caf\u00e9.jpg"]),
    ],
)
def test_moved_and_renamed_images_are_still_matched(found, names):
    assert score(found, dataset(*names)).ap == pytest.approx(1)


@pytest.fixture
def objects():
    random = np.random.default_rng(0)
    return [
        (n // 4, 1 + n % 3, [*random.uniform(0, 400, 2), *random.uniform(30, 90, 2)])
        for n in range(48)
    ]


def test_ids_that_stand_for_other_images_are_refused(objects):
    found = results([((image + 1) % 12, *rest, 0.9) for image, *rest in objects])
    with pytest.raises(InputError, match=r"stand for other images.*--image-ids ids"):
        score(found, write_truth(objects, range(12)))


def test_a_run_is_scored_again_on_labels_whose_ids_have_changed(objects):
    truth = write_truth(objects, range(12))
    score(results([(*label, 0.9) for label in objects]), truth, output="run", settings=NO_REPORT)
    content = json.loads(Path(truth).read_text())
    for entry in content["images"]:
        entry["id"] = 11 - entry["id"]
    for entry in content["categories"]:
        entry["id"] = 4 - entry["id"]
    for entry in content["annotations"]:
        entry |= {"image_id": 11 - entry["image_id"], "category_id": 4 - entry["category_id"]}
    assert score("run", write(Path(truth), content)).ap == pytest.approx(1)
