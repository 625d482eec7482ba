"""The lock that keeps two jobs out of one folder."""

import contextlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from detection.utils.errors import InputError
from detection.utils.process_state import ProcessLock

LOCK = ".lock"
# The system's lock belongs to the whole process, so its threads are told apart here.
_held: set[Path] = set()
_held_guard = ProcessLock()


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Makes the folder, and refuses it to any other job while the block runs.

    The system releases the lock if the process is killed. A folder that was made here and is
    still empty at the end is removed.
    """
    place = folder.resolve()
    with _held_guard:
        if place in _held:
            raise _in_use(folder, "this")
        _held.add(place)
    made = [path for path in (place, *place.parents) if not os.path.lexists(path)]
    try:
        with _open_lock(folder):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    if not (place / LOCK).stat().st_size:  # or it is another program's
                        (place / LOCK).unlink()
    finally:
        _held.remove(place)
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()


def _open_lock(folder: Path) -> IO[bytes]:
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = (folder / LOCK).open("ab")
        except OSError as error:
            raise InputError(
                f"Cannot write to {folder}: {error.strerror}. Choose another folder with --output."
            ) from None
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            lock_file(stack.enter_context(file), folder)
            # The job before may have removed the file between our opening and locking it.
            if os.path.samestat(os.fstat(file.fileno()), (folder / LOCK).stat()):
                stack.pop_all()
                return file


def lock_file(file: IO[bytes], folder: Path) -> None:
    """Locks a file until it is closed. Raises InputError if another process holds it."""
    if sys.platform == "win32":
        return
    import fcntl

    try:  # unlike flock's, this lock does not live on in the loader's workers
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise _in_use(folder, "another") from None
    except OSError:  # a file system without locks
        pass


def _in_use(folder: Path, which: str) -> InputError:
    return InputError(
        f"{folder} is in use by a job that is still running in {which} process. Wait for it to "
        "end, or choose another --output."
    )
