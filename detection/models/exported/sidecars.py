"""The descriptions that Hugging Face's and RF-DETR's exports come with."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from detection.data.class_names import names_in_order
from detection.processing.preprocessing import IMAGENET, ZERO_PADDING
from detection.structures import Size
from detection.utils.errors import InputError
from detection.utils.files import read_json

_FILTERS = {2: "pillow-bilinear", 3: "pillow-bicubic"}  # by Pillow's numbers
_Content = TypeVar("_Content")


@dataclass(frozen=True)
class Sidecars:
    """What the files say. Each field is empty if they do not."""

    model_type: str | None = None
    class_names: list[str] | None = None
    size: Size | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)  # fields of `Preprocessing`
    fault: str | None = None  # why their resizing cannot be followed
    names_by_label: dict[int, str] = field(default_factory=dict)  # where some labels have none
    best: int | None = None  # the most detections that the makers' code keeps


@dataclass(frozen=True)
class _Config:
    model_type: str | None = None
    id2label: dict[int, str] | None = None


@dataclass(frozen=True)
class _Processor:
    size: int | dict[str, int | None] | None = None
    max_size: int | None = None
    do_resize: bool | None = None
    resample: int | None = None
    do_rescale: bool | None = None
    rescale_factor: float | None = None
    do_normalize: bool | None = None
    image_mean: tuple[float, float, float] | None = None
    image_std: tuple[float, float, float] | None = None
    do_pad: bool | None = None
    pad_size: dict[str, int | None] | None = None
    image_processor_type: str | None = None
    feature_extractor_type: str | None = None


@dataclass(frozen=True)
class _RfDetr:
    means: tuple[float, float, float] = IMAGENET["mean"]
    stds: tuple[float, float, float] = IMAGENET["std"]
    class_id_to_name: dict[int, str] = field(default_factory=dict)
    num_select: int | None = None


def read_rfdetr(model: Path, description: str) -> Sidecars:
    """Reads the metadata entry `rfdetr_inference`."""
    try:
        stated = msgspec.json.decode(description, type=_RfDetr)
    except msgspec.DecodeError as error:
        raise InputError(f"{model} has damaged metadata ({error}). Export it again.") from None
    return Sidecars(
        "rfdetr",
        preprocessing={"mean": stated.means, "std": stated.stds},
        names_by_label=stated.class_id_to_name,
        best=stated.num_select,
    )


def read_sidecars(model: Path) -> Sidecars:
    """Reads the config files beside the model, or one folder up if it is in onnx/."""
    folder = model.absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    config = _read(folders, "config.json", _Config)
    processor = _read(folders, "preprocessor_config.json", _Processor)
    processor = _with_defaults(processor, config.model_type)
    size, resizing = _resizing(processor)
    fault = None
    if resizing is None or processor.resample not in (None, *_FILTERS):
        padded = (
            f", pad_size {processor.pad_size}" if processor.do_pad and processor.pad_size else ""
        )
        fault = f"size {processor.size}{padded} with resample {processor.resample}"
    names = names_in_order(config.id2label) or []
    is_named = names != [f"LABEL_{label}" for label in range(len(names))]  # the library's default
    return Sidecars(
        config.model_type,
        names if is_named else None,
        size,
        (resizing or {}) | _pixel_values(processor),
        fault,
    )


def _read(folders: list[Path], name: str, kind: type[_Content]) -> _Content:
    path = next((folder / name for folder in folders if (folder / name).is_file()), None)
    try:
        return read_json(path, kind) if path else kind()
    except msgspec.ValidationError as error:
        raise InputError(f"{path} cannot be used: {error}. Save it again, or remove it.") from None


def _with_defaults(processor: _Processor, model_type: str | None) -> _Processor:
    """A key that the file lacks has the default of its processor's class."""
    kind = processor.image_processor_type or processor.feature_extractor_type or model_type
    if kind is None or processor == _Processor():
        return processor
    stretches = kind.lower().replace("_", "").startswith(("rtdetr", "dfine", "deim"))
    defaults: dict[str, Any] = {
        "do_normalize": not stretches,
        "do_pad": not stretches,
        "size": {"width": 640, "height": 640} if stretches else 800,
    }
    return replace(
        processor, **{k: x for k, x in defaults.items() if getattr(processor, k) is None}
    )


def _resizing(processor: _Processor) -> tuple[Size | None, dict[str, Any] | None]:
    """The size, and the fields that go with it. Those are None for a way that is not known."""
    size, padded = processor.size, processor.pad_size if processor.do_pad else None
    if processor.do_resize is False:
        return None, None if padded else {"resize": "none"}
    if isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": processor.max_size or 1333}
    sides = {name: side for name, side in (size or {}).items() if side}
    if padded and padded != sides:
        width, height = padded.get("width"), padded.get("height")
        letterboxes = [{"max_width": width, "max_height": height}]
        if width == height:
            letterboxes += [
                {"longest_edge": width, "shortest_edge": width},
                {"longest_edge": width},
            ]
        if not (width and height and sides in letterboxes):
            return None, None
        how = {"alignment": "top-left", "padding": ZERO_PADDING, "rounding": "down"}
        return Size(width, height), {"resize": "letterbox", **how}
    if short := sides.get("shortest_edge"):
        return Size(short, short), {
            "resize": "short-side",
            "long_side": sides.get("longest_edge", 0),
        }
    if sides.keys() == {"width", "height"}:
        return Size(sides["width"], sides["height"]), {"resize": "stretch"}
    return None, None if sides else {}


def _pixel_values(processor: _Processor) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "filter": _FILTERS.get(processor.resample or 0),
        "scale": 1.0 if processor.do_rescale is False else processor.rescale_factor,
    }
    if processor.do_normalize:  # RT-DETR's files list a mean that they do not apply
        fields |= {"mean": processor.image_mean or IMAGENET["mean"]}
        fields |= {"std": processor.image_std or IMAGENET["std"]}
    elif processor.do_normalize is False:
        fields |= {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
    return {name: value for name, value in fields.items() if value is not None}
