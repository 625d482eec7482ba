"""The report's examples and the comparison page, in a real browser."""

import json
import shutil
from pathlib import Path

import cv2
import pytest

from detection import Detector, Run, evaluate
from detection.data.scenes import generated_scenes
from detection.results import gallery

NAMES = [
    "<script>alert(1)</script>",
    "' onfocus='alert(2)",
    '"></section><img src=x>',
    "{{ 7 }}é",
    "&amp;",
]
FOLDERS = ["<b>day", "<img src=x onerror=alert(3)>'\"night"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The demo at two sizes, on scenes of which half are nearly black."""
    folder, images, objects = tmp_path_factory.mktemp("explored"), [], []
    for number, scene in enumerate(generated_scenes(40, 0).samples):
        name = f"{FOLDERS[number % 2]}/{number}.jpg"
        (folder / name).parent.mkdir(exist_ok=True)
        cv2.imwrite(folder / name, scene.read()[..., ::-1] // (12 if number % 2 else 1))
        images.append(dict(id=number, file_name=name))
        objects += [
            dict(image_id=number, category_id=x.category, bbox=x.box) for x in scene.annotations
        ]
    categories = [dict(id=number, name=name) for number, name in enumerate(NAMES)]
    content = dict(images=images, annotations=objects, categories=categories)
    (folder / "labels.json").write_text(json.dumps(content))
    for size in (320, 160):
        detector = Detector.load("demo.yaml", image_size=size, class_names=NAMES)
        plain = {"inference.plot_output": False}
        evaluate(detector, folder / "labels.json", output=folder / str(size), settings=plain)
    return Run.open(folder / "320"), Run.open(folder / "160")


@pytest.fixture
def page():
    """A narrow window, which fails the test on any request, dialog or error."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        page = driver.chromium.launch(executable_path=browser, args=flags).new_page(offline=True)
        events, requests = [], set()
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda seen: events.append(seen))
        page.on("request", lambda request: requests.add(request.url))
        page.set_viewport_size({"width": 380, "height": 800})
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert page.evaluate("[document.scripts.length, document.querySelector('img[src=x]')]") == [
            1,
            None,
        ]
        assert (events, {x for x in requests if not x.startswith("data:")}) == ([], {page.url})


def figures_at(run, threshold, rows=slice(None)):
    matches = run.matches
    kept = matches.score[rows] >= threshold
    hits = (matches.right[rows][kept] & 1).sum()
    return hits, kept.sum()


def test_the_report_opens_with_the_answer_and_follows_the_slider(runs, page):
    run, point = runs[0], runs[0].operating_point()
    page.goto((run.folder / "report.html").as_uri())
    answer = page.locator(".choice").inner_text()
    for words in (
        f"threshold of {point.threshold}",
        "images per second",
        f"folder {FOLDERS[1]}: AP",
    ):
        assert words in answer
    figures, boxes = page.locator("#figures"), page.locator("#examples rect:is(.right, .wrong)")
    assert figures.inner_text().endswith(
        f"precision {point.precision:.3f}, recall {point.recall:.3f}"
    )

    slider, counts = page.get_by_role("slider"), []
    for key, threshold in (("Home", 0.05), ("ArrowRight", 0.06), (None, 0.6)):
        slider.press(key) if key else slider.fill(str(threshold))
        hits, kept = figures_at(run, threshold)
        assert (
            figures.inner_text()
            == f"{threshold}: precision {hits / kept:.3f}, recall {hits / point.objects:.3f}"
        )
        counts.append(boxes.count())
    assert counts[0] >= counts[1] > counts[2]
    page.get_by_role("button", name="Reset").click()
    rows = {row["file_name"]: row for row in run.per_image()}
    for caption in page.locator("#examples figcaption").all_inner_texts():
        name, _, words = caption.rpartition(": ")
        keys = "true_positives", "false_negatives", "false_positives"
        assert words == ", ".join(f"{key.replace('_', ' ')} {rows[name][key]}" for key in keys)


def test_a_class_a_slice_and_a_cell_show_their_examples(runs, page):
    run, threshold = runs[0], runs[0].operating_point().threshold
    page.goto((run.folder / "report.html").as_uri())
    meant = page.locator("#examples rect:not(.faint) title")
    for category, name in enumerate(NAMES):
        page.locator(f"[data-class='{category}']").press("Enter")
        hits, kept = figures_at(run, threshold, run.matches.span(category))
        assert page.locator("#shown").inner_text() == name
        assert f"precision {hits / kept:.3f}" in page.locator("#figures").inner_text()
        assert {text.startswith(name) for text in meant.all_text_contents()} == {True}
        assert page.evaluate("document.activeElement.closest('#explorer') !== null")

    page.get_by_role("button", name=f"folder {FOLDERS[1]}", exact=True).click()
    captions = page.locator("#examples figcaption").all_inner_texts()
    assert {text.startswith(FOLDERS[1]) for text in captions} == {True}
    (row,) = (row for row in run.slices() if row["name"] == FOLDERS[1])
    assert page.locator("#figures").inner_text().endswith(f"recall {row['recall']:.3f}")

    for truth, found, count in run.analysis.confusion:
        cell = page.locator(f"[data-cell='{truth},{found}']")
        assert cell.inner_text() == str(count)
        cell.dispatch_event("click")
        texts = meant.all_text_contents()
        assert 0 < len(texts) <= count
        assert all(text.startswith(NAMES[truth if found < 0 else found]) for text in texts)


def test_the_comparison_page_shows_what_was_lost(cli, runs, page):
    words = "compare", runs[0].folder, runs[1].folder, "--max-ap-drop", 0.01
    result, lost = (
        cli(*words, "--format", "html"),
        json.loads(cli(*words, "--format", "json").out)["objects"]["lost"],
    )
    assert (result.status, result.out.isascii()) == (1, True)
    Path("page.html").write_text(result.out)
    page.goto(Path("page.html").absolute().as_uri())
    assert "FAIL" in page.locator(".choice").inner_text()
    first = page.locator("details").first
    expected = [f"{x['class']} in {x['file_name']}" for x in lost[:12]]
    assert first.locator("figcaption").all_inner_texts() == expected
    assert first.locator("img").evaluate_all("all => all.filter(x => x.naturalWidth).length") == 24
    first.locator("summary").press("Enter")
    assert not first.locator("figure").first.is_visible()
    table = page.locator("table", has_text="Score in A").first
    table.get_by_role("button", name="Score in A").click()
    scores = table.locator("td:nth-child(4)").all_inner_texts()
    assert scores == sorted(scores, reverse=True)
    markdown = cli(*words, "--format", "markdown").out
    assert (
        f"B lost {len(lost)} objects" in markdown,
        "\\<img src" in markdown,
        " <img" in markdown,
    ) == (True, True, False)


def test_the_pictures_stop_at_the_size_limit(runs, monkeypatch):
    monkeypatch.setattr(gallery, "_MOST_BYTES", 100_000)
    copy = runs[0].save("copy")
    (copy / "gallery.json").unlink()
    pictures = Run.open(copy).gallery.pictures
    assert 0 < sum(len(x.jpeg) for x in pictures) < 75_000
    assert pictures[:3] == runs[0].gallery.pictures[:3]
