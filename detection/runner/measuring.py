"""The main job from a resolved config: its folder, its ranks, and any child process."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from detection.builder.parts import model_info
from detection.builder.setup import Setup
from detection.distributed import is_main_process
from detection.errors import InputError
from detection.extras import require
from detection.files import user_path
from detection.runner import ranks, resuming
from detection.runner.artifacts import check_profile_folder, write_artifacts
from detection.runner.children import Request, run_in_child
from detection.runner.job import job_from_setup, options_of
from detection.runner.running import run_job, take_part
from detection.runs import folder as run_folder
from detection.runs.run import Run


def measure(
    setup: Setup, request: Request, notes: list[str], on_result: Callable[[Run], None]
) -> Run | None:
    """Runs the job into its folder. Returns None on a rank that writes no result.

    Args:
        setup: What the request's config and overrides resolve to.
        notes: The list that collects the job's notices.
        on_result: Called as soon as the record is written, before the slower artifacts.
    """
    options = options_of(setup)
    if request.resume and not options.goes_over_dataset:
        raise InputError("A benchmark without accuracy cannot be resumed. Leave out --benchmark.")
    ranks.check_with_ranks(setup, request.profile_dir)
    output = Path(request.output) if request.output else None
    if request.profile_dir and is_main_process():
        check_profile_folder(user_path(request.profile_dir), output)
    with ExitStack() as stack:
        names, force = run_folder.run_files(report=options.report), request.force
        if output and is_main_process():
            if request.config and force:
                run_folder.accept_edited_config(output, user_path(request.config))
            stack.enter_context(
                run_folder.claimed_run_folder(
                    output, names=names, replace=force, resume=request.resume
                )
            )
        elif not (request.resume or force):
            run_folder.check_run_folder(output, names=names)

        def folder() -> Path:
            return output or stack.enter_context(run_folder.claimed_new_folder(setup.name))

        if options.scenario:
            require("--scenario", "mlperf_loadgen")
            output = folder()
            with resuming.offering_to_resume(output):
                run_in_child(replace(request, output=str(output), notes=notes))
            on_result(run := Run.open(output))
            return run
        with ranks.joined_for(setup) as world:
            weights = model_info(setup).weights_sha256
            world.pipeline.require_agreement({"the weights": weights})
            if not world.pipeline.is_main:
                ranks.serve_pipeline(setup)
                return None
            job = job_from_setup(setup, request.download)
            with ranks.working_together(job):
                if not world.everyone.is_main:
                    take_part(job)
                    return None
                run = run_job(job, folder(), notes, resume=request.resume)
        on_result(run)
        write_artifacts(job, run, request.profile_dir)
        return run
