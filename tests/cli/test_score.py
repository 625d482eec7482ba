"""The score command."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from detection import Run, score
from tests.support.exports import write
from tests.support.squares import CATEGORY_IDS

RESULTS = Path("results.json")


@pytest.fixture
def perfect(squares):
    truth = json.loads(squares.annotations.read_text())["annotations"]
    return [entry | {"score": 0.9} for entry in truth]


def test_a_runs_own_detections_score_what_it_scored_without_the_images(cli, squares):
    run = cli(*squares.words, "--resize", "stretch", "--limit", 4)
    assert 0 < run.record["accuracy"]["ap"] < 1
    shutil.rmtree(squares.images)
    scored = cli("score", run.folder / "detections.json", "--data", squares.data, "--limit", 4)
    assert scored.record["accuracy"] == run.record["accuracy"]
    assert "--limit" not in scored.err
    assert (scored.record["latency_ms"], scored.record["protocol"]["mode"]) == (None, "score")
    again = cli(
        "score", scored.folder / "detections.json", "--config", scored.folder / "config.yaml"
    )
    assert again.record["accuracy"] == run.record["accuracy"]


def test_a_subset_drops_the_other_images_detections(cli, squares, perfect):
    result = cli("score", write(RESULTS, perfect), "--data", squares.data, "--limit", 2)
    assert result.record["accuracy"]["ap"] == pytest.approx(1)
    assert 0 < result.record["results"]["detections"] < 7


def test_a_run_on_a_subset_is_not_scored_on_all_images(cli, squares):
    run = cli(*squares.words, "--limit", 2)
    scored = cli("score", run.folder / "detections.json", "--data", squares.data)
    assert scored.status == 2
    assert "give the same --limit" in scored.err


def test_quoted_numbers_and_a_byte_order_mark(cli, squares, perfect):
    quoted = [{k: [*map(str, v)] if k == "bbox" else str(v) for k, v in e.items()} for e in perfect]
    result = cli("score", write(RESULTS, quoted, "utf-8-sig"), "--data", squares.data)
    assert result.record["accuracy"]["ap"] == pytest.approx(1)


def test_right_boxes_under_permuted_classes_are_refused(cli):
    boxes = [
        dict(image_id=1, category_id=n % 3, bbox=[20 * n, 0, 9, 9], score=0.5) for n in range(60)
    ]
    categories = [dict(id=n, name=name) for n, name in enumerate("abc")]
    truth = write(
        Path("truth.json"),
        dict(images=[dict(id=1, file_name="a")], categories=categories, annotations=boxes),
    )
    result = cli("score", write(RESULTS, boxes), "--data", truth)
    assert "another class" not in result.err
    assert "no score is below 0.50" in result.err
    shifted = [box | {"category_id": (box["category_id"] + 1) % 3} for box in boxes]
    words = "score", write(RESULTS, shifted), "--data", truth
    refused = cli(*words)
    assert refused.status == 2
    assert "60 are detected as another class (a as b" in refused.err
    assert cli(*words, "eval.check_classes", "false").record["accuracy"]["ap"] == 0


def test_an_empty_file_scores_zero(cli, squares):
    assert cli("score", write(RESULTS, []), "--data", squares.data).record["accuracy"]["ap"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: e | {"image_id": 2}, "They seem to be the images' file names"),
        (lambda e: e | {"image_id": 55}, "image ids that .* lacks: 55"),
        (lambda e: e | {"category_id": 0}, "category ids that .* lacks: 0"),
        (lambda e: e | {"bbox": [0.1, 0.1, 0.5, 0.5]}, "seem to be normalised"),
        (lambda e: e | {"bbox": [1, 2, 3]}, "not a COCO results file"),
        (lambda e: e | {"score": float("nan")}, "not finite"),
        (lambda e: e | {"score": 1e308}, "the score 1e.308, which is far too large"),
        (lambda e: e | {"bbox": [0, 0, 1e30, 1e300]}, "the coordinate 1e.30, which is far too"),
        (lambda e: {"image_id": 100}, "missing required field"),
    ],
)
def test_a_file_that_means_something_else_is_refused(cli, squares, perfect, change, message):
    result = cli("score", write(RESULTS, [*map(change, perfect)]), "--data", squares.data)
    assert result.status == 2
    assert not Path("runs").exists()
    assert re.search(message, result.err)


@pytest.mark.parametrize("backend", ["hotcoco", "pycocotools"])
def test_dense_scenes(cli, backend):
    boxes = [dict(image_id=1, category_id=1, bbox=[20 * n, 0, 9, 9], score=0.5) for n in range(150)]
    images, categories = [dict(id=1, file_name="shelf.jpg")], [dict(id=1, name="tin")]
    truth = write(Path("truth.json"), dict(images=images, categories=categories, annotations=boxes))
    words = "score", write(RESULTS, boxes), "--data", truth, "eval.backend", backend

    standard = cli(*words, "--eval-max-detections", 100)
    assert standard.record["accuracy"]["ap"] == pytest.approx(67 / 101)
    assert "an image has 150 objects" in standard.err
    raised = cli(*words)
    assert "up to 100 and 300" in cli("compare", standard.folder, raised.folder).out
    accuracy = raised.record["accuracy"]
    figures = [accuracy[name] for name in ("ap", "ar_small", "ar_max", "ar100", "max_detections")]
    assert figures == pytest.approx([1, 1, 1, 2 / 3, 300])
    assert "cap" not in raised.err
    assert accuracy["per_class"][0]["recall"] == 1
    assert "AR300 1.0000" in raised.out


@pytest.mark.parametrize("class_map", ["green=", "*="])
def test_a_runs_folder_is_scored_again_on_its_own_images_and_classes(cli, squares, class_map):
    squares.names.write_text("red\nlime\n")
    run = cli(*squares.words, "--resize", "stretch", "--limit", 4, "--class-map", class_map)
    assert [entry["name"] for entry in run.record["accuracy"]["per_class"]] == ["red"]
    again = cli("score", run.folder)
    assert again.record["accuracy"] == run.record["accuracy"]
    assert "green" not in again.err
    repeated = cli(*shlex.split(Run.open(again.folder).command)[1:])
    assert repeated.record["accuracy"] == run.record["accuracy"]
    assert score(run.folder, squares.data).to_dict()["accuracy"] == run.record["accuracy"]


def test_a_runs_folder_names_the_classes_of_labels_that_have_no_names(cli, squares):
    Path("plain/labels").mkdir(parents=True)
    shutil.copytree(squares.images, "plain/images")
    Path("plain/labels/0.txt").write_text("0 0.125 0.125 0.25 0.25\n")
    run = cli(*squares.words, "--data", "plain")
    assert cli("score", run.folder).record["accuracy"] == run.record["accuracy"]


def test_a_new_minimum_replaces_the_runs_own(cli, squares):
    run = cli(*squares.words, "--min-precision", 0.9)
    point = cli("score", run.folder, "--min-recall", 0.4).record["accuracy"]["operating_point"]
    assert point["min_precision"] is None
    assert point["min_recall"] == 0.4


def test_a_run_is_not_replaced_by_its_own_score_nor_scored_without_accuracy(cli, squares):
    run = cli(*squares.words)
    assert "would be lost" in cli("score", run.folder, "--output", run.folder, "--force").err
    assert Run.open(run.folder).to_dict() == run.record
    assert "has no accuracy" in cli("score", cli(*squares.words, "--no-eval").folder).err


def test_the_class_map_leaves_a_class_out_of_a_results_file(cli, squares, perfect):
    for entry in perfect:
        if entry["category_id"] == CATEGORY_IDS["green"]:
            entry["bbox"] = [0, 0, 2, 3]
    words = ["score", write(RESULTS, perfect), "--data", squares.data]
    assert cli(*words).record["accuracy"]["ap"] == pytest.approx(0.5)
    without = cli(*words, "--class-map", "Green=").record
    assert without["accuracy"]["ap"] == pytest.approx(1)
    assert without["accuracy"]["operating_point"]["false_positives"] == 0
    assert without["data"]["unscored_categories"] == ["green"]
    assert "*= has no effect" in cli(*words, "--class-map", "*=").err
    assert "has no class gren" in cli(*words, "--class-map", "gren=").err
    assert "every labelled class" in cli(*words, "--class-map", "green=,red=").err


def test_the_file_that_detect_writes_is_named(cli, squares):
    found = cli("detect", squares.images, *squares.model).folder / "detections.json"
    assert "is from `detect`" in cli("score", found, "--data", squares.data).err
