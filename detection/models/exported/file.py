"""An exported file as the evidence from which its conventions are found."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from detection.config.values import image_size
from detection.data.class_names import names_in_order
from detection.data.scenes import scene_images
from detection.models.exported.inputs import as_the_graph_shows
from detection.models.exported.outline import Outline, Signature
from detection.models.exported.own_export import OwnExport
from detection.models.exported.sidecars import Sidecars, read_rfdetr, read_sidecars
from detection.processing.preprocessing import FloatPreprocessor, Preprocessing
from detection.structures import Size
from detection.utils.arrays import Array
from detection.utils.errors import InputError, listing

OWN_DECODER = (
    "To measure it anyway, write a function that runs it and decodes its outputs, and pass that "
    "to Detector.from_callable (docs/python.md)."
)
_TRIAL_SIDE = 640


class ExportedFile:
    """An ONNX, TFLite or OpenVINO file, with the properties from which it is recognised."""

    def __init__(
        self, path: Path, graph: Outline, run: Callable[[Mapping[str, Array]], list[Array]]
    ) -> None:
        """`run` computes all outputs, dequantised. It is called at most once, for the trial."""
        self.path, self.graph, self._run = path, graph, run
        self.label_file: list[str] | None = None  # the names in a file that goes with it
        if (signature := Signature.of(graph.inputs)) is None:
            raise self.refusal("has inputs that match no known family", OWN_DECODER)
        self.signature, batch, images = signature, self.literal("batch"), signature.images
        is_traced = self.is_by_ultralytics and self.has("NonMaxSuppression")
        # Their NMS is a loop over the images, which the export unrolls even for a dynamic batch.
        if is_traced and type(batch) is int and batch > 0 and not signature.axes[0]:
            shape = (batch, *(images.shape or ())[1:])
            self.signature = replace(signature, images=replace(images, shape=shape))

    def refusal(self, why: str, fix: str) -> InputError:
        return InputError(
            f"{self.path} {why}. Its inputs: {listing(self.graph.inputs)}. "
            f"Its outputs: {listing(self.graph.outputs, 12)}. {fix}"
        )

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

    def values(self, output: int) -> Array:
        """Returns an output's values for a generated scene."""
        return self.trial[output]

    @cached_property
    def trial(self) -> list[Array]:
        return self._run(self.trial_inputs())

    def trial_inputs(self) -> dict[str, Array]:
        how = as_the_graph_shows(Preprocessing("stretch"), self.signature.images, self.graph.stem)
        pixels, _ = self.preprocessor(how, self.trial_size)(scene_images(1, 0)[0])
        return self.signature.feed(pixels[None])

    def preprocessor(
        self, how: Preprocessing, size: Size | None, stride: int = 1
    ) -> FloatPreprocessor:
        """Makes a preprocessor for the layout and the number type of this file's input."""
        port, is_last = self.signature.images, self.signature.is_channels_last
        return FloatPreprocessor(
            how, size, stride, self.channels, port.dtype, is_last, port.step or 1.0, port.zero
        )

    def count_classes(self, operator: str | None) -> int | None:
        """Counts the classes of a file that gives only labels, where its graph shows them.

        Args:
            operator: One that the family applies along the classes.
        """
        return self.graph.classes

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
        is_alike = {"task", "imgsz"} <= metadata.keys() and not self.is_by_libreyolo
        return metadata.get("author") == "Ultralytics" or is_alike

    @property
    def is_by_libreyolo(self) -> bool:
        return "libreyolo_version" in self.graph.metadata

    @property
    def task(self) -> str:
        is_stated = self.is_by_ultralytics or self.is_by_libreyolo
        return self.graph.metadata.get("task", "detect") if is_stated else "detect"

    @cached_property
    def own(self) -> OwnExport | None:
        return OwnExport.of(self.path, self.graph.metadata)

    @cached_property
    def sidecars(self) -> Sidecars:
        """What RF-DETR's metadata says, or the Hugging Face config files beside the export."""
        if description := self.graph.metadata.get("rfdetr_inference"):
            return read_rfdetr(self.path, description)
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
