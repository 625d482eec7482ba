"""Tables of runs, from which the engine rearranges arrays (see kernels/gather.hpp).

A row is: source, first element there, step there, first element of the result, step there, count.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

SOURCE_SHIFT = 40  # an element's address is its source's number, shifted, plus its place there
Runs = NDArray[np.int32]
_SPAN, _FEWEST = 4096, 16  # the floats that a run reaches over stay in the first-level cache
_SHORT = 8


def transposing_runs(batch: int, pixels: int, channels: int, *, to_planes: bool) -> Runs:
    """Between (batch, pixels, channels) and (batch, channels, pixels)."""
    length = max(_SPAN // channels, _FEWEST)
    image, first, channel = np.ogrid[:batch, :pixels:length, :channels]
    in_map = (image * pixels + first) * channels + channel, channels
    in_planes = (image * channels + channel) * pixels + first, 1
    places = (*in_map, *in_planes) if to_planes else (*in_planes, *in_map)
    return _table(0, *places, np.minimum(pixels - first, length))


def gathering_runs(addresses: NDArray[np.int64]) -> Runs:
    """Fills a dense array with the elements that have these addresses."""
    flat, columns = addresses.ravel(), addresses.shape[-1]
    first, count, step = _progressions(flat)
    start, to, to_step = flat[first], first, 1
    if len(first) * _SHORT > flat.size:  # the columns may have longer runs, as those of Focus do
        turned, rows = flat.reshape(-1, columns).T.ravel(), flat.size // columns
        if len((other := _progressions(turned, rows))[0]) < len(first):
            first, count, step = other
            start, to, to_step = turned[first], first % rows * columns + first // rows, columns

    length = np.maximum(_SPAN // np.maximum(np.abs(step), to_step), _FEWEST)
    pieces = -(-count // length)
    run = np.repeat(np.arange(len(first)), pieces)
    skipped = (np.arange(len(run)) - (np.cumsum(pieces) - pieces)[run]) * length[run]
    step, count = step[run], np.minimum(count[run] - skipped, length[run])
    start, to = start[run] + skipped * step, to[run] + skipped * to_step
    # Runs that share cache lines follow each other, on the side where they are spread out.
    is_spread = (np.abs(step) > to_step) & (count > 2)
    order = np.argsort(np.where(is_spread, start, to - flat.size), kind="stable")
    source, place = np.divmod(start, 1 << SOURCE_SHIFT)
    return _table(source, place, step, to, to_step, count)[order]


def _progressions(addresses: NDArray[np.int64], row: int = 0) -> tuple[NDArray[np.int64], ...]:
    """Cuts into evenly spaced runs within one source and `row`: their starts, lengths and steps."""
    steps = np.diff(addresses, append=addresses[-1])
    is_changed = np.zeros(len(steps) + 2, bool)
    np.not_equal(steps[1:], steps[:-1], out=is_changed[3:])
    # A run ends where the step changes. The next change is then only that of the next run's start.
    ends = is_changed[2:] & ~(is_changed[1:-1] & ~is_changed[:-2])
    ends |= (steps >= 1 << 31) | (steps <= -(1 << 31))
    ends[row - 1 :: row or len(ends)] = True
    last = np.flatnonzero(ends)
    count = np.diff(last, prepend=-1)
    first = last - count + 1
    return first, count, np.where(count > 1, steps[first], 1)


def _table(*columns: Any) -> Runs:
    return np.stack(np.broadcast_arrays(*columns), axis=-1).reshape(-1, 6).astype(np.int32)
