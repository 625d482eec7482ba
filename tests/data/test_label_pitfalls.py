"""Label files that are easy to misread. Every detection here is exactly its object's box."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from detection import InputError
from detection.data.checking import check_dataset
from detection.data.class_names import read_class_names
from detection.data.formats.layouts import open_dataset
from detection.utils.errors import collected_notices
from detection.utils.files import read_text
from tests.data.label_files import coco, detections, image, voc, yolo
from tests.support.exports import write

SMALL = [[1, 30, 9, 9], [40, 40, 8, 8]]


@pytest.mark.parametrize(("source", "warns"), [("Unknown", False), ("", True)])
def test_a_corner_at_one_does_not_make_voc_count_from_one(score, source, warns):
    image("d/a.png")
    write(Path("d/a.xml"), voc(SMALL, source))
    result = score(detections(SMALL, "cup"), "d")
    assert result.ap == 1
    assert ("dataset.voc_origin 1" in result.err) == warns


def test_the_challenges_files_count_from_one(score):
    image("d/a.png")
    write(Path("d/a.xml"), voc([[41, 41, 7, 7]], "The VOC2007 Database"))
    assert score(detections([[40, 40, 8, 8]], "cup"), "d").ap == 1


@pytest.mark.parametrize("folder", ["d", "d/labels"])
def test_fiftyones_voc_layout(score, folder):
    image("d/data/a.png")
    write(Path("d/labels/a.xml"), voc(SMALL, "Unknown"))
    assert score(detections(SMALL, "cup"), folder).ap == 1


@pytest.mark.parametrize(
    ("line", "description"),
    [
        ("0 .75 .25 .1 .3 .72 .15 .78 .35 .75 .3", None),
        ("0 .75 .25 .1 .3 .72 .15 2 0 0 0", None),
        ("0 .75 .25 .1 .3 .72 .15 .93 .78 .35 .81", None),
        ("0 .75 .25 .1 .3 .72 .15 .93 .78 .35 .81 .75 .3 .5", None),
        ("0 .75 .25 .1 .3 .69 .15 -1 -1 .78 .43", None),
        ("0 .75 .25 .1 .3 .72 .15 1 .74 .2 1 .7 .3 0", None),
        ("0 .75 .25 .1 .3 .1 .9 .2 .8", "kpt_shape: [2, 2]\nnames: [cup]\nval: images/val"),
    ],
)
def test_a_pose_label_is_its_box(score, line, description):
    image("d/images/val/a.png")
    write(Path("d/labels/val/a.txt"), line)
    if description:
        write(Path("d/data.yaml"), description)
    result = score(detections([[140, 20, 20, 60]]), "d/images/val")
    assert result.ap == 1
    assert ("a box with keypoints" in result.err) == (description is None)


def test_a_kpt_shape_that_does_not_fit_is_named(score):
    image("d/a.png")
    write(Path("d/a.txt"), "0 .1 .1 .3 .1 .3 .3 .1 .3")
    write(Path("d/data.yaml"), "kpt_shape: [17, 3]\nnames: [cup]\nval: .")
    assert "needs 56 values per line" in score([], "d").err


def test_rotated_boxes_stay_polygons_wherever_they_lie():
    random = np.random.default_rng(0)
    image("d/a.png")
    for _ in range(200):
        centre, half, angle = random.uniform(0.2, 0.8, 2), random.uniform(0.02, 0.14, 2), random.uniform(0, 3)  # fmt: skip
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        corners = centre + (half * [[-1, -1], [1, -1], [1, 1], [-1, 1]]) @ turn
        write(Path("d/a.txt"), " ".join(map(str, [0, *corners.ravel()])))
        (found,) = open_dataset(Path("d")).entries[0].annotations
        assert found.box == pytest.approx([*corners.min(0), *np.ptp(corners, 0)])


def test_the_guess_of_keypoints_can_be_overruled(score):
    image("d/a.png")
    write(Path("d/a.txt"), "0 .75 .25 .1 .3 .72 .15 .78 .35")
    assert score(detections([[20, 30, 136, 40]]), "d", "dataset.long_labels", "polygons").ap == 1


def test_lines_that_fit_a_polygon_and_keypoints_alike_are_refused(score):
    image("d/a.png")
    write(Path("d/a.txt"), "0 .5 .5 .4 .4 .35 .4 .65 .35 .6 .65")
    found = detections([[60, 60, 80, 80]])
    refused = score(found, "d")
    assert (refused.status, "`dataset.long_labels keypoints`" in refused.err) == (2, True)
    assert score(found, "d", "dataset.long_labels", "keypoints").ap == 1


@pytest.mark.parametrize(
    "flag",
    [
        {"ignore": 1},
        {"Difficult": "true"},
        {"attributes": {"ignore": True}},
        {"extra": {"ignore": 1}},
        {"IsGroupOf": 1},
    ],
    ids=str,
)
def test_an_object_that_is_marked_as_ignored_need_not_be_detected(score, flag):
    truth = write(
        Path("gt.json"), coco([dict(bbox=SMALL[0], ignore=0), dict(bbox=SMALL[1], **flag)])
    )
    found = detections(SMALL[:1], 1, 1)
    assert score(found, truth).ap == 1
    assert score(detections(SMALL, 1, 1), truth).ap == 1
    assert score(found, truth, "dataset.ignore_field", "none").ap == 51 / 101  # as in pycocotools


@pytest.mark.parametrize(
    ("field", "words"), [("ignore", []), ("blurred", ["dataset.ignore_field", "blurred"])]
)
def test_voc_objects_can_be_marked_as_ignored_too(score, field, words):
    image("d/a.png")
    marked = voc(SMALL, "Unknown").replace("<object>", f"<object><{field}>1</{field}>", 1)
    write(Path("d/a.xml"), marked)
    assert score(detections(SMALL[1:], "cup"), "d", *words).ap == 1


@pytest.mark.parametrize("data", ["gt.json", "voc", "yolo"])
def test_an_ignore_field_that_no_object_has_is_refused(score, data):
    write(Path("gt.json"), coco([dict(bbox=SMALL[0], blurred=0)]))
    image("voc/a.png")
    write(Path("voc/a.xml"), voc(SMALL, "Unknown", "<blurred>0</blurred>"))
    image("yolo/a.png")
    write(Path("yolo/a.txt"), "0 .5 .5 .1 .1")
    mistyped = score([], data, "dataset.ignore_field", "blured")
    assert mistyped.status == 2
    assert "no object has the field `blured`" in mistyped.err
    if data != "yolo":  # which has no named fields
        assert "Did you mean blurred?" in mistyped.err
        assert score([], data, "dataset.ignore_field", "blurred").status == 0


@pytest.mark.parametrize("angle", [0, 30, -90])
def test_a_box_that_cvat_rotated_becomes_the_box_around_it(score, angle):
    corners = cv2.boxPoints(((100, 100), (80, 20), angle))
    around = [[*corners.min(0).tolist(), *np.ptp(corners, 0).tolist()]]
    box = [60, 90, 80, 20]
    truth = write(Path("gt.json"), coco([dict(bbox=box, attributes=dict(rotation=angle))]))
    assert score(detections(around, 1, 1), truth).ap == 1
    image("d/a.png")
    cvat = f"<attributes><attribute><name>rotation</name><value>{angle}</value></attribute></attributes>"
    write(Path("d/a.xml"), voc([box], "Unknown", cvat))
    assert score(detections(around, "cup"), "d").ap == 1


def test_an_angle_of_unknown_meaning_is_refused(score):
    truth, found = (
        write(Path("gt.json"), coco([dict(bbox=SMALL[0], angle=0.5)])),
        detections(SMALL[:1], 1, 1),
    )
    refused = score(found, truth)
    assert (refused.status, "`dataset.box_format xywh`" in refused.err) == (2, True)
    assert score(found, truth, "dataset.box_format", "xywh").ap == 1


def test_detectron2s_bbox_mode_is_honoured(score):
    truth = write(Path("gt.json"), coco([dict(bbox=[40, 40, 48, 48], bbox_mode=0)]))
    assert score(detections([[40, 40, 8, 8]], 1, 1), truth).ap == 1
    corners = detections([[40, 40, 48, 48]], 1, 1)[0] | {"bbox_mode": 0}
    assert score([corners], truth).ap == 1
    assert "bbox_mode 4 is not supported" in score([corners | {"bbox_mode": 4}], truth).err


def test_a_subset_keeps_which_categories_were_checked():
    content = coco([dict(bbox=SMALL[0])], neg_category_ids=[7, 99], not_exhaustive_category_ids=[1])
    content["categories"].insert(0, dict(id=7, name="hat"))
    content["images"].append(content["images"][0] | dict(id=2))
    inventory = open_dataset(write(Path("gt.json"), content))
    (sample,) = check_dataset(inventory, inventory.entries[1:], needs_images=False).samples
    assert (sample.coverage.negative, sample.coverage.not_exhaustive) == ({1}, {0})


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("d.json", [{"name": "a.png", "labels": [{"box2d": {}}]}], "BDD100K"),
        ("d.json", [{"image": "a.png", "annotations": []}], "Create ML"),
        ("d.json", {"shapes": [], "imagePath": "a.png"}, "LabelMe"),
        ("d/a.txt", "684,8,273,116,0,0,0,0", "VisDrone"),
        ("d/a.txt", "Car 0.00 0 -1.5 599 156 629 189 2.8 2.6 12.3 0.4 1.4 69.4 -1.5", "KITTI"),
        ("d/a.txt", "10 10 50 10 50 40 10 40 small-vehicle 0", "DOTA"),
    ],
)
def test_a_format_that_is_not_read_is_named(name, content, kind):
    image("d/a.png")
    write(Path(name), content)
    with pytest.raises(InputError, match=f"looks like {kind}.*Convert it to COCO JSON"):
        open_dataset(Path(name.partition("/")[0]))


BOX = "0 .5 .5 .2 .2"


@pytest.mark.parametrize(
    ("images", "labels", "lone"),
    [
        (["a.png"], ["a.txt"], "b.txt"),
        (["images/a.png"], ["labels/a.txt"], "labels/night/b.txt"),
        (["images/x/a.png", "images/y/c.png"], ["labels/x/a.txt"], "labels/y/b.txt"),
    ],
)
def test_a_label_file_without_an_image_is_named(images, labels, lone):
    for name in images:
        image(Path("d", name))
    for name in (*labels, lone):
        write(Path("d", name), BOX)
    write(Path("d/notes.txt"), "3 cameras were used")
    assert open_dataset(Path("d")).labels_without_image == (str(Path("d", lone).absolute()),)


@pytest.mark.parametrize(
    ("text", "xml", "data", "category"),
    [
        ("abc", "d", "d", 1),
        ("abcd", "d", "d", 1),
        ("abc", "d", "d/data.yaml", 1),
        ("ab", "abcd", "d/data.yaml", 1),
        ("a", "bcd", "d", "cup"),
        ("abcd", "abcd", "d", "cup"),
    ],
)
def test_each_image_is_read_in_the_format_that_it_has(score, text, xml, data, category):
    write(Path("d/classes.txt"), "hat\ncup")
    if data.endswith("yaml"):
        write(Path(data), "val: .\nnames: [hat, cup]")
    found = []
    for number, name in enumerate("abcd"):
        image(f"d/{name}.png")
        box = [[20 + 30 * number, 50, 20, 20]]
        found += detections(box, category, name)
        if name in text:
            write(Path(f"d/{name}.txt"), yolo(box, 1))
        if name in xml:
            write(Path(f"d/{name}.xml"), voc(box, "Unknown"))
    result = score(found, data)
    assert result.ap == 1
    assert sum(row["objects"] for row in result.record["accuracy"]["per_class"]) == 4


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.xml", voc(SMALL, "Unknown"), "add a classes.txt"),
        ("b.json", {"shapes": [{"label": "cup"}]}, "b.json is in a format that is not read"),
    ],
)
def test_labels_in_a_second_format_that_cannot_be_read_are_refused(score, name, content, cause):
    image("d/a.png"), image("d/b.png")
    write(Path("d/a.txt"), BOX)
    write(Path("d", name), content)
    refused = score([], "d")
    assert (refused.status, cause in refused.err) == (2, True)
    assert score([], "d", "--skip-bad").status == 0


@pytest.mark.parametrize(
    ("labels", "other"),
    [
        (
            {"a.txt": yolo(SMALL)},
            {"a.xml": "<camera/>", "b.xml": "<camera/>", "b.json": {"iso": 1}},
        ),
        ({"a.xml": voc(SMALL, "Unknown")}, {"a.txt": "two cups", "b.txt": "an empty table"}),
        ({"a.xml": voc(SMALL, "Unknown")}, {"a.txt": "684,8,273,116,0,0,0,0", "b.txt": ""}),
    ],
)
def test_captions_and_metadata_are_not_labels(score, labels, other):
    image("d/a.png"), image("d/b.png")
    for name, content in (labels | other).items():
        write(Path("d", name), content)
    assert score(detections(SMALL, 0 if "a.txt" in labels else "cup"), "d").ap == 1


@pytest.mark.parametrize("data", ["d/val.txt", "d/data.yaml"])
@pytest.mark.parametrize("has_labels", [False, True])
def test_a_list_whose_images_are_all_missing_says_so(score, data, has_labels):
    write(Path("d/val.txt"), "images/a.png\nimages/b.png")
    write(Path("d/data.yaml"), "val: val.txt\nnames: [cup]")
    if has_labels:
        write(Path("d/labels/a.txt"), BOX)
    result = score([], data)
    assert (result.status, "missing images: 2" in result.err) == (2, True)


def test_a_listed_image_with_neither_file_nor_labels_is_named(score):
    image("d/JPEGImages/a.png")
    write(Path("d/Annotations/a.xml"), voc(SMALL, "Unknown"))
    write(Path("d/ImageSets/Main/val.txt"), "a\ngone\n")
    result = score([], "d")
    assert result.status == 2
    assert "gone.jpg" in result.err


def names_of(text, used, data_file=""):
    image("d/a.png")
    write(Path("d/a.txt"), "".join(f"{number} .5 .5 .2 .2\n" for number in used))
    write(Path("d/classes.txt"), text)
    if data_file:
        write(Path("d/all.txt"), "a.png")
        write(Path("d/d.data"), f"{data_file}\nvalid=all.txt\nnames=classes.txt")
    with collected_notices() as notes:
        inventory = open_dataset(Path("d"))
    return [inventory.categories[x.category].name for x in inventory.entries[0].annotations], notes


@pytest.mark.parametrize(
    ("text", "used", "data_file", "names", "note"),
    [
        ("cup\n\nhat\npen\n", [0, 2, 3], "", ["cup", "hat", "pen"], "is counted as a class"),
        ("cup\n\nhat\npen\n", [0, 2], "classes=4", ["cup", "hat"], "is counted as a class"),
        ("cup\n\nhat\npen\n", [0, 2], "classes=3", ["cup", "pen"], None),
        ("cup\n\nhat\npen\n", [0, 1, 2], "", ["cup", "hat", "pen"], None),
        ("cup\n\nhat\n\npen\n\n", [0, 2], "", ["cup", "pen"], None),
        ("cup\r\r\nhat\r\r\npen\r\r\n", [1], "", ["hat"], None),
        ("cup\nhat\n \n\n", [1], "", ["hat"], None),
        ("cup\nhat\n", [0], "classes=1", ["cup"], "classes is '1', but there are 2 names"),
        ("cup\nhat\n", [1], "classes=1", ["hat"], "all names are kept"),
    ],
)
def test_which_name_a_label_gets(text, used, data_file, names, note):
    found, notes = names_of(text, used, data_file)
    assert found == names
    assert [note in text for text in notes] == ([True] if note else [])


def test_the_models_class_count_tells_if_a_blank_line_counts():
    path = write(Path("names.txt"), "cup\n\nhat\n")
    assert read_class_names(path, count=3) == ["cup", "class 1", "hat"]
    assert read_class_names(path, count=2) == ["cup", "hat"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["Fußgänger\nStraßenbahn\n", "niño\n", "car\nM8\xd720 bolt\nnut\n"]
)
def test_names_read_the_same_however_they_are_saved(text, encoding):
    assert read_text(write(Path("names.txt"), text, encoding)) == text


def test_valid_utf8_is_never_taken_for_anything_else():
    text = "x\nM8\xd720\nM8\xd720"
    assert read_text(write(Path("names.txt"), text)) == text


@pytest.mark.parametrize(
    ("text", "encoding"), [("人\n自行车\n汽车\n", "gbk"), ("いぬ\nねこ\n", "shift_jis")]
)
def test_another_encoding_is_refused(text, encoding):
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_text(write(Path("names.txt"), text, encoding))


def test_classes_that_differ_only_in_case(cli, squares):
    squares.names.write_text("K\nk\n")
    text = squares.annotations.read_text().replace('"red"', '"K"').replace('"green"', '"k"')
    squares.annotations.write_text(text)
    assert cli(*squares.words).record["accuracy"]["ap"] == pytest.approx(1)
    trained = cli(
        "train", *squares.model, "--data", squares.data, "--epochs", 1, "--num-workers", 0
    )
    assert {row["name"] for row in trained.record["accuracy"]["per_class"]} == {"K", "k"}


@pytest.mark.parametrize(
    "command",
    [
        ["--output", "flat", "--plot-output"],
        ["--output", "flat/val_run", "--plot-output"],
        ["--plot-dir", "flat", "--plot-output"],
        ["detect", "flat", "--output", "flat/found"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("data", ["flat", "flat.yaml"])
def test_our_own_pictures_are_not_taken_for_images(cli, squares, command, data):
    shutil.copytree(squares.images, "flat")
    write(Path("flat/2.txt"), f"0 .75 {5 / 8} .5 .25")
    write(Path("flat.yaml"), "val: flat\nnames: [red, green]")
    model = [*squares.model, "--class-name-path", squares.names]
    before = cli(*model, "--data", data).record["accuracy"]
    assert cli(*command, *model, *([] if "detect" in command else ["--data", data])).status == 0
    assert len([*Path("flat").rglob("*.png"), *Path("flat").rglob("*.jpg")]) == 10
    assert cli(*model, "--data", data).record["accuracy"] == before


CASES = [
    ("labelimg-origin", "touching.json", "touching", 1, ""),
    ("pose-labels-as-polygons", "res.json", "split/images/val", 1, ""),
    ("pose-labels-as-polygons", "res.json", "set", 1, "keypoints"),
    ("pose-labels-as-polygons", "res.json", "vis", 1, "keypoints"),
    ("coco-ignore-flag", "res.json", "gt.json", 1, "dataset.ignore_field none"),
    ("lvis-federated", "res.json", "gt.json", 1, ""),
    ("results-file-name-ignored", "res.json", "gt.json", 1, "file_name"),
    ("results-count-from-1", "res.json", "set", 1, "Ultralytics adds 1"),
    ("results-as-object", "res.json", "gt.json", 1, ""),
    ("fiftyone-voc", "res.json", "set", 1, ""),
    ("data-classes-count", "res.json", "o.data", 1, "classes is '1'"),
    ("bdd-list-message", "res.json", "det_val.json", None, "BDD100K"),
    ("visdrone-message", "res.json", "set", None, "VisDrone"),
]


@pytest.mark.parametrize(("case", "results", "data", "ap", "words"), CASES)
def test_the_reference_cases(score, reference, case, results, data, ap, words):
    folder = reference / "cases" / case
    result = score(json.loads((folder / results).read_text()), folder / data)
    assert result.ap == ap
    assert words in result.err
