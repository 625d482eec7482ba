"""Darknet cfgs and weights, against a plain NumPy Darknet."""

import struct
from pathlib import Path

import numpy as np
import pytest

from detection import Detector, InputError
from detection.models.yolov4.published import PUBLISHED
from detection.utils.transfer import Remote
from tests.support import plain_darknet
from tests.support.checks import NARROW, NARROW_WORDS, assert_same_candidates, narrow_p5, noise
from tests.support.darknet_networks import NETWORKS, STEM, conv, head, pool, reading, route


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("name", NETWORKS)
def test_layers_compute_what_darknet_computes(darknet_files, runtime, name, fused):
    cfg, weights, batch, expected = darknet_files(NETWORKS[name])
    detector = Detector.load(cfg, weights, runtime, settings={"model.fuse_batch_norm": fused})
    assert_same_candidates(detector.candidates(batch), expected)


def test_one_input_channel_takes_grey_and_rgb(darknet_files, runtime):
    cfg, weights, batch, expected = darknet_files([STEM, *head()], channels=1)
    detector = Detector.load(cfg, weights, runtime)
    assert_same_candidates(detector.candidates(batch), expected)
    assert_same_candidates(detector.candidates(batch.repeat(3, axis=3)), expected)


def test_new_coords_applies_the_sigmoid_once_after_a_linear_convolution(darknet_files):
    cfg, weights, batch, expected = darknet_files([STEM, *head(new_coords=1, scale_x_y=2)])
    cfg.write_text(cfg.read_text().replace("logistic", "linear"))
    assert_same_candidates(Detector.load(cfg, weights).candidates(batch), expected)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"# Größe\n; old\n{text}".encode("cp1252"),
        lambda text: text.replace("=", " =\t").replace(",", " , ").replace("[", " [ ").encode(),
        lambda text: text.replace("\n", " # one, two=3\n").encode(),
        lambda text: text.replace("58\n", "58,\n").replace("mask=0,2", "mask=0,2,").encode(),
        lambda text: text.replace("filters=12", "filters=12 wide\nfilters=99").encode(),
        lambda text: text.replace("[net]", "[network]").replace("convolutional", "conv").encode(),
        lambda text: text.replace("num=3", "num=3\njitter=.3\nnms_kind=diounms").encode(),
        lambda text: text.replace("stride=2", "stride=2\nxnor=0\nantialiasing=0").encode(),
    ],
)
def test_cfg_as_people_save_it(darknet_files, caplog, save):
    cfg, weights, batch, expected = darknet_files([STEM, *head()])
    cfg.write_bytes(save(cfg.read_text()))
    assert_same_candidates(Detector.load(cfg, weights).candidates(batch), expected)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("classes=2", "classes=3", r"line 14: filters=14 does not fit .* Set filters=16"),
        ("stride=2", "stride=2\nxnor=1", r"line 12: xnor=1 changes"),
        ("stride=2", "stride=2\nshare_index=0", r"line 12: share_index=0 changes"),
        ("stride=2", "stride=2\n[reorg]", r"line 12: \[reorg\] is not implemented"),
        ("stride=2", "stride=2\n[upsample]\nscale=0.5", r"line 13: scale=0.5 changes"),
        (
            "stride=2",
            "stride=2\n[shortcut]\nfrom=0\nweights_type=per_channel",
            "line 14: weights_t",
        ),
        ("stride=2", "stride=2\n[route]\nlayers=4", r"line 13: layers=4 .* not an earlier layer"),
        ("stride=2", "stride=2\n[upsample]\n[route]\nlayers=0,1", r"line 14: .* 20 x 12.* 40 x 24"),
        ("stride=2", "stride=2\ngroups=5", r"line 12: groups=5 must divide"),
        ("stride=2", "stride=0", r"line 11: stride must be from 1"),
        ("stride=2", "stride 2", r"line 11: expected a \[section\] or a key=value"),
        ("size=3", "size=big", r"line 8: size needs a number"),
        ("=leaky", "=leeky", r"line 10: activation=leeky .* Did you mean leaky"),
        ("mask=0,2", "mask=0,3", r"mask must pick from anchors 0 to 2"),
        (",58", "", r"anchors must be pairs"),
        ("num=3", "num=3\n[maxpool]", r"cannot read a \[yolo\]"),
        ("[yolo]", "[Gaussian_yolo]", r"line 14: filters=14 .*\[Gaussian_yolo\].* Set filters=22"),
        ("[yolo]", "[dropout]", r"no \[yolo\] section"),
        ("[net]", "[maxpool]", r"does not begin with \[net\]"),
        ("width=40\n", "", r"needs width= and height="),
        ("channels=3", "channels=4", r"line 4: channels must be 3"),
    ],
)
def test_cfg_that_cannot_be_run_is_refused_with_its_line(darknet_files, old, new, message):
    cfg, weights, *_ = darknet_files([STEM, *head()])
    cfg.write_text(cfg.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        Detector.load(cfg, weights)


def test_misspelt_option_is_ignored_as_in_darknet_but_not_silently(darknet_files, caplog):
    cfg, weights, batch, expected = darknet_files([STEM, *head()])
    cfg.write_text(cfg.read_text().replace("stride=2", "stride=2\ngroup=3"))
    assert_same_candidates(Detector.load(cfg, weights).candidates(batch), expected)
    assert "line 12: [convolutional] has no option group" in caplog.text
    assert "Did you mean groups?" in caplog.text


def test_published_weights_are_refused_with_another_activation(monkeypatch, cli):
    assert (
        cli("export", "--weights", "seeded", *NARROW_WORDS, "--output", "mine.weights").status == 0
    )
    relu = NARROW | {"model.activation": "relu"}
    assert "mish" not in str(Detector.load("yolov4_p5.yaml", "mine.weights", settings=relu).notices)
    monkeypatch.setitem(PUBLISHED, "mine.weights", Remote("", Path("mine.weights").stat().st_size))
    with pytest.raises(InputError, match=r"Add `model\.activation mish`"):
        Detector.load("yolov4_p5.yaml", "mine.weights", settings=relu)


def test_header_with_a_32_bit_counter(darknet_files):
    cfg, weights, batch, expected = darknet_files([STEM, *head()])
    weights.write_bytes(struct.pack("<4i", 0, 1, 0, 64) + weights.read_bytes()[20:])
    assert_same_candidates(Detector.load(cfg, weights).candidates(batch), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-4], "has 2,232 bytes, but this network needs 2,236. It is cut short"),
        (lambda data: data + b"\0", "has 2,237 bytes, but this network needs 2,236"),
        (lambda data: b"", "is empty"),
        (lambda data: data[:1000].ljust(len(data), b"\0"), "ends in zeros"),
        (lambda data: data[:7], "only 7 bytes"),
        (lambda data: b"\n<!DOCTYPE html><html><body>Not found</body></html>", "is a web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS"),
        (lambda data: data[:-4] + struct.pack("<f", np.nan), "layers.1.conv.weight .* not finite"),
        (lambda data: data[:20] + data[220:] + data[20:220], "not this network's layout"),
    ],
)
def test_damaged_weights_exit_2_with_the_cause(darknet_files, cli, damage, message):
    cfg, weights, *_ = darknet_files([STEM, *head()])
    weights.write_bytes(damage(weights.read_bytes()))
    with pytest.raises(InputError, match=message):
        Detector.load(cfg, weights)
    result = cli("--config", cfg, "--weights", weights)
    assert (result.status, result.out) == (2, "")
    assert str(weights) in result.err.splitlines()[-1]


def narrow_p5_layers():
    """The narrow P5 as Darknet would spell it, written from the paper's description."""
    layers = []

    def add(*new):
        layers.extend(new)
        return len(layers) - 1

    def unit(width, size=1, **options):
        return add(conv(width, size, "mish", **options))

    def neck_block(width):
        unit(width)
        short = unit(width)
        add(route(-2)), unit(width), unit(width, 3), add(route(-1, short))
        return unit(width)

    stages = [unit(8, 3)]
    for width, repeats in [(8, 1), (16, 1), (32, 5), (64, 5), (128, 2)]:
        unit(width, 3, stride=2)
        short = unit(width // 2)
        add(route(-2)), unit(width // 2)
        for _ in range(repeats):
            unit(width // 2), unit(width // 2, 3), add(reading("shortcut", -3))
        unit(width // 2), add(route(-1, short))
        stages.append(unit(width))
    short = unit(64)
    add(route(-2)), unit(64), unit(64, 3), unit(64)
    add(pool(5, 1), route(-2), pool(9, 1), route(-4), pool(13, 1), route(-1, -3, -5, -6))
    unit(64), unit(64, 3), add(route(-1, short))
    top_down = {64: unit(64)}
    for width, stage in [(32, stages[4]), (16, stages[3])]:
        (
            unit(width),
            add(("upsample", dict(stride=2)), route(stage)),
            unit(width),
            add(route(-1, -3)),
        )
        top_down[width] = neck_block(width)
    levels = {16: top_down[16]}
    for width in (32, 64):
        unit(width, 3, stride=2), add(route(-1, top_down[width]))
        levels[width] = neck_block(width)
    for (width, level), stage_head in zip(levels.items(), narrow_p5().heads, strict=True):
        add(route(level)), unit(2 * width, 3)
        add(*head(range(4), anchors=stage_head.anchors, new_coords=1, scale_x_y=2))
    return layers


def test_stage_table_takes_weights_in_darknets_order(tmp_path, runtime):
    image = noise(96, 256, 3)
    weights, expected = plain_darknet.run(narrow_p5_layers(), image)
    (tmp_path / "p5.weights").write_bytes(weights)
    settings = NARROW | {"model.n_classes": 2}
    detector = Detector.load("yolov4_p5.yaml", tmp_path / "p5.weights", runtime, settings=settings)
    assert expected[:, 4].std() > 0.01
    assert_same_candidates(detector.candidates(image[None])[0], expected)
