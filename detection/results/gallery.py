"""The examples and counts that a report lets its reader explore. It is stored as gallery.json."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, zip_longest
from pathlib import Path

import msgspec
import numpy as np

from detection.data.dataset import Dataset
from detection.data.images import size_of
from detection.evaluation.diagnosis import NOTHING, Diagnosis
from detection.evaluation.matches import Matches
from detection.processing.tiles import Tile
from detection.results.drawing import as_jpeg, fitted, visible_part
from detection.results.folder import DERIVED_FILE_FIX, GALLERY
from detection.results.slices import Slices
from detection.utils.arrays import Array
from detection.utils.errors import InputError
from detection.utils.files import read_versioned, write_text

VERSION = 1
_SIDE, _QUALITY = 416, 65
# Bytes, as in the page, and pixels to decode. They keep a report under 10 MB, and quick.
_MOST_PICTURES, _MOST_BYTES, _MOST_PIXELS = 200, 6_000_000, 600_000_000
_MOST_NEEDS, _MOST_BOXES, _BYTES_PER_BOX = 600, 400, 50
_WORST, _PER_SLICE, _PER_CLASS = 12, 3, 2
_LOWEST = 0.05  # of the slider


@dataclass(frozen=True)
class Picture:
    """An image, or a part of it. Boxes are x, y, width, height in the picture's pixels.

    An object's row adds its category, the score at which it is found, and that at which anything is
    detected there. A detection's adds its category, its score, 1 for a true positive, and the
    category of the object there. What is missing is -1.
    """

    name: str
    size: tuple[int, int]
    crop: tuple[int, int, int, int] | None  # its corners, if it is not the whole image
    jpeg: bytes
    objects: list[list[float]]
    detections: list[list[float]]
    slices: list[int]


@dataclass(frozen=True)
class Counts:
    """The objects of a class or a slice, and its true and false positives at each threshold."""

    objects: int
    true_positives: list[int]
    false_positives: list[int]


@dataclass(frozen=True)
class Gallery:
    schema: int
    threshold: float  # the run's
    thresholds: list[float]  # ascending
    overall: Counts
    classes: dict[str, Counts]  # by the number of the category
    slices: list[Counts]
    pictures: list[Picture]

    @classmethod
    def of(
        cls,
        diagnosis: Diagnosis,
        matches: Matches,
        slices: Slices,
        threshold: float,
        of_confusion: float,
    ) -> "Gallery":
        """Chooses a few examples of each slice, class and cell of the confusion matrix."""
        least = max(math.floor(100 * min(_LOWEST, threshold, of_confusion)), 1)
        thresholds = sorted({*(x / 100 for x in range(least, 100)), threshold, of_confusion})
        boxes = _Boxes.of(diagnosis, matches, thresholds[0])
        members = [np.isin(np.arange(matches.images), x.images) for x in slices.members]
        needs = _needs(boxes, members, slices, threshold, of_confusion)
        parts = _choose(boxes, needs, diagnosis.dataset)
        by_class = np.argsort(boxes.category, kind="stable")
        categories, starts = np.unique(boxes.category[by_class], return_index=True)
        return cls(
            schema=VERSION,
            threshold=threshold,
            thresholds=thresholds,
            overall=boxes.counts(thresholds),
            classes={
                str(category): boxes[rows].counts(thresholds)
                for category, rows in zip(
                    categories.tolist(), np.split(by_class, starts[1:]), strict=False
                )
            },
            slices=[boxes[is_in[boxes.image]].counts(thresholds) for is_in in members],
            pictures=_pictures(boxes, parts, members, diagnosis.dataset),
        )

    @classmethod
    def read(cls, folder: Path) -> "Gallery":
        return read_versioned(folder / GALLERY, cls, VERSION, DERIVED_FILE_FIX)

    def write(self, folder: Path) -> None:
        write_text(folder / GALLERY, json.dumps(msgspec.to_builtins(self)))


@dataclass(frozen=True)
class _Boxes:
    """A run's objects and detections in one table, by image. See `Picture` for the columns."""

    image: Array
    box: Array
    category: Array
    score: Array
    is_object: Array
    is_hit: Array
    other: Array

    @classmethod
    def of(cls, diagnosis: Diagnosis, matches: Matches, least: float) -> "_Boxes":
        assert matches.box is not None
        rows, truths, seen = diagnosis.truths(least)
        of_all = np.ones(len(seen), bool)
        objects = (
            matches.objects[:, 0], matches.object_box, matches.objects[:, 1], matches.object_score,
            of_all, ~of_all, seen,
        )  # fmt: skip
        found = (
            matches.image[rows], matches.box[rows], matches.category[rows], matches.score[rows],
            np.zeros(len(rows), bool), matches.right[rows] & 1 == 1, truths,
        )  # fmt: skip
        table = cls(*map(np.concatenate, zip(objects, found, strict=True)))  # type: ignore[arg-type]
        return table[np.argsort(table.image, kind="stable")]

    def __getitem__(self, rows: Array | slice) -> "_Boxes":
        return _Boxes(*(column[rows] for column in vars(self).values()))

    def counts(self, thresholds: Sequence[float]) -> Counts:
        def above(is_counted: Array) -> list[int]:
            scores = np.sort(self.score[is_counted])
            return (len(scores) - np.searchsorted(scores, thresholds)).tolist()

        is_wrong = ~(self.is_object | self.is_hit)
        return Counts(int(self.is_object.sum()), above(self.is_hit), above(is_wrong))

    def rows_in(self, image: int, part: Tile) -> Array:
        """Returns those whose centres are in this part of an image."""
        rows = np.arange(*np.searchsorted(self.image, np.array([image, image + 1], np.int32)))
        centres = self.box[rows, :2] + self.box[rows, 2:] / 2
        return rows[((centres >= part[:2]) & (centres <= part[2:4])).all(axis=1)]


def _needs(
    boxes: _Boxes, members: Sequence[Array], slices: Slices, threshold: float, of_confusion: float
) -> Iterator[tuple[Array, int]]:
    """Yields the rows that are examples of something, and in how many pictures some should be."""
    is_kept = boxes.score >= threshold
    is_error = np.where(boxes.is_object, ~is_kept, is_kept & ~boxes.is_hit)

    def errors_among(is_among: Array) -> Array:
        return np.flatnonzero(
            is_among & (is_error if (is_among & is_error).any() else boxes.is_object)
        )

    yield errors_among(np.ones(len(is_error), bool)), _WORST
    for _, is_in in sorted(zip(slices.rows, members, strict=False), key=lambda x: not x[0].deficit):
        yield errors_among(is_in[boxes.image]), _PER_SLICE

    is_missed, is_confident = boxes.other < of_confusion, boxes.score >= of_confusion
    rows = np.flatnonzero(np.where(boxes.is_object, is_missed, is_confident))
    truth = np.where(boxes.is_object, boxes.category, boxes.other)[rows].astype(int)
    found = np.where(boxes.is_object, NOTHING, boxes.category)[rows]
    cells = Counter(zip(truth.tolist(), found.tolist(), strict=True)).most_common(_MOST_NEEDS)
    classes = Counter(boxes.category[boxes.is_object | is_error].tolist()).most_common(_MOST_NEEDS)
    for of_class, of_cell in zip_longest(classes, cells):  # by turns, the most frequent first
        if of_class:
            yield errors_among(boxes.category == of_class[0]), _PER_CLASS
        if of_cell:
            yield rows[(truth == of_cell[0][0]) & (found == of_cell[0][1])], 1


def _choose(
    boxes: _Boxes, needs: Iterator[tuple[Array, int]], dataset: Dataset
) -> list[tuple[int, Tile]]:
    """For each need that the pictures so far leave open, adds the image that meets it best."""
    parts: list[tuple[int, Tile]] = []
    picture_of, pixels = np.full(len(boxes.image), -1), 0
    is_usable = np.array([not sample.fault for sample in dataset.samples])
    for rows, wanted in needs:
        for _ in range(wanted - np.count_nonzero(np.unique(picture_of[rows]) >= 0)):
            unseen = rows[(picture_of[rows] < 0) & is_usable[boxes.image[rows]]]
            if not len(unseen):
                break
            image = int(np.bincount(boxes.image[unseen]).argmax())
            size, own = dataset.samples[image].size, unseen[boxes.image[unseen] == image]
            pixels += 0 if image in dict(parts) else math.prod(size)
            if len(parts) >= _MOST_PICTURES or (pixels > _MOST_PIXELS and parts):
                return parts
            part = visible_part(size, boxes.box[own], _SIDE)
            shown = own if part.size == size else own[:0]  # a box may lie outside its image
            picture_of[np.append(boxes.rows_in(image, part), shown)] = len(parts)
            if (image, part) not in parts:
                parts.append((image, part))
    return parts


def _pictures(
    boxes: _Boxes, parts: Sequence[tuple[int, Tile]], members: Sequence[Array], dataset: Dataset
) -> list[Picture]:
    """Reads each image once. Returns the pictures in their order, as many as fit."""
    pictures = {}
    for image, own in groupby(sorted(parts), key=lambda pair: pair[0]):
        sample = dataset.samples[image]
        slices = [number for number, is_in in enumerate(members) if is_in[image]]
        with suppress(InputError):  # a results file can be scored without the images
            pixels = sample.read()
            size = size_of(pixels)
            for _, chosen in own:
                # Labels need not state an image's size, and a results file is scored without it.
                part = chosen if size == sample.size else Tile(0, 0, *size)
                scaled, scale = fitted(part.of(pixels), (_SIDE, _SIDE))
                pictures[image, chosen] = Picture(
                    sample.name,
                    size_of(scaled),
                    None if part.size == size else part[:4],
                    as_jpeg(scaled, _QUALITY),
                    *_rows(boxes[boxes.rows_in(image, part)], part, scale),
                    slices,
                )
            del pixels  # before the next is read
    ordered = [pictures[x] for x in parts if x in pictures]
    sizes = [4 / 3 * len(x.jpeg) + _BYTES_PER_BOX * len(x.objects + x.detections) for x in ordered]
    return ordered[: np.searchsorted(np.cumsum(sizes), _MOST_BYTES)]


def _rows(boxes: _Boxes, part: Tile, scale: float) -> tuple[list[list[float]], list[list[float]]]:
    places = ((boxes.box.astype(float) - (*part[:2], 0, 0)) * scale).round(1)
    objects = np.column_stack([places, boxes.category, boxes.score, boxes.other])
    found = np.column_stack([places, boxes.category, boxes.score, boxes.is_hit, boxes.other])
    return objects[boxes.is_object].tolist(), found[~boxes.is_object][:_MOST_BOXES].tolist()
