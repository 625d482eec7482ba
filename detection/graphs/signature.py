"""What a detector's graph takes: the images, and the other inputs that go with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detection.graphs.inspection import Port


@dataclass(frozen=True)
class Signature:
    """A graph's inputs. Images are float (batch, channels, height, width), or one image."""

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
    def axes(self) -> tuple[int | None, ...]:
        """Batch, channels, height and width. None for those that vary."""
        batch, *others = (1, *(self.images.shape or ()))[-4:]
        batches = [
            batch,
            *(port.shape[0] for port in (self.sizes, self.mask) if port and port.shape),
        ]
        return next(filter(None, batches), None), *others

    def shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Each input's shape, for a batch of this shape."""
        batch, channels, height, width = shape
        whole = self.axes[0] or batch, channels, height, width
        shapes = {self.images.name: whole[-len(self.images.shape or ()) :]}
        if self.sizes:
            shapes[self.sizes.name] = (whole[0], 2)
        if self.mask:
            pairs = zip(self.mask.shape or (), (whole[0], height, width), strict=True)
            shapes[self.mask.name] = tuple(fixed or actual for fixed, actual in pairs)
        return shapes

    def feed(self, images: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Makes the inputs from (batch, channels, height, width). It pads a batch that is short."""
        shapes = self.shapes(images.shape)
        if (missing := (self.axes[0] or 0) - len(images)) > 0:
            images = np.concatenate([images, images[-1:].repeat(missing, axis=0)])
        inputs = {self.images.name: images.reshape(shapes[self.images.name])}
        if self.sizes:
            sizes = np.array([images.shape[:1:-1]] * len(images), self.sizes.dtype)
            inputs[self.sizes.name] = sizes
        if self.mask:
            inputs[self.mask.name] = np.ones(shapes[self.mask.name], self.mask.dtype)
        return inputs


def _role(port: Port) -> str:
    shape = port.shape or ()
    if port.name == "pixel_mask" and len(shape) == 3:
        return "mask"
    if port.dtype in ("float32", "float16") and len(shape) in (3, 4) and shape[-3] in (1, 3, None):
        return "images" if shape[-1] != 3 else ""  # channels last, with sides that vary
    return "sizes" if shape[1:] == (2,) and port.dtype != "other" else ""
