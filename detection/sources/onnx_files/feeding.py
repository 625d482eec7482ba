"""Settling an ONNX file's input size and preprocessing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from detection.config.options import VARYING_RESIZES
from detection.data.preprocessing import FloatPreprocessor, Preprocessing
from detection.errors import InputError, notify
from detection.sources.onnx_files.family import Family
from detection.sources.onnx_files.file import OnnxFile
from detection.structures import Size


def preprocessor_for(
    file: OnnxFile, family: Family, given: Mapping[str, Any], dtype: str
) -> FloatPreprocessor:
    """Makes the family's preprocessor, overridden by the file and then by the user."""
    usual = _usual_preprocessing(file, family, given)
    chosen = usual.overruled_by(given)
    if chosen.resize in VARYING_RESIZES and any(file.signature.axes[2:]):
        raise InputError(
            f"{file.path} only takes {file.trial_size}, but --resize {chosen.resize} gives each "
            "image a different size. Use --resize letterbox or stretch, or export the model with "
            "a dynamic size."
        )
    if chosen != usual:
        notify(
            f"Your settings change the preprocessing of {file.path.name} to {chosen.resize}, "
            f"{chosen}. The model's authors use {usual.resize}, {usual}."
        )
    stride = file.stated_stride or family.stride
    if chosen.resize == "none":
        if "model.image_size" in given and "inference.resize" not in given:
            raise InputError(
                f"{file.path} resizes images itself. Leave out --image-size, or add --resize."
            )
        return FloatPreprocessor(chosen, None, stride, file.channels, dtype)
    return FloatPreprocessor(
        chosen, _size(file, family, given, stride), stride, file.channels, dtype
    )


def _usual_preprocessing(file: OnnxFile, family: Family, given: Mapping[str, Any]) -> Preprocessing:
    usual, resize = family.preprocessing, given.get("inference.resize")
    if family.name.startswith("hf-"):
        if file.sidecars.fault and not (resize and "model.image_size" in given):
            raise InputError(
                f"The preprocessor_config.json of {file.path} has {file.sidecars.fault}, which "
                "is not supported. Pass --resize and --image-size, or use --model hf:FOLDER."
            )
        usual = replace(usual, **file.sidecars.preprocessing)
    if family.name.startswith("yolometer-"):
        if not (file.own or resize):
            notify(
                f"{file.path} has lost its metadata, so images are letterboxed. A network from a "
                "Darknet cfg may need --resize stretch."
            )
        usual = replace(usual, resize=file.own.resize if file.own else usual.resize)
        if (resize or usual.resize) == "stretch":  # as `Resizer` does
            usual = replace(usual, filter="bilinear")
    if usual.resize in VARYING_RESIZES and any(file.signature.axes[2:]):
        # Padding is harmless to a model that pads too. DETR would need a mask for it.
        fitted = "stretch" if usual.resize == "short-side" else "letterbox"
        if not resize:
            notify(
                f"{file.path} only takes {file.trial_size}, so images get --resize {fitted}. The "
                "model's authors use a different input size for each image, so their published AP "
                "may be higher."
            )
        usual = replace(usual, resize=fitted)
    return usual


def _size(file: OnnxFile, family: Family, given: Mapping[str, Any], stride: int) -> Size:
    height, width = file.signature.axes[2:]
    if (wanted := given.get("model.image_size")) is None:
        size = file.stated_size or Size(family.size, family.size)
        if not (file.stated_size or (width and height) or family.stride == 1):
            notify(
                f"{file.path} takes any size, and is run at {size}. Use --image-size to change "
                "that."
            )
        return Size(width or size.width, height or size.height)
    size = Size(wanted, wanted) if isinstance(wanted, int) else Size(*wanted)
    if (possible := Size(width or size.width, height or size.height)) != size:
        raise InputError(
            f"{file.path} only takes {possible}, not {size}. Leave out --image-size, or export it "
            "at that size or with a dynamic size."
        )
    if not (width and height) and any(side % stride for side in size):
        width, height = (max(round(side / stride), 1) * stride for side in size)
        nearest = width if width == height else f"{width}x{height}"
        raise InputError(
            f"{file.path} cannot take {size}: the width and height must be multiples of {stride}. "
            f"Use --image-size {nearest}."
        )
    return size
