"""What the four numbers of a label's box mean, and telling that from the boxes themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from detection.data.images import inspect_image
from detection.data.inventory import Entry
from detection.structures import Size
from detection.utils.errors import InputError, counted, notify

BoxFormat = Literal["xywh", "xyxy", "cxcywh"]
Box = tuple[float, float, float, float]
_Array = NDArray[np.float64]
_Mask = NDArray[np.bool_]

IN_WORDS: dict[BoxFormat, str] = {
    "xywh": "top left and size (x, y, width, height)",
    "xyxy": "corners (x1, y1, x2, y2)",
    "cxcywh": "centre and size (x, y, width, height)",
}
_FAR, _SLIGHTLY = 0.1, 0.01  # fractions of a box's side that lie outside its image
_MOST_OPENED = 200  # images whose size no label states
_CHANCE = 1e-4


def to_xywh(numbers: Sequence[float], box_format: BoxFormat) -> Box:
    x, y, third, fourth = numbers
    if box_format == "xyxy":
        return x, y, third - x, fourth - y
    if box_format == "cxcywh":
        return x - third / 2, y - fourth / 2, third, fourth
    return x, y, third, fourth


@dataclass
class WrittenBoxes:
    """The boxes of a whole dataset as they are written, so that no subset decides otherwise."""

    numbers: list[Sequence[float]] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)  # the image of each box
    # For each of the first boxes: the formats that agree with its outline or area, if it has one.
    confirmations: list[set[BoxFormat]] = field(default_factory=list)

    def add(self, entry: Entry, numbers: Sequence[float]) -> None:
        self.entries.append(entry)
        self.numbers.append(numbers)


def infer_box_format(
    source: object, boxes: WrittenBoxes, usual: BoxFormat, others: Sequence[BoxFormat]
) -> BoxFormat:
    """Returns `usual`, the label format's own, unless the boxes show that it is one of `others`.

    Raises InputError if they speak against `usual` without settling the matter.
    """
    if not boxes.numbers:
        return usual
    for name in (usual, *others):
        if sum(name in agreed for agreed in boxes.confirmations) > 0.8 * len(boxes.confirmations):
            reason = "only then do they match their outlines or areas"
            return usual if name == usual else _taken(source, name, usual, reason)

    numbers, sizes = np.array(boxes.numbers), _sizes(boxes.entries)
    misfits = {name: _misfits(numbers, sizes, name, _FAR) for name in (usual, *others)}
    telling = ~np.all(list(misfits.values()), axis=0)  # the others are faulty in any format
    counts = {name: int(misfit[telling].sum()) for name, misfit in misfits.items()}
    wrong, total = counts[usual], len(numbers)
    fitting = [name for name in others if wrong and counts[name] <= wrong / 20]
    reason = f"{wrong:,} of {counted(total, 'box', 'boxes')} would not fit in the image"
    for name in fitting:
        # Few boxes pass for corners by chance, but most small ones fit if they are just shifted.
        is_corners = name == "xyxy"
        is_alone = len(fitting) == 1 or (is_corners and _are_ordered_by_design(numbers[telling]))
        if is_alone and wrong >= max(3 if is_corners else 8, total / 4):
            return _taken(source, name, usual, f"otherwise {reason}")
        if is_corners:
            is_suspect = wrong >= total / 10
        else:
            is_suspect = wrong >= min(max(2, total / 2), max(8, total / 50))
        if is_suspect:
            raise _undecided(source, name, usual, reason)
    if "xyxy" in others and (sign := _sign_of_corners(numbers, sizes, boxes.entries, usual)):
        raise _undecided(source, "xyxy", usual, sign)
    return usual


def _sizes(entries: Sequence[Entry]) -> _Array:
    """Returns the size of each box's image in the box's units, or infinity if it is unknown."""
    opened: dict[int, Size | None] = {}
    sizes = []
    for entry in entries:
        size = Size(1, 1) if entry.in_fractions else entry.size
        if size is None and id(entry) not in opened and len(opened) < _MOST_OPENED:
            opened[id(entry)] = _size_on_disk(entry)
        sizes.append(size or opened.get(id(entry)) or (np.inf, np.inf))
    return np.array(sizes, np.float64)


def _size_on_disk(entry: Entry) -> Size | None:
    try:
        header = inspect_image(entry.path, needs_pixels=False)
    except InputError:  # the check before a run reports it
        return None
    return header.size if header.is_certain else Size(max(header.size), max(header.size))


def _misfits(numbers: _Array, sizes: _Array, box_format: BoxFormat, overhang: float) -> _Mask:
    """Marks the boxes that have no area, or more than `overhang` of a side outside the image."""
    box = np.stack(to_xywh(list(numbers.T), box_format), axis=1)
    start, sides = box[:, :2], box[:, 2:]
    outside = np.maximum(-start, start + sides - sizes)
    return np.asarray(((sides <= 0) | (outside > overhang * sides)).any(axis=1))


def _are_ordered_by_design(numbers: _Array) -> bool:
    """Tests whether the last two numbers exceed the first two more often than chance explains.

    They always do for large objects too, but then they also do with another box's first two.
    """
    distinct = np.unique(numbers, axis=0)
    ordered = (distinct[:, 2:] > distinct[:, :2]).all(axis=1)
    if ordered.mean() < 0.98:
        return False
    some = distinct[:: len(distinct) // 500 + 1]
    by_chance = (some[:, None, 2:] > some[None, :, :2]).all(axis=2).mean()
    return bool(by_chance < 0.7 and by_chance ** ordered.sum() < _CHANCE)


def _sign_of_corners(
    numbers: _Array, sizes: _Array, entries: Sequence[Entry], usual: BoxFormat
) -> str | None:
    """Looks for corners where they mostly fit in the image as they are, or in single images."""
    as_corners = ~_misfits(numbers, sizes, "xyxy", _SLIGHTLY)
    if as_corners.mean() >= 0.98:
        if _are_ordered_by_design(numbers):
            return "every width and height would exceed the box's x and y"
        outside = _misfits(numbers, sizes, usual, _SLIGHTLY).sum()
        if outside >= min(max(2, len(numbers) / 2), max(8, len(numbers) / 3)):
            return f"{outside:,} of the {len(numbers):,} boxes would reach outside the image"
    _, first, image = np.unique(list(map(id, entries)), return_index=True, return_inverse=True)
    counts, far = np.bincount(image), np.bincount(image, _misfits(numbers, sizes, usual, _FAR))
    is_suspect = (np.bincount(image, as_corners) == counts) & (far >= np.maximum(3, counts / 2))
    if is_suspect.any():
        name = entries[first[is_suspect].min()].name
        return f"most boxes of {name} would not fit in the image. If files differ, convert them"
    return None


def _taken(source: object, name: BoxFormat, usual: BoxFormat, reason: str) -> BoxFormat:
    notify(
        f"{source}: the boxes are read as {IN_WORDS[name]}, not as {IN_WORDS[usual]}: {reason}. "
        "`dataset.box_format` overrules this."
    )
    return name


def _undecided(source: object, name: BoxFormat, usual: BoxFormat, reason: str) -> InputError:
    return InputError(
        f"{source}: the boxes may be written as {IN_WORDS[name]}. Read as {IN_WORDS[usual]}, "
        f"{reason}. Set `dataset.box_format {name}`, or `dataset.box_format {usual}` if they are "
        "right as they are."
    )
