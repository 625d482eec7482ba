"""`train` and `average` from end to end."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from detection import Detector
from detection.training.learner import Learner
from tests.conftest import ROOT
from tests.support import plain_scaled
from tests.support.checks import assert_same_candidates, noise

RUN = Path("run")
LAST, BEST = RUN / "last.safetensors", RUN / "best.safetensors"
STILL = ["--epochs", 1, "--lr", 1e-12, "training.warmup_epochs", 0, "training.frozen_norms", True]
TWO_LAYERS = """[net]
width=128
height=128
letter_box=1
[convolutional]
batch_normalize=1
filters=8
size=32
stride=32
activation=leaky
[convolutional]
filters={filters}
activation=linear
[yolo]
anchors=32,32
classes={classes}
"""


def epochs(folder=RUN):
    return json.loads((folder / "history.json").read_text())["epochs"]


def assert_identical(a, b):
    torch.testing.assert_close(load_file(a), load_file(b), rtol=0, atol=0)


def candidates(**model):
    return Detector.load(**model, runtime="eager").candidates(noise(1, 64, 64, 3))


def on_squares(squares):
    return [
        "--data",
        squares.data,
        "--train-data",
        squares.data,
        "--num-workers",
        0,
        "--output",
        RUN,
    ]


def test_it_learns_from_scratch_and_reports_what_the_saved_weights_score(cli, squares):
    Path("net.cfg").write_text(TWO_LAYERS.format(filters=85, classes=80))
    recipe = ["--epochs", 60, "--optimizer", "adamw", "--lr", 0.03, "training.plain_epochs", 60]
    recipe += ["training.validate_epochs", 30, "report.html", True, "--tensorboard"]
    for path in shutil.copytree(squares.data, Path("darker")).rglob("*.png"):
        cv2.imwrite(str(path), cv2.imread(str(path)) // 50 * 49 + 1)
    words = [*on_squares(squares), "--train-data", "darker"]
    result = cli("train", "--config", "net.cfg", *words, *recipe)
    assert result.record["accuracy"]["ap50"] > 0.9
    assert [epoch["epoch"] for epoch in epochs() if epoch["ap"] is not None] == [30, 60]
    again = cli("--weights", BEST, "--data", squares.data).record
    assert again["accuracy"] == result.record["accuracy"]
    assert again["accuracy"]["ap"] == max(epoch["ap"] or 0 for epoch in epochs())
    assert again["model"]["weights_sha256"] == result.record["model"]["weights_sha256"]
    page = (RUN / "report.html").read_text()
    assert "Chart: Loss" in page
    assert "yolometer train --config" in page
    assert b"loss/box" in next((RUN / "tensorboard").iterdir()).read_bytes()


def test_new_heads_keep_what_they_knew(cli, squares):
    """The model knows red and green. The dataset has green and, as it is mapped, crimson."""
    words = [
        "--class-map",
        "red=crimson",
        "--epochs",
        1,
        "--lr",
        1e-12,
        "training.warmup_epochs",
        0,
    ]
    cli("export", *squares.words[:6], "--output", "named.safetensors")
    result = cli("train", "--weights", "named.safetensors", *on_squares(squares), *words)
    assert "rebuilt the heads for 2 classes, and kept the trained weights of 1 class" in result.out
    assert Detector.load(weights=BEST).class_names == ("green", "crimson")
    old, new = candidates(weights="named.safetensors"), candidates(weights=BEST)
    assert_same_candidates(new[..., :6], old[..., [0, 1, 2, 3, 4, 6]])
    assert not np.allclose(new[..., 6], old[..., 5], atol=0.01)


@pytest.mark.parametrize(
    ("length", "origin"),
    [
        (None, "rebuilt the heads for 2 classes"),
        (8 * (4 + 3 * 32 * 32), "for the first 1 of 2 conv"),
    ],
)
def test_darknet_weights_with_other_classes_or_only_a_backbone(cli, squares, length, origin):
    values = (
        np.random.default_rng(0).uniform(0.1, 0.2, 8 * (4 + 3 * 32 * 32) + 9 * 25).astype("<f4")
    )
    Path("net.conv.1").write_bytes(squares.weights.read_bytes()[:20] + values[:length].tobytes())
    Path("net.cfg").write_text(TWO_LAYERS.format(filters=7, classes=2))
    words = [
        "train",
        "--config",
        "net.cfg",
        "--weights",
        "net.conv.1",
        *on_squares(squares),
        *STILL,
    ]
    assert origin in cli(*words).out
    kernel = load_file(BEST)["layers.0.conv.weight"].flatten()
    np.testing.assert_allclose(kernel, values[32 : 32 + len(kernel)], rtol=1e-6)

    Path("net.conv.1").write_bytes(Path("net.conv.1").read_bytes()[:-4])
    assert "this network needs" in cli(*words, "--force").err
    assert BEST.exists()


def test_a_pt_checkpoint_starts_as_it_is(cli, squares):
    plain_scaled.save(dict(model=plain_scaled.Model()), "best.pt")
    result = cli("train", "--weights", "best.pt", *on_squares(squares), *STILL, "--image-size", 64)
    assert result.status == 0
    assert_same_candidates(
        candidates(weights=BEST)[..., :5], candidates(weights="best.pt")[..., :5]
    )


def test_folded_norms_are_unfolded_without_changing_the_outputs(cli, brief, start):
    cli("export", "--weights", start, "--output", "fused.safetensors")
    result = cli(*brief, *STILL, "--weights", "fused.safetensors", "--output", RUN)
    assert "batch norms fused" in result.err
    assert_same_candidates(candidates(weights=BEST), candidates(weights=start))
    assert load_file(BEST)["backbone.stem.norm.running_mean"].abs().min() > 0


def test_a_dataset_without_splits_has_images_held_out_and_its_config_repeats_it(cli, squares):
    first = cli("train", *squares.words, "--epochs", 2, "--num-workers", 0, "--output", RUN)
    assert "validation uses 1 of its 5 images, held out" in first.err
    assert "Train     4 images" in first.out
    assert "training set contains" not in first.err
    later = cli("--weights", BEST, "--data", squares.data, "--limit", 1)
    assert later.record["data"]["images_sha256"] == first.record["data"]["images_sha256"]
    second = cli("train", "--config", RUN / "config.yaml")
    assert_identical(second.folder / LAST.name, LAST)


def test_a_training_that_ruins_its_start_says_so(cli, squares):
    result = cli(
        "train",
        *squares.words[:6],
        *on_squares(squares),
        "--epochs",
        2,
        "--optimizer",
        "adamw",
        "--lr",
        1,
        "training.warmup_epochs",
        0,
    )
    assert "The starting weights score AP 1.0000" in result.out
    assert "No epoch reached the starting weights' AP of 1.0000" in result.err
    assert result.record["accuracy"]["ap"] == pytest.approx(1)
    best = cli("--weights", result.folder / "best.safetensors", "--data", squares.data)
    assert best.record["accuracy"]["ap"] == pytest.approx(1)
    resumed = cli("train", "--resume", result.folder, "--epochs", 4, "report.html", True)
    assert resumed.record["accuracy"]["ap"] == pytest.approx(1)
    assert "All other figures are of those weights" in (result.folder / "report.html").read_text()


def test_the_train_split_is_found_and_stored(cli, squares):
    shutil.copytree(squares.images, squares.images.with_name("train"))
    shutil.copy(squares.annotations, squares.annotations.with_name("instances_train.json"))
    result = cli("train", *squares.words, "--epochs", 1, "--output", RUN, "--limit", 4)
    stored = yaml.safe_load((RUN / "config.yaml").read_text())
    assert stored["training"]["data"].endswith("instances_train.json")
    assert stored["dataset"]["path"].endswith("instances_val.json")
    assert "Train     4 images" in result.out


def test_frozen_modules_sizes_anchors_and_clipping(cli, brief, start):
    words = ["--freeze", "backbone", "--auto-anchors", "training.image_sizes", "[32, 96x64]"]
    words += ["training.max_gradient_norm", 1e-3, "training.weight_decay", 0, "--epochs", 2]
    assert cli(*brief, *words, "--output", RUN).status == 0
    before, after = load_file(start), load_file(LAST)
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"neck", "head"}
    assert [epoch["image_size"] for epoch in epochs()] == [[32, 32], [96, 64]]
    assert Detector.load(weights=BEST).decoder.heads != Detector.load(weights=start).decoder.heads
    momenta = torch.cat(
        [x.flatten() for name, x in after.items() if name.endswith("momentum_buffer")]
    )
    assert epochs()[0]["gradient_norm"] > 0.1 > 4e-3 >= momenta.norm()


@pytest.fixture
def failing(monkeypatch):
    """From then on, `act` is called with the learner before the step of that number."""

    def arm(at, act):
        def step(self, batches, number):
            if number == at:
                monkeypatch.setattr(Learner, "step", original)
                act(self)
            return original(self, batches, number)

        original = Learner.step
        monkeypatch.setattr(Learner, "step", step)

    return arm


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("words", "step"),
    [
        ([], 0),
        (["training.save_steps", 1, "--optimizer", "adamw"], 3),
        (["--precision", "mixed"], 2),
    ],
)
def test_a_resumed_training_ends_as_an_unbroken_one(cli, brief, failing, words, step):
    words = [*brief, "--epochs", 2, "--image-size", 32, *words]
    whole = cli(*words)
    failing(step, interrupt)
    assert cli(*words, "--output", RUN).status == 130
    result = cli("train", "--resume", RUN)
    assert result.status == 0
    assert "differ" not in result.err
    assert_identical(whole.folder / LAST.name, LAST)
    assert [epoch["losses"] for epoch in epochs()] == [
        epoch["losses"] for epoch in epochs(whole.folder)
    ]
    assert (RUN / "config.yaml").read_text() == (whole.folder / "config.yaml").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.thorough
def test_after_kill(cli, brief):
    words = [*brief, "--epochs", 5, "--no-eval", "--no-report"]
    with subprocess.Popen(
        map(str, [sys.executable, ROOT / "run.py", *words, "--output", RUN])
    ) as process:
        while process.poll() is None and not LAST.exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (RUN / "result.json").exists()
    cli("train", "--resume", RUN)
    assert_identical(cli(*words).folder / LAST.name, LAST)


def test_a_resume_names_what_differs_and_needs_no_starting_weights(cli, brief, start):
    shutil.copy(start, "mine.safetensors")
    cli(*brief, "--weights", "mine.safetensors", "--epochs", 1, "--output", RUN)
    Path("mine.safetensors").unlink()
    refused = cli("train", "--resume", RUN, "--optimizer", "adamw")
    assert refused.status == 2
    assert "training.optimizer was sgd and is adamw" in refused.err
    result = cli("train", "--resume", RUN, "--epochs", 2, "training.flip", 0)
    assert "training.epochs was 1 and is 2; training.flip was 0.5 and is 0.0" in result.err
    assert [epoch["steps"] for epoch in epochs()] == [2, 4]
    assert result.record["model"]["name"] == "mine"
    assert "has already trained for 2 epochs" in cli("train", "--resume", RUN, "--epochs", 1).err
    assert "earlier training" in cli(*brief, "--output", RUN).err
    assert "holds a training" in cli(*brief[1:5], "--output", RUN, "--force").err


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(cli, brief, failing):
    good = []

    def poison(learner):
        good.append(LAST.read_bytes())
        learner._weights["neck.spp.out.conv.weight"].fill_(torch.nan)

    failing(2, poison)
    result = cli(*brief, "--epochs", 3, "--output", RUN)
    assert result.status == 2
    assert "not finite in step 3" in result.err
    assert [LAST.read_bytes()] == good


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--freeze", "backbon"], "training.frozen: the network has no module backbon"),
        (["--freeze", "backbone,neck,head"], "leaves nothing to train"),
        (["training.image_sizes", "[50]"], "not a multiple"),
        (["--image-size", 32, "--micro-batch-size", 1], "would see a single value"),
        (["--runtime", "native"], "Training runs on torch"),
        (["--resume", "."], "holds no training"),
        (["--class-map", "moon=star"], "has no class moon"),
    ],
)
def test_bad_input_leaves_no_folder(cli, brief, words, message):
    result = cli(*brief, *words)
    assert result.status == 2
    assert message in result.err
    assert not Path("runs").exists()


def test_average(cli, brief, squares):
    cli(*brief, "--epochs", 3, "training.keep_epochs", 1, "--output", RUN, "--no-eval")
    files = sorted(RUN.glob("epoch*"))
    for words, shares in (([], [1, 1, 1]), (["--decay", 0.5], [1, 2, 4])):
        assert cli("average", *files, *words, "--output", "mean.safetensors", "--force").status == 0
        for name in ("head.p3.predict.conv.bias", "backbone.stem.norm.running_var"):
            expected = np.average([load_file(file)[name] for file in files], 0, shares)
            np.testing.assert_allclose(load_file("mean.safetensors")[name], expected, rtol=1e-6)
    assert Detector.load(weights="mean.safetensors").classes == 5
    assert (
        "would overwrite the starting weights"
        in cli(*brief, "--weights", files[0], "--output", RUN, "--force").err
    )

    cli("export", *squares.model, "--output", "other.safetensors")
    refused = cli("average", LAST, "other.safetensors", "--output", "mixed.safetensors")
    assert refused.status == 2
    assert "differs from the first checkpoint in its layers" in refused.err


@pytest.mark.thorough
def test_a_compiled_step_with_recomputation_equals_the_eager_one(cli, squares):
    Path("net.cfg").write_text(TWO_LAYERS.format(filters=7, classes=2).replace("leaky", "mish"))
    words = ["train", "--config", "net.cfg", "--epochs", 1, *on_squares(squares), "--force"]
    states = []
    for more in ([], ["--runtime", "compile", "model.recomputation_ckpts", "[layers.0]"]):
        assert cli(*words, *more).status == 0
        states.append(load_file(LAST))
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)


@pytest.mark.gpu
def test_mixed_precision_on_cuda_follows_single_on_the_cpu(cli, brief):
    words = [*brief, "--epochs", 2]
    on_cpu, on_gpu = cli(*words), cli(*words, "--device", "cuda")
    assert "mixed precision, cuda" in on_gpu.out
    assert epochs(on_gpu.folder)[0]["losses"] == pytest.approx(
        epochs(on_cpu.folder)[0]["losses"], rel=0.1
    )


def test_a_minimum_that_the_trained_model_misses_exits_1_and_keeps_it(cli, brief):
    result = cli(*brief, "--epochs", 1, "eval.min_precision", 0.99)
    assert (result.status, "FAIL" in result.out) == (1, True)
    assert (result.folder / "best.safetensors").is_file()
