"""Running a job: the pass over the dataset, the benchmark, or both."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from detection.benchmark import journal
from detection.benchmark.measurement import Measurement, Timing
from detection.benchmark.passes import Budget, accuracy_pass, latency_pass, spanning_shapes
from detection.evaluation.metrics import Accuracy
from detection.jobs import resuming
from detection.jobs.job import Job
from detection.jobs.recording import Evaluation, evaluate_detections, make_record
from detection.results import folder as run_folder
from detection.results.run import Run
from detection.utils import manifest
from detection.utils.distributed import Group, world
from detection.utils.errors import ProgressNotice, notify
from detection.utils.extras import require

GiveUp = Callable[[Exception], NoReturn]
"""Ends a child process with an error's message: LoadGen cannot be stopped from within."""

LOGS = "loadgen"
_LOG_FILES = f"{LOGS}/**/mlperf_log_*"


def run_job(
    job: Job,
    folder: Path | None,
    notes: list[str],
    *,
    resume: bool = False,
    cached_run: Run | None = None,
    give_up: GiveUp | None = None,
) -> Run:
    """Measures, scores, and returns the run.

    Args:
        folder: A folder that the caller has locked, or None to write nothing.
        notes: The list that collects the job's notices.
        resume: Continue from the journal in `folder`.
        cached_run: A finished run whose detections are this job's too. Only the times are new.
        give_up: What ends the child process that a scenario runs in.
    """
    if folder and cached_run:
        return _run_with_cached_detections(job, folder, notes, cached_run, give_up)
    # Nothing tells whether a callable is still the same, so its runs cannot be resumed.
    if folder and _detects_in_dataset(job) and not job.detector.runtime.is_whole_detector:
        return _run_with_journal(job, folder, notes, resume, give_up)
    if folder and job.settings.scenario:  # LoadGen writes its logs at once
        return _measure(job, _emptied(folder, job), notes, None, give_up).written_to(folder)
    run = _measure(job, folder, notes, None, give_up)
    return run.written_to(_emptied(folder, job)) if folder else run


def take_part(job: Job) -> None:
    """Does the work that `run_job` needs from a replica other than the main process."""
    if _detects_in_dataset(job):
        detect_in_dataset(job, world().replicas)
    if job.settings.is_benchmark:
        run_benchmark(job, None, None)


def run_benchmark(
    job: Job, folder: Path | None, give_up: GiveUp | None, accuracy: Accuracy | None = None
) -> Timing:
    """Warms up, and measures full batches. Only a scenario needs `folder` and `give_up`.

    Args:
        accuracy: That of the job's detections, which has the threshold to deploy.
    """
    settings, wanted, samples = job.settings, job.settings.benchmark, job.dataset.samples
    if wanted.at_threshold and job.scoring.skipped_because is None:
        point = accuracy.operating_point if accuracy else None
        threshold = point.threshold if point else settings.inference.plot_threshold
        job = job.at_threshold(world().replicas.broadcast(threshold))
        samples = tuple(spanning_shapes(samples, job.detector.feeder))
    batch_size = settings.images_per_batch
    budget = Budget(wanted.warmup, wanted.iterations or None, wanted.seconds, wanted.settle_seconds)
    if settings.scenario is None:
        with job.detector.being_timed(batch_size):
            return Timing(latency_pass(job.detector, samples, batch_size, budget, world().replicas))
    if folder is None or give_up is None:
        raise ValueError("a scenario needs a folder for its logs, and a process of its own")
    require("--scenario", "mlperf_loadgen")
    from detection.benchmark.scenarios import Scenario, run_scenario

    for earlier in folder.glob(_LOG_FILES):  # of an attempt that was killed
        earlier.unlink()
    scenario = Scenario(
        wanted.scenario, wanted.rate or None, wanted.latency_bound_ms, settings.system.seed
    )
    detectors = [job.detector, *(job.another_detector() for _ in range(wanted.streams - 1))]
    with job.detector.being_timed(batch_size):
        measurement, result = run_scenario(
            scenario, detectors, samples, batch_size, budget, folder / LOGS, give_up
        )
    manifest.record(folder, (x.relative_to(folder).as_posix() for x in folder.glob(_LOG_FILES)))
    return Timing(measurement, result)


def detect_in_dataset(job: Job, group: Group, kept: journal.Journal | None = None) -> Measurement:
    """Runs and times each image once, among the ranks of `group`. `kept` is the run's journal."""
    settings = job.settings
    with job.detector.being_timed(settings.images_per_batch):
        return accuracy_pass(
            job.detector,
            job.dataset.samples,
            settings.images_per_batch,
            settings.system.num_workers,
            journal=kept,
            skip_bad=settings.dataset.skip_bad,
            replicas=group,
        )


def _emptied(folder: Path, job: Job) -> Path:
    """Removes an earlier run. Its export stays if that is the model to measure."""
    return run_folder.empty_run_folder(folder, Path(job.settings.model.weights))


def _detects_in_dataset(job: Job) -> bool:
    return not (job.settings.is_benchmark and job.scoring.skipped_because)


def _measure(
    job: Job,
    folder: Path | None,
    notes: list[str],
    work_so_far: journal.Journal | None,
    give_up: GiveUp | None,
) -> Run:
    if _detects_in_dataset(job):
        detected = detect_in_dataset(job, world().replicas, work_so_far)
        timing, evaluation = Timing(detected), evaluate_detections(job, detected)
        if job.settings.is_benchmark:
            timing = run_benchmark(job, folder, give_up, evaluation.accuracy)
            timing.measurement.compile_seconds += detected.compile_seconds
    else:
        timing = run_benchmark(job, folder, give_up)
        evaluation = evaluate_detections(job, timing.measurement)
    return Run(None, make_record(job, evaluation, timing, notes), evaluation.contents)


def _run_with_journal(
    job: Job, folder: Path, notes: list[str], resume: bool, give_up: GiveUp | None
) -> Run:
    header = resuming.journal_header(job)
    if not resume:
        journal.create_journal(_emptied(folder, job), header)
        run_folder.write_settings(folder, job.settings.as_dict(), job.dataset)
    with closing(journal.Journal(folder)) as work_so_far:
        resuming.require_same_run(folder, work_so_far, header, job.dataset)
        if resume:
            job = replace(job, model=replace(job.model, name=work_so_far.identity["name"]))
        if done := sum(len(outcome.indices) for outcome in work_so_far.outcomes):
            notify(ProgressNotice(f"Resumed after {done} of {len(job.dataset.samples)} images."))
        with resuming.offering_to_resume(folder):
            run = _measure(job, folder, notes, work_so_far, give_up).written_to(folder)
    manifest.remove(folder, [journal.NAME])
    return run


def _run_with_cached_detections(
    job: Job, folder: Path, notes: list[str], cached_run: Run, give_up: GiveUp | None
) -> Run:
    source = cached_run.stored_folder
    timing = run_benchmark(job, _emptied(folder, job), give_up, cached_run.record.scores)
    run_folder.write_settings(folder, job.settings.as_dict(), job.dataset)
    run_folder.copy_detections(source, folder)
    evaluation = Evaluation(cached_run.record.data, cached_run.record.scores, None, source.name)
    record = make_record(job, evaluation, timing, notes)
    run_folder.write_record(folder, record)
    return Run(folder, record)
