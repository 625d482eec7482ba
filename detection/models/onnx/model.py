"""An ONNX file as a model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import onnx

from detection.config.settings import Settings
from detection.models.exported.decoding import classes_of, decoder_for, postprocessing_of
from detection.models.exported.model import ExportedModel, size_refusal
from detection.models.exported.own_export import OwnExport
from detection.models.model import Decoder, Form
from detection.models.onnx.byte_input import without_byte_input
from detection.models.onnx.file import OnnxFile
from detection.models.onnx.graph import OnnxGraph
from detection.models.onnx.heads import (
    HeadTrial,
    RecognisedHead,
    recognised_head,
)
from detection.models.onnx.inspection import GraphView, port_of
from detection.models.onnx.layers import convolutions_share, summarize_graph
from detection.models.onnx.reading import StoredModel, read_onnx, widened
from detection.models.onnx.resizing import FixedSizeError, at_one_size, stride_of, with_any_size
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import ZERO_PADDING, BytePreprocessor, FloatPreprocessor
from detection.structures import LayerSummary, Postprocessing, Size, Tiling
from detection.utils.cache import cached
from detection.utils.errors import InputError, muted_notices, notify
from detection.utils.files import user_path
from detection.utils.threads import using_threads


class OnnxModel(ExportedModel):
    """An ONNX file, which every runtime of graphs can run, convert and quantise.

    On the native engine, at another size, and on the runtime that it was tuned for, a head that is
    recognised is decoded by us.
    """

    forms, format_name = Form.GRAPH, "onnx"
    file: OnnxFile
    _is_exported = False

    def __init__(self, settings: Settings, stored: StoredModel) -> None:
        path, view = user_path(settings.model.weights), GraphView(stored.model)
        if (own := OwnExport.of(path, view.metadata)) and own.input != "float32":
            view = GraphView(without_byte_input(path, stored.model))
        if own and own.tiles:
            settings = _with_tiles(settings, own.tiles)
        self.tuned, wanted = own.tuned if own else None, settings.model.precision
        precision = _precision(path, view.precision, wanted)
        if self.tuned and wanted == "single":  # `auto` would be the precision that it was tuned in
            precision = wanted
        if view.precision == "half" and precision != "auto":
            view = GraphView(widened(stored.model))
        self._file_precision = "int8" if precision == "int8" else view.precision
        self._heads: dict[str, RecognisedHead | None] = {}  # by reading
        file = OnnxFile(path, view, stored.sha256)
        super().__init__(
            settings.changed({"model.precision": precision}), file, stored.sha256, stored.file_bytes
        )

    @property
    def stored_precision(self) -> str:  # type: ignore[override]
        is_widened = self.is_resized and self._file_precision == "half"
        return "single" if is_widened else self._file_precision

    @property
    def head(self) -> RecognisedHead | None:
        """The head in its graph, if our decoder can take the place of the graph's decoding."""
        own = self.file.own
        if own and own.outputs == "nms" and self.file.view.has_values(own.map_names):
            maps = tuple((name,) for name in own.map_names)
            return RecognisedHead(maps, own.heads, own.distance_heads, own.is_one_to_one)
        return self._head_of(self._outputs, self._decoder, self._classes, self._postprocessing)

    def for_export(self) -> Self:
        """Returns a copy whose graph is in FP32 or int8, and takes any size if it can.

        It ends in the raw maps if the head is a known YOLO's, and otherwise as the file does.
        """
        model = self.with_settings({"system.runtime": "onnxruntime"})
        model._is_exported, model.is_resized = True, any(self.file.signature.axes[2:])
        try:
            model._require_maps()
            stride = model._any_size() if model.is_resized else self._preprocessor.stride
        except FixedSizeError:
            model._is_exported = model.is_resized = False
            model.tuned, stride = None, self._preprocessor.stride
        how = replace(self._preprocessor, stride=stride)
        model.preprocessor = replace(how, dtype="float32") if how.dtype == "float16" else how
        return model

    def decoder(self, thresholds: Thresholds) -> Decoder:
        if head := self._cut_at:
            return head.decoder(thresholds, self._postprocessing)
        return super().decoder(thresholds)

    @property
    def source(self) -> dict[str, Any]:
        changes = {"head": repr(self._cut_at), "resized": self.is_resized}
        return super().source | (changes if self._cut_at or self.is_resized else {})

    @property
    def output_names(self) -> list[str]:
        return head.outputs if (head := self._cut_at) else super().output_names

    def graph(self, precision: str, *, explicit_mish: bool = False) -> OnnxGraph:
        model, signature = self.file.view.model, self.file.signature
        if self.is_resized:
            model = self._resized
        elif head := self._cut_at:
            model = head.cut(self.file.in_fp32())
        if model is not self.file.view.model:
            signature = replace(signature, images=port_of(model.graph.input[0]))
        how = self.preprocessor
        return OnnxGraph(
            name=self.file.path.name,
            load=lambda: model,
            source=self.source,
            signature=signature,
            outputs=self.output_names,
            classes=self.info.classes,
            decode=self.decoder(Thresholds()),
            calibration=self.calibration,
            is_batched=self.is_batched,
            normalisation=how.normalisation if isinstance(how, BytePreprocessor) else None,
        )

    def conv_fraction(self) -> float:
        return convolutions_share(self.file.view)

    def layers(self, size: Size) -> list[LayerSummary]:
        if self.preprocessor.mode in ("none", "short-side"):  # images have no single input size
            return []
        signature = self.file.signature
        shapes = signature.shapes(signature.batch_shape(1, self.file.channels, size))
        if self.is_resized:
            return summarize_graph(GraphView(at_one_size(self._resized, *shapes.values())), shapes)
        return summarize_graph(self.file.view, shapes)

    @property
    def _gives_maps(self) -> bool:
        return self.evidence.family.name == "yolometer-raw"

    @property
    def _is_for_engine(self) -> bool:
        return self.settings.system.runtime == "native" and not self._is_as_stored

    @property
    def _cut_at(self) -> RecognisedHead | None:
        is_as_tuned = self.tuned and self.tuned.runtime == self.settings.system.runtime
        is_cut = self.is_resized or self._is_for_engine or self._is_exported or is_as_tuned
        return self.head if is_cut else None

    def _head_of(
        self,
        outputs: Sequence[int],
        decoder: Callable[[Thresholds], Decoder],
        classes: int,
        built_in: Postprocessing,
    ) -> RecognisedHead | None:
        """Returns the head that gives what this reading of the outputs gives."""
        file, names = self.file, [self.file.graph.outputs[index].name for index in outputs]
        is_plain = len(file.graph.inputs) == 1 and not file.signature.is_one_image
        is_whole = built_in.nms == "model" or file.graph.precision == "int8"
        if is_whole or not is_plain or self._gives_maps:
            return None

        def trial() -> HeadTrial:
            graph = file.path.name, file.in_fp32(), file.fp32_inputs(), file.trial_size
            kind = built_in.has_objectness, built_in.nms == "none"
            return HeadTrial(*graph, file.head_shapes, names, decoder, classes, *kind)

        if (reading := repr((decoder(Thresholds()), names))) not in self._heads:
            self._heads[reading] = recognised_head({"file": self._sha256, "as": reading}, trial)
        return self._heads[reading]

    def _narrow_readings(self) -> None:
        """A list of the best boxes does not show its box format, but a known head does."""
        evidence = self.evidence
        for columns in evidence.readings if len(evidence.readings) > 1 else ():
            family, match = replace(evidence.family, layout=columns.layout), columns.match
            with suppress(InputError), muted_notices():
                classes = classes_of(family, match, self.settings)[0]
                decoder = decoder_for(family, match, classes, self.settings)
                built_in = postprocessing_of(family, match)
                if built_in.nms == "none" and self._head_of(
                    match.outputs, decoder, classes, built_in
                ):
                    evidence.readings = [columns]
                    return

    def _resize(self, misfit: str) -> int:
        try:
            self._require_maps()
            stride = self._any_size()
        except FixedSizeError as error:
            raise size_refusal(misfit, f"It cannot be resized, since {error}") from None
        if self.file.graph.precision == "half":
            notify(f"{self.file.path.name} is stored in FP16, but runs in FP32 at another size.")
        return stride

    def _require_maps(self) -> None:
        if self.file.graph.precision == "int8":
            raise FixedSizeError("it is quantised")
        if self._postprocessing.nms == "model" and not self.head:
            raise FixedSizeError("it has NMS inside")
        if not (self.head or self._gives_maps):
            raise FixedSizeError("its head is not that of a known YOLO")

    def _any_size(self) -> int:
        """Rewrites the graph for any input size, and returns its largest stride."""

        def build(target: Path) -> None:
            model = head.cut(self.file.in_fp32()) if (head := self.head) else self.file.in_fp32()
            name, is_last = self.file.path.name, self.file.signature.is_channels_last
            onnx.save(
                with_any_size(name, model, self.file.fp32_inputs(), is_last), target, "protobuf"
            )

        self._resized = cached(self.source, ".onnx", build, onnx.load)
        return stride_of(self._resized)

    def _for_runtime(self, preprocessor: FloatPreprocessor) -> FloatPreprocessor:
        """The engine reads bytes, and would have to widen an FP16 image again."""
        is_native, signature = self.settings.system.runtime == "native", self.file.signature
        if preprocessor.dtype == "float16" and (is_native or self.is_resized):
            preprocessor = replace(preprocessor, dtype="float32")
        is_plain = not (signature.is_channels_last or signature.is_one_image or signature.mask)
        has_bytes = preprocessor.preprocessing.padding != ZERO_PADDING
        if self._is_for_engine and is_plain and has_bytes and preprocessor.dtype == "float32":
            return BytePreprocessor(
                preprocessor.preprocessing,
                preprocessor.size,
                preprocessor.stride,
                preprocessor.channels,
            )
        return preprocessor


def open_model(settings: Settings, download: bool) -> OnnxModel:
    with using_threads(settings.thread_count()):  # recognising a file takes a trial run
        return OnnxModel(settings, read_onnx(user_path(settings.model.weights)))


def _with_tiles(settings: Settings, tiles: Tiling) -> Settings:
    """Applies the tiles that a file was exported with, except where the user has set others."""
    given = settings.given - ({"tiles.size"} if settings.tiles.size == "auto" else set())
    return settings.changed({k: x for k, x in tiles.as_settings().items() if k not in given})


def _precision(path: Path, stored: str, wanted: str) -> str:
    """Returns the precision to run in. `auto` means as stored, with no conversion."""
    if wanted in ("auto", stored):
        return "auto"
    if stored == "int8":
        raise InputError(
            f"{path} is quantised to int8. Leave out --precision, or use the original, unquantised "
            "file."
        )
    if wanted == "mixed":
        raise InputError(f"An ONNX file cannot run in {wanted} precision. Leave out --precision.")
    return wanted
