"""Making a graph's convolutions ready to run: with what follows each, and with packed weights."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detection.engine import graph as ops
from detection.engine.sparsity import sparsify
from detection.engine.upsampling import convolve_before_upsampling
from detection.processing.preprocessing import Normalisation
from detection.structures import DistanceHead, Head
from detection.utils.machine import release_free_memory

_LARGE_WEIGHTS = 1 << 20
_FEW_FILTERS, _MOST_IMAGE_WEIGHTS = 8, 1024  # the narrow kernel suits so few; of one filter


@dataclass(frozen=True)
class Packer:
    """Packs a model's convolutions for a micro-kernel.

    Attributes:
        heads: How the outputs are decoded, if they are raw maps.
        labels: The only classes that are detected, if not all are.
        normalisation: That of the input, if it comes as bytes.
        packed: The convolutions of earlier graphs, if they are kept for later ones.
    """

    engine: Any
    kernel: str
    heads: Sequence[Head | DistanceHead] = ()
    labels: Sequence[int] = ()
    normalisation: Normalisation | None = None
    packed: dict[Hashable, ops.Operation] | None = None

    def __call__(
        self, steps: list[ops.Step], source: str, outputs: Sequence[str]
    ) -> tuple[ops.Step, ...]:
        """It empties `steps`, so that each one's filters are freed in turn."""
        fused = convolve_before_upsampling(_fuse_stages(steps, outputs), outputs)
        fused = sparsify(fused, outputs, self.heads, self.labels)
        steps.clear()
        readers = [*outputs, *(name for step in fused for name in step.inputs)].count(source)
        for place in range(len(fused)):
            if not isinstance(filters := fused[place].operation, ops.Filters):
                continue
            is_first = readers == 1 and fused[place].inputs == (source,)
            known = {} if self.packed is None else self.packed
            key = None if self.packed is None else (_identity(filters), is_first)
            if key not in known:
                known[key] = (is_first and self._of_bytes(filters)) or self._convolution(filters)
            fused[place] = replace(fused[place], operation=known[key])
            is_large = filters.weights.size > _LARGE_WEIGHTS
            del filters
            if is_large:
                release_free_memory()
        return tuple(fused)

    def _convolution(self, filters: ops.Filters) -> ops.Operation:
        *geometry, stages = self._arguments(filters)
        layer = self.engine.Convolution(*geometry, filters.groups, stages, self.kernel)
        dense = ops.Convolution(
            layer, filters.window, len(filters.weights), filters.is_added, filters.adds_coarse
        )
        if filters.near is None:
            return dense
        sparse = self.engine.SparseConvolution(*geometry, filters.groups, stages)
        return ops.SparseConvolution(sparse, dense, filters.near)

    def _of_bytes(self, filters: ops.Filters) -> ops.Operation | None:
        count, channels = filters.weights.shape[:2]
        is_plain = (filters.groups, filters.window.dilation, filters.near) == (1, (1, 1), None)
        fits = count > _FEW_FILTERS and filters.weights[0].size <= _MOST_IMAGE_WEIGHTS
        if not (self.normalisation and is_plain and fits):
            return None
        how = ops.normalisation_for_engine(self.normalisation, self.engine, channels)
        layer = self.engine.ImageConvolution(*self._arguments(filters), how, self.kernel)
        return ops.ImageConvolution(layer, filters.window, count)

    def _arguments(self, filters: ops.Filters) -> tuple[Any, ...]:
        weights, window = np.ascontiguousarray(filters.weights), filters.window
        stages = [stage.for_engine(self.engine, len(weights)) for stage in filters.stages]
        return weights, window.stride, window.before, window.dilation, stages


def _fuse_stages(steps: Sequence[ops.Step], outputs: Sequence[str]) -> list[ops.Step]:
    """Joins norms and activations to the step before them, where nothing else reads between."""
    readers = Counter([*outputs, *(name for step in steps for name in step.inputs)])
    fused: list[ops.Step] = []
    places: dict[str, int] = {}
    for step in steps:
        is_alone = isinstance(step.operation, ops.Pointwise) and readers[step.inputs[0]] == 1
        place = places.get(step.inputs[0]) if is_alone else None
        if place is None:
            fused.append(step)
            place = len(fused) - 1
        else:
            first: Any = fused[place].operation
            stages = first.stages
            for stage in step.operation.stages:  # type: ignore[union-attr]
                stages = (*stages[:-1], *stages[-1].followed_by(stage))
            operation = replace(first, stages=stages)
            fused[place] = replace(fused[place], output=step.output, operation=operation)
        # A step that may fall back must stay what its fallback computes.
        if isinstance(fused[place].operation, ops.Filters | ops.Pointwise):
            places |= {} if fused[place].fallback else {step.output: place}
    return fused


def _identity(filters: ops.Filters) -> Hashable:
    digest = hashlib.sha256(np.ascontiguousarray(filters.weights).data).digest()
    stages = tuple(
        (np.asarray(x.scale).tobytes(), np.asarray(x.shift).tobytes(), x.activation, x.slope)
        for x in filters.stages
    )
    roles = filters.is_added, filters.adds_coarse, filters.near
    return digest, filters.weights.shape, filters.window, filters.groups, stages, roles
