"""A model of any kind as the first argument."""

import json
import shutil
from pathlib import Path

import pytest

from detection import Detector, InputError
from tests.support import plain_scaled


@pytest.fixture
def files(cli, squares):
    """The square detector in several forms, some under names that do not tell the form."""
    for name in ("net.onnx", "net.safetensors"):
        assert cli("export", *squares.words[:-2], "--output", name).status == 0
    for file in (squares.cfg, squares.weights, squares.names):
        shutil.copy(file, f"net{file.suffix}")
    shutil.copy("net.onnx", "model")
    shutil.copy("net.safetensors", "model.yaml")
    assert cli(*squares.words, "--output", "run").status == 0
    shutil.copy("run/config.yaml", "settings.txt")
    Path("wide.yaml").write_text(Path("settings.txt").read_text(), "utf-16")
    return squares


def test_the_kind_is_found_from_the_content(cli, files):
    names = "net.onnx net.safetensors net.weights model model.yaml run settings.txt wide.yaml"
    for name in [*names.split(), "net.cfg"]:
        result = cli(name, *files.words[-2:], "report.label", name)
        assert result.status == 0, result.err
        assert (result.record["accuracy"]["ap"], result.record["label"]) == (pytest.approx(1), name)
    image = files.images / "0.png"
    wanted = Detector.load(files.cfg, files.weights)(image, confidence=0.5).boxes.round().tolist()
    for name in names.split():
        assert Detector.load(Path(name))(image, confidence=0.5).boxes.round().tolist() == wanted
    assert not Detector.load("net.cfg").model.is_trained  # as in earlier releases


def test_export_and_align_take_it_too(cli, files):
    assert (
        cli("export", "net.weights", "--outputs", "decoded", "--output", "again.onnx").status == 0
    )
    assert Path("again.onnx").read_bytes() == Path("net.onnx").read_bytes()
    result = cli("align", "again.onnx", "--data", files.images, "--against", "weights=model.yaml")
    assert (result.status, "They agree" in result.out) == (0, True), result.err


def test_bundled_configs_and_libraries(cli):
    assert "demo.safetensors" in cli("demo", "--show-config").out
    assert "torchvision:ssd300_vgg16" in cli("torchvision:ssd300_vgg16", "--show-config").out
    assert Detector.load(config="demo.yaml").model.is_trained


def test_a_config_beside_the_model_gives_the_other_settings(cli):
    plain_scaled.save(dict(model=plain_scaled.Model()), "best.pt")
    Path("mine.yaml").write_text("inference: {iou_threshold: 0.31}")
    out = cli("best.pt", "--config", "mine.yaml", "--show-config").out
    assert ["iou_threshold: 0.31" in out, "best.pt" in out] == [True, True]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.pt"], "Cannot read the weights missing.pt"),
        (["missing.yaml"], "There is no config file missing.yaml"),
        (["page.pt"], "is a web page"),
        (["folder"], "Give a dataset as --data"),
        (["page.pt", "--weights", "other.pt"], "named twice"),
        (["demo.yaml", "--config", "yolov4_p5.yaml"], "named twice"),
        (["page.pt", "data=data.yaml"], "Write it as --data data.yaml"),
        (["val", "model=page.pt"], "To validate a model, run"),
        (["train", "model=page.pt"], "Give the model as the first argument"),
        (["page.pt", "folder"], "Give a dataset as --data"),
        (["page.pt", "export"], "The command comes first"),
        (["page.pt", "--half"], "Use --precision fp16"),
        (["sweep", "page.pt"], "List models after --models"),
        (["swep"], "Did you mean sweep?"),
        (["model.image_sze", "64"], "Did you mean model.image_size"),
    ],
)
def test_mistakes_are_named(cli, words, cause):
    Path("page.pt").write_text("<!DOCTYPE html><html>Sign in to download this file</html>")
    Path("folder").mkdir()
    result = cli(*words)
    assert (result.status, cause in result.err) == (2, True), result.err


def test_two_models_are_refused_in_python(files):
    with pytest.raises(InputError, match="named twice"):
        Detector.load("net.onnx", "net.safetensors")


def test_detect_finds_the_model_among_its_images(cli, files):
    image = files.images / "0.png"
    spellings = ["net.onnx", image], [image, "net.cfg"], [image, "--weights", "net.onnx"]
    first, *others = (cli("detect", *words).out.splitlines()[0] for words in spellings)
    assert others == [first] * 2
    assert "nothing" not in first


def test_a_sample_without_an_object_to_score_is_refused(cli, files):
    content = json.loads(files.annotations.read_text())
    content["categories"].append({"id": 99, "name": "ball"})
    files.annotations.write_text(json.dumps(content))
    result = cli("net.onnx", *files.words[-2:], "--class-map", "ball=red,red=,green=")
    assert (result.status, "no object of any class" in result.err) == (2, True), result.err
