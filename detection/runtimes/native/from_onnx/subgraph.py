"""Running a part of a model in ONNX Runtime."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import onnx
from numpy.typing import NDArray

from detection.runtimes.native.from_onnx.folding import open_session


class Session:
    """A function from the model's inputs to its outputs, which still works after a fork."""

    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        self.threads, self._inputs = threads, [value.name for value in model.graph.input]
        self._model, self._process = model.SerializeToString(), os.getpid()
        self._session = open_session(self._model, threads)

    def __call__(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        if self._abandon_the_parents():
            self._session, self._process = open_session(self._model, self.threads), os.getpid()
        return self._session.run(None, dict(zip(self._inputs, inputs, strict=True)))

    def __del__(self) -> None:
        self._abandon_the_parents()

    def _abandon_the_parents(self) -> bool:
        """A forked child would wait for ever for the session's threads, even to destroy it."""
        is_inherited = self.threads > 1 and self._process != os.getpid()
        if is_inherited:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        return is_inherited
