"""A job around a detector that is already loaded, as the Python interface has it."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from detection.builder.packaged import with_batch_size_of
from detection.config.merging import Settings
from detection.config.options import OF_CALLABLE, OPTIONS
from detection.detector import Detector
from detection.errors import InputError
from detection.runner import resuming
from detection.runner.artifacts import write_artifacts
from detection.runner.job import prepare_job
from detection.runner.options import JobOptions
from detection.runner.running import run_job
from detection.runs import folder as run_folder
from detection.runs.run import Run

# The keys that a job reads. The others were settled when the detector was loaded.
_JOB_KEYS = (
    "dataset.", "eval.", "report.", "download.", "benchmark.", "inference.plot_",
    "model.micro_batch_size", "system.num_workers", "system.seed",
)  # fmt: skip
_SCENARIO_KEYS = [f"benchmark.{x}" for x in ("scenario", "rate", "latency_bound_ms", "streams")]


def job_settings(detector: Detector, given: Settings, *, is_benchmark: bool) -> Settings:
    """Merges a call's settings into the detector's, and refuses those that could have no effect."""
    if not isinstance(detector, Detector):
        raise InputError(
            f"Expected a Detector, not {type(detector).__name__}. Make one with "
            "Detector.load(weights=FILE) or Detector.from_callable(function, class_names)."
        )
    if settled := [key for key in given if not key.startswith(_JOB_KEYS)]:
        raise InputError(f"{settled[0]} is a setting of the detector. Pass it to Detector.load.")
    if any(key in given for key in _SCENARIO_KEYS):
        raise InputError(
            "A scenario must run in a separate process. Run it with yolometer --benchmark "
            "--scenario."
        )
    plain = {key: OPTIONS[key].default for key in (*_SCENARIO_KEYS, "benchmark.accuracy")}
    mode: Settings = {"model.mode": "test_inference" if is_benchmark else "test"}
    settings = detector.settings | plain | mode | given
    if not detector.runtime.is_whole_detector:
        return with_batch_size_of(detector.model, settings, is_given=True)
    if settings["model.micro_batch_size"] > 1:
        raise InputError("A callable takes one image at a time. Leave out batch_size.")
    return settings | {"model.weights": OF_CALLABLE}


def measure_loaded(
    detector: Detector,
    settings: Settings,
    notes: list[str],
    output: Path | None,
    *,
    download: bool = False,
    force: bool = False,
    resume: bool = False,
) -> Run:
    """Runs the job that `settings` describe. `notes` is the list that collects its notices."""
    if resume and (output is None or force):
        raise InputError(
            "resume=True needs output= set to the folder of the stopped run, and cannot be "
            "combined with force=True."
        )
    if resume and detector.runtime.is_whole_detector:
        raise InputError(
            "A callable's run cannot be resumed, because there is no way to check that the "
            "callable is unchanged. Start a new run."
        )
    is_finished = bool(resume and output and resuming.is_finished(output))
    names, claim = run_folder.run_files(report=settings["report.html"]), None
    if output:
        claim = run_folder.claimed_run_folder(output, names=names, replace=force, resume=resume)
    with claim or nullcontext():
        model = replace(detector.model, settings=settings if detector.model.settings else {})
        options = JobOptions.of(settings, model.is_trained)
        job = prepare_job(options, model, lambda: detector, download, is_loaded=True)
        if output and is_finished:
            resuming.require_same_figures(run := Run.open(output), job.fingerprint)
            return run
        run = run_job(job, output, notes, resume=resume)
        if output:
            write_artifacts(job, run)
        return run
