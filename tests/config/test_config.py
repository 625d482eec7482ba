import pytest
import yaml

from detection import InputError
from detection.config.keys import OPTIONS
from detection.config.reading import read_config
from detection.data.class_names import read_class_names
from detection.models.opening import open_model


def shown(cli, *words):
    result = cli("--show-config", *words)
    assert result.status == 0, result.err
    return yaml.safe_load(result.out)


def test_every_default_passes_its_own_check():
    assert {key: option.parse(option.default) for key, option in OPTIONS.items()} == {
        key: option.default for key, option in OPTIONS.items()
    }


def test_defaults_then_file_then_flags_then_pairs(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "model: {image_size: 320, micro_batch_size: 2, activation: relu}\n"
        "inference:\n  obj_threshold: 1e-2\neval:\n"
    )
    config = shown(
        cli, "--config", "mine.yaml", "--image-size", 416, "--micro-batch-size", 3,
        "model.image_size", "640x384", "model.stage_repeats=1,1,2,2,1",
    )  # fmt: skip
    model, inference = config["model"], config["inference"]
    assert (model["n_classes"], model["activation"], model["micro_batch_size"]) == (80, "relu", 3)
    assert (model["image_size"], model["stage_repeats"]) == ([640, 384], [1, 1, 2, 2, 1])
    assert (inference["obj_threshold"], inference["iou_threshold"]) == (0.01, 0.65)


@pytest.mark.parametrize("darknet", [False, True])
def test_shown_config_is_a_config(cli, squares, tmp_path, darknet):
    first = cli("--show-config", "--image-size", 256, *(squares.words if darknet else ())).out
    (tmp_path / "again.yaml").write_text(first)
    assert cli("--show-config", "--config", "again.yaml").out == first


def test_a_cfg_sets_size_classes_and_resizing(cli, squares):
    config = shown(cli, "--config", squares.cfg)
    assert (config["model"]["image_size"], config["model"]["n_classes"]) == (128, 2)
    assert config["inference"]["resize"] == "letterbox"
    squares.cfg.write_text(squares.cfg.read_text().replace("letter_box=1", ""))
    assert shown(cli, "--config", squares.cfg)["inference"]["resize"] == "stretch"


def test_another_number_of_classes_drops_the_inherited_names(cli):
    assert shown(cli)["model"]["class_names"][79] == "toothbrush"
    assert shown(cli, "--num-classes", 3)["model"]["class_names"] == []
    assert shown(cli, "--num-classes", 2, "model.class_names", "a,b")["model"]["class_names"] == [
        "a",
        "b",
    ]


def test_paths_in_a_config_are_also_tried_beside_it(tmp_path):
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    (folder / "names.txt").write_text("one\n")
    (folder / "a.yaml").write_text("model: {n_classes: 1, class_name_path: ./configs/names.txt}")
    assert open_model(folder / "a.yaml", {}, "test").settings.model.class_names == ["one"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.names", b"\xef\xbb\xbfhard hat \r\ngro\xc3\x9f\r\n\r\n"),
        ("a.txt", "hard hat\ngroß".encode("cp1252")),
        ("a.yaml", "class_names: [hard hat, groß]".encode()),
        ("a.yml", "names: {1: groß, 0: hard hat}".encode("utf-16")),
    ],
)
def test_class_names_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_class_names(tmp_path / name) == ["hard hat", "groß"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.image_sise 416", "Did you mean model.image_size?"),
        ("model.iou_threshold 0.5", "Did you mean inference.iou_threshold?"),
        ("model.image_size", "needs a value"),
        ("--image-sise 416", "Did you mean --image-size?"),
        ("--image-size 900", "not a multiple of the network's largest stride, 32. The nearest valid size is 896"),
        ("--image-size big", "--image-size: model.image_size must be a side such as 896"),
        ("--iou-threshold 65", "must be a number from 0 to 1, not '65'"),
        ("--conf=25 --iou 0.5", "--conf: inference.class_conf_threshold must be"),
        ("--obj-threshold nan", "must be a number from 0 to 1"),
        ("--micro-batch-size 0", "must be a whole number, 1 to 65536"),
        ("--activation gelu", "must be one of mish, relu"),
        ("--config yolov4_p55.yaml", "Did you mean yolov4_p5.yaml?"),
        ("--weights absent.weights", "Cannot read the weights absent.weights"),
        ("--limit", "expected one argument"),
        ("model.width_multiple 0", "must be a number above 0"),
        ("model.width_multiple 100", "parameters. Check its widths"),
        ("model.stage_repeats 1,2", "needs 5 entries"),
        ("model.stage_widths [64,x]", "each entry is a whole number"),
        ("model.neck_widths 8,8,8,8", "must lie between stage 3 and stage 7"),
        ("model.strides 4,8,16", "the stage table gives [8, 16, 32]"),
        ("model.anchors.p3width 1,2", "have 2 and 4 entries"),
        ("model.class_names a,b", "2 class names, but the model has 80"),
        ("model.input_channels 2", "3 (RGB) or 1 (grey)"),
        ("model.stem_width 7 --normalization group", "Group normalisation needs"),
        ("model.recomputation_ckpts nek", "Did you mean neck"),
        ("--config squares.cfg --num-classes 5", "squares.cfg has 2"),
        ("--config squares.cfg --activation relu", "model.activation has no effect"),
    ],
)  # fmt: skip
def test_bad_settings_exit_2_with_one_line(cli, squares, words, message):
    result = cli("--show-config", *words.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"model:\n  imagesize: 416", "no config key model.imagesize. Did you mean model.image_size"),
        (b"model:\n  image_size: 416\n  image_size: 320", "line 3: .* given twice"),
        (b"model:\n  image_size: 416\nmodel.image_size: 320", "given twice"),
        (b"model:\n\timage_size: 416", "line 2: not valid YAML"),
        (b"model: 3", "It is a section"),
        (b"model: {n_classes: true}", "must be a whole number"),
        (b"model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (b"schema: 2", "schema must be"),
        (b"", "holds no config keys"),
        (b"\0\1\2", "not a text file"),
    ],
)  # fmt: skip
def test_a_faulty_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.yaml.*{message}"):
        open_model("bad.yaml", {}, "test")


def test_a_tuned_config_means_the_model_beside_it(tmp_path):
    (shop := tmp_path / "shop").mkdir()
    for folder in (tmp_path, shop):
        (folder / "deploy.tflite").touch()
    (shop / "deploy.yaml").write_text("model: {weights: deploy.tflite}")
    assert read_config(shop / "deploy.yaml")["model.weights"] == str(shop / "deploy.tflite")
