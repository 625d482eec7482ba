"""Boxes that are written otherwise than their label format says, against boxes that only overhang."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import detection
from detection.data.checking import check_dataset
from detection.data.formats.layouts import open_dataset
from tests.data.label_files import SIDE, coco, detections, image, voc, yolo
from tests.support.exports import write

CATEGORY = {"coco": 1, "yolo": 0, "voc": "cup"}
WRITTEN = {
    "xywh": lambda x, y, w, h: [x, y, w, h],
    "xyxy": lambda x, y, w, h: [x, y, x + w, y + h],
    "cxcywh": lambda x, y, w, h: [x + w / 2, y + h / 2, w, h],
}


def scattered(count, sides=(10, 120), within=SIDE, seed=0):
    random = np.random.default_rng(seed)
    size = random.integers(*sides, (count, 2))
    return np.hstack([random.integers(0, within - size), size]).tolist()


def dataset(kind, boxes, box_format, **fields):
    """Writes the boxes, and returns their exact detections and the path for --data."""
    rows = [WRITTEN[box_format](*box) for box in boxes]
    image("d/a.png")
    if kind == "coco":
        more = [{name: make(*box) for name, make in fields.items()} for box in boxes]
        write(Path("d/gt.json"), coco([dict(bbox=r) | m for r, m in zip(rows, more, strict=True)]))
    elif kind == "yolo":
        write(Path("d/a.txt"), "\n".join(f"0 {' '.join(str(v / SIDE) for v in r)}" for r in rows))
    else:
        write(Path("d/a.xml"), voc([[a, b, c - a, d - b] for a, b, c, d in rows], "Unknown"))
    return detections(boxes, CATEGORY[kind], 1 if kind == "coco" else "a"), "d"


@pytest.mark.parametrize(
    ("kind", "box_format"),
    [("coco", "xyxy"), ("coco", "cxcywh"), ("yolo", "xyxy"), ("yolo", "xywh"), ("voc", "xywh")],
)
def test_boxes_that_fit_only_in_another_format_are_read_in_it(score, kind, box_format):
    result = score(*dataset(kind, scattered(40), box_format))
    assert result.ap == 1
    assert "the boxes are read as" in result.err


def test_corners_are_read_from_python_and_without_annotated_sizes():
    boxes = scattered(12)
    content = coco([dict(bbox=WRITTEN["xyxy"](*box)) for box in boxes])
    del content["images"][0]["width"]
    image("a.png")
    run = detection.score(detections(boxes, 1, 1), data=write(Path("gt.json"), content))
    assert run.ap == pytest.approx(1)


@pytest.mark.parametrize(
    "fields",
    [
        dict(area=lambda x, y, w, h: w * h),
        dict(segmentation=lambda x, y, w, h: [[x, y, x + w, y, x, y + h]]),
    ],
)
def test_an_area_or_an_outline_shows_corners_that_fit_either_way(score, fields):
    assert score(*dataset("coco", [[20, 30, 40, 25]], "xyxy", **fields)).ap == 1


def test_an_area_computed_from_corners_is_not_used(score):
    wrong = dict(area=lambda x, y, w, h: (x + w) * (y + h))
    result = score(*dataset("coco", scattered(20, (10, 30)), "xyxy", **wrong))
    assert result.record["accuracy"]["ap_small"] == pytest.approx(1)
    assert result.record["accuracy"]["ap_large"] is None


@pytest.mark.parametrize(
    ("kind", "boxes"),
    [
        ("coco", [[120, 120, 50, 50]]),
        ("yolo", [[160, 160, 30, 30]]),
        ("coco", scattered(30, (5, 20), within=SIDE // 2)),
    ],
)
def test_boxes_that_may_be_corners_are_refused(score, kind, boxes):
    arguments = dataset(kind, boxes, "xyxy")
    refused = score(*arguments)
    assert (refused.status, "`dataset.box_format xyxy`" in refused.err) == (2, True)
    assert score(*arguments, "dataset.box_format", "xyxy").ap == 1


def test_one_file_of_corners_among_others_is_refused(score):
    dataset("yolo", scattered(6), "xyxy")
    image("d/b.png")
    write(Path("d/b.txt"), yolo(scattered(40, seed=1)))
    assert "most boxes of a.png would not fit" in score([], "d").err


@pytest.mark.parametrize(
    ("kind", "box_format"), [("coco", "xywh"), ("yolo", "cxcywh"), ("voc", "xyxy")]
)
@pytest.mark.parametrize(
    "boxes",
    [
        [[10, 10, 50, 50]],
        [[20, 20, 185, 170]],
        [[-20, 50, 60, 40], *scattered(3, (10, 40))],
        [[x - 15, y - 15, w + 30, h + 30] for x, y, w, h in scattered(40)],
        scattered(40, (120, 190)),
    ],
    ids=["one", "slightly outside", "one far outside", "amodal", "close-ups"],
)
def test_sound_boxes_are_left_as_they_are(score, kind, box_format, boxes):
    result = score(*dataset(kind, boxes, box_format))
    assert result.ap == 1
    assert "box_format" not in result.err


def test_labels_of_larger_images_are_refused(score):
    arguments = dataset("voc", scattered(20, (10, 60), within=2 * SIDE), "xyxy")
    image("d/b.png")
    text = Path("d/a.xml").read_text()
    size = f"<size><width>{SIDE}</width><height>{SIDE}</height></size>"
    write(Path("d/a.xml"), text.replace("<source>", f"{size}<source>"))
    refused = score(*arguments)
    assert (refused.status, "lie mostly outside their image" in refused.err) == (2, True)
    assert score(*arguments, "dataset.box_format", "xyxy").ap == 1


def test_a_box_that_was_drawn_backwards_is_turned(score):
    truth = write(Path("gt.json"), coco([dict(bbox=[90, 80, -40, -30])]))
    assert score(detections([[50, 50, 40, 30]], 1, 1), truth).ap == 1


@pytest.mark.parametrize(("kind", "box_format"), [("yolo", "cxcywh"), ("voc", "xyxy")])
@pytest.mark.parametrize("extra", [[100, 90, 20, 30], [150, 150, 0, 20]], ids=["twice", "no area"])
def test_a_box_that_no_detector_can_match_is_left_out(score, kind, box_format, extra):
    found, data = dataset(kind, [[100, 90, 20, 30], extra], box_format)
    assert score(found[:1], data).ap == 1


@pytest.mark.parametrize(
    ("box", "size"), [([150, 10, 40, 40], (200, 100)), ([10, 150, 40, 40], (100, 200))]
)
def test_boxes_show_whether_an_image_was_labelled_upright(box, size):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    Path("d").mkdir()
    PIL.Image.new("RGB", (200, 100)).save("d/a.jpg", exif=exif)
    write(Path("d/a.xml"), voc([box], "Unknown"))
    inventory = open_dataset(Path("d"))
    (sample,) = check_dataset(inventory, inventory.entries).samples
    assert sample.size == size == sample.read().shape[1::-1]
