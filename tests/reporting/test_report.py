"""report.html in a browser, CSV, and the trackers."""

import csv
import json
import shutil
from pathlib import Path

import pytest

NAMES = ["<script>alert(1)</script>", "=1+$x$\"'&"]


@pytest.fixture
def run(cli, squares):
    """One green square is labelled red, so that there are mistakes to show."""
    text = squares.annotations.read_text()
    for old, new in zip(("red", "green"), NAMES, strict=True):
        text = text.replace(f'"{old}"', json.dumps(new))
    squares.annotations.write_text(text.replace('"category_id": 3', '"category_id": 8', 1))
    squares.names.write_text("\n".join(NAMES))
    return lambda *words: cli(*squares.words, "report.html", True, *words)


def test_it_opens_offline_and_names_stay_text(cli, run):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    one, two = run().folder, run("--output", "<img src=x>").folder
    cli("report", one, two, "--output", "both.html")
    with playwright.sync_playwright() as driver:
        flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        page = driver.chromium.launch(executable_path=browser, args=flags).new_page(offline=True)
        events, requests = [], []
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda seen: events.append(seen))
        page.on("request", lambda request: requests.append(request.url))
        pages = [path.absolute().as_uri() for path in (Path("both.html"), one / "report.html")]
        for address in pages:
            page.set_viewport_size({"width": 380, "height": 800})
            page.goto(address)
            assert page.evaluate("document.scripts.length") == 1
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert page.locator("img").count() >= 6
        table = page.locator(".tall table")
        for order in (NAMES, NAMES[::-1]):
            table.get_by_role("button", name="Objects").click()
            assert table.locator("tbody td:first-child").all_inner_texts() == order
    assert (events, [url for url in requests if not url.startswith("data:")]) == ([], pages)


def test_csv_holds_no_formula(run):
    rows = list(csv.reader((run().folder / "classes.csv").read_text().splitlines()))
    assert [row[:2] for row in rows] == [
        ["class", "objects"],
        [f"'{NAMES[1]}", "2"],
        [NAMES[0], "5"],
    ]


def test_a_report_is_made_again_without_the_dataset(cli, run, squares):
    page = run().folder / "report.html"
    before = page.read_text()
    shutil.rmtree(squares.data)
    assert (cli("report", page.parent).err, page.read_text()) == ("", before)


def test_tensorboard(run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = run("--tensorboard", "report.html", False)
    logged = events.EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert logged.Scalars("accuracy/AP")[0].value == pytest.approx(result.record["accuracy"]["ap"])
    assert (logged.Tags()["images"], logged.Tags()["tensors"]) == (
        ["worst_images/1"],
        ["config/text_summary"],
    )


def test_wandb_offline(run, monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    result = run("--wandb", "report.html", False)
    wandb.teardown()
    (folder,) = result.folder.glob("wandb/offline-run-*")
    logged = next(folder.glob("*.wandb")).read_bytes()
    assert b"accuracy/AP50" in logged
    assert b"inference.iou_threshold" in logged
    assert len(list(folder.glob("files/media/images/**/*.*"))) == 1
