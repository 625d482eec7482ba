"""What an exported graph shows of itself, in terms that hold for every format."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from detection.structures import BatchShape, Size
from detection.utils.arrays import Array

_IMAGE_TYPES = ("float32", "float16", "uint8")


@dataclass(frozen=True)
class Port:
    """An input or an output, as it is declared."""

    name: str
    dtype: str  # NumPy's name for it, or "other"
    shape: tuple[int | None, ...] | None  # None for an axis that varies, or for an unknown rank
    step: float | None = None  # if it is quantised: the level q stands for step x (q - zero)
    zero: int = 0

    def __str__(self) -> str:
        axes = "..." if self.shape is None else ", ".join(str(x or "?") for x in self.shape)
        return f"{self.name} {self.dtype} ({axes})"


@dataclass(frozen=True)
class NmsSettings:
    """The thresholds of a graph's last NMS. Those that are no constants are None."""

    score: float | None
    iou: float | None
    max_detections: int | None


@dataclass(frozen=True)
class Stem:
    """What a graph first does to each of its input's channels: x scale + shift."""

    scale: tuple[float, ...] = (1.0, 1.0, 1.0)
    shift: tuple[float, ...] = (0.0, 0.0, 0.0)
    is_swapped: bool = False  # it reverses the channels

    def then(self, operator: str, constant: Array | None) -> "Stem | None":
        """Adds an operator, by its name in ONNX. Returns None if it is no preprocessing."""
        if operator in ("Identity", "Cast", "Transpose"):
            return self
        if constant is None or constant.size not in (1, 3):
            return None
        values = np.resize(constant.astype(float), 3)
        if operator == "Gather":
            is_reversal = values.tolist() == [2, 1, 0]
            return replace(self, is_swapped=not self.is_swapped) if is_reversal else None
        values = values[::-1] if self.is_swapped else values
        if operator in ("Add", "Sub"):
            return replace(
                self, shift=tuple((self.shift + values * (1 if operator == "Add" else -1)).tolist())
            )
        if operator not in ("Mul", "Div") or not values.all():
            return None
        factor = values if operator == "Mul" else 1 / values
        scale, shift = (tuple((factor * x).tolist()) for x in (self.scale, self.shift))
        return replace(self, scale=scale, shift=shift)


@dataclass(frozen=True)
class Outline:
    """A graph's inputs, outputs and metadata, and what its operators tell.

    Attributes:
        operators: By their names in ONNX, where it has them.
        precision: As stored: int8 if anything is quantised, else that of most weights.
        classes: The number of labels, where an operator states it.
        normalises_first: It subtracts something before its first convolution.
    """

    inputs: list[Port]
    outputs: list[Port]
    metadata: dict[str, str]
    operators: set[str]
    precision: str
    parameters: int
    stem: Stem = field(default_factory=Stem)
    nms: NmsSettings | None = None
    classes: int | None = None
    normalises_first: bool = True


@dataclass(frozen=True)
class Signature:
    """A graph's inputs. Images are a batch or one image, with their channels first or last."""

    images: Port
    sizes: Port | None = None  # (batch, 2): the width and height that boxes are scaled to
    mask: Port | None = None  # (batch, height, width): which pixels are no padding

    @classmethod
    def of(cls, inputs: Sequence[Port]) -> "Signature | None":
        """Assigns a role to each input. Returns None if an input belongs to no known family."""
        roles = {_role(port): port for port in inputs}
        is_known = len(roles) == len(inputs) and "images" in roles and "" not in roles
        return cls(**roles) if is_known else None

    @property
    def is_one_image(self) -> bool:
        return len(self.images.shape or ()) == 3

    @property
    def is_channels_last(self) -> bool:
        shape = self.images.shape or ()
        return shape[-1] in (1, 3) and shape[-3] not in (1, 3)

    @property
    def axes(self) -> tuple[int | None, ...]:
        """Batch, channels, height and width. None for those that vary."""
        batch, *others = self.channels_first((1, *(self.images.shape or ()))[-4:])
        batches = [
            batch,
            *(port.shape[0] for port in (self.sizes, self.mask) if port and port.shape),
        ]
        return next(filter(None, batches), None), *others

    def batch_shape(self, count: int, channels: int, size: Size) -> BatchShape:
        """The shape of a batch from the preprocessor."""
        sides = size.height, size.width
        return (count, *sides, channels) if self.is_channels_last else (count, channels, *sides)

    def shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Each input's shape, for a batch of this shape."""
        whole = self.axes[0] or shape[0], *shape[1:]
        shapes = {self.images.name: whole[-len(self.images.shape or ()) :]}
        if self.sizes:
            shapes[self.sizes.name] = (whole[0], 2)
        if self.mask:
            sides = self.channels_first(shape)[2:]
            pairs = zip(self.mask.shape or (), (whole[0], *sides), strict=True)
            shapes[self.mask.name] = tuple(fixed or actual for fixed, actual in pairs)
        return shapes

    def feed(self, images: Array) -> dict[str, Array]:
        """Makes the inputs from the preprocessor's batch. It pads a batch that is short."""
        shapes = self.shapes(images.shape)
        if (missing := (self.axes[0] or 0) - len(images)) > 0:
            images = np.concatenate([images, images[-1:].repeat(missing, axis=0)])
        inputs = {self.images.name: images.reshape(shapes[self.images.name])}
        if self.sizes:
            sides = self.channels_first(images.shape)[:1:-1]
            inputs[self.sizes.name] = np.array([sides] * len(images), self.sizes.dtype)
        if self.mask:
            # A model with a mask normalises its pixels, so only padding is zero in every channel.
            is_image = np.asarray(images.any(axis=3 if self.is_channels_last else 1))
            _, height, width = shapes[self.mask.name]
            rows = np.arange(height) * is_image.shape[1] // height
            columns = np.arange(width) * is_image.shape[2] // width
            inputs[self.mask.name] = is_image[:, rows][..., columns].astype(self.mask.dtype, "C")
        return inputs

    def channels_first(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """Reorders a batch's shape as batch, channels, height and width."""
        return (shape[0], shape[3], *shape[1:3]) if self.is_channels_last else tuple(shape)


def _role(port: Port) -> str:
    shape = port.shape or ()
    if port.name == "pixel_mask" and len(shape) == 3:
        return "mask"
    is_for_pixels = port.dtype in _IMAGE_TYPES or (port.dtype in ("int8", "int16") and port.step)
    if (
        is_for_pixels
        and len(shape) in (3, 4)
        and (shape[-3] in (1, 3, None) or shape[-1] in (1, 3))
    ):
        return "images"
    return "sizes" if shape[1:] == (2,) and port.dtype != "other" else ""
