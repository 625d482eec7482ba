"""Settings of the whole process, changed for a block and then restored."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def environment_with(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets the variables for a block, and then restores them. None leaves one unset."""
    before = {name: os.environ.get(name) for name in variables}
    try:
        _update(variables)
        yield
    finally:
        _update(before)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pauses the cycle collector for a block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _update(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
