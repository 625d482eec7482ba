"""Serving any number of input shapes with at most two compiled models."""

from collections.abc import Callable

import numpy as np

from detection.structures import BatchShape
from detection.utils.arrays import ArrayOrTensor, is_tensor

Build = Callable[[ArrayOrTensor], list[ArrayOrTensor]]


class Builds:
    """Keeps at most two compiled models: one with a fixed shape and one with dynamic axes.

    The first shape gets the fixed build, unless shapes are known to vary. A shorter batch is padded
    to fit it. All other shapes share the dynamic build.
    """

    def __init__(self, build: Callable[[BatchShape | None], Build], shapes_vary: bool) -> None:
        """`build` compiles the model for a shape, or with dynamic axes if it is given None."""
        self._build, self._shapes_vary = build, shapes_vary
        self._builds: dict[BatchShape | None, Build] = {}
        self._batch_size: int | None = None

    @property
    def description(self) -> str:
        kinds = ["dynamic" if shape is None else "fixed" for shape in self._builds]
        return f"{' and '.join(kinds) or 'no'} shapes"

    def expect_batch_size(self, size: int) -> bool:
        """Keeps the fixed build for batches of up to `size`. Returns whether one was dropped."""
        fixed = next(filter(None, self._builds), None)
        is_stale = fixed is not None and size not in (fixed[0], self._batch_size)
        if is_stale:
            del self._builds[fixed]
        self._batch_size = size
        return is_stale

    def prepare(self, shape: BatchShape) -> BatchShape | None:
        """Compiles for a shape if needed. Returns the shape of the build that will run it."""
        is_usual = not self._shapes_vary and shape[0] <= (self._batch_size or shape[0])
        fixed = next(filter(None, self._builds), shape if is_usual else None)
        chosen = fixed if fixed and fixed[1:] == shape[1:] and fixed[0] >= shape[0] else None
        if chosen not in self._builds:
            self._builds[chosen] = self._build(chosen)
        return chosen

    def __call__(self, images: ArrayOrTensor) -> list[ArrayOrTensor]:
        shape, count = self.prepare(tuple(images.shape)), len(images)
        if shape is None or shape[0] == count:
            dense = images.contiguous() if is_tensor(images) else np.ascontiguousarray(images)
            return self._builds[shape](dense)
        padded = images.new_zeros(shape) if is_tensor(images) else np.zeros(shape, images.dtype)
        padded[:count] = images
        return [raw[:count] for raw in self._builds[shape](padded)]
