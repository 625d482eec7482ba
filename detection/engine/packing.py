"""Making a graph's convolutions ready to run: with what follows each, and with packed weights."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from detection.engine import graph as ops
from detection.utils.machine import release_free_memory

_LARGE_WEIGHTS = 1 << 20
Packed = dict[Hashable, ops.Convolution]


def pack(
    steps: list[ops.Step],
    outputs: Sequence[str],
    engine: Any,
    kernel: str,
    packed: Packed | None = None,
) -> tuple[ops.Step, ...]:
    """Packs the filters for a micro-kernel. It empties `steps`, so that each is freed in turn.

    Args:
        packed: The convolutions of earlier graphs, to which this graph's are added.
    """
    fused = _fuse_stages(steps, outputs)
    steps.clear()
    for place in range(len(fused)):
        if not isinstance(filters := fused[place].operation, ops.Filters):
            continue
        key, known = (None, {}) if packed is None else (_identity(filters), packed)
        if key not in known:
            known[key] = _convolution(filters, engine, kernel)
        fused[place] = replace(fused[place], operation=known[key])
        is_large = filters.weights.size > _LARGE_WEIGHTS
        del filters
        if is_large:
            release_free_memory()
    return tuple(fused)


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


def _convolution(filters: ops.Filters, engine: Any, kernel: str) -> ops.Convolution:
    window, channels = filters.window, len(filters.weights)
    layer = engine.Convolution(
        np.ascontiguousarray(filters.weights),
        window.stride,
        window.before,
        window.dilation,
        filters.groups,
        [stage.for_engine(engine, channels) for stage in filters.stages],
        kernel,
    )
    return ops.Convolution(layer, window, channels, filters.is_pooling)


def _identity(filters: ops.Filters) -> Hashable:
    digest = hashlib.sha256(np.ascontiguousarray(filters.weights).data).digest()
    stages = tuple(
        (np.asarray(x.scale).tobytes(), np.asarray(x.shift).tobytes(), x.activation, x.slope)
        for x in filters.stages
    )
    return digest, filters.weights.shape, filters.window, filters.groups, stages
