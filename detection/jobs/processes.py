"""A run in a process of its own, so that a crash or a hang costs only that run."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from detection.utils.errors import ChildCrashError, InputError, LimitError
from detection.utils.files import remove_partial_files
from detection.utils.locations import cache_folder

# Not `-m`, which would import a folder named detection from the user's working folder.
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from detection.jobs.child import serve; serve(sys.argv[2])"
)


class InputsChangedError(InputError):
    """A job's files are no longer those that it was planned with."""


@dataclass(frozen=True)
class Request:
    """A job as the user asked for it, in values that can be sent to another process."""

    config: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    output: str = ""
    download: bool = False
    resume: bool = False
    cached_run: str | None = None  # a finished run whose detections are this one's too
    profile_dir: str | None = None
    notes: list[str] = field(default_factory=list)  # those that have been given already
    force: bool = False
    fingerprint: dict[str, Any] | None = None  # the entries that the job must still have


def run_in_child(
    request: Request, seconds: float | None = None, log: IO[bytes] | None = None
) -> None:
    """Runs a job into a folder that the caller has locked. Raises InputError if it fails."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "request").write_text(json.dumps(asdict(request)))
        home = Path(__file__).resolve().parents[2]
        command = [sys.executable, "-P", "-c", _PROGRAM, str(home), scratch]
        # In a session of its own, it does not get the terminal's Ctrl-C.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        ) as child:
            try:
                status = child.wait(seconds)
            except subprocess.TimeoutExpired:
                raise InputError(
                    f"It exceeded the time limit of {seconds:g} s. Raise --time-limit."
                ) from None
            finally:
                kill_with_helpers(child.pid)
                child.wait()
                for folder in (Path(request.output), cache_folder()):
                    remove_partial_files(folder, child.pid)
        if (reason := Path(scratch, "reason")).is_file():
            message, name = json.loads(reason.read_text())
            kinds = {
                kind.__name__: kind for kind in (InputsChangedError, ChildCrashError, LimitError)
            }
            raise kinds.get(name, InputError)(message)
    if status < 0:
        cause = ", most likely because it ran out of memory" if -status == signal.SIGKILL else ""
        raise InputError(f"Its process was ended by {signal.Signals(-status).name}{cause}.")
    if status:
        raise ChildCrashError(f"Its process ended with status {status}.")


def kill_with_helpers(leader: int) -> None:
    """Kills a process and the workers that it has started."""
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(leader, signal.SIGKILL)
        else:
            os.kill(leader, signal.SIGTERM)
