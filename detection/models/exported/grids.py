"""Whether the boxes of a dense head lie where their grid cells do."""

from functools import lru_cache

import numpy as np

from detection.config.options import BOX_FORMATS
from detection.processing.layouts import GRID_STRIDES, cell_count, corners_of
from detection.structures import Size
from detection.utils.arrays import Array

PYRAMIDS = (GRID_STRIDES, (*GRID_STRIDES, 64), (4, *GRID_STRIDES))  # with a P6 or a P2 level
_ALL_PYRAMIDS = (*PYRAMIDS, (*GRID_STRIDES, 64, 128), (16, 32))
_NEAR = 0.12  # of the input's side. Boxes that ignore their cells are a quarter to a third away


def is_dense(rows: int, size: Size) -> bool:
    """Tells whether a table has a row for each cell of a feature pyramid, or for each anchor."""
    return bool(_cell_centres(rows, size))


def distances_from_cells(boxes: Array, size: Size) -> dict[str, float]:
    """Returns the mean distance of the boxes' centres from their cells, if read in each format.

    The boxes are (N, 4) in pixels, and a distance is a fraction of the input's sides. The result is
    empty for a table that is not dense.
    """
    if not (orders := _cell_centres(len(boxes), size)):
        return {}
    distances = {}
    for name in BOX_FORMATS:
        corners = corners_of(boxes.astype(np.float32), name)
        centres = (corners[:, :2] + corners[:, 2:]) / (2 * np.array(size, np.float32))
        distances[name] = min(float(abs(centres - cells).mean()) for cells in orders)
    return distances


def follows_cells(distances: dict[str, float]) -> bool:
    return min(distances.values(), default=1) < _NEAR


@lru_cache(4)
def _cell_centres(rows: int, size: Size) -> list[Array]:
    """Each row's cell, in fractions of the input, for every usual order of that many rows."""
    orders = []
    for strides in _ALL_PYRAMIDS:
        if (anchors := rows / cell_count(size, strides)) not in (1, 3):
            continue
        shapes = [(-(-size.height // x), -(-size.width // x)) for x in strides]
        levels = [(np.indices(x).reshape(2, -1).T[:, ::-1] + 0.5) / x[::-1] for x in shapes]
        by_anchor = [np.tile(x, (int(anchors), 1)) for x in levels]
        by_cell = [x.repeat(int(anchors), axis=0) for x in levels]
        for parts in [by_anchor, by_cell][: 1 + (anchors > 1)]:
            orders += [np.concatenate(parts[::step], dtype=np.float32) for step in (1, -1)]
    return orders
