"""`report` on the sweeps of several machines."""

import json
import shutil
from pathlib import Path

import pytest

from detection.benchmark.statistics import Latency
from detection.utils.files import write_json


@pytest.fixture
def sweeps(cli, squares):
    """Two cases on two machines, which differ in the one that is faster."""
    timing = "--benchmark", "--with-accuracy", "--iterations", 2, "--runtime", "eager"
    folder = cli(*squares.words, *timing).folder
    for machine, times in {"laptop": (10, 20), "board": (90, 40)}.items():
        for name, ms in zip("ab", times, strict=True):
            case = shutil.copytree(folder, Path(machine, "cases", name))
            record = json.loads((case / "result.json").read_text())
            record["environment"]["cpu"], record["conditions"] = f"<{machine}> CPU", None
            record["latency_ms"], record["batch_sizes"] = (
                {"total": Latency.of([ms / 1000] * 20)},
                [1] * 20,
            )
            write_json(case / "result.json", record)
        cases = [dict(label=x, settings={}, folder=f"cases/{x}", fault=None) for x in "ab"]
        write_json(
            Path(machine, "sweep.json"),
            dict(schema=1, title="Sweep: models", command="", questions={}, cases=cases),
        )


def rows(printed):
    return [line.split() for line in printed.split("\n\n")[0].splitlines()[2:]]


@pytest.mark.usefixtures("sweeps")
def test_one_table_with_ap_once_and_a_recommendation_for_each(cli):
    result = cli("report", "laptop", "board", "--output", "both.html")
    assert rows(result.out) == [
        ["a", "1.0000", "10.00", "10.00", "90.00", "90.00", "A"],
        ["b", "1.0000", "20.00", "20.00", "40.00", "40.00", "B"],
    ]
    page = Path("both.html").read_text()
    assert (page.count("Recommended: "), "<board>" in page, "&lt;board&gt; CPU" in page) == (
        2,
        False,
        True,
    )
    limited = cli("report", "laptop", "board", "--under-ms", 30)
    assert (limited.status, limited.out.count("No recommendation")) == (1, 1)


@pytest.mark.usefixtures("sweeps")
def test_other_weights_under_the_same_name_get_a_row_of_their_own(cli):
    record = json.loads((path := Path("board/cases/a/result.json")).read_text())
    record["model"]["weights_sha256"] = "0" * 64
    write_json(path, record)
    result = cli("report", "laptop", "board")
    assert [row[:6] for row in rows(result.out) if row[0] == "a"] == [
        ["a", "1.0000", "10.00", "10.00", "-", "-"],
        ["a", "1.0000", "-", "-", "90.00", "90.00"],
    ]
    assert "listed again" in result.out
