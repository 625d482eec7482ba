"""Runs every command in the manual that needs no download, on small files of the names it uses."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

from detection import Detector
from tests.docs.test_pages import PAGES
from tests.models.test_darknet_ports import save_port
from tests.support import plain_scaled, plain_ultralytics
from tests.support.squares import IMAGES, write_square_detector

_NOISY = ["The median"], ["The p99"], ["No confidence"]
_NARROW = ["model.width_multiple", 0.125, "model.depth_multiple", 0.1, "system.runtime", "eager"]
_EARLIER_RUNS = {"measuring.md": ["runs/20260101-120000-yolov4_p5"]}


def shrinking(words):
    """Keys that make a command quick. Each must have an effect on it."""
    keys = ["model.image_size", 64]
    if words[0] not in ("detect", "export"):
        keys += ["dataset.scenes", 4]
    if words[0] == "train":
        keys += ["training.epochs", 2, "training.scenes", 8, "training.image_sizes", "[]"]
    if words[0] in ("sweep", "tune") or "--benchmark" in words:
        keys += ["benchmark.seconds", 0.1, "benchmark.settle_seconds", 0]
    return keys


def commands_in(page):
    lines = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).splitlines()
    commands = [
        shlex.split(line.replace("python run.py", "yolometer"), comments=True) for line in lines
    ]
    return [
        x for x in commands if x and x[0] in ("yolometer", "torchrun") and "--download" not in x
    ]


def write_yolo(squares, folder, names, splits=("",)):
    for split in splits:
        shutil.copytree(squares.images, Path(folder, split, "images"))
        Path(folder, split, "labels").mkdir()
        for number, (width, height, side, objects) in enumerate(IMAGES):
            rows = [
                f"{int(colour == 'green')} {(x + 0.5) * side / width} {(y + 0.5) * side / height} {side / width} {side / height}"
                for colour, x, y in objects
            ]
            Path(folder, split, "labels", f"{number}.txt").write_text("\n".join(rows))
    if names:
        description = dict(path=str(Path(folder).absolute()), names=names)
        description |= {
            key: f"{split}/images" for key, split in zip(("train", "val"), splits, strict=True)
        }
        Path(folder, "data.yaml").write_text(json.dumps(description))


def label_with_own_detections(model, folder):
    """Gives a random model some true positives, so that its runs have a threshold."""
    detector = Detector.load(model, image_size=64)
    for path in (folder / "images").iterdir():
        found, sides = detector(path)[:1], cv2.imread(path).shape[1::-1]
        first, last = found.boxes.reshape(2, 2) / sides
        row = [found.labels[0], *(first + last) / 2, *(last - first)]
        with (folder / "labels" / f"{path.stem}.txt").open("a") as file:
            print("\n", *row, file=file)


def write_users_files(cli):
    """Writes the models and datasets that the manual names into the working folder."""
    squares = write_square_detector(Path.cwd())
    save_port()
    shutil.move("best.pt", "csp.pt")
    shutil.move("net.cfg", "csp.cfg")
    model = plain_scaled.Model()
    model.names = ["person", "bicycle", "car"]
    plain_scaled.save(dict(model=model), "scaled.pt")
    cli("export", "scaled.pt", "--image-size", 64, "--output", "released.safetensors")
    cli("export", "scaled.pt", "--image-size", 64, "--outputs", "decoded", "--output", "model.onnx")
    (ultralytics := plain_ultralytics.anchor_free()).names = model.names
    plain_ultralytics.save(dict(model=ultralytics), "best.pt")
    for file in (squares.cfg, squares.weights, squares.names):
        shutil.copy(file, f"net{file.suffix}")
    write_yolo(squares, "labelled", None)
    for folder in ("roboflow", "val", "coco"):
        write_yolo(squares, folder, model.names, ("train", "valid"))
    label_with_own_detections("best.pt", Path("roboflow/valid"))
    write_yolo(squares, "street", ["pedestrian", "bike", "sign"], ("train", "valid"))
    shutil.copy("roboflow/data.yaml", "data.yaml")
    for folder in ("photos", "folder", "more", "other-images"):
        shutil.copytree(squares.images, folder)
    cv2.imwrite("photo.jpg", image := cv2.imread(squares.images / "0.png"))
    video = cv2.VideoWriter("street.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 10, image.shape[:2])
    video.write(image)
    video.release()
    shutil.copy(squares.annotations, "annotations.json")
    shutil.copy(cli(*squares.words).folder / "detections.json", "results.json")


@pytest.fixture
def _users_files(cli, tmp_path, tmp_path_factory, monkeypatch):
    """Copies the files for each page. The first page writes them, because `cli` is per test."""
    base = tmp_path_factory.getbasetemp()
    original = base / "users-files"
    if not (original / "results.json").exists():  # the last that is written
        shutil.rmtree(original, ignore_errors=True)
        original.mkdir()
        with contextlib.chdir(original):
            write_users_files(cli)
    shutil.copytree(original, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    # The pages share a cache, also between xdist's workers, so that each network is compiled once.
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    monkeypatch.setenv("YOLOMETER_HOME", str(shared / "pages"))


@pytest.mark.thorough
@pytest.mark.usefixtures("_users_files")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands_in(page)], ids=lambda page: page.name
)
def test_the_commands_of_a_page(cli, page):
    for folder in _EARLIER_RUNS.get(page.name, ()):
        cli("--weights", "best.pt", "--data", "data.yaml", "--image-size", 64, "--output", folder)
    for program, *words in commands_in(page):
        words = words[: words.index(">")] if ">" in words else words
        if "--max-ap-drop" in words:  # these models are random, so they have little AP to lose
            del words[(place := words.index("--max-ap-drop")) : place + 2]
        words = [
            x for word in words for x in (sorted(Path().glob(word)) if "epoch*" in word else [word])
        ]
        if words[0] not in ("average", "compare", "report", "score"):
            is_full_size = re.search(r"yolov4_p5.yaml|graphcore_p5|demo_training", " ".join(words))
            words += shrinking(words) + _NARROW * bool(is_full_size)
        if program == "torchrun":
            command = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr",
                "127.0.0.1",
                *words,
            ]
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
            assert (done.returncode, done.stdout.count("Results are in")) == (0, 1), done.stderr
        else:
            result = cli(*words)
            # The times are noise here, and five images can show no minimum precision.
            unmet = re.findall(r"(?:FAIL|NOT CHECKED)\W+(\w+ \w+)", result.out)
            is_excused = result.status in (1, 2) and unmet in _NOISY
            is_excused |= words[0] == "tune" and "The nearest is" in result.err
            assert result.status == 0 or is_excused, (words, result.err, result.out)
            assert "Failed:" not in result.out
