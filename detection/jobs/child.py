"""The child's side of `processes.run_in_child`."""

import json
import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from detection.jobs.processes import InputsChangedError, Request, kill_with_helpers
from detection.utils.errors import (
    ChildCrashError,
    InputError,
    collected_notices,
    listing,
    printed_notices,
)

if TYPE_CHECKING:
    from detection.jobs.passes import GiveUp


def serve(scratch: str) -> NoReturn:
    """Runs the request in this folder, and leaves the reason there if it fails."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    request = Request(**json.loads(Path(scratch, "request").read_text()))

    def give_up(error: Exception) -> NoReturn:
        is_input_error = isinstance(error, InputError)
        if not is_input_error:
            sys.excepthook(type(error), error, error.__traceback__)
        first_line = str(error).strip().partition("\n")[0][:300]
        reason = (
            str(error) if is_input_error else f"It crashed: {type(error).__name__}: {first_line}"
        )
        failure = reason, type(error).__name__ if is_input_error else ChildCrashError.__name__
        Path(scratch, "reason").write_text(json.dumps(failure))
        _leave(2)

    with printed_notices(), collected_notices() as notes:
        notes += request.notes
        try:
            serve_request(request, notes, give_up)
        except Exception as error:
            give_up(error)
    _leave(0)


def serve_request(request: Request, notes: list[str], give_up: "GiveUp") -> None:
    """Runs a request into its folder, which the parent has locked."""
    # These take seconds, during which the child must already die with its parent.
    from detection.jobs.artifacts import write_artifacts
    from detection.jobs.job import Job, Subject
    from detection.jobs.passes import run_job
    from detection.models.opening import open_model
    from detection.results.run import Run

    model = open_model(request.config, request.overrides, "A case", download=request.download)
    job = Job.prepare(Subject.of_model(model), request.download)
    if request.fingerprint and (changes := job.fingerprint.changes_since(request.fingerprint)):
        raise InputsChangedError(
            f"Its files changed after the sweep began: {listing(list(changes.values()), 4)}."
        )
    cached_run = Run.open(request.cached_run) if request.cached_run else None
    folder = Path(request.output)
    run = run_job(job, folder, notes, resume=request.resume, cached_run=cached_run, give_up=give_up)
    write_artifacts(job, run, request.profile_dir)


def _leave(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # from any thread, and without waiting for LoadGen's


def _die_with_parent() -> None:
    """Kills this process and its workers when the parent's pipe closes, however it died."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    kill_with_helpers(os.getpid())
