"""Runs under a corruption, and against a reference model on images and video."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from detection import Detector, InputError, Run, compare, evaluate, score, tune
from detection.data.corruptions import corrupted
from detection.data.formats import videos
from detection.data.images import read_image
from detection.data.scenes import SHAPES, generated_scenes, scene_images
from detection.evaluation.neighbours import block_length
from tests.jobs.test_tune import timed  # noqa: F401

DEMO = ("demo.yaml", "--imgsz", 256, "inference.plot_output", False)


@pytest.mark.parametrize("name", ["dark", "blur", "noise", "jpeg"])
def test_a_corruption_grows_with_its_severity_and_repeats(name):
    scenes = generated_scenes(3, 0)
    clean = scenes.samples[2].read().astype(int)
    images = [corrupted(scenes, f"{name}:{x}", 0).samples[2].read() for x in range(1, 6)]
    errors = [((image - clean) ** 2).mean() for image in images]
    assert errors == sorted(set(errors))
    assert errors[2] > 50
    alone = corrupted(replace(scenes, samples=scenes.samples[2:]), f"{name}:3", 0)
    assert np.array_equal(alone.samples[0].read(), images[2])
    other_seed = corrupted(scenes, f"{name}:3", 1).samples[2].read()
    assert np.array_equal(other_seed, images[2]) == (name in ("blur", "jpeg"))


def test_a_corruption_is_named_wherever_ap_is_and_is_never_deployed(cli):
    clean = cli(*DEMO, "dataset.scenes", 12, "--output", "clean")
    run = cli(
        *DEMO,
        "dataset.scenes",
        12,
        "--corrupt",
        "blur:5",
        "--output",
        "run",
        "--min-ap",
        0.01,
        "report.html",
        True,
    )
    assert run.record["accuracy"]["ap"] < clean.record["accuracy"]["ap"] - 0.05
    assert "Accuracy on 12 images under blur:5" in run.out
    assert "AP under blur:5 is" in run.out
    assert "AP under blur:5" in Path("run/report.html").read_text()
    assert "under blur:5" in repr(Run.open("run"))
    assert "A clean and B under blur:5" in cli("compare", "clean", "run").out
    assert (
        "under blur:5"
        in cli("score", "run/detections.json", "--data", "generated", "dataset.scenes", 12).out
    )
    assert cli("--resume", "clean", "--corrupt", "dark").status == 2

    cv2.imwrite("a.png", scene_images(1)[0][..., ::-1])
    commands, threshold = Run.open("run").commands, Run.open("run").operating_point().threshold
    assert "blur" not in str(commands)
    detected = cli(*shlex.split(commands["detect"].replace("IMAGES", "a.png"))[1:]).folder
    assert cli(*shlex.split(commands["export"])[1:]).status == 0
    assert b"blur" not in Path("run/deploy.onnx").read_bytes()
    expected = Detector.load("clean")("a.png", confidence=threshold).scores
    (entry,) = json.loads((detected / "detections.json").read_text())["files"]
    for scores in (
        [x["score"] for x in entry["detections"]],
        Detector.load("run/deploy.onnx")("a.png").scores,
    ):
        assert scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("words", [("fog",), ("dark:6",), ("dark:",), ("dark:1-5",)])
def test_an_unknown_corruption_is_refused(cli, words):
    result = cli(*DEMO, "--corrupt", *words)
    assert (result.status, "dark, blur, noise, jpeg or none" in result.err) == (2, True)


@pytest.mark.usefixtures("timed")
def test_a_sweep_draws_ap_against_severity_and_chooses_on_clean_images(cli):
    models = "demo.yaml,imgsz=128,label=small", "demo.yaml,imgsz=256,label=large"
    result = cli(
        "sweep", "--models", *models, "--corrupt", "noise:4-5", "--iterations", 2,
        "dataset.scenes", 6, "inference.plot_output", False, "report.html", True,
    )  # fmt: skip
    cases = json.loads((result.folder / "sweep.json").read_text())["cases"]
    aps = [f"{Run.open(result.folder / case['folder']).ap:.4f}" for case in cases]
    table = result.out.split("AP under noise")[1].splitlines()
    assert table[0].split() == ["Clean", "noise:4", "noise:5"]
    assert [row.split()[-3:] for row in table[2:4]] == [aps[:3], aps[3:]]
    assert "noise" not in result.out.split("Recommended")[1]
    assert "AP against severity: noise" in (result.folder / "report.html").read_text()


@pytest.fixture
def photos():
    Path("photos").mkdir()
    for number, image in enumerate(scene_images(24)):
        cv2.imwrite(f"photos/{number:02}.jpg", image[..., ::-1])
    return "photos"


def test_a_model_agrees_with_itself_and_that_is_never_accuracy(cli, photos):
    words = (
        "demo.yaml",
        "--data",
        photos,
        "--reference",
        "demo.yaml",
        "inference.plot_output",
        False,
    )
    result = cli(*words, "--min-ap", 0.99, "--output", "run", "report.html", True)
    agreement = result.record["agreement"]
    assert [agreement[x] for x in ("ap", "precision", "recall")] == pytest.approx([1, 1, 1])
    assert (result.status, result.record["accuracy"], Run.open("run").ap) == (0, None, None)
    assert Run.open("run").agreement.ap == agreement["ap"]
    page = Path("run/report.html").read_text().split("data-gallery")
    shown = [
        result.out,
        repr(Run.open("run")),
        cli("compare", "run", "run").out,
        page[0],
        page[1].split("'>", 1)[1],
    ]
    assert [text for text in shown if "accura" in text.lower()] == []
    assert compare("run", "run").to_dict()["accuracy"] is None

    shutil.rmtree("cache", ignore_errors=True)
    Path("run/matches.npz").unlink()
    assert Run.open("run").operating_point(min_recall=0.5).precision == 1
    assert cli("score", "run").record["agreement"]["ap"] == agreement["ap"]


def test_agreement_is_ap_against_the_references_confident_boxes(photos):
    large, small = Detector.load("demo.yaml"), Detector.load("demo.yaml", image_size=192)
    files, objects = sorted(Path(photos).iterdir()), []
    for number, file in enumerate(files):
        found = large(file, confidence=0.25)
        for (x, y, right, bottom), label in zip(
            found.boxes.tolist(), found.labels.tolist(), strict=True
        ):
            objects.append(
                dict(
                    id=len(objects) + 1,
                    image_id=number,
                    category_id=label,
                    bbox=[x, y, right - x, bottom - y],
                )
            )
    images = [dict(id=number, file_name=str(file)) for number, file in enumerate(files)]
    categories = [dict(id=number, name=name) for number, name in enumerate(SHAPES)]
    Path("labels.json").write_text(
        json.dumps(dict(images=images, annotations=objects, categories=categories))
    )
    expected = evaluate(small, "labels.json")
    for reference in ("demo.yaml", large):
        run = evaluate(small, photos, reference=reference)
        assert run.agreement.ap == pytest.approx(expected.ap, abs=1e-3)
        assert run.agreement.recall == expected.operating_point().recall < 1
    assert "against labels" in compare(expected, run).accuracy_obstacle
    assert evaluate(Detector.load(run.save("run")), "labels.json").ap == expected.ap


def test_a_reference_keeps_its_own_threshold(cli, photos):
    threshold = cli(*DEMO, "dataset.scenes", 8, "--output", "run").record["accuracy"][
        "operating_point"
    ]["threshold"]
    cli("export", "run", "--conf", 0.7, "--output", "deploy.onnx")
    detector = Detector.load("run")
    for reference, expected in (("run", threshold), ("deploy.onnx", 0.7)):
        run = evaluate(detector, photos, limit=6, reference=reference)
        assert run.record.data.reference.threshold == expected
        assert run.agreement.ap == pytest.approx(1)
    nothing = Detector.from_callable(lambda _: ([], [], []), SHAPES)
    for reference, message in (
        (nothing, "nothing to agree with"),
        ("absent.onnx", "--reference: "),
    ):
        with pytest.raises(InputError, match=message):
            evaluate(detector, photos, reference=reference)


def write_video(path, frames):
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"MJPG"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return Path(path).absolute()


@pytest.mark.parametrize("announced", [None, 0, 7])
def test_frames_are_evenly_spaced_whatever_length_a_video_announces(monkeypatch, announced):
    path = write_video("a.avi", [np.full((32, 32, 3), 2 * n, np.uint8) for n in range(120)])
    if announced is not None:
        monkeypatch.setattr(
            videos.Video,
            "announced_frames",
            property(lambda _: announced, lambda *_: None),
            raising=False,
        )
    entries = videos.read_videos([path], 10).entries
    numbers = [entry.id for entry in entries]
    assert (len(numbers), numbers[0], numbers[-1] >= 104, max(np.diff(numbers)) <= 16) == (
        10,
        0,
        True,
        True,
    )
    assert [read_image(x.path).mean() / 2 for x in entries] == pytest.approx(numbers, abs=1.5)
    assert len(list(entries[0].path.parent.glob("*.jpg"))) == 10


def test_repeated_frames_do_not_narrow_the_confidence_interval(photos):
    scenes = [cv2.resize(cv2.imread(x), (320, 240)) for x in sorted(Path(photos).iterdir())]
    write_video("once.avi", scenes)
    write_video("slow.avi", [scene for scene in scenes for _ in range(6)])
    large, small = (Detector.load("demo.yaml", image_size=size) for size in (256, 128))
    once, slow = (evaluate(small, x, reference=large) for x in ("once.avi", "slow.avi"))
    assert [x.record.data.reference.block_images > 5 for x in (once, slow)] == [False, True]
    widths = [np.ptp(x.agreement.ap_interval) for x in (once, slow)]
    assert widths[1] > 0.7 * widths[0]  # as independent images, it would be 0.4
    assert slow.per_image()[7]["file_name"] == "slow.avi frame 7 at 0:00.70"


def test_a_parked_object_does_not_hide_how_long_the_others_stay():
    parked = [(frame, 0, 0, 50, 50, 1, 0) for frame in range(200)]
    passing = [(frame, 100 + 60 * (frame // 5), 0, 50, 50, 1, 0) for frame in range(200)]
    assert 5 <= block_length(np.array(parked + passing, float), 200) <= 11


def test_a_damaged_video_is_refused(cli):
    path = write_video("a.avi", scene_images(1) * 20)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = cli(*DEMO, "--data", path, "--reference", "demo.yaml")
    assert (result.status, "truncated or damaged" in result.err, "kept" in result.err) == (
        2,
        True,
        False,
    )


@pytest.mark.thorough
@pytest.mark.usefixtures("timed")
def test_tune_takes_a_reference_in_place_of_labels(cli, photos):
    cli("export", "demo.yaml", "--imgsz", 256, "--outputs", "decoded", "--output", "demo.onnx")
    write_video(
        "a.avi", [cv2.resize(cv2.imread(x), (256, 256)) for x in sorted(Path(photos).iterdir())]
    )
    brief = {"benchmark.iterations": 10, "benchmark.settle_seconds": 0}
    with pytest.raises(InputError, match="--reference MODEL"):
        tune("demo.onnx", "a.avi", min_ap=0.15, settings=brief)
    tuning = tune("demo.onnx", "a.avi", reference="demo.onnx", min_ap=0.15, settings=brief)
    assert tuning.run.record.protocol.image_size.width < 256
    assert (tuning.run.ap, tuning.run.agreement.ap >= 0.15) == (None, True)
    assert "agreement with demo" in str(tuning)
    assert score(tuning.run.folder, "a.avi").agreement.ap == tuning.run.agreement.ap
