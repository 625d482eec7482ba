"""Ultralytics checkpoints: read without that package, or refused."""

import argparse
import copy
import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, box_convert

from detection import Detector, InputError
from detection.models.ultralytics import network as building
from tests.support import plain_ultralytics as plain
from tests.support.checks import assert_same_candidates, noise
from tests.test_without_torch import run_without_torch

IMAGES = noise(2, *plain.SIZE, 3, seed=1)
SIZE = plain.SIZE[::-1]
NETWORKS = {
    "anchor-free": plain.anchor_free,
    "end-to-end": lambda: plain.anchor_free(bins=1, two_heads=True),
    "anchors": plain.with_anchors,
}


def saved(network, path="best.pt", **entries):
    return plain.save({"model": copy.deepcopy(network).half(), **entries}, path)


def expected(network, images=IMAGES):
    return plain.candidates(network, images, "one2one_" * hasattr(network.model[-1], "one2one_cv2"))


def refusal(cli, *words):
    result = cli(*words, "--print-summary")
    assert result.status == 2, result.err
    return result.err


@pytest.mark.usefixtures("built_engine")
@pytest.mark.parametrize("runtime", ["native", "onnxruntime", "openvino"])
@pytest.mark.parametrize("kind", NETWORKS)
def test_every_block_gives_torchs_result_at_any_size(kind, runtime):
    detector = Detector.load(saved(network := NETWORKS[kind]()), runtime=runtime, precision="fp32")
    for images in (IMAGES, noise(1, 128, 32, 3)):
        assert_same_candidates(detector.candidates(images), expected(network, images))
    assert detector.class_names == tuple(plain.NAMES.values())


@pytest.mark.parametrize("runtime", ["auto", "onnxruntime"])  # their maps lie in different orders
@pytest.mark.parametrize("kind", NETWORKS)
def test_detections_are_those_of_all_candidates(kind, runtime):
    network = NETWORKS[kind]()
    detector = Detector.load(saved(network), runtime=runtime, image_size=SIZE, max_detections=40)
    for image, table in zip(IMAGES, torch.from_numpy(expected(network)), strict=True):
        scores = table[:, 4:5] * table[:, 5:]
        threshold = float(scores.flatten().sort().values[-61:-59].mean())
        rows, labels = (scores > threshold).nonzero(as_tuple=True)
        boxes, scores = box_convert(table[rows, :4], "cxcywh", "xyxy"), scores[rows, labels]
        kept = batched_nms(boxes, scores, labels, 1 if kind == "end-to-end" else 0.65)[:40]
        found = detector(image, confidence=threshold)
        assert found.labels.tolist() == labels[kept].tolist()
        np.testing.assert_allclose(found.scores, scores[kept], atol=1e-5)
        np.testing.assert_allclose(found.boxes, boxes[kept].numpy().clip(0, SIZE * 2), atol=0.01)
        assert not len(detector(image, confidence=1))


def test_the_limit_on_boxes_before_nms_counts_boxes_and_not_classes():
    network, settings = plain.anchor_free(), {"inference.pre_nms_topk_k": 5}
    detector = Detector.load(saved(network), image_size=SIZE, iou=1, settings=settings)
    scores = expected(network)[0, :, 5:]
    best = scores[np.argsort(-scores.max(axis=1))[:5]]
    np.testing.assert_allclose(detector(IMAGES[0]).scores, np.sort(best.ravel())[::-1], atol=1e-5)


def test_a_setting_picks_the_one_to_many_head(cli):
    network = NETWORKS["end-to-end"]()
    detector = Detector.load(saved(network), head="one-to-many")
    assert_same_candidates(detector.candidates(IMAGES), plain.candidates(network, IMAGES))
    assert detector.model.postprocessing.nms == "yolometer"
    assert Detector.load("best.pt").model.postprocessing.nms == "none"
    assert "needs none" in refusal(cli, "best.pt", "--iou", 0.5)

    network.model[-1].cv2 = network.model[-1].cv3 = None  # as fusing leaves it
    assert_same_candidates(Detector.load(saved(network)).candidates(IMAGES), expected(network))
    assert "only a one-to-one head" in refusal(cli, "best.pt", "--head", "one-to-many")
    saved(plain.anchor_free())
    assert "only a one-to-many head" in refusal(cli, "best.pt", "--head", "one-to-one")


def fused(network):
    network = copy.deepcopy(network)
    for module in network.modules():
        if type(module).__name__ == "Conv":
            module.conv = nn.utils.fuse_conv_bn_eval(module.conv, module.bn)
            del module.bn
            module.forward = module.forward  # the makers store a method there
    return network


def without_its_folder(path):
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


WAYS_TO_SAVE = {
    "FP32": lambda x: plain.save({"model": x}, "a.pt"),
    "ema": lambda x: plain.save({"model": plain.anchor_free(), "ema": x}, "a.pt"),
    "only ema": lambda x: plain.save({"model": None, "ema": x}, "a.pt"),
    "fused": lambda x: plain.save({"model": fused(x)}, "a.pt"),
    "bare": lambda x: plain.save(x, "a.pt"),
    "wrapped": lambda x: plain.save(plain.block("AutoShape", plain.V5, model=x), "a.pt"),
    "channels last": lambda x: saved(copy.deepcopy(x).to(memory_format=torch.channels_last)),
    "a stream": lambda x: plain.save(x, "a.pt", _use_new_zipfile_serialization=False),
    "protocol 4": lambda x: plain.save(x, "a.pt", pickle_protocol=4),
    "another name": lambda x: saved(x, "best.onnx"),
    "zipped again": lambda x: without_its_folder(saved(x)),
}


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_ways_to_save_it(way):
    network = plain.anchor_free()
    detector = Detector.load(WAYS_TO_SAVE[way](network))
    assert_same_candidates(detector.candidates(IMAGES), expected(network))


def test_bfloat16_weights():
    network = plain.with_anchors().bfloat16()
    detector = Detector.load(plain.save(network, "best.pt"))
    assert_same_candidates(detector.candidates(IMAGES), expected(network.float()))


@pytest.mark.parametrize(
    ("entries", "side"),
    [
        ({}, 640),
        ({"train_args": {"imgsz": 96}}, 96),
        ({"train_args": {"imgsz": [64, 100]}}, 128),
        ({"opt": argparse.Namespace(imgsz=160)}, 160),
        ({"train_args": {"imgsz": "large"}, "opt": None}, 640),
    ],
)
def test_the_size_is_that_of_the_training(entries, side):
    assert Detector.load(saved(plain.anchor_free(), **entries)).preprocessor.size == (side, side)


def test_the_size_must_fit_the_coarsest_layer_and_not_only_the_heads(cli):
    assert "multiples of 32" in refusal(cli, saved(plain.anchor_free()), "--imgsz", 48)


@pytest.mark.parametrize(
    ("build", "left_out"),
    [
        (lambda: plain.anchor_free(name="Pose"), "keypoints"),
        (lambda: plain.with_anchors(4), "masks"),
    ],
)
def test_only_the_boxes_of_other_tasks(build, left_out):
    path = saved(network := build())
    for _ in ("built", "from the cache"):
        detector = Detector.load(path)
        assert_same_candidates(detector.candidates(IMAGES), expected(network))
        (notice,) = detector.notices
        assert notice.startswith(f"Only the boxes of best.pt are scored. Its {left_out}")


def test_the_graph_is_built_once_for_each_content(monkeypatch):
    builds, build_graph = [], building.build_graph
    monkeypatch.setattr(building, "build_graph", lambda *x: builds.append(x) or build_graph(*x))
    for network in (plain.anchor_free(), plain.anchor_free()):
        saved(network)
        for _ in range(2):
            assert_same_candidates(Detector.load("best.pt").candidates(IMAGES), expected(network))
    assert len(builds) == 2


def part(network, kind):
    return next(x for x in network.modules() if type(x).__name__ == kind)


def split_projection(network):
    attention = part(network, "AAttn")
    del attention.qkv
    attention.qk, attention.v = plain.linear(16, 32), plain.linear(16, 16)


def changed(kind, **values):
    return lambda network: [setattr(part(network, kind), k, x) for k, x in values.items()]


def moved(network):
    part(network, "C2f").__class__ = type(plain.block("C2f", "ultralytics.nn.extra_modules"))


FORKS = {
    "has no qkv": (split_projection, "model.6.m.0.attn (AAttn)"),
    "has no shortcut": (lambda x: delattr(part(x, "GhostBottleneck"), "shortcut"), "model.4.m ("),
    "has gate, which": (changed("Bottleneck", gate=nn.Sigmoid()), "model.2.m.0 (Bottleneck)"),
    "has f, which": (changed("Bottleneck", f=nn.Sigmoid()), "model.2.m.0 (Bottleneck)"),
    "has w, which": (changed("Concat", w=nn.Parameter(torch.ones(2))), "model.16 (Concat)"),
    "has ratio, which": (changed("C2f", ratio=0.5), "model.2 (C2f)"),
    "has another scale": (changed("Attention", scale=1.0), "model.10.attn (Attention)"),
    "has d = 2": (changed("Concat", d=2), "model.16 (Concat)"),
    "has mode = 'bilinear'": (changed("Upsample", mode="bilinear"), "model.15 (nn.Upsample)"),
    "has padding_mode": (changed("Conv2d", padding_mode="reflect"), "model.0.conv"),
    "is no batch norm": (changed("Conv", bn=nn.GroupNorm(2, 8)), "model.0.bn (nn.GroupNorm)"),
    "unknown class": (changed("Conv", act=plain.block("FReLU")), "model.0.act (FReLU)"),
    "is of an unknown": (moved, "model.2 (ultralytics.nn.extra_modules.C2f)"),
    "gets 8 channels, not 9": (changed("AConv", cv1=plain.conv(9, 16, 3, 2)), "model.1.cv1"),
    "its layers give [8, 16]": (changed("Detect", stride=torch.tensor([4.0, 8])), "(Detect)"),
    "reads the layers [-1, 30]": (changed("Concat", f=[-1, 30]), "model.16"),
    "trained distances": (lambda x: part(x, "DFL").conv.weight.data.mul_(2), "model.18.dfl"),
    "has extra, which": (changed("DetectionModel", extra=plain.conv(3, 3)), "(DetectionModel)"),
}


@pytest.mark.parametrize("fault", FORKS)
def test_a_fork_is_refused_by_its_modules_name(cli, fault):
    change, module = FORKS[fault]
    change(network := plain.with_anchors() if "shortcut" in fault else plain.anchor_free())
    message = refusal(cli, saved(network))
    assert [fault in message, module in message, "Export it to ONNX" in message] == [True] * 3, (
        message
    )


@pytest.mark.parametrize(
    ("head", "cause"),
    [("Classify", "a classifier"), ("OBB26", "oriented boxes"), ("WorldDetect", "YOLO-World")],
)
def test_a_model_for_another_task_is_named(cli, head, cause):
    network = plain.anchor_free()
    network.model[-1] = plain.block(head, f=-1)
    assert cause in refusal(cli, saved(network))


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


def test_files_that_cannot_be_used(cli):
    network = plain.anchor_free()
    assert "would call posix.mkdir" in refusal(cli, saved(network, notes=Hostile()))
    assert not Path("it-ran").exists()
    content = Path(saved(network)).read_bytes()
    for length in (30, len(content) // 2, len(content) - 30):
        Path("cut.pt").write_bytes(content[:length])
        assert "cut short" in refusal(cli, "cut.pt")
    torch.save(network.state_dict(), "weights.pt")
    assert "only the weights of YOLOv8" in refusal(cli, "weights.pt")
    part(network, "Conv2d").weight.data[0] = torch.nan
    assert "model.0.conv holds values that are not finite" in refusal(cli, saved(network))
    part(network, "Conv").conv = nn.Conv2d(4, 8, 3, 2, 1, bias=False)
    assert "4 channels" in refusal(cli, saved(network))


def test_an_unzipped_checkpoint_gets_the_command_that_restores_it(cli):
    zipfile.ZipFile(saved(network := plain.anchor_free())).extractall()
    _, *command = shlex.split(refusal(cli, "best").rpartition("again: ")[2])
    subprocess.run([sys.executable, *command], check=True)
    assert_same_candidates(Detector.load("best-zipped.pt").candidates(IMAGES), expected(network))


def test_a_damaged_pickle_gives_an_error_or_a_model_and_never_a_crash():
    with zipfile.ZipFile(saved(plain.anchor_free())) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    random, refused = np.random.default_rng(0), 0
    for _ in range(60):
        pickled = bytearray(members["best/data.pkl"])
        # A byte after this one is a small number: a width, a stride, a layer's index.
        numbers = np.flatnonzero(np.frombuffer(pickled, np.uint8)[:-1] == ord("K")) + 1
        for place in random.choice(numbers, 2):
            pickled[place] = random.choice([0, 1, 2, 3, 200])
        with zipfile.ZipFile("odd.pt", "w") as archive:
            for name, content in (members | {"best/data.pkl": pickled}).items():
                archive.writestr(name, bytes(content))
        try:
            assert Detector.load("odd.pt", image_size=64)(IMAGES[0]).scores.max() <= 1
        except InputError:
            refused += 1
    assert 0 < refused < 60


def test_training_is_refused_with_what_can_be_trained(cli):
    saved(plain.anchor_free())
    for words in (["best.pt"], ["--weights", "best.pt"]):
        result = cli("train", *words, "--data", "generated")
        assert (result.status, "trains only the YOLOv4 family" in result.err) == (2, True)


def test_a_run_repeats_from_its_config_and_aligns(cli, squares):
    network = NETWORKS["end-to-end"]()
    network.names = dict(enumerate([*squares.names.read_text().split(), "other"]))
    words = [saved(network), *squares.words[-2:], "--imgsz", 64, "--head", "one-to-many"]
    first = cli(*words, "--resize", "rect")
    assert first.record["model"]["weights_format"] == "ultralytics"
    again = cli(first.folder)
    assert again.record["fingerprint"] == first.record["fingerprint"]
    found = [json.loads((x.folder / "detections.json").read_text()) for x in (first, again)]
    assert found[0] == found[1] != []
    assert "They agree" in cli("align", *words, "--runtime", "openvino", "--precision", "fp32").out
    assert cli("align", *words, "--against", "head=one-to-one").status == 1


@pytest.mark.parametrize("outputs", ["raw", "decoded", "nms"])
@pytest.mark.parametrize("kind", NETWORKS)
def test_an_export_detects_what_its_source_does(cli, kind, outputs):
    saved(NETWORKS[kind]())
    is_dynamic = (list(NETWORKS).index(kind) + len(outputs)) % 2
    words = ["--dynamic-size", "--dynamic-batch"] * is_dynamic + ["--conf", 0.3] * (
        outputs == "nms"
    )
    words += ["--imgsz", 96, "--outputs", outputs, "preprocess.channel_order", "bgr"]
    result = cli("export", "best.pt", "--output", "out.onnx", *words)
    assert (result.status, "BGR" in result.out) == (0, True), result.err
    source = Detector.load("best.pt", image_size=96, settings={"preprocess.channel_order": "bgr"})
    exported, image = Detector.load("out.onnx"), noise(150, 211, 3)
    actual, wanted = (detector(image, confidence=0.3) for detector in (exported, source))
    assert len(wanted) > 5
    np.testing.assert_allclose(actual.scores, wanted.scores, atol=1e-5)
    assert actual.names[:5] == wanted.names[:5]
    np.testing.assert_allclose(actual.boxes[:5], wanted.boxes[:5], atol=0.05)


def test_only_onnx_can_hold_it(cli):
    result = cli("export", saved(plain.anchor_free()), "--output", "best.safetensors")
    assert (result.status, "Export best as .onnx" in result.err) == (2, True)


@pytest.mark.usefixtures("built_engine")
def test_it_needs_no_torch():
    networks = [plain.anchor_free(), plain.with_anchors()]
    paths = [saved(x, f"{number}.pt") for number, x in enumerate(networks)]
    np.save("image.npy", IMAGES[0])
    script = (
        "import numpy; from detection import Detector\n"
        "for path in sys.argv[1:]:\n"
        "    print(Detector.load(path, image_size=(96, 64))(numpy.load('image.npy')).scores[0])"
    )
    best = [(x[0, :, 4:5] * x[0, :, 5:]).max() for x in map(expected, networks)]
    assert list(map(float, run_without_torch(script, *paths).split())) == pytest.approx(best, 1e-4)


@pytest.mark.usefixtures("built_engine")
@pytest.mark.parametrize("runtime", ["native", "onnxruntime"])
@pytest.mark.parametrize("name", ["yolov8n", "yolov5n", "yolo11n_balls", "yolo26n_3class"])
def test_trained_files_give_the_makers_outputs(reference, name, runtime):
    outputs = np.load(reference / "ultralytics/outputs.npz")
    path, wanted = reference / f"ultralytics/{name}.pt", outputs[name]
    detector = Detector.load(path, runtime=runtime, head="one-to-many")
    wanted = wanted if name == "yolov5n" else np.insert(wanted.T, 4, 1, axis=1)
    assert_same_candidates(detector.candidates(outputs["image"][None])[0], wanted)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "resize", "ap"),
    [
        ("yolov8n", "letterbox", 0.396236),
        ("yolov8n", "rect", 0.399303),
        ("yolov5n", "letterbox", 0.300431),
        ("yolov5n", "rect", 0.294521),
    ],
)
def test_trained_files_score_the_makers_ap(reference, cli, name, resize, ap):
    words = ["--data", reference / "coco", "--threads", 1]
    words += ["--resize", resize] * (resize == "rect")
    record = cli(reference / f"ultralytics/{name}.pt", *words).record
    assert record["accuracy"]["ap"] == pytest.approx(ap, abs=0.002)
