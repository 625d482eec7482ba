"""LiteRT, the runtime of TFLite files, on the CPU."""

import time

import numpy as np

from detection.models.model import Model
from detection.models.onnx.sessions import cannot_run
from detection.models.tflite import Session, TfliteModel
from detection.runtimes.protocol import WIDENED, Runtime, RuntimeInfo, RuntimeOptions, Span
from detection.utils.arrays import Array, ArrayOrTensor
from detection.utils.errors import InputError
from detection.utils.forking import keep_after_fork


class LiteRt(Runtime):
    """Runs a TFLite file with XNNPACK, LiteRT's default on a CPU."""

    has_own_threads = True

    def __init__(self, model: Model, options: RuntimeOptions) -> None:
        assert isinstance(model, TfliteModel)
        if options.device.lower() not in ("auto", "cpu"):
            raise InputError("LiteRT is run only on the CPU. Leave out --device.")
        self._options, self._file = options, model.file
        self._session = Session(model.content, options.threads)
        keep_after_fork(self._session)
        names = [port.name for port in model.file.graph.outputs]
        self._wanted = list(map(names.index, model.output_names))

    @property
    def info(self) -> RuntimeInfo:
        options = self._options
        details = {"precision": WIDENED} if options.precision == "half" else {}
        return RuntimeInfo("litert", options.precision, "cpu", options.threads, details)

    def __call__(self, images: Array) -> list[ArrayOrTensor]:
        try:
            outputs = self._session(self._file.signature.feed(np.ascontiguousarray(images)))
        except (RuntimeError, ValueError) as error:
            raise cannot_run(self._file.path.name, "LiteRT", error, images.shape) from None
        return [outputs[index] for index in self._wanted]

    def profile(self, images: Array, runs: int) -> list[list[Span]]:
        """Its Python interface does not time single operators."""

        def seconds() -> float:
            start = time.perf_counter()
            self(images)
            return time.perf_counter() - start

        return [[Span("the whole graph", seconds())] for _ in range(runs + 1)][1:]


start = LiteRt
