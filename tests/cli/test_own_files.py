"""A command replaces and removes only the files that yolometer wrote, and all of those."""

import json
import shutil
from pathlib import Path

import pytest

from detection import Detector, InputError, Run, evaluate

STORED = Path(__file__).parents[1] / "stored"
MODEL = ["--weights", "squares.safetensors", "--data", "squares", "--runtime", "eager"]
TIMED = [*MODEL, "--benchmark", "--iterations", 1]
REPORT = ["report.html", "true"]
TRAIN = ["train", "--config", "small.cfg", "--from-scratch", "--data", "squares", "--epochs", 1]
TRAIN += ["--num-workers", 0]


@pytest.fixture(autouse=True)
def _files(tmp_path):
    for release in ("first_release", "second_release"):
        shutil.copytree(STORED / release, tmp_path, dirs_exist_ok=True)


def contents(folder):
    files = (x for x in Path(folder).rglob("*") if x.is_file() and not x.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def assert_refused(cli, words, folder, name):
    before = contents(folder)
    result = cli(*words)
    assert (result.status, name in result.err) == (2, True)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["sweep.json", "sweep.md", "sweep.csv", "report.html"])
def test_a_sweep_keeps_the_users_files(cli, name):
    Path("mine").mkdir()
    Path("mine", name).write_text('{"matrix": {"batch": [1]}}')
    Path("mine/sweep.json").write_text('{"matrix": {"batch": [1]}}')
    assert_refused(cli, ["sweep", "mine/sweep.json", *MODEL, "--output", "mine"], "mine", name)


def test_a_sweep_keeps_what_the_user_put_in_an_earlier_releases_sweep(cli):
    Path("models/sweep.md").write_text("# Which one we chose\n")
    words = ["sweep", "--models", "squares.safetensors", "--data", "squares", "--output", "models"]
    assert_refused(cli, words, "models", "sweep.md")


@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize("name", ["report.html", "classes.csv", "images.csv", "config.yaml"])
def test_force_keeps_a_file_that_the_user_put_in_a_run(cli, name, is_new):
    folder = cli(*MODEL, "--output", "run").folder if is_new else "whole"
    Path(folder, name).write_text("class,colour\nred,1\n")
    assert_refused(cli, [*MODEL, "--output", folder, "--force", *REPORT], folder, name)


def test_an_edited_file_is_the_users(cli):
    cli(*MODEL, "--output", "run")
    with Path("run/images.csv").open("a") as file:
        file.write("I have checked all of these\n")
    assert_refused(cli, [*MODEL, "--output", "run", "--force"], "run", "images.csv")
    assert_refused(cli, ["score", "whole", "--output", "run", "--force"], "run", "images.csv")
    with pytest.raises(InputError, match=r"images\.csv"):
        Run.open("whole").save("run", force=True)
    with pytest.raises(InputError, match=r"images\.csv"):
        evaluate(Detector.load(weights=MODEL[1]), "squares", output="run", force=True)


def test_a_run_is_repeated_in_place_from_its_edited_config(cli):
    config = cli(*MODEL, "--output", "run").folder / "config.yaml"
    config.write_text(config.read_text().replace("iou_threshold: 0.65", "iou_threshold: 0.5"))
    again = cli("--config", config, "--output", "run", "--force")
    assert again.record["protocol"]["iou_threshold"] == 0.5


def test_the_users_files_stay_where_nothing_is_written_over_them(cli):
    folder = cli(*MODEL, "--output", "run").folder
    (folder / "plots").mkdir()
    mine = dict.fromkeys(
        ["report.html", "classes.csv", "deploy.onnx", "plots/00000_0.jpg"], b"mine"
    )
    for name, content in mine.items():
        (folder / name).write_bytes(content)
    assert cli("export", *MODEL[:2], "--output", "run/kept.safetensors").status == 0
    assert cli(*MODEL, "--output", "run", "--force").status == 0
    assert mine.items() <= contents(folder).items()
    assert "kept.safetensors" in contents(folder)


def test_report_replaces_only_its_own_page(cli):
    assert [cli("report", "of_onnx").status for _ in range(2)] == [0, 0]
    page = Path("of_onnx/report.html")
    page.write_text(page.read_text().replace("<main>", "<main>My conclusions"))
    assert_refused(cli, ["report", "of_onnx"], "of_onnx", "report.html")
    Path("models/report.html").write_text("<!doctype html><title>Mine</title>")
    assert_refused(cli, ["report", "models"], "models", "report.html")
    assert cli("report", "whole").status == 0  # the earlier release's


@pytest.mark.parametrize("name", ["report.html", "classes.csv"])
def test_resuming_keeps_the_users_files(cli, name):
    for command, folder in (["train"], "one_epoch"), ([], "halfway"):
        Path(folder, name).write_text("mine")
        assert_refused(cli, [*command, "--resume", folder, *REPORT], folder, name)
        assert cli(*command, "--resume", folder).status == 0  # it writes no report
        assert Path(folder, name).read_text() == "mine"


@pytest.mark.parametrize("is_new", [True, False])
def test_force_leaves_nothing_of_the_earlier_run(cli, is_new):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("tensorboard")
    folder = "whole"
    if is_new:
        extras = ["--plot-output", "--tensorboard", "--profile-dir", "run/profile"]
        folder = cli(*MODEL, *extras, "--output", "run").folder
        assert cli("export", *MODEL[:2], "--output", "run/deploy.onnx").status == 0
    assert cli(*TIMED, "--output", folder, "--force").status == 0
    assert {x.name for x in Path(folder).glob("[!.]*")} == {
        "config.yaml",
        "detections.json",
        "result.json",
    }


def test_force_removes_an_interrupted_runs_journal_and_a_scenarios_logs(cli):
    pytest.importorskip("mlperf_loadgen")
    assert cli(*TIMED, "--scenario", "offline", "--output", "halfway", "--force").status == 0
    assert not Path("halfway/journal.jsonl").exists()
    assert list(Path("halfway/loadgen").rglob("mlperf_log_*"))
    assert cli(*MODEL, "--output", "halfway", "--force").status == 0
    assert not Path("halfway/loadgen").exists()


def test_an_export_stays_while_it_is_the_model_to_measure(cli):
    pytest.importorskip("onnxruntime")
    words = ["--weights", "whole/deploy.onnx", "--data", "squares", "--output", "whole", "--force"]
    assert cli(*words).status == 0
    assert Path("whole/deploy.onnx").read_bytes() == Path("squares.onnx").read_bytes()


def test_a_trainings_export_goes_only_with_its_best_weights(cli):
    shutil.copy("squares.onnx", "two_epochs/deploy.onnx")
    assert cli("train", "--resume", "two_epochs").status == 0
    assert Path("two_epochs/deploy.onnx").exists()
    assert cli("train", "--resume", "two_epochs", "--epochs", 3, "--conf", 0.002).status == 0
    assert not Path("two_epochs/deploy.onnx").exists()


def test_a_new_training_keeps_a_checkpoint_that_it_did_not_write(cli):
    assert cli(*TRAIN, "--output", "run").status == 0
    shutil.copy("squares.safetensors", "run/best.safetensors")
    assert_refused(cli, [*TRAIN, "--output", "run", "--force"], "run", "best.safetensors")


def test_plots_replace_only_earlier_plots(cli):
    plots = [*MODEL, "--plot-output", "--plot-dir", "drawn"]
    cli(*plots)
    Path("drawn/00007_mine.jpg").write_text("mine")
    assert cli(*plots, "--plot-step", 3).status == 0
    assert sorted(contents("drawn")) == ["00000_0.jpg", "00003_3.jpg", "00007_mine.jpg"]
    Path("drawn/00000_0.jpg").write_text("mine")
    assert_refused(cli, plots, "drawn", "00000_0.jpg")


def test_one_kind_of_folder_is_not_written_over_by_another(cli):
    assert_refused(cli, [*MODEL, "--output", "models", "--force"], "models", "holds a sweep")
    assert_refused(
        cli, ["sweep", "cases.yaml", *MODEL, "--output", "whole"], "whole", "holds a run"
    )
    Path("mine").mkdir()
    Path("mine/journal.jsonl").write_text('{"day": 1}\n')
    assert_refused(cli, [*MODEL, "--output", "mine", "--force"], "mine", "journal.jsonl")


def test_a_manifest_cannot_name_a_file_outside_its_folder(cli):
    manifest = cli(*MODEL, "--output", "run").folder / ".yolometer-files"
    listed = json.loads(manifest.read_text())
    shutil.copy("run/images.csv", "images.csv")
    Path("run/link").symlink_to(Path.cwd())
    for name in ("../images.csv", "link/images.csv", str(Path("images.csv").absolute())):
        listed["files"][name] = listed["files"]["images.csv"]
    manifest.write_text(json.dumps(listed))
    assert cli(*MODEL, "--output", "run", "--force").status == 0
    assert Path("images.csv").exists()
