"""The detect command."""

import json
import os
import resource
import shutil
import struct
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from detection import Detector
from detection.data.images import read_image
from tests.support.checks import noise

FRAMES = 30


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


def scene(column):
    """RGB, with a red square in the second row."""
    image = np.zeros((128, 128, 3), np.uint8)
    image[32:64, 32 * column : 32 * column + 32, 0] = 255
    return image


def square(column):
    return [("red", 32 * column, 32, 32 * column + 32, 64)]


def write_video(name, codec="mp4v", rate=10, frames=None):
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*codec), rate, (128, 128))
    for frame in frames or [noise(128, 128, 3, seed=n) for n in range(FRAMES)]:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return bytearray(Path(name).read_bytes())


def count_frames(path):
    capture = cv2.VideoCapture(str(shutil.copy(path, "counted.mp4")))
    return sum(1 for _ in iter(capture.grab, False))


def trimmed(content):
    """Makes an MP4's edit list show only the last of three seconds."""
    ticks = struct.unpack_from(">I", content, content.rindex(b"mdhd") + 16)[0]
    struct.pack_into(">II", content, content.rindex(b"elst") + 12, 1000, 2 * ticks)
    return content


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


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


@pytest.mark.parametrize(
    ("inference", "words", "expected"),
    [
        ({"class_conf_threshold": 0.6, "iou_threshold": 0.3}, [], (0.6, 0.3, 2)),
        ({"class_conf_threshold": 0.6, "plot_threshold": 0.1}, [], (0.6, 0.45, 2)),
        ({"class_conf_threshold": 0.6}, ["--threshold", 0.4], (0.4, 0.45, 2)),
        ({"class_conf_threshold": 0.001, "iou_threshold": 0.65}, [], (0.25, 0.45, 2)),
        ({"obj_threshold": 0.99999}, [], (0.25, 0.45, 0)),
        ({"obj_threshold": 0.99999}, ["--conf", 0.1], (0.1, 0.45, 2)),
        ({"nms_max_detections": 1}, [], (0.25, 0.45, 1)),
    ],
)
def test_a_config_files_thresholds_count_unless_they_are_the_defaults(
    cli, squares, inference, words, expected
):
    model = {"darknet_cfg": str(squares.cfg), "weights": str(squares.weights)}
    Path("my.yaml").write_text(json.dumps({"model": model, "inference": inference}))
    folder = cli("detect", squares.images / "0.png", "--config", "my.yaml", *words).folder
    found = json.loads((folder / "detections.json").read_text())
    count = len(found["files"][0]["detections"])
    assert (found["threshold"], found["iou_threshold"], count) == expected


@pytest.mark.parametrize("missing", [100_000, 300, 1], ids=["frames", "index", "last byte"])
def test_a_video_that_cannot_be_written_whole_is_a_failure(detect, squares, missing):
    write_video("clip.avi", "MJPG")
    size = (detect("clip.avi").folder / "clip.mp4").stat().st_size
    with file_size_limit(size - missing):
        result = detect("clip.avi", squares.images / "0.png", "--output", "out")
    assert result.status == 2
    assert sorted(path.name for path in Path("out").iterdir()) == ["0.png", "detections.json"]
    assert ["Cannot write out/clip.mp4" in text for text in result.found["failures"]] == [True]
    video = result.found["files"][0]
    assert (video["output"], len(video["frames"])) == (None, FRAMES)


def test_an_image_that_cannot_be_written_keeps_its_detections(detect):
    PIL.Image.fromarray(scene(1) | noise(128, 128, 3) // 32).save("a.png")
    with file_size_limit(5000):
        result = detect("a.png", "--output", "out")
    assert (result.status, os.listdir("out")) == (2, ["detections.json"])  # noqa: PTH208
    assert [(x["output"], len(x["detections"])) for x in result.found["files"]] == [(None, 1)]


def test_failures_are_told_where_the_json_cannot_be_written_either(detect, squares):
    with file_size_limit(10):
        result = detect(squares.images / "0.png", "--output", "out")
    assert (result.status, Path("out").exists()) == (2, False)
    assert "out/0.png" in result.err
    assert "out/detections.json" in result.err


def test_plots_that_cannot_be_written_are_an_error_and_leave_nothing_cut(cli, squares):
    cv2.imwrite(squares.images / "3.png", noise(512, 512, 3))
    with file_size_limit(100_000):
        result = cli(*squares.words, "--plot-output", "--output", "out")
    assert (result.status, "00003_3.jpg" in result.err) == (2, True)
    for path in Path("out/plots").glob("*.jpg"):
        assert path.read_bytes().endswith(b"\xff\xd9")


def test_frames_that_an_edit_list_hides_are_not_missing(detect):
    Path("clip.mp4").write_bytes(trimmed(write_video("clip.mp4")))
    result = detect("clip.mp4")
    assert (result.status, len(result.found["files"][0]["frames"])) == (0, 10)


def test_a_duration_beyond_the_last_frame_is_no_truncation(detect):
    """A longer sound track does this, or a last frame that is held."""
    content = write_video("clip.mkv")
    struct.pack_into(">d", content, content.index(b"\x44\x89\x88") + 3, 9000)
    Path("clip.mkv").write_bytes(content)
    result = detect("clip.mkv")
    assert result.status == 0
    assert result.found["files"][0]["frame_seconds"] == pytest.approx(np.arange(FRAMES) / 10)


@pytest.mark.parametrize("damage", ["none", "cut", "last frame cut", "blank end"])
@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "MJPG"), ("a.mkv", "mp4v"), ("a.wmv", "WMV2"), ("a.flv", "FLV1")]
)
def test_a_truncated_video_is_a_failure_and_keeps_its_frames(detect, name, codec, damage):
    content = write_video(name, codec)
    kept = {"none": len(content), "last frame cut": len(content) - 2000}.get(damage, 60_000)
    Path(name).write_bytes(content[:kept].ljust(len(content) * (damage == "blank end"), b"\0"))
    result = detect(name)
    assert (result.status, "truncated" in result.err) == ((0, False), (2, True))[damage != "none"]
    assert count_frames(result.folder / "a.mp4") == len(result.found["files"][0]["frames"])


def test_a_trimmed_video_with_lost_frames_is_a_failure(detect):
    content = trimmed(write_video("clip.mp4"))
    end = content.rindex(b"moov") - 4
    content[end * 5 // 6 : end] = bytes(end - end * 5 // 6)
    Path("clip.mp4").write_bytes(content)
    assert "truncated or damaged" in detect("clip.mp4").found["failures"][0]


def test_a_frame_rate_that_mpeg_4_cannot_state_is_rounded(detect):
    write_video("clip.avi", "MJPG", 200 / 3, [scene(0)] * 3)
    assert count_frames(detect("clip.avi").folder / "clip.mp4") == 3


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp", "a.avif"])
def test_an_animation_is_a_video(detect, name):
    first, *others = (PIL.Image.fromarray(scene(column)) for column in range(3))
    first.save(name, save_all=True, append_images=others, duration=[200, 50, 50], lossless=True)
    result = detect(name)
    (entry,) = result.found["files"]
    assert [boxes(frame) for frame in entry["frames"]] == [square(column) for column in range(3)]
    assert entry["frame_seconds"] == [0, 0.2, 0.25]
    assert count_frames(result.folder / "a.mp4") == 3


def test_every_image_of_a_folder_is_read_or_named(detect):
    Path("photos/more").mkdir(parents=True)
    image = PIL.Image.fromarray(scene(2))
    for name in ("a.gif", "b.avif", "c.jpg", "more/d.png"):
        image.save(f"photos/{name}")
    image.save("photos/e", "JPEG")
    image.save("photos/f.jpg", "MPO", save_all=True, append_images=[image.rotate(90)])
    for name in ("c.NEF", "notes.txt", "main.ts", "._c.jpg"):
        Path("photos", name).write_text("text")
    result = detect("photos")
    assert [boxes(entry["detections"]) for entry in result.found["files"]] == [square(2)] * 5
    assert (result.status, "c.NEF" in result.err, "photos/more" in result.err) == (0, True, True)

    Path("photos/g.heic").write_bytes(b"\0\0\0\x18ftypheic")
    Path("photos/h.jpg").symlink_to("gone.jpg")
    result = detect("photos")
    assert (result.status, len(result.found["files"])) == (2, 5)
    assert "g.heic is in a format that is not supported" in result.found["failures"][0]
    assert "Cannot read photos/h.jpg" in result.found["failures"][1]


def test_its_own_output_is_not_a_subfolder_to_mention(detect, squares):
    detect(squares.images, "--output", squares.images / "found")
    assert "Subfolders" not in detect(squares.images).err


def test_names_in_latin_1(detect, squares):
    folder = Path(os.fsdecode(b"\xe9t\xe9"))
    folder.mkdir()
    stem = os.fsdecode(b"caf\xe9")
    PIL.Image.fromarray(scene(1)).save(folder / f"{stem}.png")
    (folder / f"{stem}.avi").write_bytes(write_video("a.avi", "MJPG", frames=[scene(0)] * 2))
    result = detect(folder, "--output", "out")
    video, image = json.loads(Path("out/detections.json").read_text())["files"]
    assert (result.status, boxes(image["detections"])) == (0, square(1))
    assert Path(image["source"]).is_file()
    assert Path("out", image["output"]).is_file()
    assert count_frames(Path("out", video["output"])) == 2
    detector = Detector.load(squares.cfg, squares.weights)
    assert len(detector(folder / f"{stem}.png", confidence=0.5)) == 1


def test_a_path_with_an_unknown_user(detect, squares):
    assert "No image or video matches" in detect("~nouser/x").err
    assert detect(squares.images / "0.png", "--output", "~nouser/x").status == 0


def test_plots_of_an_image_named_in_latin_1(cli, squares):
    Path("set").mkdir()
    PIL.Image.fromarray(scene(1)).save(os.fsdecode(b"set/caf\xe9.png"))
    result = cli(*squares.model, "--data", "set", "--plot-output")
    (plot,) = (result.folder / "plots").glob("*.jpg")
    assert (result.status, read_image(plot).shape) == (0, (128, 128, 3))
