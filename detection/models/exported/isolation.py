"""Opening a file for the first time in a child process.

LiteRT and OpenVINO trust the offsets and sizes in a file, so a damaged one can crash them. A file
gets into this process only after a child has loaded it and run it once.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

import msgspec
import numpy as np

from detection.models.exported.file import ExportedFile
from detection.models.exported.outline import Outline, Signature
from detection.utils.arrays import Array
from detection.utils.cache import cached_arrays
from detection.utils.errors import InputError
from detection.utils.machine import available_memory

Inspection = tuple[Outline, Callable[[Mapping[str, Array]], list[Array]]]
"""What a format's `inspect(path)` returns: the outline, and a function that runs the graph."""

_PROGRAM = (
    "import sys; sys.path.append(sys.argv.pop(1)); "
    "from detection.models.exported.isolation import serve; serve(*sys.argv[1:])"
)
_MOST_SECONDS = 300


def opened_apart(module: str, library: str, path: Path, sha256: str) -> ExportedFile:
    """Has `module.inspect` open the file in a child, and caches its outline and its trial run.

    Args:
        library: The distribution that reads the format.
    """

    def inspect() -> list[Array]:
        with tempfile.TemporaryDirectory() as scratch:
            home, result = Path(__file__).resolve().parents[3], Path(scratch, "result.npz")
            command = [sys.executable, "-P", "-c", _PROGRAM, str(home), module, path, result]
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(command, capture_output=True, timeout=_MOST_SECONDS)  # type: ignore[arg-type]
            if not result.is_file():
                reason = result.with_suffix(".txt")
                cause = reason.read_text("utf-8") if reason.is_file() else "it crashed or hung"
                files = "it or its .bin file" if path.suffix.lower() == ".xml" else "the file"
                raise InputError(
                    f"{library} cannot run {path} ({cause}). If {files} is truncated or damaged, "
                    "copy or export it again. Otherwise, export it with only standard operators."
                )
            with np.load(result) as stored:
                return list(stored.values())

    described, *trial = cached_arrays(
        {"inspected": sha256, library: metadata.version(library)}, inspect
    )
    return ExportedFile(
        path, msgspec.json.decode(described.tobytes(), type=Outline), lambda _: trial
    )


def serve(module: str, path: str, result: str) -> None:
    """The child's side. It writes the outline and the outputs, or else the reason."""
    try:
        with suppress(ImportError, ValueError, OSError):  # a damaged size must not fill the memory
            import resource

            resource.setrlimit(resource.RLIMIT_DATA, (available_memory(),) * 2)
        outline, run = import_module(module).inspect(Path(path))
        trial = ExportedFile(Path(path), outline, run).trial if Signature.of(outline.inputs) else []
        described = np.frombuffer(msgspec.json.encode(outline), np.uint8)
        np.savez(partial := Path(result).with_stem("partial"), described, *trial)
        partial.rename(result)
    except Exception as error:  # the libraries' errors have no common class
        cause = " ".join(str(error).split())[-300:] or type(error).__name__
        Path(result).with_suffix(".txt").write_text(cause, "utf-8", "replace")
