"""The machine and the libraries' versions, for the record."""

import os
import platform
import sys
from importlib import metadata
from typing import Any

import cv2
import psutil

from detection._version import __version__
from detection.machine import instruction_sets, processor_name, usable_cores

_OPTIONAL = ("onnx", "onnxruntime", "openvino", "nncf", "transformers")  # if they were loaded


def describe_environment() -> dict[str, Any]:
    """Describes the processor, the system and the libraries."""
    libraries = ("torch", "torchvision", "numpy", "pillow", "hotcoco", "pycocotools")
    loadgen = ["mlcommons-loadgen"] * ("mlperf_loadgen" in sys.modules)
    return {
        "cpu": processor_name(),
        "logical_cores": os.cpu_count(),
        "usable_cores": usable_cores(),
        "instruction_sets": instruction_sets(),
        "memory_mb": psutil.virtual_memory().total // 2**20,
        "system": platform.platform(),
        "python": platform.python_version(),
        "versions": {
            "yolometer": __version__,
            "opencv": cv2.__version__,
            **{name: metadata.version(name) for name in libraries},
            **{name: module.__version__ for name in _OPTIONAL if (module := sys.modules.get(name))},
            **{name: metadata.version(name) for name in loadgen},
        },
    }
