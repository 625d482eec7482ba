"""Sweeps: their file, and running them."""

import csv
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from detection import InputError
from detection.cli.parsers import sweep_parser
from detection.cli.sweep import _file_and_flags, short_names
from detection.jobs.sweep.cases import plan_cases
from detection.jobs.sweep.file import read_sweep
from tests.conftest import ROOT

FILE = """
settings: {iterations: 3, benchmark.settle_seconds: 0, runtime: eager}
cases:
  - {batch: 1}
  - {batch: 2}
  - {image_size: 100}
  - {precision: int8, runtime: auto}
"""


def read(text):
    Path("mine.yaml").write_text(text)
    return read_sweep("mine.yaml", short_names())


def planned(*words):
    """The cases of a command line, by label."""
    words = [*map(str, words), "--data", "generated", "dataset.scenes", "2"]
    file, flags = _file_and_flags(sweep_parser().parse(words))
    return {case.label: case for case in plan_cases(file, flags, {}, download=False)}


def csv_rows(folder):
    lines = Path(folder, "sweep.csv").read_text().splitlines()
    return {row["case"]: row for row in csv.DictReader(lines)}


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
        ("cases: [{model: [a.onnx, b.onnx]}]", "must be one file"),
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
@pytest.mark.thorough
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
    rows = csv_rows("out")
    assert [row["ap"] for row in rows.values()] == ["1.0", "1.0", "", ""]
    assert "not a multiple" in rows["size 100"]["note"]
    assert "INT8 needs images" in rows["int8, auto"]["note"]
    second = json.loads(Path(rows["batch 2"]["folder"], "result.json").read_text())
    assert second["accuracy_from"].startswith("batch-1")
    assert second["batch_sizes"] == [2] * 3
    assert "| batch 2" in Path("out/sweep.md").read_text()

    again = cli(*words[:-1], "report.html", True)
    assert (again.err.count("done before"), again.err.count("failed before")) == (2, 2)
    assert "INT8 needs images" in Path("out/report.html").read_text()


def test_a_case_is_stopped_at_the_time_limit(cli, squares):
    Path("mine.yaml").write_text("matrix: {threads: [1]}")
    result = cli("sweep", "mine.yaml", *squares.words, "--time-limit", 0.1)
    assert result.status == 2
    assert "exceeded the time limit of 0.1 s" in result.out


@pytest.mark.parametrize("model", ["squares.weights", "squares.cfg"])
def test_darknet_files_find_their_partners(squares, model):
    case = planned("--models", model)["squares"]
    assert case.config == "squares.cfg"
    assert case.overrides["model.weights"] == "squares.weights"
    assert case.fingerprint["model.class_names"] == ["red", "green"]


def test_darknet_weights_apart_from_their_cfg(squares):
    shutil.copy(squares.weights, "last.weights")
    cases = planned("--models", "last.weights", "last.weights,config=squares.cfg")
    assert "--models last.weights,config=FILE" in cases["last"].fault
    assert cases["last, squares"].fault is None
    shutil.copy(squares.cfg, "other.cfg")
    cases = planned("--models", "last.weights", "squares.weights", "--config", "other.cfg")
    assert [case.config for case in cases.values()] == ["other.cfg", "squares.cfg"]


def test_each_kind_of_model(squares):
    Path("own.yaml").write_text("model: {darknet_cfg: squares.cfg, weights: squares.weights}")
    cases = planned("--models", "demo", "own.yaml", "--models", "tf:ssd", "gone.onnx", "squares")
    assert cases["demo"].config == str(ROOT / "configs" / "demo.yaml")
    assert (cases["own"].config, cases["own"].fault) == ("own.yaml", None)
    assert "must be hf:NAME_OR_FOLDER or torchvision:NAME" in cases["tf:ssd"].fault
    assert "Cannot read the weights gone.onnx" in cases["gone"].fault
    assert "is a folder" in cases["squares"].fault


@pytest.mark.parametrize(
    "words",
    [
        "--models squares.cfg model.onnx model.image_size 64",
        "--models squares.cfg model.onnx model.image_size=64",
        "model.image_size 64 --models squares.cfg model.onnx",
    ],
)
def test_the_models_end_at_a_config_key(squares, words):
    cases = planned(*words.split())
    assert list(cases) == ["squares", "model"]
    assert cases["squares"].fingerprint["model.image_size"] == 64


def test_a_models_own_settings_overrule_the_flags(squares):
    cases = planned("--models", "squares.cfg,image-size=96", "squares.cfg", "--image-size", 64)
    sizes = {label: case.fingerprint["model.image_size"] for label, case in cases.items()}
    assert sizes == {"squares, size 96": 96, "squares": 64}


def test_a_files_cases_run_on_each_model(squares):
    Path("mine.yaml").write_text("settings: {weights: gone.pt}\nmatrix: {batch: [1, 2]}")
    cases = planned("mine.yaml", "--models", "squares.cfg", "demo")
    assert list(cases) == [f"{x}, batch {n}" for x in ("squares", "demo") for n in (1, 2)]
    assert [case.fault for case in cases.values()] == [None] * 4
    assert len({case.accuracy_key for case in cases.values()}) == 2


def test_a_file_names_models_from_its_own_folder():
    Path("sweeps/detr").mkdir(parents=True)
    Path("sweeps/a.onnx").touch()
    cases = "[{model: a.onnx, family: yolox}, {model: 'hf:detr'}, {model: {image_size: 64}}]"
    Path("sweeps/mine.yaml").write_text(f"cases: {cases}")
    assert read_sweep("sweeps/mine.yaml", short_names()).cases == [
        {"model": "sweeps/a.onnx", "model.family": "yolox"},
        {"model": "hf:sweeps/detr"},
        {"model.image_size": 64},
    ]


def test_equal_stems_are_told_apart_and_keep_their_folders(squares):
    files = [Path("runs", name, "best.weights") for name in "ab"]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_bytes(squares.weights.read_bytes()[:-1] + file.parent.name.encode())
    alone = planned("--models", files[0], "--config", squares.cfg)
    both = planned("--models", *files, "--config", squares.cfg)
    assert list(both) == ["a/best.weights", "b/best.weights"]
    assert alone["best"].name == both["a/best.weights"].name != both["b/best.weights"].name


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "after --models"),
        ("--models model.image_size 64", "after --models"),
        ("--models demo model.imagesize 64", "Did you mean model.image_size?"),
        ("--models demo,famly=yolox", "there is no config key famly"),
        ("--models demo runtimes.yaml", "Put it before --models"),
        ("--models demo --limit 2 b.onnx", "List all models right after --models"),
        ("--models a.onnx b.onnx --weights c.pt", "named twice"),
    ],
)
def test_faulty_models(cli, words, message):
    result = cli("sweep", *words.split())
    assert message in result.err
    assert result.status == 2


def test_families_side_by_side(cli, squares):
    """The export has NMS inside, a name that is markup, and no class names."""
    name = "=<b>|"
    assert cli("export", *squares.model, "--outputs", "nms", "--output", f"{name}.onnx").status == 0
    models = [squares.weights, f"{name}.onnx,class-name-path=squares.names"]
    models += [f"{name}.onnx,{pair}" for pair in ("image-size=100", "batch=2", "runtime=eager")]
    words = ["--data", squares.data, "--iterations", 3, "benchmark.settle_seconds", 0]
    result = cli("sweep", "--models", *models, *words, "report.html", True)
    assert result.status == 0, result.err

    source, export, *failed = csv_rows(result.folder).values()
    assert export["case"].startswith(f"'{name}")
    for row, file, nms in (
        (source, squares.weights, "yolometer"),
        (export, f"{name}.onnx", "model"),
    ):
        assert (row["ap"], row["input_size"], row["precision"]) == ("1.0", "128 x 128", "single")
        assert float(row["file_mb"]) == Path(file).stat().st_size / 1e6
        assert float(row["parameters_millions"]) == (7 * 3 * 32 * 32 + 7) / 1e6
        assert row["nms"] == nms
        assert "Not ranked" not in row["note"]
    for row, reason in zip(
        failed, ("multiples of 32", "batches of 1", "eager runtime"), strict=True
    ):
        assert row["note"].startswith("Failed: ")
        assert reason in row["note"]

    page, markdown = ((result.folder / x).read_text() for x in ("report.html", "sweep.md"))
    for text in (result.out, page, markdown):
        assert text.count("FP32") >= 2
        assert "total latency" in " ".join(text.split())
    assert name not in page
    assert name not in markdown
    compared = cli("compare", source["folder"], export["folder"]).out
    assert "The protocols differ: NMS by yolometer and in the model." in compared
    assert "images: no difference" in compared
    assert "compare only the total" in compared


def test_installed_means_the_runtimes_that_take_the_model(cli, squares):
    assert cli("export", *squares.words[:-2], "--output", "net.onnx").status == 0

    def planned(text):
        flags = {"model.weights": "net.onnx", "dataset.path": str(squares.annotations)}
        return {case.label for case in plan_cases(read(text), flags, {}, download=False)}

    assert planned("matrix: {runtime: installed}") - {"native"} == {"onnxruntime", "openvino"}
    assert planned("matrix: {runtime: [eager]}") == {"eager"}  # which then fails, with the reason
