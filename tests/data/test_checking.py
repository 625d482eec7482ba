"""The check before inference, and --skip-bad."""

import json

import cv2
import numpy as np
import pytest

from tests.support import exports
from tests.support.checks import noise


@pytest.fixture
def edit(squares):
    def apply(change):
        content = json.loads(squares.annotations.read_text())
        change(content["annotations"])
        squares.annotations.write_text(json.dumps(content))

    return apply


@pytest.fixture
def faulty(squares, edit):
    (squares.images / "0.png").unlink()
    (squares.images / "3.png").write_bytes((squares.images / "3.png").read_bytes()[:-40])
    cv2.imwrite(squares.images / "4.png", noise(9, 9, 3))
    edit(
        lambda objects: objects.extend(
            [objects[5] | {"category_id": 77}, objects[5] | {"image_id": 5}]
        )
    )
    return squares


def test_all_faults_are_reported_at_once(cli, faulty, edit, tmp_path):
    edit(
        lambda objects: objects.extend(
            objects[5] | {"bbox": [9, 9, width, 9]} for width in (0, -1, 400)
        )
    )
    result = cli(*faulty.words)
    assert result.status == 2
    assert not (tmp_path / "runs").exists()
    for line in (
        "missing images: 1", "0.png", "unreadable images: 1", "3.png is not an image",
        "4.png is 9 x 9, but its annotation says 128 x 128", "category_id 77 in 2.png",
        "image_id 5", "boxes without area: 2", "outside their image: 1", "--skip-bad",
    ):  # fmt: skip
        assert line in result.err


def test_skipped_images_count_as_missed_and_are_recorded(cli, faulty):
    result = cli(*faulty.words, "--skip-bad", "--plot-output")
    green, red = result.record["accuracy"]["per_class"]
    assert (green["recall"], red["recall"]) == pytest.approx((1 / 3, 3 / 4))
    assert list(result.record["data"]["skipped_images"]) == ["0.png", "3.png", "4.png"]
    assert "Counted as having no detections: 3 bad images" in result.out
    assert result.record["data"]["images"] == 5
    assert result.record["data"]["subset"] is False


def test_doubtful_boxes_are_scored_as_they_are_with_a_notice(cli, squares, edit):
    edit(lambda objects: objects.extend([objects[5] | {"bbox": [9, 9, 400, 9]}, objects[5]]))
    result = cli(*squares.words)
    assert result.record["accuracy"]["per_class"][1]["recall"] == pytest.approx(4 / 6)
    assert [finding["count"] for finding in result.record["data"]["findings"]] == [1, 1]
    assert "400 x 9 at (9, 9) in 2.png (192 x 384)" in result.err


def test_fractions_in_a_coco_file_are_named(cli, squares, edit):
    edit(
        lambda objects: [
            entry.update(bbox=[value / 512 for value in entry["bbox"]]) for entry in objects
        ]
    )
    assert "normalised (0 to 1). This format needs pixels" in cli(*squares.words).err


@pytest.mark.parametrize("style", ["list_without_names", "roboflow_polygons"])
def test_labels_that_count_classes_from_1_are_an_error(cli, squares, tmp_path, style):
    content = json.loads(squares.annotations.read_text())
    data = exports.LOSES_CROWDS[style](content, squares.images, tmp_path / "d", ["red", "green"])
    label = next((tmp_path / "d").rglob("2.txt"))
    label.write_text("2 0.5 0.5 0.1 0.1")
    result = cli(*squares.words, "--data", data)
    assert result.status == 2
    assert "objects of unknown classes: 1" in result.err


def test_names_that_cannot_be_matched_can_be_mapped(cli, squares):
    squares.names.write_text("crimson\ngreen\n")
    result = cli(*squares.words)
    assert result.status == 2
    assert "The model's: crimson. The dataset's: red" in result.err
    assert "--class-map 'red=crimson'" in result.err
    assert (
        len(cli(*squares.words, "--class-map", "Red=crimson").record["accuracy"]["per_class"]) == 2
    )
    for pairs in ("red=", "*="):
        assert cli(*squares.words, "--class-map", pairs).record["data"]["unscored_categories"] == [
            "red"
        ]
    assert (
        "the dataset has no class crimson" in cli(*squares.words, "--class-map", "crimson=red").err
    )
    reversed_pair = "model.class_names", "crimson,green", "--class-map", "crimson=red"
    assert "Did you mean red=crimson?" in cli(*squares.words, *reversed_pair).err


def test_output_that_is_not_finite_is_an_error_and_no_score(cli, squares, runtime):
    data = squares.weights.read_bytes()
    squares.weights.write_bytes(data[:20] + np.full(len(data) // 4 - 5, 3e38, "<f4").tobytes())
    result = cli(*squares.words, "--runtime", runtime)
    assert (result.status, result.out) == (2, "")
    assert "not finite" in result.err


def test_damage_inside_a_file_stops_the_run_until_it_is_mended_or_skipped(cli, squares):
    path = squares.images / "3.png"
    intact, jpeg = path.read_bytes(), bytearray(cv2.imencode(".jpg", cv2.imread(path))[1])
    jpeg[jpeg.index(b"\xff\xc4") + 5] = 255  # in a Huffman table, which only decoding reads
    path.write_bytes(jpeg)
    for folder in ("fixed", "skipped"):
        result = cli(*squares.words, "--output", folder, "--num-workers", 2)
        assert (result.status, result.err.count("\n")) == (2, 1)
        assert "3.png is not an image" in result.err
        assert f"--resume {folder}" in result.err
    assert list(cli("--resume", "skipped", "--skip-bad").record["data"]["skipped_images"]) == [
        "3.png"
    ]
    path.write_bytes(intact)
    assert cli("--resume", "fixed").record["accuracy"]["ap"] == pytest.approx(1)
