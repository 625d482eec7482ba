"""Measures the accuracy and the latency of object detectors.

Load a model with `Detector.load`, or wrap your own with `Detector.from_callable`. Then pass it to
`evaluate` or `measure_latency`. The guide is docs/python.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from detection._version import __version__
from detection.utils import forking  # noqa: F401, since it must see each fork from now on

if TYPE_CHECKING:
    from detection.api import compare, evaluate, measure_latency, score, tune
    from detection.detector import Detector
    from detection.results.comparison import Comparison
    from detection.results.run import Run
    from detection.results.tuning import Tuning
    from detection.structures import Detections
    from detection.utils.errors import InputError

__all__ = [
    "Comparison",
    "Detections",
    "Detector",
    "InputError",
    "Run",
    "Tuning",
    "__version__",
    "compare",
    "evaluate",
    "measure_latency",
    "score",
    "tune",
]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "Comparison": "results.comparison",
    "Detections": "structures",
    "Detector": "detector",
    "InputError": "utils.errors",
    "Run": "results.run",
    "Tuning": "results.tuning",
} | dict.fromkeys(("compare", "evaluate", "measure_latency", "score", "tune"), "api")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
