"""--model torchvision:, against torchvision's own models."""

import argparse
import functools
import hashlib
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torchvision import models
from torchvision.models._api import WeightsEnum

from detection import Detector, InputError
from detection.models.opening import open_model
from tests.support.checks import noise
from tests.support.library_models import assert_same_detections, write_dataset
from tests.support.server import FileServer

IMAGE = noise(75, 110, 3)
LITE, RCNN = "ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"
NAMES = ["cat", "dog"]


@pytest.fixture(autouse=True)
def _own_hub_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)  # on inputs this small, more threads only wait for each other


@pytest.fixture
def _few_proposals(monkeypatch):
    """An R-CNN's head takes seconds for its usual 1,000. This applies to ours and the reference."""
    monkeypatch.setattr(models.detection.rpn.RegionProposalNetwork, "post_nms_top_n", lambda _: 60)


def built(name, classes=3, **options):
    """A model in which the norms have seen an image, so that its outputs depend on the input."""
    torch.manual_seed(0)
    model = models.get_model(name, weights_backbone=None, num_classes=classes, **options)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.backbone(torch.randn(2, 3, 128, 128))
    return model.eval()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def save(name):
        path, model = tmp_path_factory.mktemp("weights") / "model.pth", built(name)
        torch.save(model.state_dict(), path)
        return model, path

    return save


def by_torchvision(model, image, short=None, longest=None, **thresholds):
    selector = getattr(model, "roi_heads", model)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        for key, value in ({"score_thresh": 0.001, "detections_per_img": 300} | thresholds).items():
            patch.setattr(selector, key, value)
        patch.setattr(model.transform, "min_size", (short,) if short else model.transform.min_size)
        patch.setattr(model.transform, "max_size", longest or model.transform.max_size)
        return model([torch.from_numpy(image).permute(2, 0, 1) / 255])[0]


def opened(name, download=False):
    return open_model(None, {"model.source": f"torchvision:{name}"}, "test", download=download)


def load(name, weights=None, **options):
    return Detector.load(model=f"torchvision:{name}", weights=weights, **options)


@pytest.mark.parametrize(
    "name",
    [
        name if name in (LITE, RCNN) else pytest.param(name, marks=pytest.mark.thorough)
        for name in models.list_models(models.detection)
    ],
)  # fmt: skip
@pytest.mark.usefixtures("_few_proposals")
def test_detections_are_those_of_torchvision(name, trained):
    model, path = trained(name)
    short = None if name.startswith("ssd") else 96
    detector = load(name, path, image_size=short, max_detections=20)
    images = [IMAGE, noise(90, 50, 3), noise(75, 110, 3, seed=1)]
    for image, found in zip(images, detector(images), strict=True):
        expected = by_torchvision(model, image, short, detections_per_img=20)
        assert_same_detections(found, expected, image)
    assert detector.class_names == ("N/A", "class 1", "class 2")
    assert detector.thresholds.iou == getattr(model, "roi_heads", model).nms_thresh


@pytest.mark.parametrize("name", [LITE, RCNN, "retinanet_resnet50_fpn_v2", "fcos_resnet50_fpn"])
def test_the_parameters_are_the_published_number(name):
    info = opened(name).info
    assert info.parameters == models.get_model_weights(name).DEFAULT.meta["num_params"]


def test_sizes_and_thresholds_reach_the_model(trained):
    model, path = trained(RCNN)
    settings = {"preprocess.long_side": 130}
    detector = load(RCNN, path, image_size=128, iou=0.8, confidence=0.2, settings=settings)
    expected = by_torchvision(model, IMAGE, 128, 130, nms_thresh=0.8, score_thresh=0.2)
    assert_same_detections(detector(IMAGE), expected, IMAGE)
    assert len(detector(IMAGE)) > len(by_torchvision(model, IMAGE, 128, 130)["scores"])


def test_normalisation_and_channel_order_can_be_overruled(trained, monkeypatch):
    model, path = trained(RCNN)
    settings = {"preprocess.channel_order": "bgr", "preprocess.mean": [0.2, 0.4, 0.6]}
    found = load(RCNN, path, image_size=96, settings=settings)(IMAGE)
    monkeypatch.setattr(model.transform, "image_mean", [0.2, 0.4, 0.6])
    assert_same_detections(found, by_torchvision(model, IMAGE[..., ::-1].copy(), 96), IMAGE)


def test_a_call_can_only_make_the_thresholds_stricter(trained):
    detector = load(RCNN, trained(RCNN)[1], image_size=96)
    found = detector(IMAGE)
    cut = float(np.median(found.scores))
    assert (
        detector(IMAGE, confidence=cut).scores.tolist() == found.scores[found.scores > cut].tolist()
    )
    assert 0 < len(detector(IMAGE, iou=0.1)) < len(found)
    with pytest.raises(InputError, match=r"NMS at IoU 0\.5, and cannot return more"):
        detector(IMAGE, iou=0.7)


@pytest.mark.thorough
def test_fp16_comes_close(trained):
    _, path = trained(RCNN)
    exact, half = (load(RCNN, path, image_size=64, precision=x)(IMAGE) for x in ("single", "half"))
    assert 0 < abs(exact.scores[0] - half.scores[0]) < 0.05


@pytest.mark.gpu
def test_cuda_agrees_with_torchvision_on_the_cpu(trained):
    model, path = trained(RCNN)
    found = load(RCNN, path, image_size=96, device="cuda", max_detections=5)(IMAGE)
    assert_same_detections(found, by_torchvision(model, IMAGE, 96, detections_per_img=5), IMAGE)


def test_the_usual_wrappers_are_read(trained):
    model, path = trained(LITE)
    tensors, expected = model.state_dict(), load(LITE, path)(IMAGE)
    training = {"args": argparse.Namespace(lr=0.1), "lr_scheduler": {"milestones": Counter([8])}}
    torch.save({"model": tensors} | training, "references.pth")
    torch.save({"state_dict": {f"model.{key}": x for key, x in tensors.items()}}, "lightning.ckpt")
    save_file({f"module.{key}": x for key, x in tensors.items()}, "parallel.safetensors")
    for name in ("references.pth", "lightning.ckpt", "parallel.safetensors"):
        np.testing.assert_array_equal(load(LITE, name)(IMAGE).boxes, expected.boxes)


def test_an_ssdlite_that_started_from_imagenet_has_a_wider_tail(monkeypatch):
    backbone = models.mobilenet_v3_large().state_dict()
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: backbone)
    model = models.get_model(LITE, num_classes=3)
    model.backbone(torch.randn(2, 3, 128, 128))
    torch.save(model.eval().state_dict(), "wide.pth")
    found = load(LITE, "wide.pth")(IMAGE)
    np.testing.assert_allclose(found.scores, by_torchvision(model, IMAGE)["scores"], atol=1e-4)


@pytest.mark.thorough
def test_a_mask_head_is_left_out_with_a_note():
    info = opened("fasterrcnn_resnet50_fpn").info
    detector = load("maskrcnn_resnet50_fpn", "seeded")
    assert detector.model.parameters == info.parameters
    assert "Its mask head is not run" in detector.notices[0]


def test_random_weights_give_a_notice_and_leave_the_random_numbers_alone():
    before = torch.get_rng_state()
    detector = load(LITE, class_names=NAMES)
    assert torch.equal(torch.get_rng_state(), before)
    assert not detector.model.is_trained
    assert detector.class_names == ("N/A", "cat", "dog")
    assert "random weights, so only its speed can be measured" in detector.notices[0]


@pytest.fixture
def publish(monkeypatch):
    """Serves a file in place of a model's published weights."""
    monkeypatch.setenv("no_proxy", "*")
    server = FileServer()

    def serve(name, tensors):
        torch.save(tensors, "served", _use_new_zipfile_serialization=False)
        data = Path("served").read_bytes()
        place = f"/{name}-{hashlib.sha256(data).hexdigest()[:8]}.pth"
        server.files[place] = data
        monkeypatch.setattr(models.get_model_weights(name).DEFAULT.value, "url", server.url + place)
        return server

    yield serve
    server.stop()


@pytest.mark.thorough
def test_published_weights_are_loaded_as_torchvision_loads_them(publish):
    name = "retinanet_resnet50_fpn"
    tensors = built(name, 91).state_dict()
    tensors["backbone.body.bn1.running_var"][:8] = 1e-5  # so that the norms' epsilon matters
    tensors["backbone.body.bn1.weight"][:8] = 0.01
    older = {key.replace("inner_blocks.0.0", "inner_blocks.0"): x for key, x in tensors.items()}
    server = publish(name, {key: x for key, x in older.items() if "num_batches" not in key})
    published = models.get_model(name, weights="DEFAULT", progress=False).eval()
    detector = load(name, image_size=64, max_detections=20)  # from torchvision's own cache
    expected = by_torchvision(published, IMAGE, 64, detections_per_img=20)
    assert_same_detections(detector(IMAGE), expected, IMAGE)
    assert detector.class_names[:2] == ("N/A", "person")
    assert len(server.requests) == 1


def test_published_weights_are_downloaded_once_and_checked(publish):
    server = publish(LITE, built(LITE, 91).state_dict())
    assert not opened(LITE).info.is_trained
    for download in (True, True, False):
        info = opened(LITE, download).info
        assert info.is_trained
    assert len(server.requests) == 1
    Path(info.weights).unlink()
    server.files = {place: data[:-1] for place, data in server.files.items()}
    with pytest.raises(InputError, match="is not the published"):
        opened(LITE, download=True)
    assert list(Path("weights").iterdir()) == []


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("retinanet_resnet50", {}, "Did you mean retinanet_resnet50_fpn\\?"),
        (LITE, {"image_size": 512}, "only fit 320 x 320"),
        (RCNN, {"resize": "rect"}, "supports only --resize short-side or stretch, not rect"),
        (LITE, {"runtime": "onnxruntime"}, "runs only on eager"),
        (LITE, {"precision": "bfloat16"}, "fp32 or fp16"),
        (LITE, {"precision": "int8"}, "yolometer export"),
        (RCNN, {"settings": {"preprocess.filter": "area"}}, "filter bilinear, not area"),
        (LITE, {"weights": "absent.pth"}, "Cannot read the weights"),
    ],
)
def test_what_cannot_apply_is_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        load(name, **options)


def test_weights_that_do_not_fit_are_refused(trained):
    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    tensors = trained(LITE)[0].state_dict()
    first = next(iter(tensors))
    for content, message in [
        (trained(RCNN)[0].state_dict(), "does not contain the classification head of ssdlite"),
        ({key: x for key, x in tensors.items() if key != first}, f"Missing.*{first}"),
        (tensors | {first: torch.zeros(1)}, "size mismatch"),
        (tensors | {first: tensors[first] / 0}, "not finite"),
        (tensors | {"extra": Code()}, "Nothing in it was run"),
    ]:
        torch.save(content, "wrong.pth")
        with pytest.raises(InputError, match=message):
            load(LITE, "wrong.pth")
    assert not Path("ran").exists()
    Path("wrong.pth").write_text("<html>Please log in to download this file</html>")
    with pytest.raises(InputError, match="is a web page"):
        load(LITE, "wrong.pth")


def test_a_run_records_what_applied_and_can_be_repeated(trained, cli, tmp_path):
    data = write_dataset(tmp_path, NAMES)
    model = "--model", f"torchvision:{RCNN}", "--weights", trained(RCNN)[1], "--image-size", 64
    run = cli(*model, "--data", data, "--class-name-path", data)
    assert run.status == 0, run.err
    keys = "nms", "class_conf_threshold", "iou_threshold", "nms_max_detections", "resize"
    assert [run.record["protocol"][key] for key in keys] == ["model", 0.001, 0.5, 300, "short-side"]
    again = cli("--config", run.folder / "config.yaml")
    assert again.record["fingerprint"] == run.record["fingerprint"]
    assert again.record["accuracy"]["ap"] == run.record["accuracy"]["ap"]


@pytest.mark.thorough
@pytest.mark.usefixtures("_few_proposals")
@pytest.mark.parametrize("name", [LITE, RCNN])
def test_an_export_finds_what_torchvision_finds(cli, trained, name):
    model, path = trained(name)
    result = cli("export", f"torchvision:{name}", "--weights", path, "--output", "out.onnx")
    assert result.status == 0, result.err
    image = noise(320, 320 if name == LITE else 416, 3)
    expected, found = by_torchvision(model, image), Detector.load("out.onnx")(image)
    np.testing.assert_allclose(found.scores[:10], expected["scores"][:10], atol=1e-4)
    np.testing.assert_allclose(found.boxes[0], expected["boxes"][0], atol=0.05)
