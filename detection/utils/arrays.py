"""Passing between NumPy arrays and tensors, in code that must also run without importing torch.

Importing torch takes seconds and hundreds of megabytes, and an ONNX file does not need it.
"""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = NDArray[Any]
ArrayOrTensor: TypeAlias = Any


def is_tensor(value: object) -> bool:
    """Tells without importing torch: no tensor exists before something else has imported it."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(values: ArrayOrTensor) -> NDArray[Any]:
    """Views the values as a NumPy array. Those on a device are copied, and bfloat16 gives FP32."""
    if not is_tensor(values):
        return np.asarray(values)
    is_bfloat16 = values.dtype == sys.modules["torch"].bfloat16
    return (values.float() if is_bfloat16 else values).numpy(force=True)


def as_tensor(values: ArrayOrTensor) -> "Tensor":
    """Views the values as a tensor, which imports torch."""
    import torch

    return values if isinstance(values, torch.Tensor) else torch.from_numpy(values)
