"""Settings of the whole process, changed for a block and then restored.

Blocks on several threads may overlap, and end in any order.
"""

import gc
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class ProcessLock:
    """A reentrant lock that is free in a forked child, where the thread that held it is gone."""

    def __init__(self) -> None:
        self._locks: dict[int, Any] = {}

    def acquire(self) -> None:
        self._current().acquire()

    def release(self) -> None:
        with suppress(RuntimeError):  # in a child that was forked within the block
            self._current().release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _current(self) -> Any:
        return self._locks.setdefault(os.getpid(), threading.RLock())


_guard = ProcessLock()
# For each setting, its value before the first block, and then that of each open block.
_values: dict[Hashable, dict[object, Any]] = {}


@contextmanager
def overridden(
    setting: Hashable, read: Callable[[], _Value], write: Callable[[_Value], object], value: _Value
) -> Iterator[None]:
    """Gives a setting a value for a block. The last block to end restores the original one."""
    block = object()
    with _guard:
        values = _values.get(setting) or {None: read()}
        write(value)
        _values[setting] = values | {block: value}
    try:
        yield
    finally:
        with _guard:
            values = _values[setting]
            del values[block]
            if len(values) == 1:
                del _values[setting]
            write([*values.values()][-1])


def attribute_set(owner: object, name: str, value: object) -> AbstractContextManager[None]:
    """Sets an attribute for a block."""
    read, write = partial(getattr, owner, name), partial(setattr, owner, name)
    return overridden((owner, name), read, write, value)


@contextmanager
def environment_with(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets the variables for a block, and then restores them. None leaves one unset."""
    with ExitStack() as stack:
        for name, value in variables.items():
            read, write = partial(os.environ.get, name), partial(_set_variable, name)
            stack.enter_context(overridden(("environment", name), read, write, value))
        yield


def without_garbage_collection() -> AbstractContextManager[None]:
    """Pauses the cycle collector for a block."""
    return overridden(gc, gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable(), False)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Ignores this thread's warnings for a block. `catch_warnings` would ignore every thread's."""
    thread = threading.get_ident()

    class OnThisThread(type):
        def __subclasscheck__(cls, _: type) -> bool:
            return threading.get_ident() == thread

    category: Any = OnThisThread("AnyWarning", (Warning,), {})
    warnings.filterwarnings("ignore", category=category)
    try:
        yield
    finally:
        with suppress(ValueError):  # another thread's `catch_warnings` may have removed it
            warnings.filters.remove(("ignore", None, category, None, 0))  # type: ignore[attr-defined]
        thread = -1  # or may bring it back


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
