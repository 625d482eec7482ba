"""An exported file's conventions are found from its graph, its outputs and labelled images."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from detection import Detector, InputError, evaluate
from tests.support import cells
from tests.support import onnx_graphs as graphs
from tests.support.cells import NAMES, SIDE, as_ultralytics, corners, hidden, listed

MEAN, STD = (torch.tensor(x).view(1, 3, 1, 1) for x in (graphs.MEAN, graphs.STD))
BYTES = torch.ones(1, SIDE, SIDE, 3, dtype=torch.uint8)
UNSIGNED = dict(metadata={"names": NAMES})


@pytest.fixture
def data():
    return cells.write_dataset()


def is_perfect(detector):
    """On the first image, without labels."""
    objects = json.loads(Path("cells/labels.json").read_text())["annotations"]
    wanted = [(*x["bbox"][:2], NAMES[x["category_id"] - 1]) for x in objects if not x["image_id"]]
    found = detector("cells/0.png", confidence=0.5)
    pairs = zip(found.boxes.round().tolist(), found.names, strict=True)
    return sorted((x, y, name) for (x, y, right, _), name in pairs if right == x + 16) == sorted(
        wanted
    )


def ap(result):
    assert result.status == 0, result.err
    return round(result.record["accuracy"]["ap"], 3)


def swapped(x):
    return x[:, [2, 1, 0]]


def encoded(function):
    return lambda boxes, scores: as_ultralytics(function(boxes), scores)


IN_THE_FILE = {
    "preprocess.scale 1 (from its graph": dict(to_rgb=lambda x: x / 255),
    "channel_order bgr (from its graph": dict(to_rgb=swapped),
    "bgr, preprocess.scale 1": dict(to_rgb=lambda x: x.flip(1) * (1 / 255)),
    "mean 0.485,0.456,0.406": dict(to_rgb=lambda x: x * STD + MEAN),
    "mean 0.406,0.456,0.485": dict(to_rgb=lambda x: swapped(x) * STD + MEAN),
    "preprocess.scale 1 ": dict(to_rgb=lambda x: x.permute(0, 3, 1, 2).float() / 255, example=BYTES),
    "units fractions (from its outputs": dict(outputs=encoded(lambda x: x / SIDE)),
    "boxes cycxhw": dict(outputs=encoded(lambda x: x[..., [1, 0, 3, 2]])),
    "scores sigmoid": dict(outputs=lambda *x: torch.cat(x, dim=-1).transpose(1, 2)),
    "transposed false": dict(outputs=lambda *x: as_ultralytics(*x).transpose(1, 2)),
}  # fmt: skip


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize("finding", IN_THE_FILE)
def test_what_the_graph_and_the_outputs_show_needs_no_labels(finding, runtime):
    runtime = "onnxruntime" if runtime == "eager" else runtime
    detector = Detector.load(cells.write("m.onnx", **IN_THE_FILE[finding]), runtime=runtime)
    assert is_perfect(detector)
    (notice,) = detector.notices
    assert finding in notice


ON_LABELS = {
    "channel_order bgr": dict(to_rgb=hidden(swapped)),
    "preprocess.scale 1 ": dict(to_rgb=hidden(lambda x: x / 255)),
    "mean 0.5,0.5,0.5": dict(to_rgb=hidden(lambda x: (x + 1) / 2)),
    "bgr, preprocess.scale 1 ": dict(to_rgb=hidden(lambda x: swapped(x) / 255)),
    "boxes yxyx": dict(outputs=listed("bsc", encode=lambda x: corners(x)[..., [1, 0, 3, 2]])),
    "boxes cxcywh": dict(outputs=listed("bcs", encode=lambda x: x / SIDE)),
    "columns class,score,box": dict(outputs=listed("csb"), **UNSIGNED),
    "columns box;classes": dict(outputs=lambda x, y: (corners(x), y.sigmoid()), **UNSIGNED),
}  # fmt: skip


@pytest.mark.parametrize("finding", ON_LABELS)
def test_labelled_images_settle_the_rest_and_the_cache_and_the_config_keep_it(
    cli, data, finding, monkeypatch
):
    path = cells.write("m.onnx", **ON_LABELS[finding])
    first = cli(path, "--data", data)
    assert ap(first) == 1
    assert finding in first.record["model"]["reading"]
    assert "labelled images)" in first.err

    detector = Detector.load(path)
    assert is_perfect(detector)
    assert "from the cache" in detector.notices[0]
    monkeypatch.setenv("YOLOMETER_HOME", "elsewhere")
    assert is_perfect(Detector.load(first.folder))
    assert cli(first.folder).record["fingerprint"] == first.record["fingerprint"]


def test_an_ordinary_file_keeps_its_reading_and_its_config_and_pays_once(cli, data, monkeypatch):
    first = cli(path := cells.write("m.onnx"), "--data", data)
    assert (ap(first), "is read as" in first.err) == (1, False)
    assert first.record["model"]["reading"] == "ultralytics, checked on 4 labelled images"
    assert not [key for key in first.record["fingerprint"] if key.startswith(("decode", "prepro"))]
    monkeypatch.setattr("detection.jobs.readings.Race", None)
    assert cli(path, "--data", data).record["model"] == first.record["model"]


@pytest.mark.parametrize(
    "words", [["preprocess.channel_order", "rgb"], ["--family", "ultralytics"]]
)
def test_the_users_setting_wins_over_the_labels_and_the_cache(cli, data, words):
    path = cells.write("m.onnx", hidden(swapped))
    assert [ap(cli(path, "--data", data, *x)) for x in (words, [], words)] == [0.5, 1, 0.5]


@pytest.mark.usefixtures("built_engine")
@pytest.mark.parametrize(
    "runtime", ["native", "onnxruntime"]
)  # the engine has the colours built in
def test_evaluate_corrects_the_detector_that_it_is_given(data, runtime):
    path = cells.write("m.onnx", hidden(swapped), metadata=cells.SIGNED | {"case": runtime})
    detector = Detector.load(path, runtime=runtime, confidence=0.01)
    assert not is_perfect(detector)
    run = evaluate(detector, data)
    assert (run.ap, run.settings["preprocess.channel_order"]) == (pytest.approx(1), "bgr")
    assert is_perfect(detector)
    assert detector.thresholds.score == 0.01


def test_a_sweep_reads_each_model_rightly(cli, data):
    models = cells.write("a.onnx"), cells.write("b.onnx", hidden(swapped))
    result = cli(
        "sweep",
        "--models",
        *models,
        "--data",
        data,
        "--iterations",
        3,
        "benchmark.settle_seconds",
        0,
    )
    runs = [json.loads(x.read_text()) for x in result.folder.glob("cases/*/result.json")]
    assert [x["accuracy"]["ap"] for x in runs] == pytest.approx([1, 1]), result.out


def test_a_file_of_no_family_needs_labels_or_settings(cli, data):
    path = cells.write("m.onnx", outputs=listed("csb"), **UNSIGNED)
    result = cli("detect", path, "cells/0.png")
    assert result.status == 2
    assert "decode.boxes, preprocess.scale, preprocess.channel_order" in result.err
    assert "yolometer m.onnx --data" in result.err
    settings = {
        "decode.boxes": "xyxy",
        "preprocess.scale": "1/255",
        "preprocess.channel_order": "rgb",
    }
    assert is_perfect(Detector.load(path, resize="stretch", settings=settings))
    with pytest.raises(InputError, match=r"does not fit decode\.columns"):
        Detector.load(path, settings={"decode.columns": "box,score"})


def test_too_few_images_for_a_file_of_no_family_are_refused_and_not_guessed_from(cli, data):
    def half_swapped(x):  # RGB finds the objects on the right, and BGR those on the left
        return torch.cat([swapped(x)[..., :32], x[..., 32:]], dim=3)

    path = cells.write("m.onnx", hidden(half_swapped), listed("csb"), **UNSIGNED)
    result = cli(path, "--data", data, "--limit", 6)
    assert (result.status, "6 labelled images cannot tell the decode." in result.err) == (2, True)
    result = cli(path, "--data", data, "--limit", 6, "decode.boxes", "xyxy")
    assert (result.status, "cannot tell the preprocess.channel_order" in result.err) == (2, True)


def test_classes_that_count_from_1(cli, data):
    path = cells.write("m.onnx", outputs=listed("bsc", offset=1), metadata=None)
    Path("names.txt").write_text("\n".join(NAMES))
    result = cli(path, "--data", data, "--class-name-path", "names.txt")
    assert (ap(result), "decode.class_offset 1" in result.err) == (1, True)


@pytest.mark.parametrize("metadata", [cells.SIGNED, None])
def test_a_bad_model_gets_no_lucky_reading(cli, data, metadata):
    def random(boxes, scores):
        return as_ultralytics(boxes, (scores * 1e3 + torch.arange(84.0)[:, None]).sin() * 3 - 2)

    result = cli(cells.write("m.onnx", outputs=random, metadata=metadata), "--data", data)
    assert ap(result) < 0.1
    assert "its low AP is real" in result.err
    assert " with " not in result.record["model"]["reading"]


def test_missing_labels_do_not_favour_a_reading_that_finds_less(cli, data):
    content = json.loads(data.read_text())
    content["annotations"] = [
        x for x in content["annotations"] if x["category_id"] == 2 or not x["id"] % 3
    ]
    data.write_text(json.dumps(content))
    assert "is read as" not in cli(cells.write("m.onnx"), "--data", data).err


def test_boxes_that_are_not_decoded_are_refused():
    path = cells.write(
        "m.onnx", outputs=encoded(lambda x: (x * 37 + torch.arange(84.0)[:, None]).sin().sigmoid())
    )
    with pytest.raises(InputError, match="not decoded"):
        Detector.load(path)


def test_scores_that_share_the_boxes_quantisation_are_explained_first(cli, data):
    model = onnx.load(cells.write("m.onnx"))
    graph, name = model.graph, model.graph.output[0].name
    graph.node[-1].output[0] = "exact"
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(2), "step"))
    graph.node.append(onnx.helper.make_node("QuantizeLinear", ["exact", "step"], ["levels"]))
    graph.node.append(onnx.helper.make_node("DequantizeLinear", ["levels", "step"], [name]))
    onnx.save(model, "m.onnx")
    result = cli("m.onnx", "--data", data)
    assert ap(result) == 0
    assert "every score below 1 rounds to 0" in result.record["notices"][0]


def test_a_class_map_merges_the_datasets_classes(cli, data):
    def one_class(boxes, scores):
        return as_ultralytics(boxes, scores.amax(-1, keepdim=True))

    path = cells.write("m.onnx", outputs=one_class, metadata=cells.SIGNED | {"names": ["item"]})
    result = cli(path, "--data", data, "--class-map", "red=item,green=item")
    assert ap(result) == 1
    (row,) = result.record["accuracy"]["per_class"]
    assert row["objects"] == len(json.loads(data.read_text())["annotations"])
    assert ap(cli("score", result.folder)) == 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("yolov8n-fractions", "yolov8n"),
        ("yolov8n-corners", "yolov8n"),
        ("yolov8n-transposed", "yolov8n"),
        ("yolov8n-divides", "yolov8n"),
        ("yolov8n-bgr", "yolov8n"),
        ("yolov8n-nhwc-uint8", "yolov8n"),
        ("yolox_nano-legacy", "yolox_nano"),
        ("deimv2_atto-imagenet", "deimv2_atto"),
    ],
)
def test_a_look_alike_of_a_trained_file_finds_what_that_does(reference, lookalikes, name, source):
    photo = min((reference / "coco/images/val2017").iterdir())
    paths = lookalikes / f"{name}.onnx", reference / f"detectors/{source}.onnx"
    found, wanted = (Detector.load(x, threads=1)(photo, confidence=0.25) for x in paths)
    assert found.names == wanted.names != []
    np.testing.assert_allclose(found.boxes, wanted.boxes, atol=0.1)


@pytest.fixture(scope="module")
def lookalikes(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lookalikes")
    subprocess.run([sys.executable, reference / "tools/lookalikes.py", folder], check=True)
    return folder


@pytest.mark.parametrize(
    ("case", "words", "expected"),
    [
        ("deepstream-one-class", [], 1),
        ("qdq-scores-zero", [], 0),
        ("single-class-model", ["--class-map", "crate=item,barrel=item"], 1),
        ("undecoded-yolov5", [], None),
    ],
)
def test_the_reference_cases(reference, cli, case, words, expected):
    folder = reference / "cases" / case
    words = words or ["--class-name-path", folder / "names.txt"]
    result = cli(folder / "model.onnx", "--data", folder / "data.yaml", *words)
    assert "not decoded" in result.err if expected is None else ap(result) == expected
