"""No password reaches a file or the terminal, and no report shows this machine's folders."""

import base64
import html
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from detection import Detector, evaluate

SECRET = "hunter2"


def files_with(text, folder):
    return [x for x in Path(folder).rglob("*") if x.is_file() and text.encode() in x.read_bytes()]


@pytest.mark.parametrize(
    "address",
    [
        f"https://name:{SECRET}@host/coco",
        f"https://name:a/b@c #{SECRET}@host/coco",
        f"https://{SECRET}@host/coco",
        f"https://host/coco?token={SECRET}",
    ],
)
def test_a_password_is_neither_stored_nor_shown(cli, squares, address):
    pytest.importorskip("tensorboard")
    keys = ["download.coco_url", address, "download.weights_url", address]
    result = cli(*squares.words, "--tensorboard", *keys)
    shown = cli(*squares.words, "--show-config", *keys).out
    detector = Detector.load(squares.cfg, weights=squares.weights, class_names=["red", "green"])
    run = evaluate(
        detector, squares.data, settings={"download.coco_url": address, "report.html": False}
    )
    run.save("saved")
    assert "coco_url: https://host/coco\n" in shown
    assert SECRET not in result.out + result.err + shown + str(run.settings)
    assert not files_with(SECRET, ".")


def test_a_password_without_a_scheme_is_refused_without_being_shown(cli):
    result = cli("--show-config", "download.coco_url", f"name:{SECRET}@host")
    assert result.status == 2
    assert SECRET not in result.err


@pytest.mark.thorough
def test_wandb_gets_no_password_from_the_config_or_the_command_line(squares, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    words = [
        *squares.words,
        "--wandb",
        "--no-report",
        "download.coco_url",
        f"https://a:{SECRET}@host",
    ]
    subprocess.run([sys.executable, "-m", "detection", *map(str, words)], check=True)
    assert files_with("https://host", "runs")
    assert not files_with(SECRET, ".")


@pytest.fixture
def elsewhere(squares, tmp_path, monkeypatch):
    """The model and the data, in a folder outside the working one."""
    folder = tmp_path / "private client's files" / "project"
    shutil.copytree(squares.data, folder / "squares")
    for path in (squares.cfg, squares.weights, squares.names):
        shutil.copy(path, folder)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return folder


def text_of(page):
    text = Path(page).read_text()
    charts = re.findall(r"svg\+xml;base64,([^\"]*)", text)
    return html.unescape(text) + "".join(base64.b64decode(chart).decode() for chart in charts)


def test_a_sweep_shows_no_password_and_no_folder(cli, elsewhere, tmp_path):
    models = [elsewhere / "squares.weights", elsewhere / "missing.pt"]
    words = ["--models", *models, "--data", elsewhere / "squares", "--iterations", 1]
    secret = f"download.coco_url=https://name:{SECRET}@host/coco"
    result = cli(
        "sweep", *words, "--output", elsewhere / "sweep", secret, "benchmark.settle_seconds=0"
    )
    assert "missing.pt" in result.out
    assert not files_with(SECRET, tmp_path)
    for page in ("report.html", "sweep.md"):
        text = text_of(elsewhere / "sweep" / page).replace("\\", "")
        assert ".../instances_val.json" in text
        assert not re.search(f"{tmp_path.name}|private client", text)


def test_a_report_shows_no_folder_and_its_commands_still_run_here(cli, elsewhere, tmp_path):
    words = ["--weights", elsewhere / "squares.weights", "--data", elsewhere / "squares"]
    for folder in (Path("a/run").absolute(), elsewhere / "run"):
        cli(*words, "--output", folder)
    pair = [Path("a/run").absolute(), elsewhere / "run"]
    cli("report", *pair, "--output", "both.html")
    cli("report", pair[0])
    Path("comparison.md").write_text(
        cli("compare", *pair, "--format", "markdown").out.replace("\\", "")
    )
    assert "yolometer --config a/run/config.yaml" in text_of("a/run/report.html")
    for page in ("both.html", "a/run/report.html", "comparison.md"):
        assert not re.search(f"{tmp_path.name}|private client", text_of(page))


def test_names_that_only_look_like_paths_stay(cli, squares):
    label = "/m/0bt9lr at 1/255 and/or a / b"
    assert label in text_of(
        cli(*squares.words, "--label", label, "report.html", "true").folder / "report.html"
    )
