"""Building modules without touching torch's global state, which other threads may be using."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_CONSTRUCTORS = {"empty", "zeros", "ones", "full", "tensor"}
_RANDOM = {
    "rand", "randn", "randint", "randperm", "uniform_", "normal_", "kaiming_uniform_",
    "trunc_normal_",
}  # fmt: skip


class _DefaultArgument(TorchFunctionMode):
    """Gives some of torch's functions an argument that they were called without, on this thread."""

    def __init__(self, functions: set[str], name: str, value: object) -> None:
        super().__init__()
        self._functions, self._name, self._value = functions, name, value

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        given = dict(kwargs or {})
        if getattr(func, "__name__", "") in self._functions and given.get(self._name) is None:
            given[self._name] = self._value
        return func(*args, **given)


def on_meta_device() -> TorchFunctionMode:
    """Builds modules with shapes but no memory. `torch.device("meta")` would also set a global."""
    return _DefaultArgument(_CONSTRUCTORS, "device", "meta")


def with_own_generator(seed: int = 0) -> TorchFunctionMode:
    """Initialises modules from a seed. `fork_rng` would rewind other threads' random numbers."""
    return _DefaultArgument(_RANDOM, "generator", torch.Generator().manual_seed(seed))
