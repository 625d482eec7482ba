"""Sweeps: their file, and running them."""

import csv
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from detection import InputError
from detection.cli.sweep import _short_names
from detection.sweeps.sweep_file import read_sweep
from tests.conftest import ROOT

FILE = """
settings: {iterations: 3, benchmark.settle_seconds: 0, runtime: eager}
cases:
  - {batch: 1}
  - {batch: 2}
  - {image_size: 100}
  - {precision: int8}
"""


def read(text):
    Path("mine.yaml").write_text(text)
    return read_sweep("mine.yaml", _short_names())


def test_cases_are_crossed_with_the_matrix():
    sweep = read("cases: [{threads: 1}, {system: {threads: 2}}]\nmatrix: {image-size: [64, 96x64]}")
    assert [list(case.values()) for case in sweep.cases] == [
        [1, 64],
        [1, [96, 64]],
        [2, 64],
        [2, [96, 64]],
    ]


def test_the_bundled_sweeps():
    grid = read_sweep("graphcore_p5", {}).cases
    assert [tuple(case.values()) for case in grid] == [
        (896, 1),
        (640, 2),
        (512, 2),
        (416, 2),
        (416, 4),
    ]
    runtimes = read_sweep("configs/sweeps/runtimes.yaml", {}).cases
    assert {"system.runtime": "eager"} in runtimes
    assert runtimes[-1] == {"system.runtime": "native", "model.precision": "int16"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {image_size: 64}", "is not a sweep"),
        ("matrix: {threads: [1]}\nsetings: {}", "Did you mean settings"),
        ("matrix: {threads: []}", "has no values"),
        ("matrix: {threads: [many]}", "must be a whole number"),
        ("matrix: {threads: [1], system.threads: [2]}", "given twice"),
        ("matrix: {threads: [1]}\ncases: [{threads: 2}]", "in both"),
    ],
)
def test_a_faulty_file(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_killed_sweep_goes_on_and_failures_are_rows(cli, squares):
    def finished():
        return {path: path.stat().st_mtime_ns for path in Path("out").glob("cases/*/result.json")}

    Path("mine.yaml").write_text(FILE)
    words = ["sweep", "mine.yaml", *map(str, squares.words), "--output", "out", "--no-report"]
    with subprocess.Popen([sys.executable, ROOT / "run.py", *words]) as process:
        while process.poll() is None and not finished():
            time.sleep(0.01)
        process.kill()
    before = finished()
    assert (process.returncode, len(before)) == (-signal.SIGKILL, 1)

    assert cli(*words).status == 0
    assert before.items() < finished().items()
    rows = {
        row["case"]: row for row in csv.DictReader(Path("out/sweep.csv").read_text().splitlines())
    }
    assert [row["ap"] for row in rows.values()] == ["1.0", "1.0", "", ""]
    assert "not a multiple" in rows["size 100"]["note"]
    assert "int8 needs images" in rows["int8"]["note"]
    second = json.loads(Path(rows["batch 2"]["folder"], "result.json").read_text())
    assert (second["accuracy_from"].startswith("batch-1"), second["batch_sizes"]) == (True, [2] * 3)
    assert "| batch 2" in Path("out/sweep.md").read_text()

    again = cli(*words[:-1], "report.html", True)
    assert (again.err.count("done before"), again.err.count("failed before")) == (2, 2)
    assert "int8 needs images" in Path("out/report.html").read_text()


def test_a_case_is_stopped_at_the_time_limit(cli, squares):
    Path("mine.yaml").write_text("matrix: {threads: [1]}")
    result = cli("sweep", "mine.yaml", *squares.words, "--time-limit", 0.1)
    assert (result.status, "passed the time limit of 0.1 s" in result.out) == (2, True)
