"""An ONNX file as the evidence from which its conventions are found."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from detection.models.exported.file import ExportedFile
from detection.models.exported.outline import Outline, Signature, Stem
from detection.models.onnx.heads import (
    shapes_of_last_convolutions,
)
from detection.models.onnx.inspection import GraphView
from detection.models.onnx.layers import count_parameters
from detection.models.onnx.reading import widened, with_more_outputs
from detection.models.onnx.sessions import run_once
from detection.utils.arrays import Array
from detection.utils.cache import cached_arrays

_INNER = "yolometer/inner"


class OnnxFile(ExportedFile):
    """An ONNX file, whose inner values can be computed too."""

    def __init__(self, path: Path, view: GraphView, sha256: str) -> None:
        self.view = view

        def run(inputs: Mapping[str, Array]) -> list[Array]:
            shapes = {name: [x.shape, x.dtype.name] for name, x in inputs.items()}
            return cached_arrays(
                {"trial": sha256, "inputs": shapes, "stored": view.precision},
                lambda: list(map(np.asarray, run_once(path.name, view.model, inputs).values())),
            )

        super().__init__(path, _outline(view), run)
        self._counts: dict[str | None, int | None] = {}

    def in_fp32(self) -> onnx.ModelProto:
        view = self.view
        is_half = "float16" in (view.inputs[0].dtype, view.outputs[0].dtype)
        return widened(view.model) if is_half or view.precision == "half" else view.model

    def fp32_inputs(self) -> dict[str, Array]:
        """Returns the trial's inputs, for the graph in FP32."""
        inputs = self.trial_inputs().items()
        return {k: x.astype(np.float32) if x.dtype == np.float16 else x for k, x in inputs}

    @cached_property
    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        return shapes_of_last_convolutions(self.path.name, self.in_fp32(), self.fp32_inputs())

    def count_classes(self, operator: str | None) -> int | None:
        if operator not in self._counts:
            self._counts[operator] = self._count_classes(operator)
        return self._counts[operator]

    def _count_classes(self, operator: str | None) -> int | None:
        if nodes := [node for node in self.view.tail() if node.op_type == operator]:
            if operator == "NonMaxSuppression":  # its scores are (batch, classes, boxes)
                return self._inner(nodes[-1].input[1]).shape[1]
            axis = next((x.i for x in nodes[-1].attribute if x.name == "axis"), -1)
            scores = self._inner(nodes[-1].input[0])
            return scores.shape[axis] if scores.ndim > 1 else None
        divisor = self.view.top_k_divisor()
        if divisor is None or (count := self._inner(divisor)).size != 1:
            return None
        return int(count.item()) or None

    def _inner(self, value: str) -> Array:
        """A value from inside the graph, for the trial's scene."""
        if (stored := self.view.array(value)) is not None:
            return stored
        model = with_more_outputs(self.view.model, {_INNER: value})
        return run_once(self.path.name, model, self.trial_inputs())[_INNER]


def _outline(view: GraphView) -> Outline:
    signature = Signature.of(view.inputs)
    first = next((x.op_type for x in view.nodes if x.op_type in ("Sub", "Conv")), None)
    return Outline(
        view.inputs,
        [replace(port, step=view.step_of(port.name)) for port in view.outputs],
        view.metadata,
        view.operators,
        view.precision,
        count_parameters(view),
        view.stem(signature.images.name) if signature else Stem(),
        view.nms_settings(),
        normalises_first=first != "Conv",
    )
