"""Suspected labels, on faults that are planted."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pycocotools.mask import iou

from detection import Run, score
from detection.evaluation import overlaps
from tests.support.scored import results, write_truth

BOX = [100, 100, 200, 200]


def suspects(objects, found, scale=1.0):
    """Image 0 has these, and ten more images have a label that the detector confirms."""
    objects = [(0, *label) for label in objects] + [(n, 1, BOX) for n in range(1, 11)]
    found = [(0, *row) for row in found] + [(n, 1, BOX, 0.25 + n / 20) for n in range(1, 11)]
    found += [(1, 2, [0, 0, 9, 9], 0.001)]
    rows = results([(*row[:3], row[3] * scale) for row in found])
    return score(rows, write_truth(objects, range(11))).suspected_labels()


@pytest.mark.parametrize("scale", [1, 0.3])
@pytest.mark.parametrize(
    ("objects", "found", "expected"),
    [
        ([], [(2, BOX, 0.9)], dict(kind="missing_label", label=None, other_class="b", x2=300)),
        ([(1, BOX)], [(2, BOX, 0.9)], dict(kind="wrong_class", label="a", other_class="b")),
        ([(1, [150, 140, 200, 200])], [(1, BOX, 0.9)], dict(kind="bad_box", x1=150, other_x1=100)),
        ([(1, BOX), (1, [102, 100, 200, 200])], [(1, BOX, 0.9)], dict(kind="duplicate", x1=102)),
        ([(2, BOX), (1, BOX)], [(1, BOX, 0.9)], dict(kind="duplicate", label="b", other_class="a")),
    ],
)
def test_each_kind_is_listed_once(objects, found, expected, scale):
    (row,) = suspects(objects, found, scale)
    assert row["image_id"] == 0
    assert {key: row[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("objects", "found"),
    [
        ([(1, BOX)], [(1, [105, 95, 200, 205], 0.9)]),
        ([(1, BOX)], [(1, BOX, 0.9), (2, BOX, 0.5), (1, [120, 130, 200, 200], 0.4)]),
        ([(1, [0, 0, 500, 500], dict(iscrowd=1))], [(1, BOX, 0.9)]),
        ([(1, BOX)], []),
        ([], [(1, [5, 5, 0, 0], 0.35)]),
    ],
    ids=["close", "second guesses", "in a crowd", "only missed", "empty box"],
)
def test_what_is_explained_is_not_suspected(objects, found):
    assert suspects(objects, found) == []


def test_a_label_of_a_class_that_the_model_lacks_is_not_suspected():
    truth = write_truth([(1, 1, BOX), (2, 2, BOX)], [1, 2])
    found = {f"{n}.jpg": ([[100, 100, 300, 300]], [s], [0]) for n, s in ((1, 0.3), (2, 0.6))}
    rows = score(found, truth, class_names=["a"], class_map={"*": ""}).suspected_labels()
    assert [row["kind"] for row in rows if row["label"] or row["score"] >= 0.5] == []


@pytest.mark.parametrize("seed", range(3))
def test_overlaps_equal_pycocotools(seed, monkeypatch):
    monkeypatch.setattr(overlaps, "_PAIRS_AT_ONCE", 17)
    random = np.random.default_rng(seed)
    images = [np.sort(random.integers(9, size=count)) for count in (60, 25)]
    xywh = [random.integers(0, 12, (len(image), 4)).astype(float) for image in images]
    a, b = (overlaps.Boxes.of(i, i, boxes) for i, boxes in zip(images, xywh, strict=True))
    pairs, same_image = overlaps.Overlaps.of(a, b), images[0][:, None] == images[1]
    for values, is_crowd in ((pairs.iou, 0), (pairs.inside, 1)):
        table = np.zeros(same_image.shape)
        table[pairs.first, pairs.second] = values
        np.testing.assert_allclose(table, iou(*xywh, [is_crowd] * 25) * same_image)


def test_faults_planted_in_coco_come_first(cli, reference):
    """Among objects that the detector finds: of the others it can know nothing."""
    content = json.loads((reference / "coco/annotations/instances_val2017.json").read_text())
    file = reference / "evaluator/yolo-fastest-1.1-xl_results.json"
    confident = [x for x in json.loads(file.read_text()) if x["score"] > 0.5]

    def is_found(label):
        in_image = [
            x["bbox"]
            for x in confident
            if all(x[key] == label[key] for key in ("image_id", "category_id"))
        ]
        return in_image and iou(in_image, [label["bbox"]], [0]).max() > 0.6

    large = [x for x in content["annotations"] if x["area"] > 96**2 and is_found(x)]
    planted = np.random.default_rng(0).choice(large, 15, replace=False).tolist()
    for label in planted[10:]:
        label["category_id"] = 90 if label["category_id"] != 90 else 1
    content["annotations"] = [x for x in content["annotations"] if x not in planted[:10]]
    Path("truth.json").write_text(text := json.dumps(content))
    folder = cli("score", file, "--data", "truth.json").folder
    rows = list(csv.DictReader((folder / "suspected_labels.csv").read_text().splitlines()))
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True)

    def kinds_on(label):
        for row in rows[:40]:
            x1, y1, x2, y2 = (float(row[key]) for key in ("x1", "y1", "x2", "y2"))
            is_on = iou([[x1, y1, x2 - x1, y2 - y1]], [label["bbox"]], [0]).max() >= 0.5
            if is_on and int(row["image_id"]) == label["image_id"]:
                yield row["kind"]

    assert sum("missing_label" in kinds_on(label) for label in planted[:10]) >= 9
    assert sum("wrong_class" in kinds_on(label) for label in planted[10:]) == 5
    assert Path("truth.json").read_text() == text


def test_the_report_crops_them_and_the_rows_outlive_the_labels(cli, squares):
    text = squares.annotations.read_text()
    squares.annotations.write_text(text.replace('"category_id": 3', '"category_id": 8', 1))
    folder = cli(*squares.words, "report.html", True).folder
    page = (folder / "report.html").read_text()
    assert page.count('alt="A suspected label in 0.png"') == 1
    assert "Possibly wrong class: labelled red, detected as green" in page
    shutil.rmtree(squares.data)
    (row,) = Run.open(folder).suspected_labels()
    assert [row[key] for key in ("image_id", "x1", "y1", "x2", "y2")] == [100, 96, 32, 128, 64]
