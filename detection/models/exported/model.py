"""An exported file of any format as a model, in the reading that the evidence gives."""

import copy
import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any, ClassVar, Self

from detection._version import __version__
from detection.config.merging import ConfigValues, checked
from detection.config.options import VARYING_RESIZES
from detection.config.settings import Settings
from detection.models.exported.decoding import classes_of, decoder_for, postprocessing_of
from detection.models.exported.families import OTHER
from detection.models.exported.family import Family
from detection.models.exported.file import ExportedFile
from detection.models.exported.outputs import layout_values, score_step
from detection.models.exported.reading import (
    OFFSET,
    READING_KEYS,
    RESIZE,
    Evidence,
    Finding,
    preprocessing_values,
)
from detection.models.model import Decoder, Model, ModelInfo
from detection.processing.nms import Thresholds
from detection.processing.preprocessing import FloatPreprocessor, Preprocessing
from detection.structures import LayerSummary, Size, size_as_setting
from detection.utils.cache import recall, remember
from detection.utils.errors import InputError, listing, muted_notices, notify, shell_command


class ExportedModel(Model):
    """An ONNX, TFLite or OpenVINO file. A subclass gives its network to the runtimes.

    Attributes:
        learned: What labelled images have shown of its reading, now or in an earlier run.
        is_resized: It runs at another size than the one that it was exported for.
    """

    format_name: ClassVar[str]
    preprocessor: FloatPreprocessor

    def __init__(
        self, settings: Settings, file: ExportedFile, sha256: str, file_bytes: int
    ) -> None:
        self.file, self._sha256, self._file_bytes = file, sha256, file_bytes
        self.settings = self._asked = settings
        self._is_as_stored = False
        self.evidence = Evidence(file, settings)
        self._narrow_readings()
        self._read(Finding() if self.evidence.is_chosen else self._recalled())
        self.announce()

    def reread(self, learned: Finding) -> Self:
        """Returns a copy that is read as labelled images have shown, or are about to test."""
        changed = copy.copy(self)
        vars(changed).pop("calibration", None)
        with muted_notices():
            changed._read(learned)
        return changed

    def as_stored(self) -> Self:
        """Returns a copy that runs the file's own graph, so its readings can share a runtime."""
        changed, own = copy.copy(self), dict[str, Any]()
        if self.is_resized:
            own["model.image_size"] = list(self.file.trial_size)
            own |= {RESIZE: "letterbox"} if self.preprocessor.mode in VARYING_RESIZES else {}
        changed._asked, changed._is_as_stored = self._asked.changed(own), True
        return changed.reread(self.learned)

    def rivals(self, kind: str) -> list[ConfigValues]:
        """Lists the changes to its reading that labelled images could call for."""
        return self.evidence.rivals(kind, self.preprocessor.preprocessing, self._columns)

    @property
    def open_keys(self) -> list[str]:
        """The choices that must be made before it can be used."""
        return [key for key in self.evidence.open_keys if key not in self.learned.values]

    @property
    def reading_values(self) -> ConfigValues:
        """Its whole reading, under config keys."""
        values = preprocessing_values(self.preprocessor.preprocessing)
        return values | (layout_values(self._columns) if self._columns else {})

    def require_reading(self) -> None:
        if keys := self.open_keys:
            command = shell_command(["yolometer", self.file.path, "--data", "LABELLED_IMAGES"])
            raise self.file.refusal(
                f"does not show its {listing(keys)}, and a wrong guess would give plausible but "
                "wrong boxes",
                f"To find out, run `{command}`, and give that run's folder as the model. Or set "
                "those keys, or decode it yourself with Detector.from_callable.",
            )

    def announce(self) -> None:
        """Says how it is read, unless that is simply its family's way."""
        if any(x.values for x in (*self.evidence.findings, self.learned)) and not self.open_keys:
            notify(f"{self.file.path.name} is read as {self.info.reading}.")

    def remember(self) -> None:
        """Keeps what was learned for later commands on the same file, with or without labels."""
        for key, holds_offset in self._cache_keys():
            values = {k: x for k, x in self.learned.values.items() if (k == OFFSET) == holds_offset}
            remember(key, asdict(replace(self.learned, values=values)))

    def decoder(self, thresholds: Thresholds) -> Decoder:
        return self._decoder(thresholds)

    def layers(self, size: Size) -> Sequence[LayerSummary]:
        """Summarises the layers. The list is empty where they cannot be told."""
        return []

    def on_runtime(self, name: str) -> Self:
        model = super().on_runtime(name)
        model.preprocessor = model._for_runtime(self._preprocessor)
        return model

    @property
    def source(self) -> dict[str, Any]:
        """The fingerprint of its graph, for the runtimes' caches."""
        return {
            "file": self._sha256,
            "stored": self.file.graph.precision,
            "family": self._family.name,
        }

    @property
    def output_names(self) -> list[str]:
        """The outputs that the decoder reads, in its order."""
        return [self.file.graph.outputs[index].name for index in self._outputs]

    @property
    def is_batched(self) -> bool:
        return self._family.layout is None or self._family.layout.has_batch_axis

    def _cache_keys(self) -> list[tuple[dict[str, Any], bool]]:
        """The numbering of the classes holds only for one list of names, so it is kept apart."""
        of_file = {"reading": self._sha256, "yolometer": __version__}
        names = self._asked.model.class_names or self.file.label_file
        return [(of_file, False), (of_file | {"names": names}, True)]

    def _recalled(self) -> Finding:
        found = [x for key, _ in self._cache_keys() if (x := recall(key, Finding)) and x.values]
        try:
            values = checked({k: x for one in found for k, x in one.values.items()}, "The cache")
        except InputError:
            return Finding()
        values = {key: value for key, value in values.items() if key in READING_KEYS}
        return Finding(values, f"the cache: {found[0].source} showed it") if values else Finding()

    def _read(self, learned: Finding) -> None:
        evidence, file, asked = self.evidence, self.file, self._asked
        self.learned = learned = evidence.without_given(learned)
        found = {
            k: x for finding in (*evidence.findings, learned) for k, x in finding.values.items()
        }
        values = found | evidence.given
        self._columns = columns = evidence.columns_for(values)
        family, match = evidence.family, columns.match if columns else evidence.match
        self._family = family = replace(family, layout=columns.layout) if columns else family
        self._outputs = match.outputs

        expected = evidence.usual_preprocessing.overruled_by(Settings.of(found))
        chosen = expected.overruled_by(asked)
        classes, names = classes_of(family, match, asked)
        self._classes, self._postprocessing = classes, postprocessing_of(family, match)
        self._decoder = decoder_for(family, match, classes, asked)
        stride, misfit = file.stated_stride or family.stride, _misfit(file, chosen, asked)
        self.is_resized = misfit is not None
        if misfit is not None:
            stride = self._resize(misfit)
        if family.name != OTHER:
            _note_changes(file, expected, chosen)
        sides = (None, None) if self.is_resized else file.signature.axes[2:]
        preprocessor = _preprocessor(file, family, chosen, asked, stride, sides)
        self._preprocessor, self.preprocessor = preprocessor, self._for_runtime(preprocessor)
        if columns and (step := score_step(columns)):
            notify(
                f"{file.path.name} quantises its boxes and scores together, with one step of "
                f"{step:.3g}. So every score below {step / 2:.3g} rounds to 0, and AP is low or 0. "
                "Quantise it again without its last nodes, or with boxes in fractions."
            )

        # The settings must open it again in this reading, whatever the cache then holds.
        if family.name == OTHER and not self.open_keys:
            values = self.reading_values | values
        size = self.preprocessor.size or Size(family.size, family.size)
        self.settings = self.settings.changed(
            dict.fromkeys(READING_KEYS, "auto")
            | values
            | {
                "model.family": family.name,
                "model.image_size": size_as_setting(size),
                "model.input_channels": file.channels,
                "model.n_classes": classes,
                "model.class_names": list(names or ()),
                RESIZE: chosen.resize,
            }
        )
        self.info = ModelInfo(
            name=file.path.stem,
            classes=classes,
            class_names=names,
            weights_format=self.format_name,
            weights=str(file.path.absolute()),
            weights_sha256=self._sha256,
            # The files beside a Hugging Face export can change its preprocessing.
            cfg_sha256=hashlib.sha256(repr(chosen).encode()).hexdigest(),
            fused=not file.has("BatchNormalization"),
            summarize=cache(self.layers),
            family=family.name,
            parameters=file.graph.parameters,
            file_bytes=self._file_bytes,
            batch_size=_batch_size(file, family),
            preprocessing=chosen,
            postprocessing=self._postprocessing,
            reading=None if file.own else self._described(),
        )

    def _described(self) -> str:
        found = [str(x) for x in (*self.evidence.findings, self.learned) if x.values]
        name = "a file of no known family" if self._family.name == OTHER else self._family.name
        checking = self.learned.source if not self.learned.values else ""
        return (
            name
            + (f", with {'; '.join(found)}" if found else "")
            + (f", checked on {checking}" if checking else "")
        )

    def _narrow_readings(self) -> None:
        """Keeps only the reading of the outputs that its graph proves, if it proves one."""

    def _resize(self, misfit: str) -> int:
        """Makes its network take any size, and returns the stride. `misfit` says why it must."""
        raise size_refusal(misfit, "Only an ONNX file can be resized")

    def _for_runtime(self, preprocessor: FloatPreprocessor) -> FloatPreprocessor:
        return preprocessor


def size_refusal(misfit: str, why: str) -> InputError:
    """Refuses the size that is asked of a file, which cannot be resized for the reason given."""
    is_rect = "--resize" in misfit
    fix = (
        "Use --resize letterbox or stretch, or export its checkpoint"
        if is_rect
        else "Leave out --image-size, or export its checkpoint at that size or"
    )
    return InputError(f"{misfit}. {why}. {fix} with a dynamic size.")


def _note_changes(file: ExportedFile, expected: Preprocessing, chosen: Preprocessing) -> None:
    is_less_padding = (expected.resize, chosen) == ("letterbox", replace(expected, resize="rect"))
    if chosen != expected and not is_less_padding:
        notify(
            f"Your settings change the preprocessing of {file.path.name} to {chosen.resize}, "
            f"{chosen}. The model's authors use {expected.resize}, {expected}."
        )


def _batch_size(file: ExportedFile, family: Family) -> int | None:
    layout, declared = family.layout, file.signature.axes[0]
    if layout and not (layout.has_batch_axis or layout.image):
        return 1
    if family.is_traced_for_batch and not declared:
        return batch if type(batch := file.literal("batch")) is int and batch > 0 else 1
    return declared


def _misfit(file: ExportedFile, how: Preprocessing, settings: Settings) -> str | None:
    """Says how the settings ask for another size than the file's fixed one, if they do."""
    (height, width), size = file.signature.axes[2:], settings.model.input_size
    if how.resize in VARYING_RESIZES and (height or width):
        return (
            f"{file.path} only takes {file.trial_size}, but --resize {how.resize} gives each "
            "image a different size"
        )
    possible = Size(width or size.width, height or size.height)
    is_other = "model.image_size" in settings.given and possible != size
    return f"{file.path} only takes {possible}, not {size}" if is_other else None


def _preprocessor(
    file: ExportedFile,
    family: Family,
    how: Preprocessing,
    settings: Settings,
    stride: int,
    fixed: Sequence[int | None],
) -> FloatPreprocessor:
    """`fixed` is the height and the width that the network must get, if any."""
    is_given = "model.image_size" in settings.given
    if how.resize == "none":
        if is_given and RESIZE not in settings.given:
            raise InputError(
                f"{file.path} resizes images itself. Leave out --image-size, or add --resize."
            )
        return file.preprocessor(how, None, stride)
    size = settings.model.input_size if is_given else _usual_size(file, family)
    if is_given and not all(fixed) and any(side % stride for side in size):
        rounded = round if size.width == size.height else math.ceil  # so that a frame still fits
        width, height = (max(rounded(side / stride), 1) * stride for side in size)
        nearest = width if width == height else f"{width}x{height}"
        raise InputError(
            f"{file.path} cannot take {size}: the width and height must be multiples of {stride}. "
            f"Use --image-size {nearest}."
        )
    return file.preprocessor(how, size, stride)


def _usual_size(file: ExportedFile, family: Family) -> Size:
    height, width = file.signature.axes[2:]
    size = file.stated_size or Size(family.size, family.size)
    if not (file.stated_size or (width and height) or family.stride == 1):
        notify(
            f"{file.path} takes any size, and is run at {size}. Use --image-size to change that."
        )
    return Size(width or size.width, height or size.height)
