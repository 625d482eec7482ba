"""How far a runtime's results for a quantised graph may lie from the exact ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_FACTOR, _MARGIN = 2, 0.01  # how far a correct runtime's error may exceed ONNX Runtime's


@dataclass(frozen=True)
class Int8Errors:
    """The relative errors of two runtimes' head maps, against those of the FP32 network.

    Rounding makes correct runtimes differ from each other by as much as the quantisation's own
    error, which depends on the network. So ONNX Runtime's error sets the tolerance.
    """

    subject: float
    onnxruntime: float

    @property
    def is_acceptable(self) -> bool:
        return self.subject <= _FACTOR * self.onnxruntime + _MARGIN

    def __str__(self) -> str:
        return (
            f"its outputs differ from FP32 by {self.subject:.1%}, "
            f"and ONNX Runtime's differ by {self.onnxruntime:.1%}"
        )


def relative_error(maps: Sequence[Array], reference: Sequence[Array]) -> float:
    """The norm of all the differences, over that of the reference."""
    actual, expected = (
        np.concatenate([raw.ravel() for raw in side], dtype=np.float64)
        for side in (maps, reference)
    )
    return float(np.linalg.norm(actual - expected)) / max(float(np.linalg.norm(expected)), 1e-12)
