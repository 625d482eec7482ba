"""Exports against their sources, in the programs that will read them."""

import json
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from safetensors import safe_open

from detection import Detector, InputError
from detection.data.images import read_image
from detection.export import onnx_model
from detection.models.onnx.sessions import open_session
from tests.support import plain_darknet, plain_scaled
from tests.support.checks import assert_same_candidates, noise
from tests.support.darknet_networks import NETWORKS


def in_onnxruntime(path, images):
    return open_session(Path(path).read_bytes()).run(None, {"images": images})


def in_opencv(path, images):
    network = cv2.dnn.readNetFromONNX(path)
    network.setInput(images)
    return network.forward([output.name for output in onnx.load(path).graph.output])


@pytest.fixture(params=[in_onnxruntime, in_opencv])
def run_onnx(request):
    if request.param is in_opencv and cv2.__version__ < "5":
        pytest.skip("needs OpenCV 5")
    return lambda path, batch: request.param(path, batch.transpose(0, 3, 1, 2) / np.float32(255))


@pytest.fixture
def export(cli):
    def run(target, *words):
        result = cli("export", "--output", target, *words)
        assert result.status == 0, result.err
        return target

    return run


@pytest.fixture
def scaled():
    model = plain_scaled.Model()
    plain_scaled.save(dict(model=model), "best.pt")
    return model


@pytest.mark.parametrize("name", NETWORKS)
def test_darknet_layers_in_onnx(export, darknet_files, run_onnx, name):
    cfg, weights, batch, expected = darknet_files(NETWORKS[name])
    export("net.onnx", "--config", cfg, "--weights", weights)
    assert_same_candidates(run_onnx("net.onnx", batch)[0], expected)


@pytest.mark.parametrize("norm", [plain_scaled.batch_norm, plain_scaled.group_norm])
def test_dynamic_onnx_takes_other_batches_and_sizes(export, run_onnx, norm):
    model = plain_scaled.Model(norm)
    plain_scaled.save(dict(model=model), "best.pt")
    export(
        "a.onnx", "--weights", "best.pt", "--image-size", 64, "--dynamic-batch", "--dynamic-size"
    )
    batch = noise(3, 96, 160, 3)
    expected = np.concatenate([model.candidates(image[None]) for image in batch])
    assert_same_candidates(run_onnx("a.onnx", batch)[0], expected)


def test_raw_heads_decode_by_their_metadata(export, run_onnx, scaled):
    export(
        "a.onnx", "--weights", "best.pt", "--image-size", "96x64", "--outputs", "raw", "--no-fuse"
    )
    described = json.loads(onnx.load("a.onnx").metadata_props[0].value)
    assert described["class_names"] == plain_scaled.NAMES
    batch, rows = noise(1, 64, 96, 3), []
    for raw, head in zip(run_onnx("a.onnx", batch), described["heads"], strict=True):
        options = dict(anchors=head["anchors"], mask=[0, 1], scale_x_y=head["scale_xy"])
        options["new_coords"] = head["sizes"] == "squared"
        rows += plain_darknet.decode(plain_darknet.sigmoid(raw[0]), options, 64, 96)
    assert_same_candidates(np.array([rows]), scaled.candidates(batch))


@pytest.mark.parametrize(
    "shape", [["--micro-batch-size", 3], ["--dynamic-batch", "--dynamic-size"]]
)
def test_exported_nms_finds_each_images_own_squares(export, run_onnx, squares, shape):
    export("a.onnx", *squares.model, "--outputs", "nms", "--class-conf-threshold", 0.25, *shape)
    image = read_image(squares.images / "0.png")
    batch = np.stack([image, image * 0, image[::-1] * np.uint8([0, 1, 0])])
    boxes, scores, labels, count = run_onnx("a.onnx", batch)
    assert count.ravel().tolist() == [2, 0, 1]
    found = [
        sorted(np.column_stack([labels[i], boxes[i].round()])[scores[i] > 0].tolist())
        for i in range(3)
    ]
    assert found == [[[0, 0, 0, 32, 32], [1, 96, 32, 128, 64]], [], [[1, 96, 64, 128, 96]]]


def test_exported_nms_suppresses_as_the_detector_does(export, run_onnx, scaled):
    settings = {"model.image_size": 64, "inference.iou_threshold": 0.1}
    export(
        "a.onnx",
        "--weights",
        "best.pt",
        "--outputs",
        "nms",
        *map("{0[0]}={0[1]}".format, settings.items()),
    )
    image = noise(64, 64, 3)
    expected = Detector.load(weights="best.pt", settings=settings)(image)
    _, scores, labels, count = run_onnx("a.onnx", image[None])
    assert 10 < count.item() == len(expected) < 300
    np.testing.assert_allclose(scores[0, : len(expected)], expected.scores, atol=1e-5)
    assert sorted(labels[0, : len(expected)]) == sorted(expected.labels)


def test_an_export_that_disagrees_is_not_kept(cli, squares, monkeypatch, tmp_path):
    add_decoding = onnx_model.add_decoding

    def disturbed(graph, maps, *rest):
        add_decoding(graph, [graph.node("Add", raw, 0.1) for raw in maps], *rest)

    monkeypatch.setattr(onnx_model, "add_decoding", disturbed)
    result = cli("export", *squares.model, "--output", "a.onnx")
    assert (result.status, list(tmp_path.glob("*.onnx"))) == (2, [])
    assert "does not agree with the original model" in result.err


@pytest.mark.parametrize("fuse", [[], ["--no-fuse"]], ids=["fused", "unfused"])
@pytest.mark.parametrize("source", ["pt", "darknet"])
def test_safetensors_round_trip_exactly(export, darknet_files, scaled, source, fuse):
    config, weights = None, "best.pt"
    if source == "darknet":
        config, weights, *_ = darknet_files(NETWORKS["both box conventions"])
    settings = {"model.image_size": "96x64", "model.fuse_batch_norm": not fuse}
    original = Detector.load(config, weights, "eager", settings=settings)
    words = ["--weights", weights, "--image-size", "96x64", *(["--config", config] * bool(config))]
    export("one.safetensors", *words, *fuse)
    Path(config or weights).unlink()
    export("two.safetensors", "--weights", "one.safetensors", *fuse)

    settings = {"model.fuse_batch_norm": not fuse}
    again = Detector.load(None, "two.safetensors", "eager", settings=settings)
    batch = noise(1, 64, 96, 3)
    np.testing.assert_array_equal(again.candidates(batch), original.candidates(batch))
    assert (again.class_names, again.preprocessor) == (original.class_names, original.preprocessor)
    one, two = map(safetensors.torch.load_file, ("one.safetensors", "two.safetensors"))
    torch.testing.assert_close(one, two, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade yolometer"),
        ({"settings": {"download.weights_url": "x"}}, "which a checkpoint may not"),
        ({"settings": 3}, "damaged"),
    ],
)
def test_safetensors_metadata_is_checked(export, squares, change, message):
    path = export("a.safetensors", *squares.model)
    with safe_open(path, "pt") as file:
        described = json.loads(file.metadata()["yolometer"]) | change
    tensors = safetensors.torch.load_file(path)
    safetensors.torch.save_file(tensors, "b.safetensors", {"yolometer": json.dumps(described)})
    with pytest.raises(InputError, match=message):
        Detector.load(weights="b.safetensors")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--output a.pt", "file name that ends in .onnx"),
        ("--output mine.onnx", "add --force"),
        ("--output a.safetensors --dynamic-size", "only applies to .onnx"),
        ("--output a.safetensors --input uint8", "only applies to .onnx"),
        ("--output a.onnx --outputs nms --pre-nms-topk-k 9", "cannot limit the number of boxes"),
    ],
)
def test_an_impossible_export_exits_2(cli, squares, words, message):
    Path("mine.onnx").write_text("mine")
    result = cli("export", *squares.model, *words.split())
    assert (result.status, Path("mine.onnx").read_text()) == (2, "mine")
    assert message in result.err
