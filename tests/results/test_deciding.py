"""compare, the gates, and the leaderboard of several runs."""

import html
import json
import shutil
from pathlib import Path

import pytest

from detection import Detector, Run, compare, evaluate
from detection.reporting.charts import pareto_frontier
from detection.results.leaderboard import Leaderboard, LeaderboardEntry, Questions
from tests.docs.test_commands import write_yolo


@pytest.fixture
def runs(cli, squares):
    """Copies one real run, and gives each copy its own AP and times."""
    real = cli(*squares.words, "--benchmark", "--with-accuracy", "--iterations", 30)

    def make(name, ms, ap=1.0, **changes):
        record = json.loads(json.dumps(real.record))
        samples = [ms * (1 + n % 3 / 100) for n in range(30)]
        for stage in record["latency_ms"].values():
            stage.update(samples=samples, p50=samples[1], p90=samples[2])
        record["accuracy"]["ap"], record["conditions"] = ap, None
        for section, values in changes.items():
            record[section].update(values)
        shutil.copytree(real.folder, name)
        Path(name, "result.json").write_text(json.dumps(record))
        return name

    return make


@pytest.mark.parametrize(
    ("ms", "words", "verdict"),
    [
        (10.5, [], "no significant difference"),
        (10.5, ["--noise", "1%"], "B is significantly slower: it takes 1.05x"),
        (5, [], "B is significantly faster: 2.00x"),
    ],
)
def test_latency_is_compared_by_ratio(cli, runs, ms, words, verdict):
    assert f"Latency: {verdict}" in cli("compare", runs("a", 10), runs("b", ms), *words).out


@pytest.mark.parametrize(
    ("changes", "message", "gate"),
    [
        (
            dict(environment=dict(cpu="Z80")),
            "Latency is not comparable: the machines",
            "--max-slowdown",
        ),
        (dict(protocol=dict(mode="accuracy")), "timed differently", "--max-slowdown"),
        (
            dict(data=dict(source="other", images_sha256="0")),
            "Latency is not comparable: they were timed on different images",
            "--max-slowdown",
        ),
        (
            dict(data=dict(annotations_sha256="0")),
            "Accuracy is not comparable: the data",
            "--max-ap-drop",
        ),
    ],
)
def test_what_cannot_be_compared_is_said_and_passes_no_gate(cli, runs, changes, message, gate):
    a, b = runs("a", 10), runs("b", 10, **changes)
    assert message in cli("compare", a, b).out
    assert cli("compare", a, b, gate, 0.5).status == 2


def test_another_protocol_is_pointed_out(cli, runs):
    out = cli("compare", runs("a", 10), runs("b", 10, protocol=dict(iou_threshold=0.5))).out
    assert "The protocols differ: iou_threshold 0.65 and 0.5" in out


def test_each_gate_on_both_sides_of_its_limit(cli, runs):
    a, b = runs("a", 10, 0.5), runs("b", 12, 0.48)
    for flag, passes, fails in [
        ("--min-ap", "47%", 0.49),
        ("--max-p90-ms", 12.3, 12.2),
        ("--max-ap-drop", 0.021, 0.019),
        ("--max-slowdown", "21%", "1.19x"),
        ("--max-slowdown", 0.21, 1.19),
    ]:
        assert [cli("compare", a, b, flag, limit).status for limit in (passes, fails)] == [0, 1], (
            flag
        )


def test_leaderboard_say_that_they_are_of_a_subset_and_pass_over_a_missed_bound(cli, runs):
    missed = dict(
        name="server", verdict="INVALID", reasons=[], rule_gaps=[], queries=9, images_per_second=1
    )
    missed |= dict(query_ms=dict(p90=900), rate=100, latency_bound_ms=20, holds=False)
    names = [
        runs(name, ms, data=dict(subset=True, total_images=50)) for name, ms in (("a", 9), ("b", 1))
    ]
    record = json.loads(Path("b/result.json").read_text())
    Path("b/result.json").write_text(json.dumps(record | dict(scenario=missed)))
    out = cli("report", *names).out
    assert "a subset: 5 of 50" in out
    assert (
        "b: Not ranked with the others, because it misses its latency bound. At 100 images" in out
    )
    assert "Recommended: a (" in out


def test_gates_on_a_run_keep_its_results(cli, squares):
    first = cli(*squares.words, "--min-ap", 0.99)
    squares.names.write_text("green\nred\n")
    second = cli(*squares.words, "--baseline", first.folder, "--max-ap-drop", 0.01)
    assert (first.status, second.status, second.record["accuracy"]["ap"]) == (0, 1, 0)
    assert "FAIL  AP went from 1.0000 to 0.0000" in second.out
    for words, message in [
        (["--min-ap", 35], "such as 0.35"),
        (["--max-slowdown", "5%"], "add --baseline"),
        (["--max-slowdown", 25], "Write 25% or 25x"),
        (["--benchmark", "--min-ap", 0.1], "add --with-accuracy"),
        (["--baseline", first.folder, "--output", first.folder, "--force"], "would be lost"),
    ]:
        refused = cli(*squares.words, *words)
        assert refused.status == 2
        assert message in refused.err


def test_the_frontier_and_the_recommendation(cli, runs):
    cases = [
        ("quick", 5, 0.3),
        ("poor", 20, 0.29),
        ("good", 40, 0.45),
        ("near", 60, 0.496),
        ("best", 90, 0.5),
    ]
    names = [runs(*case) for case in cases] + [runs("far", 1, 0.9, environment=dict(cpu="Z80"))]
    out = cli("report", *names, "--output", "all.html").out
    assert [line.split()[0] for line in out.splitlines() if " * " in line] == [
        "quick",
        "good",
        "near",
        "best",
    ]
    assert "Recommended: near (" in out
    assert "Recommended: good (" in cli("report", *names, "--under-ms", 50).out
    leaderboard = Leaderboard(
        [LeaderboardEntry(name, Run.open(name)) for name in names], Questions()
    )
    assert [answer.split()[0] for _, answer in leaderboard.answers()] == ["good", "near"]
    assert "far: Not ranked with the others, because the machines differ" in out
    assert "Chart: The Pareto frontier" in Path("all.html").read_text()
    assert "add --force" in cli("report", *names, "--output", "all.html").err


def test_two_real_detectors_differ_and_a_repeat_does_not(cli, reference):
    def run(name):
        files = [reference / "darknet" / f"{name}.{suffix}" for suffix in ("cfg", "weights")]
        return cli("--config", files[0], "--weights", files[1], "--data", reference / "coco").folder

    small, large, repeat = map(run, ["yolo-fastest-1.1", "yolo-fastest-1.1-xl", "yolo-fastest-1.1"])
    assert "images: B is significantly more accurate" in cli("compare", small, large).out
    assert "images: no difference" in cli("compare", small, repeat).out


def test_families_protocols_are_told_apart(cli, runs):
    fed = dict(channel_order="bgr", scale=1)
    other = dict(nms="none", iou_threshold=None, obj_threshold=None, preprocessing=fed)
    out = cli(
        "compare", runs("old", 10, protocol=dict(nms=None)), runs("b", 10, protocol=other)
    ).out
    assert (
        "differ: preprocessing (RGB/255) and (BGR 0 to 255); "
        "NMS by yolometer and not needed (end to end).\n"
    ) in out
    assert "protocols differ" not in cli("compare", "old", runs("new", 10)).out


def test_a_score_cut_within_a_model_is_pointed_out(cli, runs):
    cut = runs("cut", 5, protocol=dict(nms="model", class_conf_threshold=0.25))
    out = cli("report", runs("a", 10), cut).out
    assert "cut: It drops scores under 0.25, which lowers its AP." in out
    assert "a: It drops" not in out


def test_models_with_91_and_80_labels_are_comparable(reference):
    def run(names):
        found = [[0, 0, 300, 300]], [0.9], [names.index("person")]
        detector = Detector.from_callable(lambda image: found, names)
        return evaluate(detector, reference / "coco", limit=8)

    categories = json.loads((reference / "coco/annotations/instances_val2017.json").read_text())
    by_id = {category["id"]: category["name"] for category in categories["categories"]}
    runs = run(list(by_id.values())), run([by_id.get(label, "N/A") for label in range(91)])
    assert compare(*runs).ap.change == 0


def test_data_without_names_is_the_same_for_models_that_name_classes_differently(cli, squares):
    write_yolo(squares, "labelled", None)
    words = [*squares.model, "--data", "labelled"]
    named, nameless = cli(*words, "--class-name-path", squares.names).folder, cli(*words).folder
    assert "images: no difference" in cli("compare", named, nameless).out
    Path("labelled/labels/3.txt").write_text("")
    assert "the data differ" in cli("compare", named, cli(*words).folder).out


def test_the_pareto_chart_names_the_points_that_have_room(runs):
    cases = [("quick", 5, 0.3), ("best", 90, 0.5), *((f"crowd{n}", 40, 0.4) for n in range(9))]
    entries = [LeaderboardEntry(case[0], Run.open(runs(*case))) for case in cases]
    svg = pareto_frontier(Leaderboard(entries, Questions())).decode()
    assert ">quick<" in svg
    assert ">best<" in svg
    assert 1 < svg.count(">crowd") < 9


HOSTILE = "<b>a|b</b> *x* [l](http://x.test) @all #1 `c`"


def test_json_holds_the_comparison_and_the_gates_and_nothing_else(cli, runs, squares):
    a, b = runs("a", 10, 0.5), runs("b", 12, 0.48)
    result = cli("compare", a, b, "--format", "json", "--max-slowdown", "10%", "--min-ap", 0.4)
    content = json.loads(result.out)
    assert result.status == 1
    assert [gate["passed"] for gate in content.pop("gates")] == [True, False]
    assert content == compare(a, b).to_dict()
    other = runs("other", 10, environment=dict(cpu="Z80"))
    gates = ["--max-slowdown", "10%", "--min-ap", 0.4]
    refused = cli("compare", a, other, "--format", "json", *gates)
    assert refused.status == 2
    assert not json.loads(refused.out)["latency"]["comparable"]
    assert [gate["passed"] for gate in json.loads(refused.out)["gates"]] == [True, False]
    assert [gate["checked"] for gate in json.loads(refused.out)["gates"]] == [True, False]
    assert "**NOT CHECKED**" in cli("compare", a, other, "--format", "markdown", *gates).out


def test_markdown_keeps_a_label_as_text(cli, squares):
    markdown_it = pytest.importorskip("markdown_it")
    a, b = (cli(*squares.words, "--label", label).folder for label in ("main", HOSTILE))
    out = cli("compare", a, b, "--format", "markdown", "--min-ap", 0.5).out
    page = markdown_it.MarkdownIt("commonmark").enable("table").render(out)
    assert html.escape(HOSTILE) in page.replace("\u200b", "")
    assert page.count("<table>") == 3
    assert "<strong>PASS</strong>" in page
    assert "@all" not in page  # GitHub would notify them
    assert f"B  {HOSTILE} (" in cli("compare", a, b).out
    assert f"\n{HOSTILE} " in cli("report", a, b).out
