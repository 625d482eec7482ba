"""The main command from end to end, on a detector whose right answers are known."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from detection.data.images import read_image
from tests.conftest import ROOT
from tests.support.checks import NARROW_WORDS


def detections(result):
    return json.loads((result.folder / "detections.json").read_text())


@pytest.mark.parametrize("batch", [1, 3])
def test_a_perfect_detector_scores_one_with_the_users_own_ids(cli, squares, runtime, batch):
    result = cli(*squares.words, "--runtime", runtime, "--micro-batch-size", batch, "--verbose")
    record = result.record
    assert (result.status, result.err) == (0, "")
    assert record["accuracy"]["ap"] == pytest.approx(1)
    assert record["runtime"]["name"] == runtime
    assert record["batch_sizes"] == ([1] * 5 if batch == 1 else [3, 2])

    def boxes(entries):
        return sorted((e["image_id"], e["category_id"], *map(round, e["bbox"])) for e in entries)

    truth = json.loads(squares.annotations.read_text())["annotations"]
    assert boxes(detections(result)) == boxes(truth)
    assert "AP    1.0000" in result.out
    assert ["red", "4", *["1.000"] * 6] in [line.split() for line in result.out.splitlines()]


def test_the_record_has_the_documented_shape(cli, squares):
    record = cli(*squares.words, "--threads", 1, "--cpu").record
    assert record["schema"] == 1
    assert (
        record["runtime"].items() >= {"precision": "single", "device": "cpu", "threads": 1}.items()
    )
    assert list(record["latency_ms"]) == ["preprocess", "network", "postprocess", "total"]
    *stages, total = (stage["samples"] for stage in record["latency_ms"].values())
    np.testing.assert_allclose(np.sum(stages, axis=0), total, atol=1e-3)
    assert record["images_per_second"] == pytest.approx(5000 / sum(total), rel=1e-3)
    assert record["latency_ms"]["total"]["p90"] is None
    assert record["model"]["parameters"] == 7 * (3 * 32 * 32 + 1)
    assert record["data"]["class_matching"] == "by name"
    assert record["protocol"]["iou_threshold"] == 0.65
    assert record["environment"]["versions"]["torch"]
    assert record["peak_memory_mb"] > 50


def test_swapped_names_score_zero(cli, squares):
    squares.names.write_text("green\nred\n")
    assert cli(*squares.words).record["accuracy"]["ap"] == 0


def test_no_detections_score_zero(cli, squares):
    result = cli(*squares.words, "--obj-threshold", 1)
    assert (result.record["accuracy"]["ap"], detections(result)) == (0, [])


def test_a_limit_scores_only_its_images_and_is_labelled(cli, squares):
    result = cli(*squares.words, "--limit", 3)
    assert (result.record["accuracy"]["ap"], result.record["accuracy"]["images"]) == (
        pytest.approx(1),
        3,
    )
    assert result.record["data"]["subset"]
    assert "a subset: 3 of 5" in result.out


def test_the_stored_config_repeats_the_run_from_anywhere(cli, squares, tmp_path, monkeypatch):
    words = [getattr(word, "name", word) for word in squares.words]
    first = cli(*words, "--limit", 4, "--resize", "stretch", "--output", tmp_path / "first")
    squares.names.unlink()
    monkeypatch.chdir(squares.images)
    second = cli("--config", first.folder / "config.yaml")
    assert detections(second) == detections(first) != []
    assert second.record["accuracy"] == first.record["accuracy"]


def test_seeded_weights_and_generated_scenes_are_announced(cli):
    result = cli("--limit", 2, *NARROW_WORDS)
    assert (result.status, result.record["accuracy"]) == (0, None)
    assert "Accuracy is not measured: the weights are random" in result.out
    assert "generated scenes" in result.out
    assert "--weights FILE, or put yolov4-p5.weights in weights/" in result.err
    assert len(result.record["notices"]) == 2


def test_weights_and_data_are_found_where_the_config_expects_them(cli, squares, tmp_path):
    (tmp_path / "weights").mkdir()
    squares.weights.rename(tmp_path / "weights" / "squares.weights")
    shutil.move(squares.data, tmp_path / "data" / "coco")
    result = cli("--config", squares.cfg, "--class-name-path", squares.names)
    assert result.record["accuracy"]["ap"] == pytest.approx(1)


@pytest.mark.parametrize("named", [False, True])
def test_a_model_is_not_scored_on_scenes_that_it_does_not_know(cli, squares, named):
    result = cli(*squares.model, "--limit", 2, *(["--class-name-path", squares.names] * named))
    assert (result.status, result.record["accuracy"]) == (0, None)
    assert "give --data" in result.record["accuracy_note"]


def test_benchmark_and_no_eval_measure_latency_alone(cli, squares):
    result = cli(*squares.words, "--benchmark", "--iterations", 12, "--micro-batch-size", 2)
    assert (result.record["accuracy"], result.record["batch_sizes"]) == (None, [2] * 12)
    assert result.record["latency_ms"]["total"]["p90"] > 0
    assert len(detections(result)) == 7
    result = cli(*squares.words, "--no-eval")
    assert (result.record["accuracy"], len(detections(result))) == (None, 7)


def test_pictures_show_the_boxes(cli, squares):
    result = cli(*squares.words, "--plot-output", "--plot-step", 2)
    pictures = sorted((result.folder / "plots").iterdir())
    assert [path.name for path in pictures] == ["00000_0.jpg", "00002_2.jpg", "00004_4.jpg"]
    change = np.abs(read_image(pictures[1]).astype(int) - read_image(squares.images / "2.png"))
    assert change[240, 96].max() > 100  # the box's left edge
    assert change[240, 140].max() < 10


def test_print_summary_lists_layers(cli):
    out = cli("--print-summary").out
    assert "backbone.stem Conv 3x3, BatchNorm, Mish 32 x 896 x 896 928 1,387.3" in " ".join(
        out.split()
    )
    assert "70,830,684 parameters" in out


def test_an_earlier_run_is_not_overwritten(cli, squares):
    first, second = cli(*squares.words), cli(*squares.words)
    assert first.folder != second.folder
    third = cli(*squares.words, "--output", first.folder)
    assert third.status == 2
    assert "already holds result.json" in third.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--data", "absent"], "There is no dataset at"),
        (
            ["--data", "squares/annotations/instances_val.json", "--split", "test"],
            "no unique split",
        ),
        (["--data", "squares.cfg"], "is not a dataset"),
        (["--device", "cuda:99"], "The device cuda:99 cannot be used"),
        (["--output", "squares.cfg/run"], "Cannot write to"),
    ],
)
def test_bad_input_leaves_no_run_folder(cli, squares, tmp_path, words, message):
    result = cli(*squares.words, *words)
    assert result.status == 2
    assert not (tmp_path / "runs").exists()
    assert message in result.err


def test_a_narrow_terminal_gets_whole_words(cli, squares, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    in_a_pipe = cli(*squares.words).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    narrow = cli(*squares.words).out
    assert "Protocol  letterbox to 128 x 128, objectness >\n          0.001, score" in narrow
    assert "objectness > 0.001, score" in in_a_pipe


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "run.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--benchmark" in done.stdout
    assert "detection.cli" in done.stderr
    assert "torch" not in done.stderr


def test_darknet_weights_without_a_config_use_the_cfg_and_names_beside_them(cli, squares):
    alone = cli("--weights", squares.weights, "--data", squares.data)
    assert alone.record["accuracy"]["ap"] == pytest.approx(1)  # by order, it would be 0
    assert f"Using {squares.cfg}" in alone.err
    assert f"Using the class names in {squares.names}" in alone.err
    swapped = squares.names.with_stem("swapped")
    swapped.write_text("green\nred\n")
    words = ["--weights", squares.weights, "--data", squares.data]
    told = ["--class-name-path", swapped, "eval.check_classes", "false"]
    assert cli(*words, *told).record["accuracy"]["ap"] == 0
    squares.cfg.unlink()
    assert "loaded into yolov4_p5.yaml" in cli(*words).err
