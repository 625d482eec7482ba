"""Which detections are true positives: all that AP needs. See docs/formats.md."""

import zipfile
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset
from detection.errors import InputError
from detection.evaluation.coco_api import CocoApi
from detection.evaluation.results import Results
from detection.files import atomic_path

VERSION = 1
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_BITS = 1 << np.arange(len(IOU_THRESHOLDS))


@dataclass(frozen=True, eq=False)
class Matches:
    """Detections within the cap, by category and then best first, as COCO ranks them.

    Images and categories are indices into the dataset's. Bit n stands for IOU_THRESHOLDS[n].
    """

    image: NDArray[np.int32]
    category: NDArray[np.int32]
    score: NDArray[np.float64]
    right: NDArray[np.uint16]
    ignored: NDArray[np.uint16]  # matched with a crowd or a difficult object
    objects: NDArray[np.int32]  # (N, 2): image and category of each object that is scored
    categories: NDArray[np.int32]  # those that are scored
    images: int

    def span(self, category: int) -> slice:
        return slice(*np.searchsorted(self.category, np.array([category, category + 1], np.int32)))

    def outcomes_at_iou_50(self, category: int | None = None) -> NDArray[np.float64]:
        """Returns a row per scored detection: category index, score, and 1 for a true positive."""
        rows = slice(None) if category is None else self.span(category)
        table = np.column_stack([self.category[rows], self.score[rows], self.right[rows] & 1])
        return table[self.ignored[rows] & 1 == 0]


def match_detections(dataset: Dataset, results: Results, api: CocoApi, cap: int) -> Matches:
    images = len(dataset.samples)
    cells = results[:, 6].astype(int) * images + results[:, 0].astype(int)
    kept = _are_within_cap(cells, results[:, 5], cap) & np.isin(results[:, 6], api.categories)
    annotations = [
        (index, label.category, label.counts)
        for index, sample in enumerate(dataset.samples)
        for label in sample.annotations
    ]
    truth = np.array(annotations, int).reshape(-1, 3)
    # Most detections are of a class that their image lacks. Only the others need matching.
    contested = np.flatnonzero(kept & np.isin(cells, truth[:, 1] * images + truth[:, 0]))
    evaluation = api.match(
        results[contested], areaRng=[[0, 1e10]], areaRngLbl=["all"], maxDets=[cap]
    )
    right, ignored = np.zeros((2, len(results)), np.uint16)
    for cell in filter(None, evaluation.evalImgs):
        if len(cell["dtIds"]):
            rows = contested[np.array(cell["dtIds"]) - 1]
            if any(map(any, cell["dtIgnore"])):
                ignored[rows] = _BITS @ np.array(cell["dtIgnore"], bool)
            right[rows] = _BITS @ np.array(cell["dtMatches"], bool)

    rows = np.flatnonzero(kept)
    for key in (results[:, 0].astype(np.int32), -results[:, 5], results[:, 6].astype(np.int32)):
        rows = rows[key[rows].argsort(kind="stable")]
    scored = truth[(truth[:, 2] == 1) & np.isin(truth[:, 1], api.categories)]
    return Matches(
        image=results[rows, 0].astype(np.int32),
        category=results[rows, 6].astype(np.int32),
        score=results[rows, 5],
        right=(right & ~ignored)[rows],
        ignored=ignored[rows],
        objects=scored[:, :2].astype(np.int32),
        categories=np.array(api.categories, np.int32),
        images=images,
    )


def _are_within_cap(
    cells: NDArray[np.int64], scores: NDArray[np.float64], cap: int
) -> NDArray[np.bool_]:
    """Whether each detection is among the best `cap` of its image and category."""
    distinct, counts = np.unique(cells, return_counts=True)
    crowded = np.flatnonzero(np.isin(cells, distinct[counts > cap]))
    crowded = crowded[np.lexsort((-scores[crowded], cells[crowded]))]
    within = np.ones(len(cells), bool)
    within[crowded] = (
        np.arange(len(crowded)) - np.searchsorted(cells[crowded], cells[crowded]) < cap
    )
    return within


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
