"""Limits hold: a gate can fail, fails only on evidence, and rests on no damaged file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from detection import InputError, Run, compare, score
from tests.support.scored import results, write_truth

BOX = [10, 10, 100, 100]
IDLE = dict(seconds=20.0, other_load=0.0, busy=False, drift=0.0, drifted=False)
BUSY = IDLE | dict(other_load=1.0, busy=True)
SHORT = dict(seconds=0.3, other_load=None, busy=False, drift=None, drifted=False)


def times(ms, count=200, seed=0):
    return ms * np.random.default_rng(seed).lognormal(0, 0.03, count)


@pytest.fixture
def stored(cli, squares):
    """Writes the folder of a run that misses the objects of some of 60 images, with given times."""
    timed = cli(*squares.words, "--benchmark", "--iterations", 2, "--runtime", "eager").record
    timed["environment"]["usable_cores"] = 2
    truth = write_truth([(n, 1, BOX) for n in range(60)], range(60))

    def make(name, samples, missed=(), conditions=IDLE, **minimums):
        found = results([(n, 1, BOX, 0.9) for n in range(60) if n not in missed])
        scored = score(found, truth, output=name, settings={"report.html": False}, **minimums)
        p50, p90 = np.percentile(samples, [50, 90])
        total = dict(count=len(samples), min=min(samples), mean=p50, p50=p50, max=max(samples))
        total |= dict(p90=p90 if len(samples) >= 10 else None, p99=None, samples=list(samples))
        record = timed | {key: scored.to_dict()[key] for key in ("accuracy", "data")}
        record |= dict(latency_ms=dict(total=total), batch_sizes=[1] * len(samples))
        Path(name, "result.json").write_text(json.dumps(record | dict(conditions=conditions)))
        return name

    return make


@pytest.fixture
def report(cli, monkeypatch):
    """Runs `report`, with an empty page, which is slow to draw."""
    monkeypatch.setattr(
        "detection.reporting.page.write_leaderboard_report", lambda path, *_: path.write_text("")
    )
    return lambda *words: cli("report", *words)


def test_a_gate_that_cannot_fail_is_refused_before_the_run(cli, stored, squares):
    half = stored("half", times(10), missed=range(30))
    for gate in (
        ["--max-ap-drop", 1],
        ["--max-ap-drop", "100%"],
        ["--max-ap-drop", 0.6],
        ["--max-ap-drop", Run.open(half).ap + 1e-12],
        ["--min-ap", 0],
    ):
        for command in (["compare", half, half], [*squares.words, "--baseline", half]):
            result = cli(*command, *gate)
            assert (result.status, result.folder) == (2, None)
            assert "can never fail" in result.err
    assert cli("compare", half, half, "--max-ap-drop", 0.49).status == 0


def test_a_baseline_without_the_gates_figure_is_refused_before_the_run(cli, squares):
    unscored = cli(*squares.words, "--no-eval").folder
    untimed = cli("score", cli(*squares.words).folder).folder
    for baseline, gate in ((unscored, "--max-ap-drop"), (untimed, "--max-slowdown")):
        result = cli(*squares.words, "--baseline", baseline, gate, "1%")
        assert (result.status, result.folder) == (2, None)


def test_a_minimum_that_nothing_meets_fails_the_run_and_keeps_its_results(cli, squares):
    shutil.copy(squares.images / "4.png", squares.images / "0.png")  # hides two objects
    result = cli(*squares.words, "--min-recall", 0.9)
    assert (result.status, result.record["accuracy"]["operating_point"]) == (1, None)
    assert cli("--resume", result.folder).status == 1
    assert cli("score", result.folder, "--min-recall", 0.2).status == 0
    config = ["--config", result.folder / "config.yaml"]
    assert cli(*config, "--benchmark", "--iterations", 2).status == 0


def test_a_minimum_cannot_be_checked_without_a_score(cli, squares):
    result = cli(*squares.words, "--weights", "seeded", "--min-recall", 0.5)
    assert result.status == 2
    assert "--min-recall" in result.err


def test_a_limit_that_no_case_meets_fails(report, stored):
    runs = stored("quick", times(5), range(30)), stored("good", times(40), range(6))
    for limits, status in [
        (["--under-ms", 4], 1),
        (["--under-ms", 6], 0),
        (["--min-ap", 0.95], 1),
        (["--min-ap", 0.85], 0),
        (["--under-ms", 6, "--keep-ap", "90%"], 1),
    ]:
        result = report(*runs, *limits)
        assert result.status == status
        assert "The report is" in result.out


def test_a_sweep_fails_after_writing_its_results(cli, squares):
    Path("one.yaml").write_text("cases: [{runtime: eager}]")
    words = ["sweep", "one.yaml", *squares.words, "--iterations", 2, "--output", "sweep"]
    words += ["--no-report", "benchmark.settle_seconds", 0]
    assert cli(*words, "--under-ms", 1e-6).status == 1
    assert "No recommendation" in Path("sweep/sweep.md").read_text()
    assert cli(*words, "--under-ms", 1e9).status == 0


def test_only_a_case_that_meets_the_minimum_recall_is_recommended(report, stored):
    quick = stored("quick", times(5), range(9), min_recall=0.78)
    slow = stored("slow", times(50), range(2, 9), min_recall=0.78)
    assert not compare(quick, slow).ap.significant
    assert "Recommended: slow" in report(quick, slow).out
    result = report(quick, stored("poor", times(4), range(30), min_recall=0.78))
    assert result.status == 1
    assert "No recommendation" in result.out


def test_a_slowdown_fails_only_if_it_is_significant(cli, stored):
    def gate(samples, conditions=IDLE, limit="10%", baseline="base"):
        shutil.rmtree("new", ignore_errors=True)
        candidate = stored("new", samples, conditions=conditions)
        return cli("compare", baseline, candidate, "--max-slowdown", limit)

    stored("base", times(10, seed=1))
    unsteady = np.concatenate([times(10, 50), times(13, 150)])
    for result in (
        gate(times(21, 2), baseline=stored("two", times(10, 2))),
        gate(times(21), BUSY),
        gate(times(13, 30), SHORT),
        gate(unsteady),
        gate(times(10.7), limit="5%"),
    ):
        assert result.status == 2
        assert "NOT CHECKED" in result.out
        assert "significantly slower" not in result.out
        assert "Measure both runs again" in result.err
    assert gate(times(10.5), BUSY).status == 0
    for result in (
        gate(times(12)),
        gate(times(11), limit="5%"),
        gate(times(15), limit="25%"),
        gate(times(22, 30), SHORT),
        gate(times(50), BUSY),
        gate(times(10), limit="0.8x"),
    ):
        assert result.status == 1


def test_a_run_that_waited_for_its_cores_fails_no_gate_however_short(cli, stored):
    base = stored("base", times(10, 30), conditions=SHORT)
    for name, waited, status in (("crowded", 0.45, 2), ("slow", 0.0, 1)):
        new = stored(name, times(30, 30), conditions=SHORT | dict(waited=waited))
        assert cli("compare", base, new, "--max-slowdown", "10%").status == status


def test_a_crowded_baseline_hides_no_slowdown(cli, stored):
    base = stored(
        "base", times(20), conditions=BUSY | dict(seconds=4.0, waited=2.0)
    )  # 10 ms when idle
    for name, ms, status in (("same", 10, 0), ("slow", 18, 2)):
        new = stored(name, times(ms), conditions=IDLE | dict(waited=0.0))
        assert cli("compare", base, new, "--max-slowdown", "10%").status == status


def test_a_failed_gate_is_not_hidden_by_one_that_cannot_be_checked(cli, stored):
    runs = stored("a", times(10)), stored("b", times(20), range(30), BUSY)
    assert cli("compare", *runs, "--max-slowdown", "10%", "--max-ap-drop", 0.01).status == 1
    other = json.loads(Path("b/result.json").read_text())
    other["environment"]["cpu"] = "Z80"
    Path("b/result.json").write_text(json.dumps(other))
    assert cli("compare", *runs, "--max-slowdown", "10%", "--max-ap-drop", 0.01).status == 1


def test_few_or_disturbed_times_decide_a_p90_limit_only_if_far_from_it(cli, report, stored):
    few, busy = stored("few", times(10, 3)), stored("busy", times(10), conditions=BUSY)
    for run, statuses in ((few, [1, 2, 2, 0]), (busy, [1, 2, 0, 0])):
        other = shutil.copytree(run, f"{run} again")
        for limit, status in zip((4, 9, 12, 25), statuses, strict=True):
            assert cli("compare", run, run, "--max-p90-ms", limit).status == status
            assert report(run, other, "--under-ms", limit).status == status


def test_of_two_runs_on_other_classes_the_order_does_not_decide(report, stored):
    whole, part = stored("whole", times(20)), stored("part", times(5))
    record = json.loads(Path("part/result.json").read_text())
    record["accuracy"]["per_class"][0]["objects"] = 0
    Path("part/result.json").write_text(json.dumps(record))
    for runs in ((whole, part), (part, whole)):
        out = report(*runs).out
        assert "Recommended: whole" in out
        assert "Of all ranked cases" in out


def without_last_rows(path):
    with np.load(path) as file:
        arrays = dict(file)
    rows = ("image", "category", "score", "right", "ignored")
    np.savez(path, **arrays | {name: arrays[name][:-30] for name in rows})


def with_unknown_compression(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02") + 10] = 99
    path.write_bytes(content)


DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:500]),
    "missing": Path.unlink,
    "foreign": lambda path: shutil.copy(path.parent.with_name("poor") / path.name, path),
    "shortened": without_last_rows,
    "unreadable": with_unknown_compression,
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_damaged_matches_change_no_decision(cli, report, stored, damage):
    runs = stored("slow", times(60), range(10)), stored("fast", times(20), range(8, 20))
    stored("poor", times(5), range(40))
    compared = compare(*runs).to_dict()
    damage(Path("fast/matches.npz"))
    assert "Recommended: fast" in report(*runs).out
    assert compare(*runs).to_dict() == compared

    Path("truth.json").unlink()
    for result in (report(*runs), cli("compare", *runs, "--max-ap-drop", 0.5)):
        assert (result.status, result.out) == (2, "")
        assert "matches.npz" in result.err


def test_matches_are_not_rebuilt_from_another_runs_detections(stored):
    runs = stored("a", times(10), range(10)), stored("b", times(10), range(40))
    Path("a/matches.npz").unlink()
    shutil.copy("b/detections.json", "a")
    with pytest.raises(InputError, match=r"detections\.json does not give the AP"):
        compare(*runs)


def test_times_that_do_not_fit_their_batches_are_refused(cli, stored):
    runs = stored("a", times(10)), stored("b", times(10))
    record = json.loads(Path("b/result.json").read_text())
    Path("b/result.json").write_text(json.dumps(record | dict(batch_sizes=[2])))
    result = cli("compare", *runs, "--max-slowdown", "10%")
    assert result.status == 2
    assert "damaged" in result.err
