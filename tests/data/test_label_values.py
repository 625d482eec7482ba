"""Absurd numbers, values of the wrong type, and file names that are not UTF-8."""

import json
import os
from pathlib import Path

import pytest

from tests.data.label_files import coco, detections, image, voc
from tests.support import exports
from tests.support.exports import write

BOX = [20, 30, 40, 50]


@pytest.mark.parametrize(
    ("key", "field", "value"),
    [
        ("images", "width", 1e30),
        ("images", "height", "1e30"),
        ("images", "file_name", ["a.png"]),
        ("images", "neg_category_ids", 3),
        ("categories", "name", {"en": "cup"}),
        ("annotations", "bbox", [20, 30, 1e30, 50]),
        ("annotations", "bbox", [20, 30, True, 50]),
        ("annotations", "bbox", [20, 30, 1e6, 1e6]),
        ("annotations", "area", 1e30),
        ("annotations", "iscrowd", float("nan")),
    ],
)
def test_an_absurd_value_in_a_coco_file_is_refused_with_its_place(score, key, field, value):
    content = coco([dict(bbox=BOX)])
    content[key][0][field] = value
    result = score(detections([BOX], 1, 1), write(Path("gt.json"), content))
    assert result.status == 2
    assert f"gt.json: {key}[0] cannot be used" in result.err
    assert field in result.err


@pytest.mark.parametrize(
    ("old", "new", "tag"),
    [
        ("<source>", "<size><width>1e30</width><height>200</height></size><source>", "<width>"),
        ("<xmax>60", "<xmax>1e30", "<xmax>"),
    ],
)
def test_an_absurd_number_in_a_voc_file_is_refused_with_its_place(score, old, new, tag):
    image("d/a.png")
    write(Path("d/a.xml"), voc([BOX], "Unknown").replace(old, new))
    result = score(detections([BOX], "cup"), "d")
    assert (result.status, "a.xml" in result.err, tag in result.err) == (2, True, True)


@pytest.mark.parametrize("on_disk", ["caf\u00e9".encode("latin-1"), "cafe\u0301".encode()])
@pytest.mark.parametrize("data", ["gt.json", "list.txt", "images"])
def test_a_dataset_runs_however_its_file_names_are_encoded(cli, squares, on_disk, data):
    content, name = json.loads(squares.annotations.read_text()), os.fsdecode(on_disk)
    folder = Path(name)
    try:
        exports.link_images(content, squares.images, folder / "images")
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    (folder / "images/2.png").rename(folder / f"images/{name}.png")
    (renamed,) = [entry for entry in content["images"] if entry["file_name"] == "2.png"]
    renamed["file_name"] = "caf\u00e9.png"
    write(folder / "gt.json", content)
    exports.write_labels(content, ["red", "green"], folder / "labels")
    listed = "\n".join(f"images/{entry['file_name']}" for entry in content["images"])
    write(folder / "list.txt", listed, "latin-1")
    first = cli(*squares.words, "--data", folder / data, "--plot-output")
    assert first.status == 0, first.err
    again = cli("score", first.folder / "detections.json", "--data", folder / data)
    assert again.status == 0, again.err
    for accuracy in (first.record["accuracy"], again.record["accuracy"]):
        assert accuracy["ap"] == pytest.approx(1)
        assert sum(row["objects"] for row in accuracy["per_class"]) == 7
