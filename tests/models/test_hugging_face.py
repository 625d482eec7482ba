"""--model hf:, against transformers' own processor and post-processing."""

import functools
import json
import logging
import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from detection import Detector, InputError
from detection.data.images import read_image
from detection.structures import Size
from tests.support.checks import noise
from tests.support.library_models import assert_same_detections, write_dataset

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
from detection.models.hugging_face.model import ARCHITECTURES  # noqa: E402

NAMES = ["cat", "dog", "bird"]
COMMON = "detr", "yolos", "conditional_detr", "rt_detr", "rf_detr"
IMAGE = noise(75, 110, 3)
SHORT_SIDE = {"shortest_edge": 64, "longest_edge": 112}
SQUARE = {"height": 64, "width": 64}
STAGES = dict(out_features=["stage2", "stage3", "stage4"], depths=[1] * 4)
RESNET = dict(STAGES, model_type="resnet", embedding_size=8, hidden_sizes=[8, 8, 16, 16])
DECODER = dict(
    d_model=32, decoder_layers=2, decoder_ffn_dim=32, decoder_attention_heads=2, num_queries=40
)
DETR = dict(
    DECODER, backbone_config=RESNET, encoder_layers=1, encoder_ffn_dim=32, encoder_attention_heads=2
)
RT_DETR = dict(
    DETR, encoder_in_channels=[8, 16, 16], encoder_hidden_dim=32, decoder_in_channels=[32] * 3
)
VIT = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
LW_DETR = dict(
    d_model=32, decoder_layers=1, decoder_ffn_dim=32, decoder_self_attention_heads=2,
    decoder_cross_attention_heads=2, num_queries=12, group_detr=1,
)  # fmt: skip
WINDOWED = dict(VIT, image_size=64, patch_size=8, num_windows=2, out_indices=[1, 2])
TINY = {
    "detr": ("Detr", SHORT_SIDE, DETR),
    "table-transformer": ("Detr", SHORT_SIDE, DETR),
    "yolos": ("Yolos", SHORT_SIDE, dict(VIT, intermediate_size=32, image_size=[64, 64], num_detection_tokens=20)),
    "conditional_detr": ("ConditionalDetr", SHORT_SIDE, DETR),
    "dab-detr": ("ConditionalDetr", SHORT_SIDE, dict(DETR, hidden_size=32)),
    "deformable_detr": ("DeformableDetr", SHORT_SIDE, DETR),
    "lw_detr": ("DeformableDetr", SQUARE, dict(LW_DETR, num_queries=40, projector_scale_factors=[1.0], backbone_config=dict(WINDOWED, model_type="lw_detr_vit", num_windows=4, window_block_indices=[0]))),
    "rt_detr": ("RTDetr", SQUARE, RT_DETR),
    "rt_detr_v2": ("RTDetr", SQUARE, RT_DETR),
    "d_fine": ("RTDetr", SQUARE, RT_DETR),
    "deimv2": ("RTDetr", SQUARE, RT_DETR),
    "rf_detr": ("RfDetr", SQUARE, dict(LW_DETR, backbone_config=dict(WINDOWED, model_type="rf_detr_dinov2"))),
}  # fmt: skip


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Saves a tiny model of some type, once."""

    @functools.cache
    def save(kind):
        processor, size, settings = TINY[kind]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            kind, id2label=dict(enumerate(NAMES)), **settings
        )
        model = transformers.AutoModelForObjectDetection.from_config(config)
        with torch.no_grad():  # as initialised, every query gives much the same answer
            for weight in model.parameters():
                if weight.ndim > 1:
                    weight.normal_(0, weight[0].numel() ** -0.5)
        folder = tmp_path_factory.mktemp(kind)
        model.save_pretrained(folder)
        getattr(transformers, f"{processor}ImageProcessor")(size=size).save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def folder(saved):
    return Path(shutil.copytree(saved("detr"), "tiny"))


@pytest.fixture(autouse=True)
def _no_network(request, monkeypatch, tmp_path):
    if request.node.get_closest_marker("thorough"):
        yield
        return
    hosts = []

    def refuse(host, *_, **__):
        hosts.append(host)
        raise OSError("the test has no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    yield
    assert hosts == []


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)  # on inputs this small, more threads only wait for each other


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def by_transformers(folder, image, target=None, **processing):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, **processing)
    model = transformers.AutoModelForObjectDetection.from_pretrained(folder)
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    return processor.post_process_object_detection(outputs, 0.001, [target or image.shape[:2]])[0]


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in COMMON else pytest.param(kind, marks=pytest.mark.thorough)
        for kind in ARCHITECTURES
    ],
)
def test_detections_are_those_of_transformers(saved, kind):
    detector = Detector.load(model=f"hf:{saved(kind)}")
    images = [IMAGE, noise(90, 50, 3), noise(75, 110, 3, seed=1)]  # a batch of two, and one of one
    for image, found in zip(images, detector(images), strict=True):
        assert_same_detections(found, by_transformers(saved(kind), image), image)
    assert len(found) == detector.model.postprocessing.max_detections
    assert (detector.class_names, detector.model.family) == (tuple(NAMES), kind)
    assert detector.notices == []


@pytest.mark.parametrize(
    ("settings", "processor_options"),
    [
        ({"model.image_size": 48}, {"size": SHORT_SIDE | {"shortest_edge": 48}}),
        ({"preprocess.long_side": 70}, {"size": SHORT_SIDE | {"longest_edge": 70}}),
        ({"model.image_size": 96, "preprocess.long_side": 0}, {"size": {"shortest_edge": 96, "longest_edge": 9999}}),
        ({"inference.resize": "stretch", "model.image_size": "96x64"}, {"size": {"width": 96, "height": 64}}),
        ({"preprocess.filter": "pillow-bicubic"}, {"resample": 3}),
        ({"preprocess.mean": [1, 2, 3], "preprocess.std": [50, 60, 70], "preprocess.scale": 1}, {"image_mean": [1, 2, 3], "image_std": [50, 60, 70], "do_rescale": False}),
    ],
)  # fmt: skip
def test_settings_reach_the_processor(folder, settings, processor_options):
    found = Detector.load(model="hf:tiny", settings=settings)(IMAGE)
    assert_same_detections(found, by_transformers(folder, IMAGE, **processor_options), IMAGE)
    with pytest.raises(AssertionError):
        assert_same_detections(found, by_transformers(folder, IMAGE), IMAGE)


def test_channels_can_be_swapped(folder):
    found = Detector.load(model="hf:tiny", settings={"preprocess.channel_order": "bgr"})(IMAGE)
    assert_same_detections(found, by_transformers(folder, IMAGE[..., ::-1].copy()), IMAGE)


@pytest.mark.parametrize(
    ("stored", "mode"),
    [({"do_resize": False}, "none"), ({"size": {"max_height": 64, "max_width": 80}}, "rect")],
)
def test_a_processors_own_way_of_resizing_is_kept(folder, stored, mode):
    edit(folder / "preprocessor_config.json", **stored)
    detector = Detector.load(model="hf:tiny")
    assert_same_detections(detector(IMAGE), by_transformers(folder, IMAGE), IMAGE)
    assert detector.settings["inference.resize"] == mode


def test_older_settings_are_read_and_kernels_from_the_hub_are_not(folder):
    expected = by_transformers(folder, IMAGE)
    older = {"feature_extractor_type": "DetrFeatureExtractor", "size": 64, "max_size": 112}
    (folder / "preprocessor_config.json").write_text(json.dumps(older))
    edit(folder / "config.json", attn_implementation="maker/kernels")
    assert_same_detections(Detector.load(model="hf:tiny")(IMAGE), expected, IMAGE)


def test_a_padding_processors_boxes_are_fractions_of_the_padded_input(folder):
    size = {"max_height": 64, "max_width": 64}
    edit(folder / "preprocessor_config.json", size=size, do_pad=True, pad_size=SQUARE)
    detector, image = Detector.load(model="hf:tiny"), noise(64, 128, 3)
    assert_same_detections(detector(image), by_transformers(folder, image, (128, 128)), image)
    assert "fractions of the padded input" in detector.notices[0]


@pytest.mark.parametrize("kind", ["detr", "yolos", "rt_detr"])
def test_the_input_size_is_predicted_exactly(saved, kind):
    preprocessor = pickle.loads(pickle.dumps(Detector.load(model=f"hf:{saved(kind)}").preprocessor))
    for width, height in [(64, 64), (3, 3), *np.random.default_rng(0).integers(40, 200, (40, 2))]:
        values, placement = preprocessor(noise(height, width, 1))
        assert placement == preprocessor.place(Size(width, height))
        assert values.shape == (3, *placement.canvas[::-1])


@pytest.mark.parametrize("precision", ["half", "bfloat16"])
def test_lower_precisions_come_close(folder, precision):
    exact = Detector.load(model="hf:tiny")(IMAGE)
    detector = Detector.load(model="hf:tiny", precision=precision)
    assert 0 < np.abs(detector(IMAGE).scores - exact.scores).max() < 0.05
    assert detector.runtime.info.precision == precision


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["detr", "rt_detr"])
def test_cuda_agrees_with_transformers_on_the_cpu(saved, kind):
    found = Detector.load(model=f"hf:{saved(kind)}", device="cuda")(IMAGE)
    assert_same_detections(found, by_transformers(saved(kind), IMAGE), IMAGE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"system.runtime": "openvino"}, "runs only on eager.*yolometer export"),
        ({"model.precision": "int16"}, "cannot run in int16.*fp32 or fp16 or bf16"),
        ({"system.hint": "throughput"}, "only applies to --runtime openvino"),
        ({"system.provider": "cpu"}, "only applies to --runtime onnxruntime"),
        ({"model.weights": "seeded"}, "includes its own weights"),
        ({"model.n_classes": 5}, "the model has 3"),
        ({"model.image_size": "64x96"}, "short side.*one number"),
        ({"inference.resize": "letterbox"}, "short-side or stretch, not letterbox"),
        ({"preprocess.filter": "area"}, "pillow-bilinear or pillow-bicubic, not area"),
        ({"preprocess.padding": 0}, "preprocess.padding has no effect"),
        ({"inference.resize": "stretch", "preprocess.long_side": 99}, "long_side has no effect"),
    ],
)
def test_settings_that_cannot_apply_are_refused(folder, settings, message):
    with pytest.raises(InputError, match=message):
        Detector.load(model="hf:tiny", settings=settings)


def test_a_size_that_the_network_cannot_take_is_explained(saved):
    with pytest.raises(InputError, match=r"input of 72 x 72.*multiples of 32"):
        Detector.load(model=f"hf:{saved('rt_detr')}", image_size=72)(IMAGE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "owlvit"}, "model type owlvit.*from_callable"),
        ({"architectures": ["DetrForSegmentation"]}, "not an object detector"),
        ({"auto_map": {"AutoConfig": "custom.Config"}}, "code from its repository"),
        ({"use_focal_loss": False}, "use_focal_loss"),
        ({"decoder_layers": 3}, r"Tensors missing: model\.decoder\.layers\.2"),
        ({"id2label": {"0": "cat"}}, "with the wrong shape: class_labels_classifier"),
        ({"d_model": "wide"}, "cannot load tiny.*d_model"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        Detector.load(model="hf:tiny")


def test_a_config_with_fewer_layers_than_the_weights_is_refused(folder):
    edit(folder / "config.json", decoder_layers=1)
    with pytest.raises(InputError, match=r"more layers .* model.decoder.layers.1"):
        Detector.load(model="hf:tiny")


def test_another_tasks_head_is_ignored(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"mask_head.0.weight": torch.zeros(2)}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    assert "mask_head.0.weight" in Detector.load(model="hf:tiny").notices[0]


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_a_file_that_is_cut_short_or_missing_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(InputError, match=name):
        Detector.load(model="hf:tiny")
    (folder / name).unlink()
    with pytest.raises(InputError, match=f"has no {name}"):
        Detector.load(model="hf:tiny")


def test_shards_and_pickles_are_read_but_nothing_in_them_is_run(folder):
    expected = by_transformers(folder, IMAGE)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert_same_detections(Detector.load(model="hf:tiny")(IMAGE), expected, IMAGE)

    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save(tensors | {"extra": Code()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="Nothing in it was run"):
        Detector.load(model="hf:tiny")
    assert not Path("ran").exists()

    places = {key: f"{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({key: x for key, x in tensors.items() if places[key] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same_detections(Detector.load(model="hf:tiny")(IMAGE), expected, IMAGE)


def test_a_backbone_that_an_older_config_only_names_needs_no_network(folder):
    changes = {"out_indices": [4]}
    backbone = dict(changes, model_type="timm_backbone", backbone="test_resnet")
    config = transformers.DetrConfig(**DETR | {"backbone_config": backbone})
    transformers.DetrForObjectDetection(config).save_pretrained(folder)
    expected = by_transformers(folder, IMAGE)
    edit(
        folder / "config.json",
        backbone_config=None,
        backbone="test_resnet",
        backbone_kwargs=changes,
    )
    detector = Detector.load(model="hf:tiny")
    assert_same_detections(detector(IMAGE), expected, IMAGE)
    assert detector.class_names is None  # LABEL_0 is no name


def test_a_model_on_the_hub_is_downloaded_only_if_asked_and_only_once(folder, monkeypatch):
    cached, asked = Path(hub.constants.HF_HUB_CACHE, "models--maker--tiny"), []

    def fetch(repository, name, **_):
        asked.append((repository, name, hub.constants.HF_HUB_DISABLE_TELEMETRY))
        for part in ("refs", "snapshots/abc"):
            (cached / part).mkdir(parents=True, exist_ok=True)
        (cached / "refs/main").write_text("abc")
        return shutil.copy(folder / name, cached / "snapshots/abc")

    monkeypatch.setattr(hub, "hf_hub_download", fetch)
    with pytest.raises(InputError, match=r"not in Hugging Face's cache\. Add --download"):
        Detector.load(model="hf:maker/tiny")
    for download in (True, True, False):
        detector = Detector.load(model="hf:maker/tiny", download=download)
    files = "config.json", "preprocessor_config.json", "model.safetensors"
    assert asked == [("maker/tiny", name, True) for name in files]
    assert_same_detections(detector(IMAGE), by_transformers(folder, IMAGE), IMAGE)


def test_a_wrong_path_or_a_failed_download_is_explained(monkeypatch):
    with pytest.raises(InputError, match="neither a folder nor a name"):
        Detector.load(model="hf:./absent", download=True)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"Cannot download config\.json of maker/tiny"):
        Detector.load(model="hf:maker/tiny", download=True)


def test_the_extra_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"yolometer\[hf\]"):
        Detector.load(model="hf:maker/tiny")


def test_loading_prints_nothing_and_leaves_the_process_as_it_was(folder, capfd):
    def state():
        switches = hub.constants.HF_HUB_OFFLINE, hub.constants.HF_HUB_DISABLE_TELEMETRY
        level = logging.getLogger("transformers").level
        return dict(os.environ), switches, level, torch.get_rng_state().tolist()

    capfd.readouterr()
    before = state()
    Detector.load(model="hf:tiny")(IMAGE)
    assert state() == before
    assert capfd.readouterr() == ("", "")


def test_a_run_is_recorded_and_can_be_repeated_from_anywhere(folder, cli, monkeypatch, tmp_path):
    data = write_dataset(tmp_path, NAMES)
    run = cli("--model", "hf:tiny", "--image-size", 48, "--data", data, "preprocess.long_side", 60)
    assert run.status == 0, run.err
    protocol = run.record["protocol"]
    assert (protocol["resize"], protocol["nms"]) == ("short-side", "none")
    assert protocol["preprocessing"]["long_side"] == 60
    first = run.folder.absolute()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    again = cli("--config", first / "config.yaml")
    assert again.record["fingerprint"] == run.record["fingerprint"]
    assert (again.folder / "detections.json").read_text() == (first / "detections.json").read_text()

    edit(tmp_path / "tiny/preprocessor_config.json", image_mean=[0, 0, 0])
    assert cli("--config", first / "config.yaml").record["fingerprint"] != run.record["fingerprint"]


def test_it_can_be_benchmarked_and_profiled_and_draws_pictures(folder, cli):
    run = cli(
        "--model", "hf:tiny", "--benchmark", "--profile-dir", "profile", "benchmark.iterations", 5
    )
    assert run.status == 0, run.err
    assert run.record["runtime"]["name"] == "eager"
    assert any("conv" in path.read_text() for path in Path("profile").glob("*.csv"))
    cv2.imwrite("image.png", IMAGE)
    run = cli("detect", "image.png", "--model", "hf:tiny", "--output", "found", "--threshold", 0.01)
    assert run.status == 0, run.err
    assert any(name in Path("found/detections.json").read_text() for name in NAMES)


@pytest.mark.thorough
def test_the_published_detr_finds_what_it_does_in_transformers(reference):
    name = "facebook/detr-resnet-50"
    try:
        detector = Detector.load(model=f"hf:{name}", download=True, image_size=480)
    except InputError as error:
        if not str(error).startswith("Cannot download"):
            raise
        pytest.skip(str(error))
    size = {"shortest_edge": 480, "longest_edge": 1333}
    for path in sorted((reference / "coco").rglob("*.jpg"))[:3]:
        image = read_image(path)
        expected = by_transformers(Path(detector.model.weights).parent, image, size=size)
        assert_same_detections(detector(image), expected, image)
    assert (detector.classes, detector.class_names[1]) == (91, "person")


@pytest.mark.parametrize(
    "kind", [x if x == "detr" else pytest.param(x, marks=pytest.mark.thorough) for x in COMMON[:4]]
)
def test_an_export_finds_what_the_model_finds(cli, saved, kind):
    source = Detector.load(f"hf:{saved(kind)}")
    result = cli("export", f"hf:{saved(kind)}", "--output", "out.onnx")
    assert result.status == 0, result.err
    shipped = Detector.load("out.onnx")
    assert shipped.class_names == tuple(NAMES)
    for shape in [(64, 96), (112, 64)] if TINY[kind][1] is SHORT_SIDE else [(64, 64)]:
        expected = source(image := noise(*shape, 3))[:5]  # no image is resized, so filters agree
        np.testing.assert_allclose(shipped(image)[:5].scores, expected.scores, atol=1e-4)
        np.testing.assert_allclose(shipped(image)[:1].boxes, expected.boxes[:1], atol=0.02)


@pytest.mark.thorough
def test_a_model_that_torch_cannot_export_gets_one_message(saved):
    command = [sys.executable, "-m", "detection", "export", f"hf:{saved('rf_detr')}"]
    done = subprocess.run([*command, "--output", "out.onnx"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "its library's own tools" in done.stderr
