"""Running a job: the pass over the dataset, the benchmark, or both."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from detection import manifest
from detection.benchmark import journal
from detection.benchmark.measurement import Measurement
from detection.benchmark.passes import accuracy_pass
from detection.distributed import Group, world
from detection.errors import notify
from detection.runner import resuming
from detection.runner.job import Job
from detection.runner.recording import Evaluation, evaluate_detections, make_record
from detection.runner.timing import GiveUp, Timing, run_benchmark
from detection.runs import folder as run_folder
from detection.runs.run import Run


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
    if folder and job.options.scenario:  # LoadGen writes its logs at once
        return _measure(job, _emptied(folder, job), notes, None, give_up).written_to(folder)
    run = _measure(job, folder, notes, None, give_up)
    return run.written_to(_emptied(folder, job)) if folder else run


def take_part(job: Job) -> None:
    """Does the work that `run_job` needs from a replica other than the main process."""
    if _detects_in_dataset(job):
        detect_in_dataset(job, world().replicas)
    if job.options.is_benchmark:
        run_benchmark(job, None, None)


def detect_in_dataset(job: Job, group: Group, kept: journal.Journal | None = None) -> Measurement:
    """Runs and times each image once, among the ranks of `group`. `kept` is the run's journal."""
    options = job.options
    with job.detector.being_timed(options.batch_size):
        return accuracy_pass(
            job.detector,
            job.dataset.samples,
            options.batch_size,
            options.workers,
            journal=kept,
            skip_bad=options.skip_bad,
            replicas=group,
        )


def _emptied(folder: Path, job: Job) -> Path:
    """Removes an earlier run. Its export stays if that is the model to measure."""
    return run_folder.empty_run_folder(folder, Path(job.options.settings["model.weights"]))


def _detects_in_dataset(job: Job) -> bool:
    return not (job.options.is_benchmark and job.scoring.skipped_because)


def _measure(
    job: Job,
    folder: Path | None,
    notes: list[str],
    work_so_far: journal.Journal | None,
    give_up: GiveUp | None,
) -> Run:
    if _detects_in_dataset(job):
        detected = detect_in_dataset(job, world().replicas, work_so_far)
        timing = Timing(detected)
        if job.options.is_benchmark:
            timing = run_benchmark(job, folder, give_up)
            timing.measurement.compile_seconds += detected.compile_seconds
    else:
        timing = run_benchmark(job, folder, give_up)
        detected = timing.measurement
    evaluation = evaluate_detections(job, detected)
    return Run(None, make_record(job, evaluation, timing, notes), evaluation.contents)


def _run_with_journal(
    job: Job, folder: Path, notes: list[str], resume: bool, give_up: GiveUp | None
) -> Run:
    header = resuming.journal_header(job)
    if not resume:
        journal.create_journal(_emptied(folder, job), header)
        run_folder.write_settings(folder, job.options.settings, job.dataset)
    with closing(journal.Journal(folder)) as work_so_far:
        resuming.require_same_run(folder, work_so_far, header, job.dataset)
        if resume:
            job = replace(job, model=replace(job.model, name=work_so_far.identity["name"]))
        if done := sum(len(outcome.indices) for outcome in work_so_far.outcomes):
            notify(f"Resumed after {done} of {len(job.dataset.samples)} images.")
        with resuming.offering_to_resume(folder):
            run = _measure(job, folder, notes, work_so_far, give_up).written_to(folder)
    manifest.remove(folder, [journal.NAME])
    return run


def _run_with_cached_detections(
    job: Job, folder: Path, notes: list[str], cached_run: Run, give_up: GiveUp | None
) -> Run:
    timing, source = run_benchmark(job, _emptied(folder, job), give_up), cached_run.stored_folder
    run_folder.write_settings(folder, job.options.settings, job.dataset)
    run_folder.copy_detections(source, folder)
    evaluation = Evaluation(cached_run.record.data, cached_run.record.accuracy, None, source.name)
    record = make_record(job, evaluation, timing, notes)
    run_folder.write_record(folder, record)
    return Run(folder, record)
