"""The main job, for the command line, a child process and Python alike."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

from detection.jobs import ranks, resuming
from detection.jobs.artifacts import check_profile_folder, write_artifacts
from detection.jobs.job import Subject
from detection.jobs.passes import run_job
from detection.jobs.processes import Request, run_in_child
from detection.results import folder as run_folder
from detection.results.run import Run
from detection.utils.distributed import is_main_process
from detection.utils.errors import InputError
from detection.utils.extras import require
from detection.utils.files import user_path


def measure(
    subject: Subject,
    request: Request,
    notes: list[str],
    on_result: Callable[[Run], None] = lambda _: None,
) -> Run | None:
    """Measures a model into the request's folder. Returns None on a rank that writes no result.

    Without a folder, a model's run gets a new one, and that of a loaded detector stays in memory.

    Args:
        notes: The list that collects the job's notices.
        on_result: Called as soon as the record is written, before the slower artifacts.
    """
    output = Path(request.output) if request.output else None
    if request.resume and not subject.goes_over_dataset:
        raise InputError("A benchmark without accuracy cannot be resumed. Leave out --benchmark.")
    with ExitStack() as stack:
        if output or not subject.is_loaded:
            stack.enter_context(_claimed(output, subject, request))

        def folder() -> Path | None:
            if output or subject.is_loaded:
                return output
            return stack.enter_context(run_folder.claimed_new_folder(subject.info.name))

        if subject.settings.scenario:
            run = _in_child(replace(request, output=str(folder()), notes=notes))
            on_result(run)
            return run
        with ranks.prepared_together(subject, request.download) as job:
            if job is None:
                return None
            run = run_job(job, folder(), notes, resume=request.resume)
        on_result(run)
        if run.folder:
            write_artifacts(job, run, request.profile_dir)
        return run


def _claimed(
    output: Path | None, subject: Subject, request: Request
) -> AbstractContextManager[object]:
    """Checks that the job can write its files, and locks its folder for the length of a block."""
    settings, is_writer = subject.settings, subject.is_loaded or is_main_process()
    if not subject.is_loaded:
        ranks.check_with_ranks(settings, request.profile_dir)
    if settings.scenario:
        require("--scenario", "mlperf_loadgen")
    if request.profile_dir and is_writer:
        check_profile_folder(user_path(request.profile_dir), output)
    names = run_folder.run_files(report=settings.report.html)
    if output and is_writer:
        if request.config and request.force:
            run_folder.accept_edited_config(output, user_path(request.config))
        return run_folder.claimed_run_folder(
            output, names=names, replace=request.force, resume=request.resume
        )
    if not (request.resume or request.force):
        run_folder.check_run_folder(output, names=names)
    return nullcontext()


def _in_child(request: Request) -> Run:
    with resuming.offering_to_resume(Path(request.output)):
        run_in_child(request)
    return Run.open(request.output)
