"""How accurate and how fast is this detector, on this machine?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detection.detector import Detector
    from detection.errors import InputError
    from detection.structures import Detections

__version__ = "0.1.0"
__all__ = ["Detections", "Detector", "InputError", "__version__"]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {"Detector": "detector", "Detections": "structures", "InputError": "errors"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
