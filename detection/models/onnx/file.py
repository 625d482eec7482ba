"""An ONNX file as the evidence that its family is recognised from."""

import ast
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from detection.config.values import image_size
from detection.data.class_names import names_in_order
from detection.models.onnx.inspection import GraphView, Signature
from detection.models.onnx.own_export import OwnExport
from detection.models.onnx.reading import with_more_outputs
from detection.models.onnx.sessions import run_once
from detection.models.onnx.sidecars import Sidecars, read_sidecars
from detection.processing.preprocessing import sample_batch
from detection.structures import Size

_TRIAL_SIDE = 640
_INNER = "yolometer/inner"


class OnnxFile:
    """An ONNX file, with the properties from which its family is recognised.

    The model is run only if its declared shapes and metadata do not answer a question.
    """

    def __init__(self, path: Path, graph: GraphView, signature: Signature) -> None:
        self.path, self.graph, self.signature = path, graph, signature
        batch, images = self.literal("batch"), signature.images
        is_traced = self.is_by_ultralytics and self.has("NonMaxSuppression")
        # Their NMS is a loop over the images, which the export unrolls even for a dynamic batch.
        if is_traced and type(batch) is int and batch > 0 and not signature.axes[0]:
            shape = (batch, *signature.axes[1:])
            self.signature = replace(signature, images=replace(images, shape=shape))

    def has(self, operator: str) -> bool:
        return operator in self.graph.operators

    def has_outputs(self, *names: str) -> bool:
        return set(names) <= {port.name for port in self.graph.outputs}

    def rank(self, output: int) -> int:
        declared = self.graph.outputs[output].shape
        return self.values(output).ndim if declared is None else len(declared)

    def length(self, output: int, axis: int) -> int:
        """The length of an output's axis, at `trial_size` if that matters."""
        declared = self.graph.outputs[output].shape
        return (declared and declared[axis]) or self.values(output).shape[axis]

    def values(self, output: int) -> NDArray[Any]:
        """Returns an output's values for a generated test image."""
        return np.asarray(self._trial[self.graph.outputs[output].name])

    @cached_property
    def _trial(self) -> dict[str, NDArray[Any]]:
        return self._run(self.graph.model)

    def _run(self, model: onnx.ModelProto) -> dict[str, NDArray[Any]]:
        scene = sample_batch(1, self.trial_size, self.channels).astype(self.signature.images.dtype)
        return run_once(self.path.name, model, self.signature.feed(scene))

    def _inner(self, value: str) -> NDArray[Any]:
        """A value from inside the graph, for the same scene."""
        if (stored := self.graph.array(value)) is not None:
            return stored
        return self._run(with_more_outputs(self.graph.model, {_INNER: value}))[_INNER]

    def count_classes(self, operator: str | None) -> int | None:
        """Counts the classes of a file that gives only labels, where its last nodes show them.

        Args:
            operator: One that the family applies along the classes.
        """
        if nodes := [node for node in self.graph.tail() if node.op_type == operator]:
            if operator == "NonMaxSuppression":  # its scores are (batch, classes, boxes)
                return self._inner(nodes[-1].input[1]).shape[1]
            axis = next((x.i for x in nodes[-1].attribute if x.name == "axis"), -1)
            scores = self._inner(nodes[-1].input[0])
            return scores.shape[axis] if scores.ndim > 1 else None
        divisor = self.graph.top_k_divisor()
        if divisor is None or (count := self._inner(divisor)).size != 1:
            return None
        return int(count.item()) or None

    @property
    def trial_size(self) -> Size:
        usual = self.stated_size or Size(_TRIAL_SIDE, _TRIAL_SIDE)
        height, width = self.signature.axes[2:]
        return Size(width or usual.width, height or usual.height)

    @property
    def channels(self) -> int:
        return self.signature.axes[1] or (1 if self.literal("channels") == 1 else 3)

    def literal(self, key: str) -> Any:
        """Parses an Ultralytics metadata entry, a Python literal, without running any code."""
        try:
            return ast.literal_eval(self.graph.metadata.get(key, "None").strip())
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return None

    @property
    def is_by_ultralytics(self) -> bool:
        metadata = self.graph.metadata
        return metadata.get("author") == "Ultralytics" or {"task", "imgsz"} <= metadata.keys()

    @property
    def task(self) -> str:
        return self.graph.metadata.get("task", "detect") if self.is_by_ultralytics else "detect"

    @cached_property
    def own(self) -> OwnExport | None:
        return OwnExport.of(self.path, self.graph.metadata)

    @cached_property
    def sidecars(self) -> Sidecars:
        """The Hugging Face config files beside the export, which take the place of metadata."""
        is_hugging_face = self.signature.images.name == "pixel_values"
        return read_sidecars(self.path) if is_hugging_face else Sidecars()

    @cached_property
    def class_names(self) -> list[str] | None:
        """The names that the file gives its classes. None if it has none that can be read."""
        if self.own:
            return self.own.class_names or None
        names = self.literal("names")
        if isinstance(names, dict):  # converters that pass them through JSON quote the numbers
            names = {int(key) if str(key).isdecimal() else key: x for key, x in names.items()}
        listed = names_in_order(names) or []
        if listed and all(type(name) in (str, int) for name in listed):
            return list(map(str, listed))
        return self.sidecars.class_names

    @property
    def stated_size(self) -> Size | None:
        """The input size that the file was exported for, if it says so."""
        if self.own:
            return self.own.image_size
        try:
            sides = image_size(self.literal("imgsz"))
        except ValueError:
            return self.sidecars.size
        return Size(sides, sides) if isinstance(sides, int) else Size(*sides[::-1])

    @property
    def stated_stride(self) -> int | None:
        stride = self.own.coarsest_stride if self.own else self.literal("stride")
        return stride if type(stride) is int and stride > 0 else None
