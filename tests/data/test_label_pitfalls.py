"""Label files that are easy to misread. Every detection here is exactly its object's box."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from detection import InputError
from detection.class_names import read_class_names
from detection.data.formats.layouts import open_dataset
from detection.errors import collected_notices
from detection.files import read_text
from tests.support.exports import write

SIDE = 200


def image(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), np.zeros((SIDE, SIDE, 3), np.uint8))


def detections(boxes, category=0, image_id="a"):
    return [dict(image_id=image_id, category_id=category, bbox=box, score=0.9) for box in boxes]


@pytest.fixture
def score(cli):
    def run(results, data, *words):
        result = cli("score", write(Path("results.json"), results), "--data", data, *words)
        result.ap = result.record and pytest.approx(result.record["accuracy"]["ap"])
        return result

    return run


def voc(boxes, source="", extra=""):
    objects = "".join(
        f"<object><name>cup</name>{extra}<bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
        for x, y, w, h in boxes
    )
    source = source and f"<source><database>{source}</database></source>"
    return f"<annotation>{source}{objects}</annotation>"


def coco(annotations, **of_image):
    return dict(
        images=[dict(id=1, file_name="a.png", width=SIDE, height=SIDE, **of_image)],
        categories=[dict(id=1, name="cup")],
        annotations=[dict(image_id=1, category_id=1) | fields for fields in annotations],
    )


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


@pytest.mark.parametrize("flag", [{"ignore": 1}, {"attributes": {"ignore": True}}])
def test_an_ignore_flag_is_mentioned_or_honoured(score, flag):
    truth = write(
        Path("gt.json"), coco([dict(bbox=SMALL[0], ignore=0), dict(bbox=SMALL[1], **flag)])
    )
    found = detections(SMALL[:1], 1, 1)
    plain = score(found, truth)
    assert plain.ap == 51 / 101
    assert "`dataset.ignore_field ignore`" in plain.err
    honoured = score(found, truth, "dataset.ignore_field", "ignore")
    assert honoured.ap == 1
    assert "has no effect" not in honoured.err


@pytest.mark.parametrize("data", ["gt.json", "voc", "yolo"])
def test_an_ignore_field_that_no_object_has_is_mentioned(score, data):
    write(Path("gt.json"), coco([dict(bbox=SMALL[0], ignore=0)]))
    image("voc/a.png")
    write(Path("voc/a.xml"), voc(SMALL, "Unknown", "<ignore>0</ignore>"))
    image("yolo/a.png")
    write(Path("yolo/a.txt"), "0 .5 .5 .1 .1")
    mistyped = score([], data, "dataset.ignore_field", "ingore")
    assert mistyped.status == 0
    assert "no object has the field `ingore`" in mistyped.err
    assert "no object has the field" not in score([], data).err
    if data != "yolo":  # which has no named fields
        assert "Did you mean ignore?" in mistyped.err
        present_but_false = score([], data, "dataset.ignore_field", "ignore")
        assert "no object has the field" not in present_but_false.err


@pytest.mark.parametrize(("angle", "is_named"), [(30.0, True), (0.0, False)])
def test_a_rotation_is_mentioned(score, angle, is_named):
    truth = write(Path("gt.json"), coco([dict(bbox=SMALL[0], attributes=dict(rotation=angle))]))
    assert ("`rotation` is set" in score([], truth).err) == is_named
    image("d/a.png")
    cvat = f"<attributes><attribute><name>rotation</name><value>{angle}</value></attribute></attributes>"
    write(Path("d/a.xml"), voc(SMALL, "Unknown", cvat))
    assert ("`rotation` is set" in score([], "d").err) == is_named


def test_detectron2s_bbox_mode_is_honoured(score):
    truth = write(Path("gt.json"), coco([dict(bbox=[40, 40, 48, 48], bbox_mode=0)]))
    assert score(detections([[40, 40, 8, 8]], 1, 1), truth).ap == 1
    corners = detections([[40, 40, 48, 48]], 1, 1)[0] | {"bbox_mode": 0}
    assert score([corners], truth).ap == 1
    assert "bbox_mode 4 is not supported" in score([corners | {"bbox_mode": 4}], truth).err


def test_lvis_is_said_to_be_understated(score):
    truth = write(Path("gt.json"), coco([dict(bbox=SMALL[0])], neg_category_ids=[]))
    assert "has LVIS-style labels" in score([], truth).err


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
        (["images/x/a.png", "images/y/IMG_b.png"], ["labels/x/a.txt"], "labels/y/b.txt"),
    ],
)
def test_a_label_file_without_an_image_is_named(images, labels, lone):
    for name in images:
        image(Path("d", name))
    for name in (*labels, lone):
        write(Path("d", name), BOX)
    write(Path("d/notes.txt"), "3 cameras were used")
    assert open_dataset(Path("d")).labels_without_image == (str(Path("d", lone).absolute()),)


def test_labels_in_a_second_format_are_named(score):
    image("d/a.png"), image("d/b.png")
    write(Path("d/a.xml"), voc(SMALL, "Unknown"))
    write(Path("d/b.txt"), BOX)
    assert "label files in another format: 1" in score([], "d").err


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
        ("cup\n\nhat\npen\n", [0, 2], "", ["cup", "pen"], "line 2 is blank, and is not counted"),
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
    ("coco-ignore-flag", "res.json", "gt.json", 51 / 101, "dataset.ignore_field ignore"),
    ("lvis-federated", "res.json", "gt.json", 0.5, "AP will be too low"),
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
