"""Starting ONNX Runtime and OpenVINO. Every session of the program is opened here."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from detection.structures import BatchShape
from detection.utils.arrays import Array
from detection.utils.errors import InputError
from detection.utils.extras import optional
from detection.utils.forking import is_inherited, keep_after_fork
from detection.utils.machine import has_loaded
from detection.utils.process_state import ProcessLock
from detection.utils.threads import thread_budget

_cores: dict[int, Any] = {}  # by the process that made each
_lock = ProcessLock()


def open_session(
    model: bytes | Path,
    threads: int | None = None,
    *,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    entries: Mapping[str, str] | None = None,
    **settings: Any,
) -> Any:
    """Opens a serialised model, or a file, in ONNX Runtime.

    Args:
        threads: Default: those of the enclosing `using_threads`.
        entries: The session's config entries.
        settings: Attributes of its `SessionOptions`.
    """
    ort = optional("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or thread_budget(), 4
    for name, value in settings.items():
        setattr(options, name, value)
    for name, value in (entries or {}).items():
        options.add_session_config_entry(name, value)
    session = ort.InferenceSession(model, options, list(providers), enable_fallback=False)
    keep_after_fork(session)
    return session


def openvino_core() -> Any:
    """Returns the process's one OpenVINO core.

    It is never freed: after a core with the CPU plugin is freed, any signal can crash the process.
    """
    with _lock:
        if (process := os.getpid()) not in _cores:
            # Even a new core would hand its work to the parent's idle threads.
            if _cores or (is_inherited("openvino") and has_loaded("openvino_intel_cpu_plugin")):
                raise InputError(
                    "OpenVINO cannot run in a process that was forked after it had run. Start the "
                    "process with multiprocessing's spawn method, or use another --runtime."
                )
            _cores[process] = optional("openvino").Core()
            keep_after_fork(_cores[process])
        return _cores[process]


def run_once(name: str, model: onnx.ModelProto, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Runs a graph on the CPU in ONNX Runtime, and returns all its outputs."""
    names = [value.name for value in model.graph.output]
    try:
        session = open_session(model.SerializeToString())
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))
    except Exception as error:
        raise cannot_run(name, "ONNX Runtime", error, next(iter(inputs.values())).shape) from None


def cannot_run(name: str, runtime: str, error: Exception, shape: BatchShape | None) -> InputError:
    """Explains why a runtime failed on a file: in loading it, or on an input of `shape`."""
    cause = " ".join(str(error).split())
    cause = cause if len(cause) <= 300 else f"...{cause[-300:]}"
    if shape is None:
        return InputError(
            f"{runtime} cannot load {name} ({cause}). Try another --runtime, upgrade this one, or "
            "export the model with an older opset and without custom operators."
        )
    return InputError(
        f"{runtime} cannot run {name} on an input of {' x '.join(map(str, shape))} ({cause}). "
        "Try the --image-size and --batch-size that it was exported with."
    )
