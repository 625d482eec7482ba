"""Darknet exports against plain NumPy, the published cfgs, and OpenCV 4."""

import re
import struct
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest

from detection import Detector
from detection.export import darknet_files as writing
from detection.models.opening import open_model
from detection.models.yolov4.darknet.cfg import parse_sections
from detection.models.yolov4.darknet.from_stage_table import spell_out
from detection.structures import Size
from tests.conftest import ROOT
from tests.models.test_darknet_ports import IMAGE, save_port
from tests.support import plain_darknet, plain_scaled
from tests.support.checks import NARROW_WORDS, assert_same_candidates, noise
from tests.support.darknet_networks import NETWORKS, STEM, conv, head, pool

OUT = ["out.cfg", "out.names", "out.weights"]
FOLD = "model.fuse_batch_norm", "true"
NET = "--config", "net.cfg", "--weights", "net.weights"
NOT_IN_OPENCV = {
    "activations", "relu6 clips", "dilation", "uneven strides", "route slices", "uneven shortcuts",
    "spatial attention", "reorg3d", "reorg3d and upsample", "reorg3d of the image", "local average",
    "local average paddings", "local average with uneven strides", "contrastive", "gaussian",
}  # fmt: skip


@pytest.fixture
def export(cli):
    def run(*words, to="out.weights"):
        result = cli("export", "--output", to, *words)
        assert result.status == 0, result.err
        return result

    return run


@pytest.fixture
def in_opencv4():
    python = ROOT / ".venv-opencv4" / "bin" / "python"
    if not python.exists():
        pytest.skip("OpenCV 4 is not installed: run `make opencv4`")

    def run(images, *weights):
        np.save("images.npy", images)
        script = Path(__file__).with_name("in_opencv4.py")
        done = subprocess.run([python, script, "images.npy", *weights], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return [np.load(Path(path).with_suffix(".npy")) for path in weights]

    return run


def assert_same_in_opencv(actual, expected):
    """OpenCV gives scores for class probabilities, and zero for those below the cfg's `thresh`."""
    scores = expected[..., 5:] * expected[..., 4:5]
    is_cut = (actual[..., 5:] == 0) & (scores < 0.00101)
    expected = np.concatenate([expected[..., :5], np.where(is_cut, 0, scores)], axis=-1)
    assert_same_candidates(actual, expected)


def read_back(images, cfg="out.cfg"):
    return Detector.load(cfg, "out.weights", "eager").candidates(images)


def options(kind, cfg="out.cfg"):
    """Reads each section of a kind without the product's parser. The last of two keys counts."""
    parts = re.findall(rf"^\[{kind}\]$([^[]*)", Path(cfg).read_text(), re.MULTILINE)
    return [
        dict(re.findall(r"^(\w+)=(.*)$", part.replace(" ", ""), re.MULTILINE)) for part in parts
    ]


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("name", NETWORKS)
def test_every_layer_survives_the_way_through_safetensors(export, darknet_files, name):
    _, weights, batch, expected = darknet_files(NETWORKS[name])
    export(*NET, "--no-fuse", to="best.safetensors")
    result = export("--weights", "best.safetensors")
    assert Path("out.weights").read_bytes() == weights.read_bytes()
    assert_same_candidates(read_back(batch), expected)
    assert "the outputs are identical" in result.out
    assert ("for Darknet only" in result.out) == (name in NOT_IN_OPENCV)


def test_opencv_4_runs_every_layer_that_the_export_does_not_warn_of(
    export, darknet_files, in_opencv4
):
    names, answers = sorted(set(NETWORKS) - NOT_IN_OPENCV), []
    for name in names:
        *_, batch, expected = darknet_files(NETWORKS[name])
        export(*NET, *FOLD, to=f"{name}.weights")
        answers.append(expected)
    outputs = in_opencv4(batch, *(f"{name}.weights" for name in names))
    for actual, expected in zip(outputs, answers, strict=True):
        assert_same_in_opencv(actual, expected)


def test_opencv_4s_other_epsilon_is_reported_where_it_matters(export, darknet_files, in_opencv4):
    *_, batch, expected = darknet_files([STEM, *head()])  # its variances are about 0.001
    assert f"add `{' '.join(FOLD)}`" in export(*NET).out
    assert "epsilon" not in export(*NET, *FOLD, to="folded.weights").out
    kept, folded = in_opencv4(batch, "out.weights", "folded.weights")
    assert np.abs(kept - expected)[..., :4].max() > 0.5
    assert_same_in_opencv(folded, expected)


def test_a_cfg_that_only_we_read_right_is_made_portable(export, darknet_files, in_opencv4):
    layers = [STEM, conv(8, 1, "swish"), pool(3, 1), ("upsample", dict(stride=2))]
    cfg, _, batch, expected = darknet_files([*layers, *head([0, 1], new_coords=1, scale_x_y=2)])
    text = cfg.read_text()
    for old, new in {
        "[net]": "# Größe\n[network] ; mine\nbatch=64\nsubdivisions=16",
        "channels=3\n": "",
        "[convolutional]\nbatch_normalize=1\nfilters=8": "[conv]\ncbn=1\nfilters=8\nfilters=9",
        "leaky": "\xa0leaky  # as in YOLOv3",
        "swish": "silu",
        "logistic": "linear",
        "[maxpool]\nsize=3\nstride=1": "[max]\nsize=3",
        "[upsample]\nstride=2": "[upsample]",
        "mask=0,1\n": "counters_per_class=5,6,7\n",
        "num=3": "num=2",
        "37.5,58.0": "37.5,58,",
    }.items():
        assert old in text
        text = text.replace(old, new)
    cfg.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))

    export(*NET)
    written = Path("out.cfg").read_bytes().decode()
    assert written.startswith("# Größe\n; mine\n[net]\n")
    assert re.findall(r"\r|\xa0|^[^#;\n]+[#;]|,$", written, re.MULTILINE) == []
    assert "\n# as in YOLOv3\n" in written
    assert options("net") == [
        dict(width="40", height="24", channels="3", batch="64", subdivisions="16")
    ]
    assert options("convolutional")[1]["batch_normalize"] == "1"
    assert "counters_per_class" not in options("yolo")[0]
    assert_same_candidates(read_back(batch), expected)
    export(*NET, *FOLD, "--force")
    assert_same_in_opencv(*in_opencv4(batch, "out.weights"), expected)


def test_the_users_lines_stay_and_a_second_export_changes_nothing(export, darknet_files):
    cfg, *_ = darknet_files([STEM, *head(counters_per_class=[5, 6], thresh=0.1, jitter=0.3)])
    cfg.write_text(cfg.read_text().replace("filters=", "\n#size=1\nfilters = "))
    export(*NET)
    assert Path("out.cfg").read_text().replace("nms_threshold=0\n", "") == cfg.read_text()
    export("--config", "out.cfg", "--weights", "out.weights", to="again.weights")
    assert Path("again.cfg").read_text() == Path("out.cfg").read_text()


@pytest.mark.parametrize(
    ("resize", "letter_box"), [("stretch", "0"), ("letterbox", "1"), ("rect", "1")]
)
def test_the_cfg_has_the_input_size_and_resizing(export, darknet_files, resize, letter_box):
    cfg, *_ = darknet_files([STEM, *head()])
    cfg.write_text(cfg.read_text().replace("[net]", f"[net]\nletter_box={1 - int(letter_box)}"))
    result = export(*NET, "--image-size", "[64,32]", "--resize", resize)
    assert options("net") == [dict(width="64", height="32", channels="3", letter_box=letter_box)]
    assert ("written as a letterbox" in result.err) == (resize == "rect")


@pytest.mark.parametrize("config", [(), ("--config", "net.cfg")])
def test_a_checkpoints_heads_replace_those_of_the_original_cfg(export, darknet_files, config):
    original = darknet_files([STEM, *head(counters_per_class=[5, 6])])[0].read_text()
    yolo = dict(mask=[0, 1], anchors=[3.25, 4, 9, 7.5], classes=3, num=2, counters_per_class=[5, 6])
    _, weights, batch, expected = darknet_files(
        [STEM, conv(16, 1, "linear", batch_normalize=0), ("yolo", yolo)]
    )
    export(*NET, "--no-fuse", "model.class_names", "[a, b, c]", to="best.safetensors")
    Path("net.cfg").write_text(original)
    export(*config, "--weights", "best.safetensors")
    assert (options("yolo")[0]["anchors"], options("yolo")[0]["classes"]) == (
        "3.25,4.0,9.0,7.5",
        "3",
    )
    assert Path("out.weights").read_bytes() == weights.read_bytes()
    assert Path("out.names").read_text() == "a\nb\nc\n"
    assert_same_candidates(read_back(batch), expected)


def test_a_folded_checkpoint_becomes_convolutions_with_bias(export, darknet_files):
    *_, batch, expected = darknet_files(NETWORKS["groups"])
    export(*NET, to="folded.safetensors")
    export("--weights", "folded.safetensors")
    assert {section["batch_normalize"] for section in options("convolutional")} == {"0"}
    assert_same_candidates(read_back(batch), expected)


@pytest.mark.parametrize(
    ("decoding", "cfg_says", "activation"),
    [("scaled-yolov4", "linear", "logistic"), ("yolov3", "logistic", "linear")],
)
def test_a_port_keeps_its_box_decoding(export, decoding, cfg_says, activation):
    raw = save_port().numpy().T.reshape(7, 2, 2)
    text = Path("net.cfg").read_text().replace("linear", cfg_says)
    Path("net.cfg").write_text(text + f"new_coords={int(cfg_says == 'logistic')}\n")
    export("--config", "net.cfg", "--weights", "best.pt", "--box-decoding", decoding)
    assert options("convolutional")[1]["activation"] == activation
    squared = decoding == "scaled-yolov4"
    yolo = dict(anchors=[10, 14], mask=[0], new_coords=squared, scale_x_y=1 + squared)
    expected = plain_darknet.decode(plain_darknet.ACTIVATIONS[activation](raw), yolo, 32, 32)
    assert_same_candidates(read_back(IMAGE)[0], np.array(expected))


def layers_of(text):
    """What decides each layer's result, with absolute indices."""
    numbers = "batch_normalize filters size stride pad groups mask anchors classes num scale_x_y new_coords"
    layers = []
    for index, section in enumerate(parse_sections(text, "cfg")[1:]):
        layer = {"activation": section.values.get("activation")}
        layer |= {key: section.numbers(key) for key in numbers.split()}
        read = section.numbers("layers") + section.numbers("from")
        layers.append((section.kind, layer, [n + index if n < 0 else n for n in read]))
    return layers


@pytest.mark.parametrize("name", ["p5", "p6", "csp"])
def test_a_generated_cfg_has_the_layers_of_the_published_one(reference, name):
    network = open_model(f"yolov4_{name}.yaml", {}, "test").skeleton
    text, units = spell_out(network, Size(896, 896))
    assert layers_of(text) == layers_of((reference / "darknet" / f"yolov4-{name}.cfg").read_text())
    assert units == network.darknet_order()


@pytest.mark.thorough
def test_p5s_weights_give_darknets_output_with_either_cfg(export, reference, golden_weights):
    golden = np.load(reference / "golden" / "yolov4-p5.npz")
    export("--weights", golden_weights("yolov4-p5"), "--image-size", 64)
    for cfg in ("out.cfg", reference / "darknet" / "yolov4-p5.cfg"):
        assert_same_candidates(read_back(golden["image"][None], cfg)[0], golden["decoded"])
    Path("out.weights").unlink()


@pytest.mark.parametrize("folded", [False, True])
def test_scaled_yolov4s_second_norm_and_epsilon_are_expressed(export, in_opencv4, folded):
    model, batch = plain_scaled.Model(), noise(1, 64, 96, 3)
    expected = np.asarray(model.candidates(batch))
    plain_scaled.save(dict(model=model.folded() if folded else model), "best.pt")
    export("--weights", "best.pt", "--image-size", "[96,64]", "--no-fuse")
    assert any("groups" in part and "batch_normalize" in part for part in options("convolutional"))
    assert_same_candidates(read_back(batch), expected)
    export("--weights", "best.pt", "--image-size", "[96,64]", "--force")
    assert_same_in_opencv(*in_opencv4(batch, "out.weights"), expected)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["p5-narrow", "p5-narrow-fused-state", "p6-narrow", "p7-narrow", "csp-narrow"]
)
def test_real_scaled_yolov4_files(export, reference, in_opencv4, name):
    answers = np.load(reference / "scaled-yolov4" / "expected.npz")
    batch, expected = answers["image"][None], answers[name.partition("-")[0]][None]
    words = "--weights", reference / "scaled-yolov4" / f"{name}.pt", "--image-size", 128
    export(*words, "--no-fuse")
    assert_same_candidates(read_back(batch), expected)
    export(*words, "--force")
    assert_same_in_opencv(*in_opencv4(batch, "out.weights"), expected)


def test_a_smaller_epsilon_another_activation_and_grey_input(export):
    words = "model.norm_epsilon", "1e-9", "--activation", "relu", "model.input_channels", 1
    result = export("--config", "yolov4_csp.yaml", "--weights", "seeded", *NARROW_WORDS, *words)
    assert "the model detects NOTHING" in result.out
    assert options("net")[0]["channels"] == "1"
    assert {part["activation"] for part in options("convolutional")} == {"relu", "logistic"}


def test_the_header_and_an_upper_case_suffix(export, squares):
    result = export(*squares.model, to="new/A.b.WEIGHTS")
    assert sorted(path.name for path in Path("new").iterdir()) == ["A.b.WEIGHTS", "A.b.cfg", "A.b.names"]  # fmt: skip
    assert struct.unpack_from("<3iQ", Path("new/A.b.WEIGHTS").read_bytes()) == (0, 2, 5, 0)
    assert result.out.startswith("Wrote new/A.b.WEIGHTS (0.1 MB), new/A.b.cfg and new/A.b.names\n")


@pytest.mark.parametrize(
    ("names", "lines", "note"),
    [
        ("[]", "class 0\nclass 1\n", "give --class-name-path"),
        ('["猫", "café crème"]', "猫\ncafé crème\n", ""),
        ('["traffic\\r\\nlight", "b"]', "traffic light\nb\n", "one line for each class"),
    ],
)
def test_class_names(export, squares, names, lines, note):
    result = export(*squares.model, "model.class_names", names)
    assert Path("out.names").read_bytes() == lines.encode()
    assert note in result.err


def test_80_unnamed_classes_get_cocos_names(export, darknet_files):
    darknet_files(
        [STEM, conv(85, 1, "linear"), ("yolo", dict(mask=[0], anchors=[4, 5], classes=80))]
    )
    assert "assumed to be COCO's" in export(*NET).err
    names = Path("out.names").read_text().splitlines()
    assert (len(names), names[0], names[-1]) == (80, "person", "toothbrush")


def test_thresholds_are_explained(export, squares):
    assert "hold no thresholds" in export(*squares.model).out
    out = export(
        *squares.model, "--force", "--class-conf-threshold", 0.3, "--iou-threshold", 0.5
    ).out
    assert "-thresh 0.3;" in out
    assert "confThreshold=0.3, nmsThreshold=0.5" in out


@pytest.mark.parametrize("name", OUT)
def test_no_file_is_replaced_without_force(cli, export, squares, name):
    Path(name).write_text("mine")
    before = files()
    result = cli("export", *squares.model, "--output", "out.weights")
    assert (result.status, files()) == (2, before)
    assert f"{name} exists" in result.err
    export(*squares.model, "--force")
    assert sorted(files().keys() - before.keys() | {name}) == OUT
    assert files()[name] != b"mine"


@pytest.mark.parametrize("force", ["", "--force"])
@pytest.mark.parametrize(
    ("words", "source"),
    [
        ("--config squares.cfg --weights best.safetensors --output squares.weights", "squares.cfg"),
        ("--config squares.cfg --weights old.weights --output old.weights", "old.weights"),
        ("--config mine.yaml --weights best.safetensors --output squares.weights", "squares.cfg"),
        ("--weights best.safetensors --class-name-path a.names --output a.weights", "a.names"),
        ("--config squares.cfg --weights old.weights --output link.weights", "link.cfg"),
    ],
)
def test_a_source_is_never_replaced(cli, export, squares, words, source, force):
    export(*squares.model, to="best.safetensors")
    squares.weights.rename("old.weights")
    squares.names.rename("a.names")
    Path("mine.yaml").write_text("model:\n  darknet_cfg: squares.cfg\n")
    Path("link.cfg").symlink_to("squares.cfg")
    before = files()
    result = cli("export", *words.split(), *force.split())
    assert (result.status, files()) == (2, before)
    assert f"would replace {source}, which is one of its sources" in result.err


@pytest.mark.parametrize("existing", [[], ["out.cfg"], OUT])
@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "Full"), 2)]
)
def test_a_failure_at_any_rename_leaves_the_folder_as_it_was(
    cli, squares, monkeypatch, existing, error, status
):
    for name in existing:
        Path(name).write_text(f"old {name}")
    before, replace = files(), Path.replace

    def failing(path, target):
        if next(calls) == 0:
            raise error
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    for successes in range(len(existing) + 3):
        calls = iter(range(successes, -99, -1))
        result = cli("export", *squares.model, "--output", "out.weights", "--force")
        assert (result.status, files()) == (status, before)


@pytest.mark.parametrize(("old", "new"), [("anchors=32,32", "anchors=32,33"), ("linear", "leaky")])
def test_files_that_differ_from_their_source_are_not_kept(cli, squares, monkeypatch, old, new):
    before, right = files(), writing.portable_cfg
    monkeypatch.setattr(writing, "portable_cfg", lambda *a, **k: right(*a, **k).replace(old, new))
    result = cli("export", *squares.model, "--output", "out.weights")
    assert (result.status, files()) == (2, before)
    assert "do not match the original model" in result.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--normalization group", "Darknet has no group norm"),
        ("--precision half", "only FP32"),
        ("--precision int8", "only FP32"),
        ("--outputs nms", "only applies to .onnx"),
        ("--force", "out.cfg is a folder"),
    ],
)
def test_what_cannot_be_exported_is_refused(cli, words, message):
    if words == "--force":
        Path("out.cfg").mkdir()
    model = ["--weights", "seeded", *NARROW_WORDS]
    result = cli("export", *model, "--output", "out.weights", *words.split())
    assert (result.status, files()) == (2, {})
    assert message in result.err


def test_an_onnx_file_is_refused(cli, export, squares):
    export(*squares.model, to="a.onnx")
    before = files()
    result = cli("export", "--weights", "a.onnx", "--output", "out.weights")
    assert (result.status, files()) == (2, before)
    assert "holds only a YOLOv4 network" in result.err


@pytest.mark.thorough
def test_a_fine_tuned_yolov4_tiny_gives_the_same_boxes_in_opencv_4(
    cli, export, reference, in_opencv4
):
    tiny, coco = reference / "darknet" / "yolov4-tiny", reference / "coco"
    trained = cli(
        *("train", "--config", f"{tiny}.cfg", "--weights", f"{tiny}.weights", "--data", coco),
        *("--class-map", "*=", "training.class_names", "[person, car]", "--auto-anchors"),
        *("--image-size", "[256,192]", "--epochs", 1, "--limit", 32, "--output", "run"),
        *("--num-workers", 0, "training.micro_batch_size", 8),
    )
    assert trained.status == 0, trained.err
    result = export("--config", f"{tiny}.cfg", "--weights", "run/last.safetensors")
    assert "OpenCV" not in result.out
    assert Path("out.names").read_text() == "person\ncar\n"

    paths = sorted((coco / "images" / "val2017").iterdir())[:8]
    images = np.stack([cv2.resize(cv2.imread(path), (256, 192))[..., ::-1] for path in paths])
    expected = Detector.load(None, "run/last.safetensors", "eager").candidates(images)
    assert (expected[..., 4] * expected[..., 5] > 0.25).any()
    assert_same_in_opencv(*in_opencv4(images, "out.weights"), expected)
