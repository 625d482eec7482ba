"""Seeded damage to cfgs and weights ends in a result or in our own error, and nothing else."""

import random
import zipfile
from pathlib import Path

import pytest

from detection import Detector, InputError
from tests.support import plain_scaled
from tests.support.checks import noise
from tests.support.darknet_networks import NETWORKS

pytestmark = pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
VALUES = [
    "",
    "0",
    "-1",
    "1",
    "2",
    "3",
    "7",
    "-99",
    "1e99",
    "nan",
    "0.5",
    "1,2",
    "x",
    "99999999999",
    "٣",
]
LINES = [
    *(f"[{kind}]" for kind in ("net", "route", "shortcut", "sam", "yolo", "maxpool", "upsample", "avgpool", "conv")),
    *(f"{key}={value}" for key in ("size", "stride", "stride_x", "groups", "padding", "dilation", "from", "layers", "mask") for value in VALUES[:8]),
]  # fmt: skip


def outcomes(attempts):
    """Runs each attempt, and returns which ways they ended."""
    seen = set()
    for attempt in attempts:
        try:
            attempt()
            seen.add("result")
        except InputError:
            seen.add("refused")
    return seen


def damaged_text(text, rng):
    lines = text.split("\n")
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(lines))
        lines[at : at + 1] = rng.choice([
            [],
            [lines[at], rng.choice(lines)],
            [rng.choice(LINES), lines[at]],
            [f"{lines[at].partition('=')[0]}={rng.choice(VALUES)}"],
        ])  # fmt: skip
    return "\n".join(lines)


def damaged_bytes(data, rng, within=None):
    data = bytearray(data)
    at = rng.randrange(min(within or len(data), len(data)))
    kind = rng.random()
    if kind < 0.1:
        return data[:at]
    data[at : at + rng.choice([1, 1, 1, 0, 4])] = rng.randbytes(1 if kind < 0.8 else 4)
    return data


@pytest.mark.parametrize("name", NETWORKS)
def test_damaged_cfgs(darknet_files, runtime, name):
    cfg, *_ = darknet_files(NETWORKS[name])
    text, rng = cfg.read_text(), random.Random(name + runtime)

    def attempt():
        cfg.write_text(damaged_text(text, rng), encoding="utf-8")
        Detector.load(cfg, "seeded", runtime)(noise(30, 50, 3))

    assert "refused" in outcomes([attempt] * 12)


def test_damaged_darknet_weights(darknet_files):
    cfg, weights, batch, _ = darknet_files(NETWORKS["shortcut"])
    data, rng = weights.read_bytes(), random.Random(0)

    def attempt():
        weights.write_bytes(damaged_bytes(data, rng, rng.choice([24, None])))
        Detector.load(cfg, weights, "eager")(batch[0])

    assert outcomes([attempt] * 60) == {"result", "refused"}


@pytest.mark.parametrize("form", ["zip", "pickle in a zip", "stream", "state dict", "safetensors"])
def test_damaged_checkpoints(cli, form):
    model, path, rng = plain_scaled.Model(), Path("best"), random.Random(form)
    content = model.state_dict() if form == "state dict" else dict(model=model)
    plain_scaled.save(content, path, stream=form in ("stream", "state dict"))
    if form == "safetensors":
        cli("export", "--weights", path, "--image-size", 64, "--output", "a.safetensors")
        path = Path("a.safetensors")
    data = path.read_bytes()

    def attempt():
        if form == "pickle in a zip":  # whose checksum would otherwise catch all damage
            with zipfile.ZipFile(path) as intact, zipfile.ZipFile("damaged", "w") as archive:
                for name in intact.namelist():
                    member = intact.read(name)
                    archive.writestr(name, damaged_bytes(member, rng) if ".pkl" in name else member)
        else:
            Path("damaged").write_bytes(damaged_bytes(data, rng, rng.choice([2000, 50_000, None])))
        Detector.load(None, "damaged", "eager", settings={"model.image_size": 32})(noise(9, 9, 3))

    assert "refused" in outcomes([attempt] * 20)
