"""Datasets as people have them: the same score, or a message that names the cause."""

import json
import shutil
from pathlib import Path

import pytest

from detection import InputError
from detection.data.class_names import coco_names
from detection.data.formats.layouts import open_dataset
from detection.data.formats.paths import locate_all
from detection.data.formats.yolo_labels import read_yolo_labels
from detection.utils.files import read_json, read_yaml
from tests.support import exports
from tests.support.exports import write

STYLES = exports.KEEPS_CROWDS | exports.LOSES_CROWDS
QUICK = ("label_studio", "data_yaml_with_a_map", "voc_devkit")


@pytest.fixture
def exported(squares, tmp_path):
    def export(name):
        content = json.loads(squares.annotations.read_text())
        return STYLES[name](content, squares.images, tmp_path / "export", ["red", "green"])

    return export


@pytest.mark.parametrize("name", STYLES)
def test_each_style_scores_one_and_can_be_repeated(cli, squares, exported, name):
    first = cli(*squares.words, "--data", exported(name))
    assert first.status == 0, first.err
    accuracy, data = first.record["accuracy"], first.record["data"]
    assert (accuracy["ap"], accuracy["images"], data["findings"]) == (pytest.approx(1), 5, [])
    assert sum(entry["objects"] for entry in accuracy["per_class"]) == 7
    assert data["layout"] in first.out
    assert cli("--config", first.folder / "config.yaml").record["data"] == data


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.thorough) for n in STYLES]
)
def test_each_style_of_the_photographs_scores_the_known_ap(
    cli, reference, built_engine, tmp_path, name
):
    coco, model = reference / "coco", reference / "darknet" / "yolo-fastest-1.1-xl"
    content = json.loads((coco / "annotations" / "instances_val2017.json").read_text())
    data = STYLES[name](content, coco / "images" / "val2017", tmp_path / "export", coco_names())
    result = cli("--config", f"{model}.cfg", "--weights", f"{model}.weights", "--data", data)
    expected = (0.198584, 0.379495) if name in exports.KEEPS_CROWDS else (0.197851, 0.377272)
    accuracy = result.record["accuracy"]
    assert (accuracy["ap"], accuracy["ap50"]) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("untidy_ids", ("picture 9997", 8)),
        ("label_studio", (2, 1)),
        ("data_yaml_with_a_map", (2, 1)),
        ("voc_devkit", (2, "red")),
    ],
)
def test_detections_keep_the_users_ids(cli, squares, exported, name, expected):
    folder = cli(*squares.words, "--data", exported(name)).folder
    found = json.loads((folder / "detections.json").read_text())
    assert [(e["image_id"], e["category_id"]) for e in found if e["bbox"][3] == 96] == [expected]


@pytest.mark.parametrize("part", ["images/val", "labels/val", "images"])
def test_any_folder_of_a_split_will_do(exported, part):
    inventory = open_dataset(exported("bare_folder_with_splits") / part)
    assert sum(len(entry.annotations) for entry in inventory.entries) == 7


def test_a_split_is_chosen_or_the_choices_are_listed(exported):
    folder = exported("roboflow")
    assert (open_dataset(folder).split, open_dataset(folder, "test").split) == ("valid", "test")
    with pytest.raises(InputError, match="no unique split named dev"):
        open_dataset(folder, "dev")
    shutil.rmtree(folder / "valid")
    with pytest.raises(InputError, match=r"Choose one with --split.*test \(.*train \("):
        open_dataset(folder)


@pytest.mark.parametrize("part", ["valid", "valid/images"])
def test_a_splits_folder_finds_the_names_above_it(exported, part):
    inventory = open_dataset(exported("roboflow_polygons") / part)
    assert [category.name for category in inventory.categories] == ["green", "red"]


@pytest.mark.parametrize(
    ("files", "split"),
    [
        (
            [
                "images/a.png",
                "images/b.png",
                "labels/a.txt",
                "autosplit_val.txt",
                "autosplit_train.txt",
            ],
            "val",
        ),
        (["val_images/a.png", "val_labels/a.txt", "train_images/b.png"], "val"),
        (["images/eval/a.png", "labels/eval/a.png.txt", "images/training/b.png"], "eval"),
        (["a.png", "a.txt", "@eaDir/a.png/thumb.png", "c.png/d"], ""),
    ],
)
def test_less_usual_layouts(files, split):
    texts = {"autosplit_val.txt": "./images/a.png", "autosplit_train.txt": "./images/b.png"}
    for name in files:
        write(Path("d", name), texts.get(name, "0 0.5 0.5 0.1 0.1"))
    inventory = open_dataset(Path("d"))
    assert (inventory.split, [len(entry.annotations) for entry in inventory.entries]) == (
        split,
        [1],
    )


def test_files_that_are_passed_over_are_named():
    for name in ("a.png", "a.jpg", "b.heic", "a.json"):
        write(Path("d", name), "")
    assert "not read: a.json" in open_dataset(Path("d")).layout
    inventory = open_dataset(write(Path("d/a.txt"), "").parent)
    assert len(inventory.unopened_images) == 1


def test_unlabelled_images_give_latency_only(cli, squares):
    result = cli(*squares.words, "--data", squares.images)
    assert (result.record["accuracy"], result.record["latency_ms"]["total"]["count"]) == (None, 5)
    assert "no annotations" in result.out


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    for name in ("val/1.jpg", "val/2.jpg", "3.jpg", "train/3.jpg"):
        write(tmp_path / name, "")
    found = locate_all([f"/old/val/{n}.jpg" for n in (1, 2, 3)], [tmp_path])
    assert found == [tmp_path / "val" / f"{n}.jpg" for n in (1, 2, 3)]
    assert not any(map(Path.exists, locate_all(["a/3.jpg", "b/3.jpg"], [tmp_path])))


def test_a_difficult_object_is_neither_needed_nor_wrong(cli, squares, exported):
    folder = exported("voc_beside_the_images")
    unfound = "<xmin>0</xmin><ymin>0</ymin><xmax>90</xmax><ymax>90</ymax>"
    text = (
        (folder / "2.xml")
        .read_text()
        .replace("<bndbox><xmin>96", "<difficult>1</difficult><bndbox><xmin>96")
    )
    hard = f"<object><name>red</name><difficult>1</difficult><bndbox>{unfound}</bndbox></object>"
    write(folder / "2.xml", text.replace("</annotation>", f"{hard}</annotation>"))
    for backend in ("hotcoco", "pycocotools"):
        accuracy = cli(*squares.words, "--data", folder, "eval.backend", backend).record["accuracy"]
        red = accuracy["per_class"][1]
        assert (accuracy["ap"], red["objects"], red["f1"]) == (pytest.approx(1), 3, 1)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1 0.5 0.25 0.2 0.1", "utf-8-sig"),
        ("\r\n 1\t.5\t2.5e-1  0.2 0.1 \r\n\r\n", "utf-16"),
        ("# größe\n1.0 0,5 0,25 0,2 0,1 # a note", "cp1252"),
        ("1,0.5,0.25,0.2,0.1", "ascii"),
        ("1, 0.5, 0.25, 0.2, 0.1,", "ascii"),
        ("1;0,5;0,25;0,2;0,1", "ascii"),
        ("1 0.4 0.2 0.6 0.25 0.5 0.3", "ascii"),
    ],
)
def test_a_label_file_as_people_save_it(text, encoding):
    (annotation,) = read_yolo_labels(write(Path("a.txt"), text, encoding))
    assert (annotation.category, annotation.box) == (1, pytest.approx((0.4, 0.2, 0.2, 0.1)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 320 240 50 40", "look like pixels"),
        ("cat 0.5 0.5 0.1 0.1", "'cat' is not a number"),
        ("0 0.5 0.5 0.1", "it has 4 values"),
        ("0 0.5 0.5 0.1 0.1 0.9", "a detection and not a label"),
        ("0.5 0.5 0.1 0.1 2", "a class index"),
        ("-1 0.5 0.5 0.1 0.1", "a class index"),
        ("0 nan 0.5 0.1 0.1", "'nan' is not a number"),
    ],
)
def test_a_faulty_label_is_named_with_its_line(line, message):
    with pytest.raises(InputError, match=f"a.txt, line 2: .*{message}"):
        read_yolo_labels(write(Path("a.txt"), f"0 0.5 0.5 0.1 0.1\n{line}\n"))


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "message"),
    [
        ("roboflow_polygons", "data.yaml", "nc: 2", "nc: 3", "nc is 3, but there are 2 names"),
        ("roboflow_polygons", "data.yaml", "- red", "- no", "name 1 as text"),
        ("roboflow_polygons", "data.yaml", "../valid/images", "gone", "names gone, and there is no such"),
        ("darknet_from_windows", "obj.data", "= 2", "= 80", "classes is '80', but there are 2"),
        ("voc_beside_the_images", "0.xml", "</annotation>", "", "0.xml is not a Pascal VOC"),
        ("voc_beside_the_images", "0.xml", "<name>red</name>", "", "has no name"),
        ("voc_beside_the_images", "0.xml", "<annotation>", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>', "entities"),
        ("label_studio", "result.json", '"categories"', '"classes"', "no list 'categories'"),
        ("label_studio", "result.json", '"bbox": [0, ', '"bbox": [', r"annotations\[0\].*bbox must be"),
        ("label_studio", "result.json", '"bbox": [0, ', '"bbox": [NaN, ', "not finite"),
        ("label_studio", "result.json", '"images": [{"id": 0', '"images": [{"id": 1', "several images have the id 1"),
        ("label_studio", "result.json", '"annotations": [', '"annotations": [null, ', r"annotations\[0\] cannot be used"),
        ("label_studio", "result.json", "]}", "", "not valid JSON"),
    ],
)  # fmt: skip
def test_a_faulty_description_names_the_cause(exported, name, file, old, new, message):
    data, path = exported(name), Path("export", file)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        open_dataset(data)


BOMB = "a0: &a0 {k: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 30)
)


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_yaml, BOMB, "its aliases stand for more than"),
        (read_yaml, "a: &a [*a]", "contains itself"),
        (read_yaml, "[" * 5000, "levels deep"),
        (read_yaml, "#" * 3_000_000, "limit of 2 MB"),
        (read_json, "[" * 100_000, "levels deep"),
    ],
    ids=["aliases", "cycle", "deep yaml", "large", "deep json"],
)
def test_limits_are_stated(read, text, message):
    with pytest.raises(InputError, match=message):
        read(write(Path("file"), text))
