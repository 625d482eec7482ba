"""What a leaderboard recommends, and which of its cases are ties."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest

from detection import Run, compare, score
from detection.benchmark.statistics import Latency
from detection.results.leaderboard import Leaderboard, LeaderboardEntry, Questions
from detection.results.recommendation import Recommendation
from tests.support.scored import results, write_truth

BOX = [10, 10, 100, 100]


@pytest.fixture
def case(cli, squares):
    """Makes an entry that misses the objects of some of 60 images, and takes some time."""
    timed = Run.open(
        cli(*squares.words, "--benchmark", "--iterations", 2, "--runtime", "eager").folder
    ).record

    def make(label, missed, ms, batches=30, images=60, **runtime):
        truth = write_truth([(n, 1, BOX) for n in range(images)], range(images))
        run = score(results([(n, 1, BOX, 0.9) for n in range(images) if n not in missed]), truth)
        latency = Latency.of([ms / 1000 * (1 + n % 3 / 100) for n in range(batches)])
        record = replace(
            timed,
            accuracy=run.record.accuracy,
            data=run.record.data,
            latency_ms={"total": latency},
            batch_sizes=[1] * batches,
            runtime=replace(timed.runtime, **runtime),
        )
        return LeaderboardEntry(label, replace(run, record=record))

    return make


def choose(entries, **limits):
    return Recommendation.of(Leaderboard(entries, Questions(**limits, given=tuple(limits))))


def labels(points):
    return [point.entry.label for point in points]


def test_noise_in_ap_names_no_winner(case):
    slow, fast = case("slow", range(10), 40), case("fast", range(8, 20), 20)
    assert slow.run.ap > 1.03 * fast.run.ap
    assert not compare(slow.run, fast.run).ap.significant
    choice = choose([slow, fast, case("poor", range(40), 5)])
    assert choice.point.entry is fast
    assert labels(choice.tied_in_ap) == ["slow"]
    assert "The best AP is that of slow" in choice.reasons[-1]


def test_a_real_gain_in_ap_is_worth_the_time(case):
    slow, fast = case("slow", range(10), 400), case("fast", range(25), 20)
    assert compare(slow.run, fast.run).ap.significant
    assert choose([slow, fast]).point.entry is slow


def test_noise_in_time_goes_to_the_simpler_case(case):
    int8, plain = case("int8", [], 19, precision="int8"), case("plain", [], 20)
    choice = choose([int8, plain, case("far", [], 50), case("far too", [], 51)])
    assert choice.point.entry is plain
    assert labels(choice.tied_in_time) == ["int8"]
    assert "It wins a tie with int8, because it has the simpler precision." in choice.reasons
    assert list(map(labels, choice.other_ties)) == [["far", "far too"]]
    assert choose([case("int8", [], 15, precision="int8"), plain]).point.entry.label == "int8"


def test_of_equally_fast_cases_the_more_accurate_beats_the_simpler(case):
    entries = [case("plain", range(25), 20), case("int8", [], 21, precision="int8")]
    assert choose(entries, min_ap=0.1).point.entry.label == "int8"


def test_where_nothing_can_be_tested_the_figures_decide(case):
    entries = [case("poor", range(4), 5, 3, 5), case("slow", [], 90, 3, 5)]
    entries.append(case("good", [], 30, 3, 5, precision="int8"))
    assert choose(entries).point.entry.label == "good"


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, "best"),
        (dict(under_ms=50), "good"),
        (dict(min_ap=0.2), "quick"),
        (dict(keep=0.6), "good"),
        (dict(under_ms=50, min_ap=0.9), None),
        (dict(under_ms=1), None),
    ],
)
def test_the_users_limits_hold(case, limits, expected):
    entries = [case("quick", range(40), 5), case("good", range(20), 40), case("best", [], 90)]
    choice = choose(entries, **limits)
    assert (choice.point and choice.point.entry.label) == expected
    assert choice.reasons[0].startswith("Of " if expected else "No case has a p90 latency within")


def test_a_sweep_of_the_same_case_twice_reports_a_tie(cli, squares):
    Path("twice.yaml").write_text("cases: [{threads: 1}, {threads: 1}]")
    words = ["sweep", "twice.yaml", *squares.words, "--iterations", 30, "--runtime", "eager"]
    words += ["--output", "sweep", "benchmark.settle_seconds", 0]
    assert cli(*words).status == 0
    first, second = sorted(Path("sweep/cases").glob("*/result.json"), key=lambda x: x.parent.name)
    assert (second.parent / "images.csv").read_text() == (first.parent / "images.csv").read_text()
    # Times are set, 4 % apart, since a test must not depend on the machine's noise.
    for path, factor in ((first, 1.04), (second, 1)):
        record = json.loads(path.read_text())
        record["latency_ms"]["total"]["samples"] = [factor * (10 + n % 3 / 10) for n in range(30)]
        path.write_text(json.dumps(record))
    out = cli(*words).out
    assert "A tie in AP and in time: threads 1; threads 1 (2)." in out
    assert "Recommended: threads 1 (AP" in out
    assert f"yolometer export {first.parent} --output" in out
    rows = csv.DictReader(Path("sweep/sweep.csv").read_text().splitlines())
    assert [row["choice"] for row in rows] == ["recommended", "tie in both"]


def test_tune_takes_the_most_accurate_case_that_has_time_to_spare(case):
    entries = [case("tied", range(8, 20), 10), case("best", range(10), 20), case("tight", [], 24)]

    def chosen(cases, **limits):
        questions = Questions(**limits, given=tuple(limits))
        return Recommendation.of(Leaderboard(cases, questions)).point.entry.label

    assert chosen(entries[:2], under_ms=25) == "tied"
    for figure in ("ap", "recall"):
        assert chosen(entries, under_ms=25, maximises=figure) == "best"
        assert chosen(entries, under_ms=29, maximises=figure) == "tight"
        assert chosen(entries[2:], under_ms=25, maximises=figure) == "tight"
    assert chosen([*entries, case("poor", range(50), 2)], maximises="speed") == "poor"
