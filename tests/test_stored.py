"""What earlier releases wrote still opens. The files in stored/ are never written again.

Their absolute paths were made relative. Nothing else in them has been changed.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from detection import Detector, Run
from detection.data.images import read_image

STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def _files(tmp_path):
    shutil.copytree(STORED / "first_release", tmp_path, dirs_exist_ok=True)


def test_a_finished_run_is_repeated_compared_and_reported(cli):
    again = cli("--config", "finished/config.yaml", "--baseline", "finished", "--max-ap-drop", 0)
    assert again.status == 0
    assert "Accuracy on 5 images: no difference" in again.out
    assert cli("report", "finished").err == ""
    assert "Precision and recall" in Path("finished/report.html").read_text()


@pytest.mark.parametrize("folder", ["stopped", "interrupted"])
def test_a_journal_is_resumed(cli, folder):
    result = cli("--resume", folder)
    assert "Resumed after 2 of 5" in result.err
    resumed, stored = (
        json.loads(Path(x, "detections.json").read_text()) for x in (folder, "finished")
    )
    assert [row["bbox"] for row in resumed] == [row["bbox"] for row in stored]


def stored_json(*parts):
    return json.loads(Path(STORED, "first_release", *parts).read_text())


@pytest.mark.parametrize("folder", ["finished", "scored", "trained"])
def test_a_run_is_scored_again_from_its_folder(cli, folder):
    accuracy, stored = cli("score", folder).record["accuracy"], stored_json(folder, "result.json")
    assert accuracy["per_class"] == stored["accuracy"]["per_class"]


def test_matches_and_analysis_are_read_without_the_dataset(cli):
    shutil.rmtree("squares")
    assert "Accuracy on 5 images: no difference" in cli("compare", "analysed", "scored").out
    for folder in ("analysed", "scored", "scenario"):
        assert cli("report", folder).status == 0
    assert "AP lost to each error type" in Path("analysed/report.html").read_text()
    assert "Scenario single-stream" in Path("scenario/report.html").read_text()


@pytest.mark.parametrize("folder", ["finished", "analysed", "scored", "scenario", "trained"])
def test_a_run_is_opened_whole_from_python_and_by_resume(cli, folder):
    run = Run.open(Run.open(folder).save("copy"))
    assert run.to_dict() == stored_json(folder, "result.json")
    assert "That run has finished" in cli("--resume", folder).out


def test_a_sweep_is_reported_whole_and_its_cases_are_runs(cli):
    shutil.rmtree("squares")
    printed = cli("report", "sweep").out
    for case in stored_json("sweep", "sweep.json")["cases"][:2]:
        record = stored_json("sweep", case["folder"], "result.json")
        (row,) = [line for line in printed.splitlines() if line.startswith(case["label"])]
        assert f"{record['accuracy']['ap']:.4f}" in row
        assert f"{record['images_per_second']:.1f}" in row
    (failure,) = Path("sweep/cases").glob("*/failure.txt")
    assert f"size 100: Failed: {failure.read_text().strip()}" in printed
    assert cli("compare", *sorted(Path("sweep/cases").glob("batch-*"))).status == 0


def test_a_stopped_training_ends_as_the_releases_unbroken_one(cli):
    result = cli("train", "--resume", "training")
    assert result.status == 0
    assert "differ" not in result.err
    assert "Accuracy on 5 images of the training split" in result.out  # it had no other images
    resumed, stored = (load_file(f"{name}/last.safetensors") for name in ("training", "trained"))
    torch.testing.assert_close(resumed, stored, atol=1e-4, rtol=1e-3)
    epochs = json.loads(Path("training/history.json").read_text())["epochs"]
    assert epochs[:1] == stored_json("training", "history.json")["epochs"]
    assert [epoch["steps"] for epoch in epochs] == [3, 6, 9]


def test_a_finished_training_is_reported_measured_and_extended(cli):
    assert cli("report", "trained").status == 0
    assert "3 epochs and 9 steps" in Path("trained/report.html").read_text()
    measured = cli("--weights", "trained/best.safetensors", "--data", "squares").record
    expected = stored_json("trained", "result.json")["accuracy"]["ap"]
    assert measured["accuracy"]["ap"] == pytest.approx(expected, abs=1e-3)
    assert cli("train", "--resume", "trained", "--epochs", 4).status == 0
    assert len(json.loads(Path("trained/history.json").read_text())["epochs"]) == 4


def test_detect_writes_the_same_json(cli):
    images = ["squares/images/val/1.png", "squares/images/val/4.png"]
    folder = cli("detect", *images, "--weights", "squares.safetensors", "--runtime", "eager").folder
    now = json.loads((folder / "detections.json").read_text())
    assert stored_json("detected", "detections.json").items() <= now.items()


def test_an_onnx_export_keeps_its_metadata_and_its_answers(cli):
    ort = pytest.importorskip("onnxruntime")
    weights = "trained/best.safetensors"
    assert (
        cli("export", "--weights", weights, "--output", "now.onnx", "--outputs", "nms").status == 0
    )
    old, new = (ort.InferenceSession(name) for name in ("small.onnx", "now.onnx"))
    before, now = (
        json.loads(x.get_modelmeta().custom_metadata_map["yolometer"]) for x in (old, new)
    )
    assert before.items() <= now.items()
    image = read_image(Path("squares/images/val/0.png"))
    _, scores, _, count = old.run(
        None, {"images": image.transpose(2, 0, 1)[None] / np.float32(255)}
    )
    expected = Detector.load(weights=weights)(image).scores
    np.testing.assert_allclose(scores[0, : count[0]], expected, atol=1e-5)
    np.testing.assert_allclose(
        Detector.load(weights="small.onnx")(image).scores, expected, atol=1e-5
    )


def test_what_the_release_did_not_give_is_left_out_with_a_word(cli):
    assert Run.open("analysed").per_image()[0]["objects"] == 2  # worked out from the dataset
    shutil.rmtree("squares")
    assert cli("report", "analysed").err == ""
    assert "so it has no operating point" in Path("analysed/report.html").read_text()
    assert "A: Release 0.1.0 gave none." in cli("compare", "analysed", "scored").out
    assert Run.open("analysed").operating_point().f1 == 1
