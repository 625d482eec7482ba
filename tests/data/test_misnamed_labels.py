"""A label file that is not named exactly as its image, against a leftover beside a background."""

from pathlib import Path

import pytest

from detection.data.formats.layouts import open_dataset
from tests.data.label_files import detections, image, voc, yolo
from tests.support.exports import write

FIRST, SECOND = [[20, 30, 40, 50]], [[120, 110, 30, 20]]


def dataset(name, label_file, content=None):
    """Writes a well-named image, a background, a leftover, and the image and label file given."""
    for stem in ("street_010", "street_011"):
        image(f"d/images/val/{stem}.png")
    write(Path("d/labels/val/street_010.txt"), yolo(FIRST))
    write(Path("d/labels/val/street_012.txt"), yolo(FIRST))
    image("d/images/train/street_020.png")
    write(Path("d/labels/train/street_020.txt"), yolo(FIRST))
    write(Path("d/classes.txt"), "cup")
    image(f"d/images/val/{name}.png")
    write(Path("d", label_file), content or yolo(SECOND))
    return detections(FIRST, 0, "street_010"), detections(SECOND, 0, name)


def objects(result):
    return sum(row["objects"] for row in result.record["accuracy"]["per_class"])


@pytest.mark.parametrize(
    ("name", "label_file"),
    [
        ("street_007", "labels/val/STREET_007.txt"),
        ("street_007", "labels/val/street_007.txt.txt"),
        ("street_007", "labels/val/street_007.jpg.txt"),
        ("street_007", "labels/val/street_007 .txt"),
        ("street_007", "labels/val/street_007.txt "),
        ("street_007", "labels/val/street_007"),
        ("street_007", "labels/val/street-007.txt"),
        ("street_007", "labels/val/street_7.txt"),
        ("street_007", "labels/val/street_007_label.txt"),
        ("street_007", "labels/val/gt_street_007.txt"),
        ("street_007", "labels/train/street_007.txt"),
        ("street_007", "labels/val/night/street_007.txt"),
        ("street_007", "labels/street_007.txt"),
        ("street_007", "images/val/street_007.txt"),
        ("a b", "labels/val/a%20b.txt"),
        ("caf\u00e9", "labels/val/cafe\u0301.txt"),
    ],
)
def test_a_label_file_that_is_clearly_an_images_is_read(score, name, label_file):
    first, second = dataset(name, label_file)
    result = score(first + second, "d")
    assert (result.ap, objects(result)) == (1, 2)
    assert "They are read as its labels" in result.err


def test_an_xml_file_says_which_image_it_labels(score):
    named = voc(SECOND, "Unknown").replace("<source>", "<filename>x.png</filename><source>")
    first, second = dataset("x", "labels/val/untitled.xml", named)
    assert objects(score(first + second, "d")) == 2


@pytest.mark.parametrize(
    ("name", "label_file"),
    [
        ("street_007", "street_007_v2.txt"),
        ("street_007", "street_007 (1).txt"),
        ("street_007", "Copy of street_007.txt"),
        ("street_007", "steret_007.txt"),
        ("street_007 (1)", "street_007.txt"),
    ],
)
def test_a_label_file_that_may_be_an_images_is_refused(score, name, label_file):
    first, _ = dataset(name, f"labels/val/{label_file}")
    refused = score(first, "d")
    assert refused.status == 2
    assert f"{label_file} may be meant for {name}.png" in refused.err
    assert score(first, "d", "--skip-bad").ap == 1


@pytest.mark.parametrize(
    ("name", "label_file"),
    [
        ("street_007", "labels/val/street_070.txt"),
        ("street_007", "labels/val/park_007.txt"),
        ("street_007", "labels/val/street_007.txt.bak"),
        ("street_007", "runs/detect/labels/street_007.txt"),
        ("background_7", "labels/val/7.txt"),
        ("img_3", "labels/val/deleted_3.txt"),
        ("1.5", "labels/val/1.05.txt"),
        ("street_020", "labels/train/street_020.txt"),
    ],
)
def test_a_leftover_label_file_and_a_background_image_just_run(score, name, label_file):
    result = score(dataset(name, label_file)[0], "d")
    assert (result.ap, objects(result)) == (1, 1)


def test_a_leftover_of_a_split_with_the_same_names_is_not_taken(score):
    first, _ = dataset("street_007", "labels/train/street_007.txt")
    image("d/images/train/street_010.png")
    write(Path("d/labels/train/street_010.txt"), yolo(SECOND))
    assert objects(score(first, "d")) == 1


def test_of_two_files_that_fit_neither_is_taken(score):
    first, _ = dataset("street_007", "labels/val/street_7.txt")
    write(Path("d/labels/val/Street_007.txt"), yolo(FIRST))
    assert score(first, "d").status == 2


@pytest.mark.parametrize("pattern", ["labels/{}_final.txt", "LABELS/{}.txt", "label/{}.TXT"])
def test_label_files_that_are_all_named_in_another_way_are_read(pattern):
    for name in ("a", "b"):
        image(f"d/images/{name}.png")
        write(Path("d", pattern.format(name)), yolo(FIRST))
    assert [len(entry.annotations) for entry in open_dataset(Path("d")).entries] == [1, 1]


@pytest.mark.parametrize(("shade", "status"), [(0, 0), (200, 2)])
def test_only_copies_of_an_image_may_share_a_label_file(score, shade, status):
    image("d/a.png"), image("d/a.jpg", shade)
    write(Path("d/a.txt"), yolo(FIRST))
    assert score([], "d").status == status
    write(Path("d/a.jpg.txt"), yolo(SECOND))
    assert score(detections(FIRST, 0, "a.png") + detections(SECOND, 0, "a.jpg"), "d").ap == 1


def test_a_labelled_image_that_cannot_be_opened_is_refused(score):
    image("d/a.png")
    for name in ("a.txt", "a.dng", "b.heic"):
        write(Path("d", name), yolo(FIRST))
    assert score([], "d").status == 0
    write(Path("d/b.txt"), yolo(FIRST))
    assert "labelled images in formats that cannot be opened: 1" in score([], "d").err
