"""A file's reading: how it is fed, and how its outputs are decoded.

Each of these overrules those before it: the family's usual reading, what the graph and the outputs
show, what labelled images have shown, and the user's settings.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from detection.config.keys import DECODE_KEYS, PREPROCESS_KEYS
from detection.config.merging import ConfigValues
from detection.config.options import VARYING_RESIZES
from detection.config.settings import Settings
from detection.models.exported.columns import Columns, possible_columns
from detection.models.exported.families import FAMILIES, OTHER
from detection.models.exported.family import Family, FamilyMatch
from detection.models.exported.file import ExportedFile
from detection.models.exported.inputs import as_the_graph_shows, normalisations, with_other_colours
from detection.models.exported.outline import Stem
from detection.models.exported.outputs import layout_values, readings_of
from detection.models.exported.recognition import no_family, recognise
from detection.processing.layouts import Field, Layout
from detection.processing.preprocessing import Preprocessing
from detection.utils.errors import InputError, notify

RESIZE, OFFSET, COLOURS = "inference.resize", "decode.class_offset", "preprocess.channel_order"
READING_KEYS = (*PREPROCESS_KEYS, *DECODE_KEYS, RESIZE)
_SIGNATURES = ("stride", "imgsz", "libreyolo_version")  # entries of the metadata
_SCALING = ("preprocess.scale", "preprocess.mean", "preprocess.std")


@dataclass(frozen=True)
class Finding:
    """Config values that some evidence has shown."""

    values: dict[str, Any] = field(default_factory=dict)
    source: str = ""  # such as "its graph"

    def __str__(self) -> str:
        def shown(value: Any) -> str:
            if isinstance(value, list | tuple):
                return ",".join(map(shown, value))
            is_usual_scale = isinstance(value, float) and abs(255 * value - 1) < 1e-6
            return (
                "1/255" if is_usual_scale else f"{value:g}" if type(value) is float else str(value)
            )

        pairs = (f"{key} {shown(value).lower()}" for key, value in self.values.items())
        return f"{', '.join(pairs)} (from {self.source})"


def preprocessing_values(how: Preprocessing) -> ConfigValues:
    """Returns the config keys that ask for this preprocessing."""
    fields = {k: list(x) if isinstance(x, tuple) else x for k, x in asdict(how).items()}
    return {RESIZE: fields.pop("resize")} | {f"preprocess.{k}": x for k, x in fields.items()}


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> ConfigValues:
    return {key: value for key, value in after.items() if before.get(key, "auto") != value}


class Evidence:
    """What a file alone shows of its reading, and the choices that it leaves to labelled images.

    Attributes:
        given: The keys of the reading that the user has set.
        is_chosen: The user has named the family, or the file is ours. Then nothing else is tried.
        readings: The ways to read the outputs that remain, the likeliest first. Empty for raw maps.
    """

    def __init__(self, file: ExportedFile, settings: Settings) -> None:
        self.file, self._settings, wanted = file, settings, settings.model.family.lower()
        values = settings.as_dict()
        self.given = {key: values[key] for key in READING_KEYS if values[key] != "auto"}
        if RESIZE not in settings.given:
            del self.given[RESIZE]
        self.is_chosen = wanted not in ("auto", OTHER) or file.own is not None
        found = recognise(file, wanted)
        maker = found[0] if found else FAMILIES["ultralytics"] if file.is_by_ultralytics else None
        self._knows_maker = maker is not None
        if self.given.keys() & {"decode.columns", "decode.transposed"}:
            found = None
        self._usual: Columns | None = None
        if found:
            self.family, self.match = found
            layout = _usual_layout(*found)
            self._usual = Columns("", layout, self.match) if layout else None
            self.readings = self._of_family()
        if not found or (self._usual and not self.readings):  # its columns hold something else
            self._usual = None
            self.readings = self._of_no_family()
            self.match, layout = self.readings[0].match, self.readings[0].layout
            stretches = layout.nms != "yolometer"  # as most DETRs and SSDs do
            usual = (
                maker.preprocessing
                if maker
                else Preprocessing("stretch" if stretches else "letterbox")
            )
            self.family = Family(
                OTHER, (), layout, usual, stride=maker.stride if maker else 1 if stretches else 32
            )

    def _of_family(self) -> list[Columns]:
        if self._usual is None:
            if keys := [key for key in self.given if key.startswith("decode.")]:
                raise InputError(f"{keys[0]} has no effect on raw maps. Leave it out.")
            return []
        if self.file.own and not any(key.startswith("decode.") for key in self.given):
            return [self._usual]
        readings = readings_of(self._usual, self._settings.decode, self._name_count)
        return readings or [self._usual] * self.is_chosen

    def _of_no_family(self) -> list[Columns]:
        file, wanted = self.file, self._settings.decode
        possible = possible_columns(file, wanted.columns, wanted.transposed)
        if readings := [x for y in possible for x in readings_of(y, wanted, self._name_count)]:
            return readings
        raise no_family(file)

    @property
    def _name_count(self) -> int | None:
        return len(self._settings.model.class_names or self.file.class_names or ()) or None

    @cached_property
    def usual_preprocessing(self) -> Preprocessing:
        """The family's, with what the file states of itself."""
        file, family = self.file, self.family
        usual, resize = family.preprocessing, self.given.get(RESIZE)
        if file.sidecars.fault and not (resize and "model.image_size" in self._settings.given):
            raise InputError(
                f"The preprocessor_config.json of {file.path} has {file.sidecars.fault}, which "
                "is not supported. Pass --resize and --image-size, or use --model hf:FOLDER."
            )
        usual = replace(usual, **file.sidecars.preprocessing)
        if file.is_by_libreyolo and file.graph.metadata.get("letterbox_pad") == "center":
            usual = replace(usual, alignment="centre")
        if file.own and file.own.preprocessing:
            usual = file.own.preprocessing
        elif family.name.startswith("yolometer-"):
            exported = file.own.resize if file.own else usual.resize
            usual = replace(Preprocessing.of_yolov4(resize or exported), resize=exported)
        if usual.resize in VARYING_RESIZES and any(file.signature.axes[2:]):
            # Padding is harmless to a model that pads too. DETR would need a mask for it.
            is_ssd = (
                family.name == "torchvision" and file.has("Softmax") and not file.has("RoiAlign")
            )
            fitted = "stretch" if usual.resize == "short-side" or is_ssd else "letterbox"
            if not (resize or is_ssd):
                notify(
                    f"{file.path} only takes {file.trial_size}, so images get --resize {fitted}. "
                    "The model's authors use a different input size for each image, so their "
                    "published AP may be higher."
                )
            usual = replace(usual, resize=fitted)
        return usual

    @cached_property
    def findings(self) -> list[Finding]:
        """Where the graph and the outputs depart from the family's usual reading."""
        file, usual = self.file, self.usual_preprocessing
        stem = Stem() if self.is_chosen or self.family.includes_stem else file.graph.stem
        shown = as_the_graph_shows(usual, file.signature.images, stem)
        of_graph = _changes(preprocessing_values(usual), preprocessing_values(shown))
        before = layout_values(self._usual) if self._usual else {}
        # Units that only the first real boxes will tell are no finding.
        of_outputs = {
            key: value
            for key, value in (layout_values(self.readings[0]) if self.readings else {}).items()
            if before.get(key) != value and key not in self.open_keys and value != "auto"
        }
        found = Finding(of_graph, "its graph"), Finding(of_outputs, "its outputs")
        return [x for x in map(self.without_given, found) if x.values]

    def without_given(self, finding: Finding) -> Finding:
        """Leaves out what the user has set. A scale, a mean and a std belong together."""
        given = {*self.given, *(_SCALING if self.given.keys() & _SCALING else ())}
        return replace(finding, values={k: x for k, x in finding.values.items() if k not in given})

    @cached_property
    def open_keys(self) -> list[str]:
        """The choices that have no usual value, and that nothing in the file settles."""
        options = [layout_values(x) for x in self.readings]
        usual = layout_values(self._usual) if self._usual else {}
        keys = [
            key
            for key in (options[0] if options else ())
            if len({x[key] for x in options}) > 1 and options[0][key] != usual.get(key)
        ]
        if not self._knows_maker:
            is_scaled = self._has_integer_input or self.given.keys() & _SCALING
            keys += (
                [_SCALING[0]] * (not is_scaled) + [COLOURS] * (self.file.channels == 3) + [RESIZE]
            )
        return [key for key in keys if key not in self.given]

    @property
    def _has_integer_input(self) -> bool:
        return "int" in self.file.signature.images.dtype

    def columns_for(self, values: Mapping[str, Any]) -> Columns | None:
        """Returns the reading of the outputs that fits these settings best. None for raw maps."""
        if not self.readings:
            return None
        chosen = max(
            self.readings,
            key=lambda x: sum(values.get(k) == value for k, value in layout_values(x).items()),
        )
        offset = values.get(OFFSET, chosen.layout.class_offset)
        return replace(chosen, layout=replace(chosen.layout, class_offset=offset))

    def rivals(self, kind: str, how: Preprocessing, columns: Columns | None) -> list[ConfigValues]:
        """Lists other readings to try on labelled images, as changes to the present one.

        Args:
            kind: "encoding" for those that find nothing if they are wrong, "colours" or "resizing".
        """
        file, present = self.file, preprocessing_values(how)
        if self.is_chosen or (columns and columns.layout.has_coarse_scores and not self.open_keys):
            return []
        if kind == "colours":
            ways = [with_other_colours(how)] * (file.channels == 3 and COLOURS not in self.given)
        elif kind == "resizing":
            # Where the file names its maker, resizing is that maker's protocol, and no guess.
            is_signed = file.sidecars.model_type or file.graph.metadata.keys() & _SIGNATURES
            other = {"letterbox": "stretch", "stretch": "letterbox"}.get(how.resize)
            is_open = other and not is_signed and RESIZE not in self.given
            ways = [replace(how, resize=other)] if other and is_open else []
        else:
            is_fixed = self._has_integer_input or self.given.keys() & _SCALING
            scalings = [preprocessing_values(x) for x in ([] if is_fixed else normalisations(how))]
            inputs = [{}, *filter(None, (_changes(present, x) for x in scalings))]
            return [x | y for x in inputs for y in self._decodings(columns) if x or y]
        return [_changes(present, preprocessing_values(x)) for x in ways]

    def _decodings(self, columns: Columns | None) -> list[ConfigValues]:
        if columns is None:
            return [{}]
        present, offset = layout_values(columns), columns.layout.class_offset
        layouts = [{}, *filter(None, (_changes(present, layout_values(x)) for x in self.readings))]
        # Names from the file's own metadata are in the order of its labels.
        has_own_names = self.file.class_names or self.file.sidecars.names_by_label
        may_be_shifted = any(x.layout.labels for x in self.readings) or self.family.background
        if (
            OFFSET in self.given
            or not may_be_shifted
            or (has_own_names and not self._settings.model.class_names)
        ):
            return layouts
        return [x | y for y in ({}, {OFFSET: offset + 1}, {OFFSET: offset - 1}) for x in layouts]


def _usual_layout(family: Family, match: FamilyMatch) -> Layout | None:
    layout, file = family.layout, match.file
    if layout is None:
        return None
    if family.keeps_one_per_row:
        return replace(layout, best=file.length(match.outputs[0], 1))
    if file.own and file.own.is_one_to_one and not file.has("NonMaxSuppression"):
        return replace(layout, nms="none")
    # YOLOv7 does not train the class of a one-class model. In YOLOv5 it stays close to 1.
    if family.name == "yolov5" and match.classes == 1 and "stride" not in file.graph.metadata:
        return replace(layout, scores=Field(0, 4), objectness=None)
    return replace(layout, best=file.sidecars.best or layout.best)
