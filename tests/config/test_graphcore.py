"""Configs of Graphcore's YOLOv4-P5 application."""

from pathlib import Path

import pytest
import yaml

from detection.runtimes import torch_network

CONFIG = """
system: {num_ipus: 4}
model: {mode: test, ipu: true, pipeline_splits: [backbone.cspdark2], uint_io: true}
ipuopts: {device_iterations: 2, gradient_accumulation: 8}
inference: {obj_threshold: 0.4}
dataset: {test: {file: val.txt, cache_data: false}}
"""


def test_keys_are_mapped_or_listed_once(cli):
    Path("theirs.yaml").write_text(CONFIG)
    result = cli("--config", "theirs.yaml", "--show-config")
    config = yaml.safe_load(result.out)
    assert config["training"]["gradient_accumulation"] == 8
    assert config["dataset"]["test"]["annotation"] == "instances_val.json"
    for key in ("num_ipus", "uint_io", "device_iterations", "cache_data", "pipeline_splits"):
        assert result.err.count(key) == 1


def test_thresholds_that_understate_ap_get_a_warning(cli, squares):
    result = cli(*squares.words, "--obj-threshold", 0.4, "--nms-max-detections", 50)
    assert (
        "understated because of inference.obj_threshold 0.4, inference.nms_max_detections 50"
        in result.err
    )


@pytest.mark.parametrize("has_hardware", [False, True])
def test_half_without_hardware_gets_a_warning(cli, squares, monkeypatch, has_hardware):
    monkeypatch.setattr(torch_network, "_cpu_has_arithmetic_for", lambda _: has_hardware)
    result = cli(*squares.words, "--precision", "half", "--cpu")
    assert ("it will be slower than FP32" not in result.err) == has_hardware
    assert result.record["runtime"]["precision"] == "half"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("inference", ("test", "half", "batch", 896, 13)),
        ("training", ("train", "mixed", "group", 416, 6)),
    ],
)
def test_the_published_files_load_as_they_are(cli, reference, name, expected):
    result = cli("--config", reference / "graphcore" / f"{name}-yolov4p5.yaml", "--show-config")
    model = yaml.safe_load(result.out)["model"]
    keys = "mode", "precision", "normalization", "image_size"
    assert (*map(model.get, keys), model["anchors"]["p3width"][0]) == expected
    assert (len(model["class_names"]), model["class_names"][0]) == (80, "person")
