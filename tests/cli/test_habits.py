"""What people type from habit: other tools' flags, Graphcore's, and near misses."""

import re
import time
from pathlib import Path

import pytest
import yaml

from detection.cli import parsers
from detection.config.merging import checked
from detection.detector import Detector
from detection.utils import progress
from tests.jobs.test_sweep import read

USUAL = {
    "--batch-size": ("model.micro_batch_size", 4),
    "--conf": ("inference.class_conf_threshold", 0.3),
    "--iou": ("inference.iou_threshold", 0.7),
    "--imgsz": ("model.image_size", 320),
}
GRAPHCORES = {
    "--mode": ("model.mode", "test_inference"),
    "--input-channels": ("model.input_channels", 1),
    "--dataset-name": ("dataset.name", "mine"),
    "--test-file": ("dataset.test.file", "val.txt"),
    "--train-file": ("dataset.train.file", "more.txt"),
    "--epochs": ("training.epochs", 7),
    "--gradient-accumulation": ("ipuopts.gradient_accumulation", 3),
    "--initial-lr": ("training.initial_lr", 0.2),
    "--momentum-lr": ("training.momentum", 0.5),
}
IGNORED = [
    "--device-iterations=5", "--num-ipus=4", "--sharded", "--exec-cache=x", "--auto-loss-scaling",
    "--max-bbox-per-scale=9", "--checkpoint-interval=2", "--logging-interval=9", "--weight-avg-decay=0.9",
]  # fmt: skip


@pytest.mark.parametrize("command", ["measure", "detect", "sweep", "align", "export", "train"])
@pytest.mark.parametrize(
    ("precision", "stored"), [("fp32", "single"), ("FP16", "half"), ("bf16", "bfloat16")]
)
def test_the_usual_flags_set_the_released_keys(command, precision, stored):
    words = [str(x) for flag, (_, value) in USUAL.items() for x in (flag, value)]
    args = getattr(parsers, f"{command}_parser")().parse([*words, "--precision", precision])
    assert checked(args.overrides, "") == dict(USUAL.values()) | {"model.precision": stored}


def test_a_sweep_file_takes_them_too():
    (case,) = read(
        "cases: [{batch_size: 4, conf: 0.3, iou: 0.7, imgsz: 320, precision: fp16}]"
    ).cases
    assert case == dict(USUAL.values()) | {"model.precision": "half"}


def test_an_imgsz_that_may_have_the_height_first_is_refused(cli):
    assert "such as 640x384" in cli("--imgsz", "384,640", "--show-config").err
    Path("s.yaml").write_text("cases: [{imgsz: [384, 640]}]")
    assert "such as 640x384" in cli("sweep", "s.yaml").err
    assert len(read("matrix: {imgsz: [384, 640]}").cases) == 2


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("--tile", None),
        ("--half", None),
        ("--shard", None),
        ("--runtim", "--runtime"),
        ("--wieghts", "--weights"),
        ("--batch", "--batch-size"),
        ("--confidence", "--conf"),
        ("--image_size", "--image-size"),
    ],
)
def test_only_a_close_flag_is_suggested(cli, typed, offered):
    assert re.findall(r"Did you mean (\S+)\?", cli(typed).err) == ([offered] if offered else [])


def test_graphcores_flags_are_treated_as_its_config_keys_are(cli):
    Path("theirs.yaml").write_text(yaml.safe_dump(dict(GRAPHCORES.values())))
    Path("empty.yaml").write_text("schema: 1")
    words = [x for flag, (_, value) in GRAPHCORES.items() for x in (flag, value)]
    by_flags = cli("--config", "empty.yaml", *words, *IGNORED, "--show-config")
    assert by_flags.out == cli("--config", "theirs.yaml", "--show-config").out
    assert yaml.safe_load(by_flags.out)["training"]["gradient_accumulation"] == 3
    help_text = parsers.measure_parser().format_full_help()
    for flag in (word.partition("=")[0] for word in IGNORED):
        assert by_flags.err.count(flag) == 1
    for flag in (*GRAPHCORES, *IGNORED):
        assert not re.search(flag.partition("=")[0] + r"\b", help_text)


def test_graphcores_benchmark_command_prints_what_its_scripts_read(cli):
    graphcores = "--device-iterations 5 --image-size 896 --micro-batch-size 1 --benchmark --mode test_inference --nms-max-detections 200 --pre-nms-topk-k 1800"
    small = "model.width_multiple 0.125 model.depth_multiple 0.1 benchmark.iterations 2"
    result = cli(*graphcores.split(), *small.split())
    (throughput,) = re.findall(r"throughput: *(.*?) samples\/sec", result.out)
    (latency,) = re.findall(r"latency avg: *(.*?) ms", result.out)
    mean = sum(result.record["latency_ms"]["total"]["samples"]) / 2
    assert float(latency) == pytest.approx(mean, abs=1e-3)
    assert float(throughput) == pytest.approx(1000 / mean, rel=1e-3)


@pytest.mark.parametrize("command", ["measure", *parsers.COMMANDS])
def test_no_help_has_an_unfilled_placeholder(command):
    help_text = getattr(parsers, f"{command}_parser")().format_full_help()
    assert not re.findall(r"\{[A-Z_]+\}", help_text)


def test_a_log_gets_whole_lines_of_progress_and_only_for_long_work(cli, squares, monkeypatch):
    assert "Detecting" not in cli(*squares.words).err
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.05)
    run = Detector.run
    monkeypatch.setattr(Detector, "run", lambda *a, **k: time.sleep(0.11) or run(*a, **k))
    result = cli(*squares.words)
    assert re.search(r"^Detecting: +60% 3/5 \[", result.err, re.MULTILINE)
    assert all(line.isprintable() for line in result.err.split("\n"))
    assert "Detecting" not in result.out
