"""Which detections are true positives: all that AP needs. See docs/formats.md."""

import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset
from detection.evaluation.matching import ANY_AREA, BITS, Matching
from detection.evaluation.matching import IOU_THRESHOLDS as IOU_THRESHOLDS
from detection.evaluation.neighbours import blocks_of
from detection.evaluation.results import Results
from detection.utils.arrays import Array
from detection.utils.errors import InputError
from detection.utils.files import atomic_path

VERSION = 1
RECALLS = np.linspace(0, 1, 101)
_SIZES = ((0.0, 32.0**2), (32.0**2, 96.0**2), (96.0**2, ANY_AREA[1]))  # small, medium and large


@dataclass(frozen=True, eq=False)
class Matches:
    """Detections within the cap, by category and then best first, as COCO ranks them.

    Images and categories are indices into the dataset's. Bit n stands for IOU_THRESHOLDS[n].
    """

    image: NDArray[np.int32]
    category: NDArray[np.int32]
    score: NDArray[np.float64]
    right: NDArray[np.uint16]
    ignored: NDArray[np.uint16]  # neither a true nor a false positive, as in a crowd
    objects: NDArray[np.int32]  # (N, 2): image and category of each object that is scored
    categories: NDArray[np.int32]  # those that are scored
    images: int
    blocks: NDArray[np.int64] | None = None  # of each image, if neighbouring ones are alike
    # Where things are, as x, y, width, height. Files of releases before 0.3.0 lack these three.
    box: NDArray[np.float32] | None = None
    object_box: NDArray[np.float32] | None = None
    object_score: NDArray[np.float64] | None = None  # of what finds it at IoU 0.5, or else -1

    @classmethod
    def of(cls, matching: Matching) -> "Matches":
        found, labels, outcomes = matching.found, matching.labels.boxes, matching.overall
        objects = np.column_stack([labels.image, labels.category])[outcomes.is_wanted]
        object_score, is_hit = np.full(len(labels), -1.0), outcomes.right & 1 == 1
        object_score[outcomes.label[is_hit]] = matching.results[is_hit, 5]
        starts, ends = np.vsplit(labels.corners[:, outcomes.is_wanted], 2)
        return cls(
            image=found.image.astype(np.int32),
            category=found.category.astype(np.int32),
            score=matching.results[:, 5].copy(),
            right=outcomes.right,
            ignored=outcomes.ignored,
            objects=objects.astype(np.int32),
            categories=np.array(matching.categories, np.int32),
            images=len(matching.dataset.samples),
            blocks=blocks_of(matching.dataset),
            box=matching.results[:, 1:5].astype(np.float32),
            object_box=np.vstack([starts, ends - starts]).T.astype(np.float32),
            object_score=object_score[outcomes.is_wanted],
        )

    @property
    def independent(self) -> "Matches":
        """The same matches with each block of alike images as one image, for resampling."""
        if (blocks := self.blocks) is None:
            return self
        objects = np.column_stack([blocks[self.objects[:, 0]], self.objects[:, 1]])
        image, count = blocks[self.image].astype(np.int32), int(blocks.max()) + 1
        return replace(self, image=image, objects=objects, images=count, blocks=None)

    def span(self, category: int) -> slice:
        return slice(*np.searchsorted(self.category, np.array([category, category + 1], np.int32)))

    def outcomes_at_iou_50(self, category: int | None = None) -> NDArray[np.float64]:
        """Returns a row per scored detection: category index, score, and 1 for a true positive."""
        rows = slice(None) if category is None else self.span(category)
        table = np.column_stack([self.category[rows], self.score[rows], self.right[rows] & 1])
        return table[self.ignored[rows] & 1 == 0]


def match_detections(
    dataset: Dataset, results: Results, categories: Collection[int], cap: int
) -> Matches:
    """Matches the detections of these categories to the dataset's objects."""
    return Matches.of(Matching(dataset, results, categories, cap))


def write_matches(path: Path, matches: Matches) -> None:
    with atomic_path(path) as partial:
        arrays = {name: x for name, x in vars(matches).items() if x is not None}
        np.savez(partial, version=VERSION, **arrays)


def read_matches(path: Path) -> Matches:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            if stored["version"] > VERSION:
                raise InputError(f"{path} was written by a later release. Upgrade yolometer.")
            arrays = {x.name: stored[x.name] for x in fields(Matches) if x.name in stored}
        return Matches(images=int(arrays.pop("images")), **arrays)
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged ({error}). Delete it: it will be recomputed from the dataset."
        ) from None


def accumulate(matching: Matching, cap: int, caps: Sequence[int]) -> tuple[Array, Array]:
    """Computes precision (IoU, recall, class, area) at `cap`, and recall (IoU, class, area, cap).

    Both are -1 where a class has no object of that size, as in the COCO libraries.
    """
    by_area = [matching.overall, *map(matching.outcomes, _SIZES)]
    categories, found = matching.categories, matching.found.category
    precision = np.full((len(BITS), len(RECALLS), len(categories), len(by_area)), -1.0)
    recall = np.full((len(BITS), len(categories), len(by_area), len(caps)), -1.0)
    for area, outcomes in enumerate(by_area):
        wanted = matching.labels.boxes.category[outcomes.is_wanted]
        for category, objects in zip(*np.unique(wanted, return_counts=True), strict=True):
            at = np.searchsorted(categories, category)
            span = slice(*np.searchsorted(found, [category, category + 1]))
            rank, is_right = matching.rank[span], outcomes.right[span] & BITS[:, None] > 0
            is_counted = (outcomes.ignored[span] & BITS[:, None] == 0) & (rank < cap)
            for level, (hits, counted) in enumerate(zip(is_right, is_counted, strict=True)):
                precision[level, :, at, area] = interpolated_precision(hits[counted], objects)
            for index, limit in enumerate(caps):
                recall[:, at, area, index] = is_right[:, rank < limit].sum(axis=1) / objects
    return precision, recall


def interpolated_precision(is_right: Array, objects: int) -> Array:
    """Computes the best precision at or beyond each of RECALLS, for detections best first."""
    kept = np.flatnonzero(is_right) + 1
    hits = np.arange(1, len(kept) + 1)
    precision = hits / (kept + np.spacing(1))  # which rounds as the libraries do
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(hits / max(objects, 1), RECALLS)]
