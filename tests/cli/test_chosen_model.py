"""A command uses the weights, the class names and the images that its user means."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from detection import Detector, Run
from detection.training import job as training

STORED = Path(__file__).parents[1] / "stored"
TRAIN = ["train", "--config", "small.cfg", "--epochs", 1, "--num-workers", 0]


@pytest.fixture
def trained(tmp_path):
    shutil.copytree(STORED / "first_release", tmp_path, dirs_exist_ok=True)
    return Path("trained")


@pytest.mark.parametrize("name", ["squares.names", "other.names", "obj.names"])
def test_a_cfg_and_its_weights_take_the_names_beside_them(cli, squares, name):
    # The dataset lists green first, and the model red.
    weights = squares.weights.rename("other.weights")
    squares.names.rename(name)
    Path("coco.names").write_text("person\nbicycle\ncar\n")
    result = cli("--config", squares.cfg, "--weights", weights, "--data", squares.data)
    assert result.record["accuracy"]["ap"] == pytest.approx(1)
    assert name in result.err
    assert Detector.load(squares.cfg, weights=weights).class_names[0] == "red"


def test_names_of_another_network_are_not_taken_and_a_doubt_is_refused(cli, squares):
    squares.names.rename("a.names")
    Path("b.names").write_text("green\nred\n")
    result = cli(*squares.model, "--data", squares.data)
    assert (result.status, "--class-name-path" in result.err) == (2, True)
    Path("b.cfg").touch()
    assert cli(*squares.model, "--data", squares.data).record["accuracy"]["ap"] == pytest.approx(1)


def test_a_trainings_config_stands_for_the_trained_model(cli, trained):
    config, best = trained / "config.yaml", trained / "best.safetensors"
    assert cli("export", "--config", config, "--no-fuse", "--output", "x.safetensors").status == 0
    torch.testing.assert_close(load_file("x.safetensors"), load_file(best), atol=0, rtol=0)
    image = "squares/images/val/0.png"
    found = [
        json.loads(
            (cli("detect", image, "--conf", 0.001, *words).folder / "detections.json").read_text()
        )
        for words in (["--config", config], ["--weights", best])
    ]
    assert found[0]["files"][0]["detections"]
    assert found[0]["files"] == found[1]["files"]
    assert cli("--config", config, "model.mode", "test").record["accuracy"]["ap"] == pytest.approx(
        Run.open(trained).ap, abs=1e-3
    )
    assert (
        Detector.load(config)(image).scores.tolist()
        == Detector.load(weights=best)(image).scores.tolist()
    )
    assert "weights: seeded" in cli("train", "--config", config, "--show-config").out
    best.unlink()
    assert "has no best.safetensors" in cli("detect", image, "--config", config).err


@pytest.mark.parametrize(
    "words", [["export", "--output", "x.safetensors"], ["detect", "squares/images/val"]]
)
def test_random_weights_are_deployed_only_on_request(cli, squares, words):
    result = cli(*words, "--config", squares.cfg)
    assert (result.status, "--weights seeded" in result.err) == (2, True)
    assert not Path("x.safetensors").exists()
    assert cli(*words, "--config", squares.cfg, "--weights", "seeded").status == 0


@pytest.mark.parametrize(
    "words", [["export", "--output", "x.safetensors"], ["detect", "squares/images/val"]]
)
def test_a_runs_config_does_not_deploy_weights_that_it_did_not_measure(cli, squares, words):
    config = cli(*squares.words).folder / "config.yaml"
    squares.weights.write_bytes(squares.weights.read_bytes()[:-4] + b"\0\0\x80?")
    result = cli(*words, "--config", config)
    assert (result.status, "has changed since the run" in result.err) == (2, True)
    assert cli(*words, "--config", config, "--weights", squares.weights).status == 0


def write_splits(train, val):
    """Each split lists the shades of its images."""
    for split, shades in {"train": train, "val": val}.items():
        for kind in ("images", "labels"):
            Path("set", kind, split).mkdir(parents=True)
        for shade in shades:
            cv2.imwrite(f"set/images/{split}/{shade}.png", np.full((32, 32, 3), shade, np.uint8))
            Path(f"set/labels/{split}/{shade}.txt").write_text("0 0.5 0.5 0.25 0.25\n")
    Path("set/data.yaml").write_text("train: images/train\nval: images/val\nnames: [red, green]\n")


@pytest.mark.parametrize(
    ("train", "val", "words", "counts"),
    [
        (range(6), range(4, 8), [], (4, 4)),
        (range(10), range(10), [], (9, 1)),
        (range(20), range(20), ["--limit", 2], (2, 2)),
    ],
)
@pytest.mark.usefixtures("trained")
def test_no_validation_image_is_trained_on(cli, monkeypatch, train, val, words, counts):
    plans, plan_training = [], training.plan_training
    monkeypatch.setattr(
        training, "plan_training", lambda *x: plans.append(plan_training(*x)) or plans[-1]
    )
    write_splits(train, val)
    result = cli(*TRAIN, "--data", "set/data.yaml", *words)
    assert cli("train", "--resume", result.folder, "--epochs", 2).status == 0
    for plan in plans:
        learnt, scored = (
            {int(sample.read()[0, 0, 0]) for sample in dataset.samples}
            for dataset in (plan.data.training, plan.data.validation)
        )
        assert not learnt & scored
        assert (len(learnt), len(scored)) == counts
    assert "training split" not in result.out


def test_a_score_on_a_training_split_is_called_that(cli, squares):
    write_splits([1, 2], [3, 4])
    words = [*squares.model, "--class-name-path", squares.names, "--data", "set/data.yaml"]
    result = cli(*words, "--split", "train", "--output", "a", "report.html", "true")
    assert result.record["data"]["training_split"]
    shown = [
        result.out,
        Path("a/report.html").read_text(),
        repr(Run.open("a")),
        cli("score", "a").out,
    ]
    other = cli(*words, "--split", "train").folder
    shown += [cli("compare", "a", other).out, cli("report", "a", other).out]
    assert ["training split" in text for text in shown] == [True] * len(shown)
    assert "training split" not in cli(*words).out


def test_int8_layers_are_not_chosen_on_the_images_that_are_scored(cli, squares):
    pytest.importorskip("nncf")
    words = [*squares.words, "--precision", "int8", "--runtime", "onnxruntime"]
    words += ["--calibration", squares.data, "--int8-max-loss", 0.5]
    refused = cli(*words)
    assert (refused.status, "on 5 of the images" in refused.err) == (2, True)
    apart = cli(*words, "--limit", 2)
    assert (apart.status, "Left 2 images out of the calibration" in apart.err) == (0, True)


def test_the_numbers_that_export_writes_for_no_names_are_no_names(cli, squares):
    squares.names.unlink()
    assert cli("export", *squares.model, "--output", "out.weights").status == 0
    assert Detector.load("out.cfg", weights="out.weights").model.class_names is None
