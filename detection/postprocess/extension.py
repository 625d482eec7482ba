"""The compiled decoding and NMS, or None where the package was installed without a compiler."""

from importlib import import_module
from typing import Any

compiled: Any
try:
    compiled = import_module(f"{__package__}._greedy_nms")
except ImportError:
    compiled = None
