"""What a forked child inherits: libraries and objects whose threads it does not have."""

import ctypes
import os
import sys
import weakref
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat
_inherited_modules: set[str] = set()
_thread_owners: weakref.WeakSet[object] = weakref.WeakSet()


def is_inherited(module: str) -> bool:
    """Tells whether this process is a fork of one that had imported the module."""
    return module in _inherited_modules


def keep_after_fork(owner: object) -> None:
    """Keeps a forked child from destroying an object, which would wait for the parent's threads."""
    _thread_owners.add(owner)


def _after_fork() -> None:
    _inherited_modules.update(sys.modules)
    for owner in list(_thread_owners):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _is_fork() -> bool:
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
if _is_fork():  # from before this import, so the parent may have used any module that is loaded
    _after_fork()
