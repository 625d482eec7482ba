"""The settings that `tune` tries for a model: runtimes, precisions, sizes, shapes and tiles."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detection.config.merging import ConfigValues
from detection.config.options import GENERATED, precision_name
from detection.data.formats.layouts import open_dataset
from detection.engine.extension import usable_instruction_sets
from detection.jobs.tune.trials import Contender
from detection.models.model import Form, Model
from detection.runtimes.choice import choose_runtime, is_on_cpu
from detection.structures import Size, size_as_setting
from detection.utils.errors import InputError, muted_notices, notify
from detection.utils.extras import is_installed, not_installed
from detection.utils.machine import has_bfloat16, instruction_sets

SIZE, RESIZE, TILE = "model.image_size", "inference.resize", "tiles.size"
RUNTIME, PRECISION = "system.runtime", "model.precision"
_FACTORS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.25, 1.5, 2)  # of the model's own size
_TILE_FACTORS = (4, 3, 2, 1.5, 1)  # likewise
_STEP, _SMALLEST = 32, 96
_ALIKE, _MOST = 0.03, 0.9  # aspect ratios this close count as one, if this fraction has it
_INT8_PRODUCTS = ("vnni", "amx_int8", "asimddp", "i8mm")
_CALIBRATION_IMAGES, _FEW_SIZES = 100, 4


@dataclass(frozen=True)
class Line:
    """A model on one runtime, with one shape of input, at any of a series of sizes."""

    contender: Contender
    backend: ConfigValues
    aspect: float | None = None  # height over width of a fixed rectangle
    is_rect: bool = False  # each image gets its own rectangle
    is_tiled: bool = False  # the input keeps its size, and that of the tiles varies

    def sides(self) -> list[int]:
        """Returns the long sides to try, ascending. More pixels than the images have add nothing.

        With tiles, a side is that at which the whole image would have as much detail.
        """
        own, usual = max(own_size(self.contender)), _usual_side(self.contender)
        if self.is_tiled:
            return [round(usual / x) for x in _TILE_FACTORS if usual >= 1.5 * x * own]
        if not _is_resizable(self.contender):
            return [own]
        largest = max(own, math.ceil(usual / _STEP) * _STEP)
        sides = {min(round(own * factor / _STEP) * _STEP, largest) for factor in _FACTORS}
        return sorted({own, *(side for side in sides if side >= _SMALLEST)})

    def at(self, side: int) -> tuple[ConfigValues, list[str]]:
        """Returns the changes for this long side, and the words for them."""
        own = own_size(self.contender)
        if self.is_tiled:
            factor = _usual_side(self.contender) / side
            tile = size_as_setting(Size(*(round(x * factor / 16) * 16 for x in own)))
            name = f"tiles of {tile if isinstance(tile, int) else 'x'.join(map(str, tile))}"
            return {TILE: tile} | self.backend, [name, *backend_words(self.backend)]
        aspect = self.aspect or own.height / own.width
        short = math.ceil(round(side * min(aspect, 1 / aspect), 3) / _STEP) * _STEP
        size = own if side == max(own) and not self.aspect else _oriented(side, short, aspect)
        changes: ConfigValues = {} if size == own else {SIZE: size_as_setting(size)}
        words = [f"{size.width}x{size.height}" if len(set(size)) > 1 else str(size.width)]
        if self.is_rect:
            changes[RESIZE] = "rect"
            words.append("rect")
        changes |= self.backend
        return changes, [*words, *backend_words(self.backend)] if changes else []


def own_size(contender: Contender) -> Size:
    return contender.subject.settings.model.input_size


def backend_words(backend: ConfigValues) -> list[str]:
    runtime, precision = backend.get(RUNTIME), backend.get(PRECISION)
    return list(filter(None, [precision and precision_name(precision), runtime]))


def _usual_side(contender: Contender) -> float:
    """Returns the long side of what the model is given: an image, or a tile of it."""
    usual = float(np.median([max(sample.size) for sample in contender.dataset.samples]))
    tiling = contender.subject.settings.tiling
    return min(usual, max(tiling.size)) if tiling else usual


def between(low: int, high: int) -> list[int]:
    """Returns the side half-way between two, if there is one."""
    middle = (low + high) // (2 * _STEP) * _STEP
    return [middle] if low < middle < high else []


def lines_of(contender: Contender, backend: ConfigValues) -> list[Line]:
    """Returns the shapes to try, after tiles if many objects are tiny."""
    tiled = Line(contender, backend, is_tiled=True)
    has_tiles = bool(contender.scoring.suggested_tile and tiled.sides())
    return [tiled] * has_tiles + _shapes(contender, backend)


def _shapes(contender: Contender, backend: ConfigValues) -> list[Line]:
    """Images of one aspect ratio get a fixed rectangle that fits it."""
    settings = contender.subject.settings
    as_given, mode = Line(contender, backend), settings.inference.resize
    if contender.fixes(RESIZE) or settings.tiling or mode not in ("letterbox", "stretch"):
        return [as_given]
    aspects = np.array([x.size.height / x.size.width for x in contender.dataset.samples])
    aspect, own = float(np.median(aspects)), own_size(contender)
    if np.mean(abs(aspects / aspect - 1) <= _ALIKE) < _MOST or contender.fixes(SIZE):
        has_padding = mode == "letterbox" and own.width == own.height
        return [Line(contender, backend, is_rect=True)] * has_padding + [as_given]
    is_own = abs(aspect * own.width / own.height - 1) <= _ALIKE
    if is_own:
        return [as_given]
    # Another shape would only add padding to a letterbox. Stretching fills it with pixels.
    return [Line(contender, backend, aspect)] + [as_given] * (mode == "stretch")


def exact_backends(contender: Contender, default: str) -> list[ConfigValues]:
    """Lists the others that give the `default` runtime's detections, the simplest first."""
    if not _has_choice(contender) or not is_on_cpu(choose_runtime(_model(contender))):
        return []
    has_engine = bool(usable_instruction_sets()) and _model(contender).stored_precision != "int8"
    if contender.subject.settings.inference.resize in ("short-side", "none"):
        # The engine plans each input size anew, which no latency figure would show.
        has_engine &= len({sample.size for sample in contender.dataset.samples}) <= _FEW_SIZES
    runtimes = ["native"] * has_engine + ["onnxruntime"] + ["openvino"] * _has("openvino")
    if contender.fixes(RUNTIME):
        runtimes, has_engine = [], has_engine and default == "native"
    others: list[ConfigValues] = [{RUNTIME: name} for name in runtimes if name != default]
    return others + [{PRECISION: "int16"}] * (has_engine and not contender.fixes(PRECISION))


def rounding_backends(contender: Contender) -> list[ConfigValues]:
    """Lists those that may be faster and less accurate, and need no calibration."""
    if not _can_convert(contender):
        return []
    if not is_on_cpu(choose_runtime(_model(contender))):
        return [{PRECISION: "half"}]
    is_possible = has_bfloat16() and _allows_openvino(contender) and _has("openvino")
    return [{RUNTIME: "openvino", PRECISION: "bfloat16"}] * is_possible


def int8_backend(contender: Contender) -> ConfigValues | None:
    """Returns the settings for int8, or says why it is not tried."""
    settings = contender.subject.settings
    if not _can_convert(contender) or not is_on_cpu(choose_runtime(_model(contender))):
        return None
    if contender.fixes(RUNTIME) and settings.system.runtime == "native":
        return None
    flags = instruction_sets()
    # Without these instructions, int16 on the engine is faster: see docs/performance.md.
    is_slow = "avx2" in flags and not any(flag.endswith(_INT8_PRODUCTS) for flag in flags)
    if is_slow and usable_instruction_sets() and not settings.int8.calibration:
        return None
    if not (images := settings.int8.calibration or _training_split(contender)):
        notify("int8 is not tried: it needs a train split, or other images as --calibration.")
        return None
    if not _has("nncf"):
        return None
    backend: ConfigValues = {PRECISION: "int8", "int8.calibration": images}
    return backend | (
        {} if contender.fixes("int8.images") else {"int8.images": _CALIBRATION_IMAGES}
    )


def _training_split(contender: Contender) -> str | None:
    path = contender.subject.settings.dataset.path
    if contender.dataset.is_training_split or contender.dataset.format == GENERATED or not path:
        return None
    try:
        with muted_notices():
            return path if open_dataset(Path(path), "train").entries else None
    except InputError:
        return None


def _has(library: str) -> bool:
    if not (is_there := is_installed(library)):
        what = "int8" if library == "nncf" else "OpenVINO"
        notify(f"{what} is not tried. {not_installed('It', [library])}")
    return is_there


def _model(contender: Contender) -> Model:
    assert isinstance(contender.subject.source, Model)
    return contender.subject.source


def _has_choice(contender: Contender) -> bool:
    return Form.GRAPH in _model(contender).forms


def _can_convert(contender: Contender) -> bool:
    is_free = not contender.fixes(PRECISION) and _model(contender).stored_precision != "int8"
    return _has_choice(contender) and is_free


def _allows_openvino(contender: Contender) -> bool:
    return not contender.fixes(RUNTIME) or contender.subject.settings.system.runtime == "openvino"


def _is_resizable(contender: Contender) -> bool:
    is_free = not contender.fixes(SIZE) and contender.subject.settings.inference.resize != "none"
    return is_free and _has_choice(contender)


def _oriented(long: int, short: int, aspect: float) -> Size:
    return Size(long, short) if aspect <= 1 else Size(short, long)
