"""A Hugging Face image processor as a preprocessor."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Resampling
from transformers.image_utils import SizeDict

from detection.config.settings import Settings
from detection.data.images import size_of, with_channels
from detection.models.library_input import LibraryInput
from detection.processing.preprocessing import Placement, Preprocessing
from detection.structures import Image, Size
from detection.utils.errors import InputError

# They share DETR's settings. All but RF-DETR's antialias, as Pillow does.
_FILTER_PREFIXES = {
    "DetrImageProcessor": "pillow-",
    "ConditionalDetrImageProcessor": "pillow-",
    "DeformableDetrImageProcessor": "pillow-",
    "RTDetrImageProcessor": "pillow-",
    "YolosImageProcessor": "pillow-",
    "RfDetrImageProcessor": "",
}
_NO_LIMIT = 2**31


@dataclass(frozen=True)
class ProcessorAdapter:
    """Gives the processor's pixel values. If it pads, its pixel mask is a fourth channel."""

    processor: Any
    input: LibraryInput

    @classmethod
    def of(cls, processor: Any, settings: Settings, name: str) -> "ProcessorAdapter":
        """Wraps an image processor, and applies the user's settings to it in place."""
        if (prefix := _FILTER_PREFIXES.get(type(processor).__name__)) is None:
            raise InputError(
                f"{name} has a {type(processor).__name__}, but only DETR-style image processors "
                "are supported. Wrap the model with Detector.from_callable."
            )
        defaults = _described(processor, prefix)
        chosen = defaults.overruled_by(settings, name, (f"{prefix}bilinear", f"{prefix}bicubic"))
        how = chosen.preprocessing
        # A letterbox may have limits of its own within the padding.
        if how.resize != "letterbox" or chosen.size != defaults.size:
            _set_size(processor, chosen)
        processor.resample = Resampling[how.filter.removeprefix(prefix).upper()]
        processor.do_rescale, processor.rescale_factor = True, how.scale
        if (how.mean, how.std) != (defaults.preprocessing.mean, defaults.preprocessing.std):
            processor.do_normalize = True
            processor.image_mean, processor.image_std = how.mean, how.std
        return cls(processor, chosen)

    @property
    def mode(self) -> str:
        return self.input.preprocessing.resize

    @property
    def size(self) -> Size | None:
        return None if self.mode == "none" else self.input.size

    def place(self, original: Size) -> Placement:
        processor, resized = self.processor, original
        if processor.do_resize:  # resizing an empty batch gives the size, and takes no time
            empty = torch.empty((0, 3, original.height, original.width), dtype=torch.uint8)
            shape = processor.resize(empty, size=processor.size, resample=processor.resample).shape
            resized = Size(shape[3], shape[2])
        canvas = self.input.size if self.mode == "letterbox" else resized
        return Placement(original, resized, canvas, is_centred=False)

    def __call__(self, image: Image) -> tuple[NDArray[np.float32], Placement]:
        pixels = with_channels(image, 3)
        if self.input.preprocessing.channel_order == "bgr":
            pixels = pixels[..., ::-1]
        try:
            # The copy is writable and has no negative strides, as torch needs.
            inputs = self.processor(pixels.copy(), input_data_format="channels_last")
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The model's image processor cannot take an image of {size_of(image)} "
                f"({str(error)[:160]}). Try --resize stretch."
            ) from None
        values = inputs["pixel_values"][0]
        if self.mode == "letterbox":
            values = torch.cat([values, inputs["pixel_mask"]])
        return values.numpy(), self.place(size_of(image))


def _described(processor: Any, filter_prefix: str) -> LibraryInput:
    limits, padded = processor.size, processor.do_pad and processor.pad_size
    if limits.shortest_edge:
        mode, size = "short-side", Size(limits.shortest_edge, limits.shortest_edge)
    elif limits.height:
        mode, size = "stretch", Size(limits.width, limits.height)
    else:
        longest = limits.longest_edge
        mode, size = "rect", Size(limits.max_width or longest, limits.max_height or longest)
    if padded and (mode, size) != ("stretch", (padded.width, padded.height)):
        mode, size = "letterbox", Size(padded.width, padded.height)
    elif not processor.do_resize:
        mode = "none"
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    how = Preprocessing(
        resize=mode,
        scale=processor.rescale_factor if processor.do_rescale else 1.0,
        mean=tuple(np.full(3, mean, float).tolist()),
        std=tuple(np.full(3, std, float).tolist()),
        padding=0,
        alignment="top-left",
        filter=filter_prefix + Resampling(processor.resample).name.lower(),
        long_side=(limits.longest_edge or 0) if mode == "short-side" else 0,
    )
    return LibraryInput(how, size)


def _set_size(processor: Any, chosen: LibraryInput) -> None:
    how, (width, height) = chosen.preprocessing, chosen.size
    exact = SizeDict(height=height, width=width)
    processor.size = {
        "stretch": exact,
        "short-side": SizeDict(shortest_edge=width, longest_edge=how.long_side or _NO_LIMIT),
    }.get(how.resize, SizeDict(max_height=height, max_width=width))
    processor.do_resize = how.resize != "none"
    processor.do_pad = how.resize == "letterbox"
    processor.pad_size = exact if processor.do_pad else None
