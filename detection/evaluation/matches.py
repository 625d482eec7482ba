"""Which detections are true positives: all that AP needs. See docs/formats.md."""

import zipfile
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset
from detection.errors import InputError
from detection.evaluation.matching import IOU_THRESHOLDS as IOU_THRESHOLDS
from detection.evaluation.matching import Matching
from detection.evaluation.results import Results
from detection.files import atomic_path

VERSION = 1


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

    @classmethod
    def of(cls, matching: Matching) -> "Matches":
        found, labels, outcomes = matching.found, matching.labels.boxes, matching.overall
        objects = np.column_stack([labels.image, labels.category])[outcomes.is_wanted]
        return cls(
            image=found.image.astype(np.int32),
            category=found.category.astype(np.int32),
            score=matching.results[:, 5].copy(),
            right=outcomes.right,
            ignored=outcomes.ignored,
            objects=objects.astype(np.int32),
            categories=np.array(matching.categories, np.int32),
            images=len(matching.dataset.samples),
        )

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
        np.savez(partial, version=VERSION, **vars(matches))


def read_matches(path: Path) -> Matches:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            if stored["version"] > VERSION:
                raise InputError(f"{path} was written by a later release. Upgrade yolometer.")
            arrays = {field.name: stored[field.name] for field in fields(Matches)}
        return Matches(images=int(arrays.pop("images")), **arrays)
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged ({error}). Delete it: it will be recomputed from the dataset."
        ) from None
