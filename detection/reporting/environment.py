"""Facts about the machine and the process, for the record."""

import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import cv2

from detection import __version__


def describe_environment() -> dict[str, Any]:
    libraries = ("torch", "torchvision", "numpy", "pillow", "hotcoco", "pycocotools")
    return {
        "cpu": _proc_field("cpuinfo", "model name") or platform.processor() or platform.machine(),
        "logical_cores": os.cpu_count(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "versions": {
            "yolometer": __version__,
            "opencv": cv2.__version__,
            **{name: metadata.version(name) for name in libraries},
        },
    }


def peak_memory_mb() -> float | None:
    """The process's peak resident size in units of 2^20 bytes, without the loader's workers."""
    # Linux's getrusage would report the peak of the parent process if that was higher.
    if kilobytes := _proc_field("self/status", "VmHWM"):
        return int(kilobytes.split()[0]) / 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None


def _proc_field(file: str, name: str) -> str | None:
    try:
        match = re.search(rf"^{name}\s*:\s*(.+)$", Path("/proc", file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None
