"""What release 0.2.0 wrote still opens. Its runs used the dataset and models of first_release/."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from detection import Run
from detection.cli.main import main

STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def _files(tmp_path):
    for release in ("first_release", "second_release"):
        shutil.copytree(STORED / release, tmp_path, dirs_exist_ok=True)


def stored_json(*parts):
    return json.loads(Path(STORED, "second_release", *parts).read_text())


@pytest.mark.parametrize("folder", ["whole", "of_onnx", "two_epochs"])
def test_a_run_is_opened_whole(cli, folder):
    shutil.rmtree("squares")
    run = Run.open(Run.open(folder).save("copy"))
    assert run.to_dict() == stored_json(folder, "result.json")
    assert run.per_image() == stored_json(folder, "review.json")["images"]
    assert run.suspected_labels() == stored_json(folder, "review.json")["suspects"]


@pytest.mark.parametrize("folder", ["whole", "of_onnx"])
def test_a_run_is_repeated_and_known_to_be_unchanged(folder):
    pytest.importorskip("onnxruntime")
    goal = 1 if folder == "whole" else 0  # five images cannot assure its --min-precision
    assert main(["--resume", folder]) == 0
    assert main(["--config", f"{folder}/config.yaml", "--no-report", "--output", "again"]) == goal
    again = Run.open("again").to_dict()
    assert (
        again["accuracy"]["per_class"]
        == stored_json(folder, "result.json")["accuracy"]["per_class"]
    )


def test_a_journal_is_resumed(cli):
    result = cli("--resume", "halfway")
    assert "Resumed after 2 of 5" in result.err
    assert result.record["accuracy"]["ap"] == stored_json("whole", "result.json")["accuracy"]["ap"]


def test_a_stopped_training_ends_as_the_releases_unbroken_one(cli):
    result = cli("train", "--resume", "one_epoch")
    assert result.status == 0
    assert "differ" not in result.err
    resumed, stored = (load_file(f"{x}/last.safetensors") for x in ("one_epoch", "two_epochs"))
    torch.testing.assert_close(resumed, stored, atol=1e-4, rtol=1e-3)


def test_a_sweep_of_models_is_reported_whole(cli):
    shutil.rmtree("squares")
    printed = cli("report", "models").out
    for case in stored_json("models", "sweep.json")["cases"]:
        record = stored_json("models", case["folder"], "result.json")
        row = next(line for line in printed.splitlines() if line.startswith(case["label"]))
        assert f"{record['accuracy']['ap']:.4f}" in row


def test_a_comparison_keeps_its_fields(cli):
    now, stored = (
        json.loads(cli("compare", "whole", "of_onnx", "--format", "json").out),
        stored_json("comparison.json"),
    )
    assert now.keys() >= stored.keys()
    assert now["accuracy"]["ap"] == stored["accuracy"]["ap"]
    assert now["latency"].keys() >= stored["latency"].keys()


@pytest.mark.parametrize("folder", ["whole", "of_onnx", "finished", "analysed"])
def test_a_run_of_either_release_gets_slices_while_its_dataset_is_there(cli, folder):
    rows = [row for row in Run.open(folder).slices() if row["by"] == "objects"]
    assert [(row["name"], row["images"]) for row in rows] == [("0", 1), ("1", 2), ("2 to 3", 2)]
    assert (
        json.loads(cli("compare", folder, folder, "--format", "json").out)["objects"]["lost"] == []
    )


def test_a_comparison_says_what_it_lacks_without_the_dataset(cli):
    shutil.rmtree("squares")
    result = cli("compare", "whole", "whole")
    assert (result.status, "lost and gained cannot be listed" in result.out) == (0, True)
