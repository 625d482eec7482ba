"""A typed flag that can have no effect is refused. A config file's keys are not."""

from pathlib import Path

import pytest

from detection import Detector, InputError, evaluate, measure_latency

MODEL = "--config squares.cfg --weights squares.weights --class-name-path squares.names"
RUN = f"{MODEL} --data squares"
TRAIN = f"train {RUN} --epochs 1"


@pytest.mark.parametrize(
    ("command", "idle"),
    [
        (RUN, "--calibration squares"),
        (RUN, "--int8-max-loss 0.01"),
        (RUN, "--seconds 60"),
        (RUN, "--iterations 3"),
        (RUN, "--rate 5"),
        (RUN, "--with-accuracy"),
        (RUN, "--streams 2"),
        (RUN, "benchmark.warmup 5"),
        (RUN, "training.epochs=5"),
        (RUN, "--plot-dir drawn"),
        (RUN, "--plot-step 2"),
        (RUN, "--force"),
        (RUN, "model.pipeline_splits [layers.0]"),
        (f"{RUN} --no-eval", "--eval-max-detections 5"),
        (f"{RUN} --no-eval", "--class-map a=b"),
        (f"{RUN} --benchmark --iterations 1", "--seconds 1"),
        (f"{RUN} --benchmark --iterations 1", "--latency-bound-ms 100"),
        (f"{RUN} --benchmark --iterations 1", "--verbose"),
        (f"{RUN} --compile-only", "--min-ap 0.5"),
        (f"{RUN} --compile-only", "--output run"),
        (f"{RUN} --print-summary", "--max-p90-ms 5"),
        (f"{RUN} --show-config", "--min-ap 0.5"),
        (f"{MODEL} --data generated --limit 1 --no-eval", "--split test"),
        (f"detect squares/images/val {MODEL}", "--calibration squares"),
        (f"detect squares/images/val {MODEL}", "benchmark.seconds 1"),
        (f"detect squares/images/val {MODEL} --conf 0.5", "--threshold 0.3"),
        (f"export {MODEL} --output x.onnx", "--conf 0.5"),
        (f"export {MODEL} --output x.safetensors", "--batch-size 2"),
        (f"export {MODEL} --output x.safetensors", "--calibration squares"),
        (f"align {RUN}", "--steps 2"),
        (f"align {RUN}", "--batch-size 2"),
        (f"{TRAIN} --no-eval", "--iou 0.5"),
        (f"{TRAIN} --print-summary", "--tensorboard"),
        ("sweep --models squares.weights --data squares --iterations 1", "--retry"),
        ("sweep --models squares.weights --data squares --iterations 1", "--calibration squares"),
        ("sweep --models squares.weights --data squares --iterations 1 --no-eval", "--min-ap 0.5"),
    ],
)
def test_an_idle_flag_is_refused_by_its_name(cli, squares, command, idle):
    result = cli(*command.split(), *idle.split())
    assert result.status == 2
    assert f"error: {idle.replace('=', ' ').split()[0]} has no effect" in result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "command",
    [
        f"train --from-scratch {RUN} --epochs 1",
        f"{TRAIN} --from-scratch",
        f"{RUN} --device mps --cpu",
    ],
)
def test_flags_that_contradict_each_other_are_refused(cli, squares, command):
    result = cli(*command.split())
    assert (result.status, "contradict each other" in result.err) == (2, True)


def test_flags_that_a_finished_run_cannot_serve_are_refused(cli, squares):
    folder = cli(*RUN.split()).folder
    for words in (["report", folder, "--under-ms", 5], ["--resume", folder, "--profile-dir", "p"]):
        assert f"{words[2]} has no effect" in cli(*words).err


def test_a_config_and_what_asks_for_nothing_still_run(cli, squares):
    timed = cli(*RUN.split(), "--benchmark", "--iterations", 1, "--no-eval", "--num-workers", 0)
    config = timed.folder / "config.yaml"
    assert cli("--config", config, "model.mode", "test", "--scenario", "none").status == 0
    assert cli("detect", "squares/images/val", "--config", config).status == 0
    assert "seconds: 5.0" in cli(*RUN.split(), "--seconds", 5, "--show-config").out
    assert (
        cli(*RUN.split(), "--cpu", "--device", "cpu", "--limit", 1, "--limit", 2).record["data"][
            "images"
        ]
        == 2
    )


def test_an_idle_keyword_is_refused_too(squares):
    with pytest.raises(InputError, match="calibration= has no effect"):
        Detector.load(weights=squares.weights, calibration="squares")
    detector = Detector.load(weights=squares.weights)
    with pytest.raises(InputError, match=r"benchmark\.warmup has no effect"):
        evaluate(detector, "squares", settings={"benchmark.warmup": 5})
    with pytest.raises(InputError, match=r"eval\.min_precision has no effect"):
        measure_latency(detector, iterations=1, settings={"eval.min_precision": 0.9})
