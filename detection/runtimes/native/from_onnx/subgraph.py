"""Running a part of a model in ONNX Runtime."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray

from detection.forking import keep_after_fork
from detection.runtimes.native.from_onnx.folding import Axes, open_session


class Session:
    """A function from the model's inputs to its outputs, which still works after a fork."""

    def __init__(self, model: onnx.ModelProto, threads: int, shapes: Mapping[str, Axes]) -> None:
        """`shapes` are those that the engine's plan relies on, which each run checks."""
        self.threads, self._inputs = threads, [value.name for value in model.graph.input]
        self._shapes = [shapes.get(value.name) for value in model.graph.output]
        self._model = model.SerializeToString()
        self._open()

    def __call__(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        if self._process != os.getpid():
            self._open()
        outputs = self._session.run(None, dict(zip(self._inputs, inputs, strict=True)))
        for output, shape in zip(outputs, self._shapes, strict=True):
            if shape and output.shape != shape:
                raise ValueError(f"a value has the shape {output.shape}, not {shape}")
        return outputs

    def _open(self) -> None:
        self._session, self._process = open_session(self._model, self.threads), os.getpid()
        keep_after_fork(self._session)
