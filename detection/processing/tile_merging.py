"""Merging the detections of an image's tiles, so that each object has one whole box.

1. A box that a tile's inner edge cuts is only a piece. Pieces that agree where their tiles overlap
   are joined, until every cut is continued. Other pieces are dropped.
2. A box from a coarse level loses confidence if it is small there: a finer level sees it better.
3. Of the boxes that show one object, the best is kept.

No box is ever changed or removed by a weaker one. So detecting at a threshold gives what detecting
at a lower one and filtering gives, and a measured threshold holds when it is deployed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from detection.evaluation.overlaps import Boxes, Overlaps, cells
from detection.processing.tiles import Tile
from detection.structures import Detections, Size, Tiling
from detection.utils.arrays import Array

# These two are fractions of a tile's side. benchmarks/tiles.py measures what they achieve.
_AT_EDGE = 0.008  # a box this near an edge is cut by it
_FULLY_TRUSTED = 0.15  # the size at which a box from a coarse level keeps its score
_THINNEST = 12  # pixels of that level. A thinner box is too inexact to be told from a finer one
_SAME_PIECE = 0.5  # the IoU of two pieces, within what both of their tiles show
_INSIDE, _FILLED = 0.8, 0.7  # of a finer box in a coarse one, and of that by several such
_OUTWARD = np.array([-1, -1, 1, 1])


@dataclass(frozen=True)
class _Candidates:
    """Boxes of one image, with the tile that each is from."""

    boxes: Array  # (N, 4): x1, y1, x2, y2
    scores: Array
    labels: Array
    tile: Array  # its number. A box that was joined from pieces has a number of its own
    frame: Array  # (N, 4): that tile's corners
    scale: Array

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Array) -> "_Candidates":
        return _Candidates(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: "_Candidates") -> "_Candidates":
        columns = zip(vars(self).values(), vars(other).values(), strict=True)
        return _Candidates(*map(np.concatenate, columns))

    def best_first(self) -> "_Candidates":
        """Of equal scores, the finer level's comes first. Its edges are more exact."""
        return self[np.lexsort((self.tile < 0, self.scale, -self.scores))]

    def pairs(self, cell: float) -> Overlaps:
        """Finds the boxes of one class from different tiles that intersect. `first` is the later.

        Only boxes in one cell of a grid are compared, so the time is linear in the image's area.
        """
        low, high = np.hsplit((self.boxes // cell).astype(np.int64), 2)
        across, down = (high - low + 1).T
        rows = np.arange(len(self)).repeat(across * down)
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        where = low[rows] + np.column_stack([places % across[rows], places // across[rows]])
        groups = cells(where @ [1 << 14, 1], self.labels[rows])
        boxes = self.boxes[rows]
        listed, parts = Boxes(groups, self.labels[rows], boxes.T.copy(), _areas(boxes)), []
        for part in Overlaps.parts(listed, listed):
            first, second = rows[part.first], rows[part.second]
            kept = np.flatnonzero((first > second) & (self.tile[first] != self.tile[second]))
            # A pair counts in the first cell that the two share.
            shared = np.maximum(low[first[kept]], low[second[kept]])
            kept = kept[(shared == where[part.first[kept]]).all(axis=1)]
            rest = part.iou, part.inside, part.is_same_class
            parts.append(Overlaps(first, second, *rest)[kept])
        return Overlaps.joined(parts)


def merge_tiles(found: Mapping[Tile, Detections], image: Size, tiling: Tiling) -> Detections:
    """Merges detections that are in the whole image's pixels. The result is best first."""
    counts, side = [len(detections) for detections in found.values()], max(tiling.size)
    tiles = np.array(list(found), float).repeat(counts, axis=0)
    boxes, scores, labels = (
        np.concatenate([getattr(detections, name) for detections in found.values()])
        for name in ("boxes", "scores", "labels")
    )
    boxes = boxes.clip(np.tile(tiles[:, :2], 2), np.tile(tiles[:, 2:4], 2))
    numbers = np.arange(len(found)).repeat(counts)
    every = _Candidates(boxes, scores, labels, numbers, tiles[:, :4], tiles[:, 4]).best_first()

    is_inner = every.frame != (0, 0, *image)
    is_cut = is_inner & (abs(every.boxes - every.frame) <= _margins(every, side))
    is_piece = is_cut.any(axis=1)
    joined = _joined(every[is_piece], is_cut[is_piece], side)
    whole = _weighted(every[~is_piece] + joined, side).best_first()
    kept = whole[_survivors(whole, tiling.merge_iou, side)]
    return Detections(kept.boxes.astype(np.float32), kept.scores.astype(np.float32), kept.labels)


@dataclass
class _Object:
    """Pieces that have been joined."""

    pieces: list[int]
    tiles: set[int]
    open_sides: set[tuple[int, int]]  # a piece, and a cut side that no other piece continues
    is_whole: bool = False


def _joined(pieces: _Candidates, is_cut: Array, side: int) -> _Candidates:
    """Joins pieces, the best first. An object has the score of the piece that makes it whole."""
    pairs = pieces.pairs(side)
    pairs = pairs[pieces.scale[pairs.first] == pieces.scale[pairs.second]]
    agreement = _agreement(pieces[pairs.first], pieces[pairs.second], side)
    order = np.lexsort((-agreement, -pieces.scores[pairs.first]))
    pairs, agree = pairs[order], agreement[order] > 0

    objects = {
        row: _Object([row], {pieces.tile[row]}, {(row, x) for x in range(4) if is_cut[row, x]})
        for row in np.union1d(pairs.first, pairs.second).tolist()
    }
    later, earlier = pieces[pairs.first], pieces[pairs.second]
    continued = _continues(earlier, later), _continues(later, earlier)
    links = pairs.first, pairs.second, agree, *continued
    rows, boxes = [], []
    for row, other, agrees, of_row, of_other in zip(*(x.tolist() for x in links), strict=True):
        part, union = objects[row], objects[other]
        if part is not union:
            if not (agrees and part.tiles.isdisjoint(union.tiles)):  # one piece from each tile
                continue
            union.pieces += part.pieces
            union.tiles |= part.tiles
            union.open_sides |= part.open_sides
            union.is_whole |= part.is_whole
            objects |= dict.fromkeys(part.pieces, union)
        union.open_sides -= {(row, x) for x in range(4) if of_row[x]}
        union.open_sides -= {(other, x) for x in range(4) if of_other[x]}
        if not (union.is_whole or union.open_sides):
            union.is_whole = True
            rows.append(row)
            boxes.append(_union(pieces.boxes[union.pieces]))
    last, corners = pieces[np.array(rows, int)], np.reshape(boxes, (-1, 4))
    numbers = -1 - np.arange(len(rows))
    return _Candidates(corners, last.scores, last.labels, numbers, corners, last.scale)


def _agreement(a: _Candidates, b: _Candidates, side: int) -> Array:
    """Returns two pieces' IoU within what both tiles show, or 0 if they are not of one object.

    Of a round or slanted object, one tile may hold only a narrow end. So it is also enough that
    both pieces cross the overlap, and one lies within the other there.
    """
    shared = _intersection(a.frame, b.frame)
    first, second = _intersection(a.boxes, shared), _intersection(b.boxes, shared)
    common = _intersection(first, second)
    both, areas = _areas(common), np.array([_areas(first), _areas(second)])
    iou = both / np.maximum(areas.sum(axis=0) - both, 1e-9)
    is_at_edge = abs(common - shared) <= _margins(a, side)
    crosses = (is_at_edge[:, :2] & is_at_edge[:, 2:]).any(axis=1)
    return iou * ((iou > _SAME_PIECE) | (crosses & (both > _INSIDE * areas.min(axis=0))))


def _continues(neighbours: _Candidates, pieces: _Candidates) -> Array:
    """Tells for each side of a piece whether the neighbour's tile shows what lies beyond it."""
    covers = neighbours.frame * _OUTWARD >= pieces.boxes * _OUTWARD
    spans = (covers[:, :2] & covers[:, 2:])[:, [1, 0, 1, 0]]
    return spans & (neighbours.frame * _OUTWARD > pieces.frame * _OUTWARD)


def _margins(found: _Candidates, side: int) -> Array:
    return max(_AT_EDGE * side, 1) * found.scale[:, None]


def _weighted(found: _Candidates, side: int) -> _Candidates:
    sides = (found.boxes[:, 2:] - found.boxes[:, :2]) / found.scale[:, None]
    size, is_finest = np.sqrt(sides.prod(axis=1)) / side, found.scale == 1
    weights = np.where(is_finest, 1, np.sqrt(np.minimum(size / _FULLY_TRUSTED, 1)))
    weighted = _Candidates(**vars(found) | {"scores": found.scores * weights})
    return weighted[is_finest | (sides.min(axis=1) >= _THINNEST)]


def _survivors(found: _Candidates, merge_iou: float, side: int) -> Array:
    """Removes duplicates, and coarse boxes around what a finer level shows to be several objects.

    Boxes of one tile never remove each other: the model has already told them apart.
    """
    pairs, areas = found.pairs(side), _areas(found.boxes)
    is_duplicate = pairs.iou > merge_iou
    is_member = found.scale[pairs.first] > found.scale[pairs.second]
    is_member &= pairs.inside * areas[pairs.first] > _INSIDE * areas[pairs.second]
    rows = np.flatnonzero(is_duplicate | is_member)
    rows = rows[np.argsort(pairs.first[rows], kind="stable")]
    later, earlier, duplicates = (
        x[rows].tolist() for x in (pairs.first, pairs.second, is_duplicate)
    )
    is_kept = [True] * len(found)
    for start, stop in pairwise(np.flatnonzero(np.diff(later, prepend=-1, append=-1)).tolist()):
        row, rivals = later[start], [at for at in range(start, stop) if is_kept[earlier[at]]]
        if any(duplicates[at] for at in rivals):
            is_kept[row] = False
        elif len(rivals) > 1:
            union = _union(found.boxes[[earlier[at] for at in rivals]])
            is_kept[row] = _areas(union) <= _FILLED * areas[row]
    return np.array(is_kept, bool)


def _union(boxes: Array) -> Array:
    return (boxes * _OUTWARD).max(axis=0) * _OUTWARD


def _intersection(a: Array, b: Array) -> Array:
    return np.minimum(a * _OUTWARD, b * _OUTWARD) * _OUTWARD


def _areas(boxes: Array) -> Array:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(axis=-1)
