"""Programs written against release 0.1.0, with its names and signatures."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

from detection import Detector, _compat
from detection.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:detection:DeprecationWarning")


@pytest.mark.parametrize("module", _compat._TABLE)
def test_every_old_name_warns_and_leads_somewhere(module):
    old = import_module(f"detection.{module}")
    for name in _compat._TABLE[module].keys() - {"*"}:
        if "." in name:
            owner, member = name.split(".")
            assert isinstance(vars(getattr(old, owner))[member], property)
            continue
        with pytest.warns(DeprecationWarning, match=f"{module}.{name} is deprecated") as caught:
            assert getattr(old, name) is not None
        assert caught[0].filename == __file__
    assert not hasattr(old, "never_existed")


def test_a_moved_class_is_the_same_class_also_in_a_pickle():
    from detection.reporting.stored_run import Run

    from detection.runs import run

    assert Run is run.Run
    assert pickle.loads(b"cdetection.reporting.stored_run\nRun\n.") is Run
    exec("from detection.reporting.run_folder import *", names := {})
    assert {"RUN_FILES", "write_config", "write_record"} <= names.keys()


def test_todays_code_uses_no_old_name(squares):
    words = [*map(str, squares.words), "--num-workers", "0"]
    command = [sys.executable, "-W", "always::DeprecationWarning", "-m", "detection", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0
    assert "DeprecationWarning: detection." not in done.stderr


@pytest.fixture
def setup(squares):
    from detection.builder.setup import resolve_setup

    settings = {
        "model.weights": str(squares.weights),
        "model.class_name_path": str(squares.names),
        "dataset.path": str(squares.data),
        "system.threads": 1,
        "inference.plot_output": True,
    }
    return resolve_setup(squares.cfg, settings, "test")


def test_a_detector_from_parts(setup, squares):
    from detection.builder.parts import DetectorParts, build_parts, build_thresholds

    parts = build_parts(setup)
    assert torch.get_num_threads() == 1
    strict = replace(build_thresholds(setup.config), max_detections=1)
    by_hand = DetectorParts(parts.resizer, parts.runtime, parts.heads, parts.thresholds, 2, None)
    detectors = Detector(by_hand), Detector(replace(parts, thresholds=strict))
    assert [len(detector(squares.images / "1.png")) for detector in detectors] == [3, 1]
    assert detectors[0].heads[0].anchors == ((32, 32),)
    detectors[0].resizer = replace(parts.resizer, mode="stretch")
    assert detectors[0].preprocessor.mode == "stretch"
    detectors[0].thresholds = strict
    assert len(detectors[0](squares.images / "0.png")) == 1


def test_a_job_in_one_step_and_in_several(setup, capsys):
    from detection.cli.job import prepare_job
    from detection.cli.scoring import plan_scoring
    from detection.cli.timing import Timing
    from detection.reporting.standings import Entry, Questions, Standings
    from detection.reporting.standings_table import format_standings

    from detection.benchmark.passes import Budget, run_repeatedly
    from detection.cli import by_products, finishing, recording, resuming, running
    from detection.distributed import ALONE
    from detection.reporting import run_folder

    job = prepare_job(setup, recording.model_record(setup), False)
    assert plan_scoring(setup, job.dataset) == job.scoring
    assert resuming.identify(setup, job.model, job.dataset, job.detector)["name"] == "squares"
    finished = running.carry_out(job, None, [])
    by_products.make_all(job, finished, "profile")
    assert finished.kept.accuracy.ap == pytest.approx(1)
    assert len(list(finished.run.folder.glob("plots/*"))) == 5
    assert "Precision and recall" in (finished.run.folder / "report.html").read_text()
    assert "The profile is in profile" in capsys.readouterr().out

    folder, measurement = Path("steps"), running.detect_in_dataset(job, ALONE)
    run_folder.write_config(folder, setup.config, job.dataset)
    kept = finishing.keep_detections(job, folder, measurement)
    timing = Timing(run_repeatedly(job.detector, job.dataset.samples, 1, Budget(1, 3, 1)))
    run = finishing.finish(job, folder, kept, timing, ["a note"]).run
    assert json.loads((folder / "result.json").read_text())["batch_sizes"] == [1, 1, 1]
    for name in ("config.yaml", "detections.json"):
        assert (folder / name).read_text() == (finished.run.folder / name).read_text()
    assert finishing.borrow_detections(Path("borrowed"), run).donor == "steps"
    assert "1.0000" in format_standings(standings=Standings([Entry("a", run)], Questions()))


def test_a_trainings_plan(squares):
    from detection.cli.running import detect_in_dataset
    from detection.cli.training_plan import describe_plan, plan_training, resolve_start

    from detection.builder.training import parts_with_weights
    from detection.distributed import ALONE
    from detection.training.saving import weights_in

    data = {"dataset.path": str(squares.data), "training.data": str(squares.data)}
    start = resolve_start(squares.cfg, data | {"model.weights": str(squares.weights)}, None, False)
    plan = plan_training(start, None, False)
    assert plan.stored_config.model.mode == "train"
    assert describe_plan(plan)["Train"].startswith("5 images")
    detector = Detector(parts_with_weights(plan.validation, weights_in(plan.learner.state())))
    assert len(detect_in_dataset(plan.job_for(detector), ALONE).found) == 5


def test_judge_raises_for_a_gate_that_cannot_be_checked(cli, squares):
    from detection import Run
    from detection.decisions.gates import Gates, judge

    gates = Gates(min_ap=0.5)
    (verdict,) = judge(gates, Run.open(cli(*squares.words).folder))
    assert verdict.passed
    with pytest.raises(InputError, match="--min-ap cannot be checked"):
        judge(gates, Run.open(cli(*squares.words, "--no-eval").folder))
