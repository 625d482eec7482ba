"""The detect command."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from detection.data.images import read_image


@pytest.fixture
def detect(cli, squares):
    def run(*words):
        result = cli("detect", *words, *squares.model, "--class-name-path", squares.names)
        if result.folder:
            result.found = json.loads((result.folder / "detections.json").read_text())
        return result

    return run


def boxes(detections):
    return sorted((entry["name"], *map(round, entry["box"])) for entry in detections)


def test_an_image_gets_its_boxes_drawn_and_listed(detect, squares):
    result = detect(squares.images / "2.png")
    (entry,) = result.found["files"]
    assert boxes(entry["detections"]) == [("red", 96, 192, 192, 288)]
    assert "2.png: 1 red" in result.out
    changed = (read_image(result.folder / "2.png") != read_image(squares.images / "2.png")).any(2)
    assert changed[240, 96]
    assert not changed[240, 140]
    assert changed[184, 110]


def test_folders_and_patterns_give_each_file_once_under_its_own_name(detect, squares):
    Path("größer/deep").mkdir(parents=True)
    shutil.copy(squares.images / "0.png", "größer/deep/0.PNG")
    (squares.images / "notes.txt").write_text("")
    result = detect(squares.images, "größer/**/*", squares.images / "1.png")
    names = [entry["output"] for entry in result.found["files"]]
    assert names == ["0.png", "1.png", "2.png", "3.png", "4.png", "0-2.png"]
    assert [len(entry["detections"]) for entry in result.found["files"]] == [2, 3, 1, 1, 0, 2]


def test_the_thresholds_are_for_display_unless_given(detect, squares):
    found = detect(squares.images / "0.png").found
    assert (found["threshold"], found["iou_threshold"]) == (0.25, 0.45)
    found = detect(squares.images / "0.png", "--threshold", 1e-5, "--iou-threshold", 0.65).found
    assert (len(found["files"][0]["detections"]), found["iou_threshold"]) == (4 + 14 * 2, 0.65)


def test_a_video_keeps_its_frames_and_rate(detect):
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 12, (128, 128))
    for column in range(4):
        frame = np.zeros((128, 128, 3), np.uint8)
        frame[32:64, 32 * column : 32 * column + 32, 2] = 255
        writer.write(frame)
    writer.release()
    result = detect("clip.avi")
    frames = [boxes(frame) for frame in result.found["files"][0]["frames"]]
    assert frames == [[("red", 32 * i, 32, 32 * i + 32, 64)] for i in range(4)]
    written = cv2.VideoCapture(str(result.folder / "clip.mp4"))
    assert (written.get(cv2.CAP_PROP_FRAME_COUNT), written.get(cv2.CAP_PROP_FPS)) == (4, 12)


@pytest.mark.parametrize("name", ["bad.jpg", "bad.mp4"])
def test_a_bad_file_does_not_cost_the_others(detect, squares, name):
    Path(name).write_text("not a picture")
    result = detect(name, squares.images / "0.png")
    assert (result.status, len(result.found["files"])) == (2, 1)
    assert f"1 of 2 files failed. {name} is not" in result.err


def test_sources_are_never_overwritten(detect, squares):
    before = (squares.images / "0.png").read_bytes()
    result = detect(squares.images, "--output", squares.images)
    assert (result.status, (squares.images / "0.png").read_bytes()) == (2, before)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give detect an image"),
        (["*.gif"], "No image or video matches"),
        (["squares"], "subfolders"),
    ],
)
def test_nothing_to_look_at(detect, words, message):
    result = detect(*words)
    assert result.status == 2
    assert message in result.err
