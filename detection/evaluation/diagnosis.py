"""What a detector gets wrong: kinds of error, confused classes, and each image's mistakes."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Annotation, Dataset, Id
from detection.evaluation.error_types import ErrorCost, losses
from detection.evaluation.matches import Matches
from detection.evaluation.matching import IOU_THRESHOLDS, UNMATCHED, Matching, assign
from detection.evaluation.overlaps import Overlaps
from detection.evaluation.results import Results
from detection.utils.arrays import Array

NOTHING = -1  # in place of a category


@dataclass(frozen=True, slots=True)
class ImageErrors:
    """A row of images.csv, at IoU 0.5. Precision and recall are None where they are 0 / 0."""

    image_id: Id
    file_name: str
    objects: int
    true_positives: int
    false_positives: int
    false_negatives: int
    precision: float | None
    recall: float | None
    threshold: float

    @property
    def errors(self) -> int:
        return self.false_positives + self.false_negatives


def count_by_image(matches: Matches, threshold: float) -> NDArray[np.int64]:
    """Returns (3, images): the true positives, false positives and false negatives."""
    rows = np.flatnonzero((matches.score >= threshold) & (matches.ignored & 1 == 0))
    kept, hits, objects = (
        np.bincount(images, minlength=matches.images)
        for images in (
            matches.image[rows],
            matches.image[rows[matches.right[rows] & 1 == 1]],
            matches.objects[:, 0],
        )
    )
    return np.stack([hits, kept - hits, objects - hits])


def image_errors(dataset: Dataset, matches: Matches, threshold: float) -> list[ImageErrors]:
    """Returns a row for each image, in the dataset's order."""
    counts = count_by_image(matches, threshold).T.tolist()
    return [
        ImageErrors(
            sample.id,
            sample.name,
            tp + fn,
            tp,
            fp,
            fn,
            precision=tp / (tp + fp) if tp + fp else None,
            recall=tp / (tp + fn) if tp + fn else None,
            threshold=threshold,
        )
        for sample, (tp, fp, fn) in zip(dataset.samples, counts, strict=True)
    ]


@dataclass
class Verdicts:
    """One image's matched and unmatched objects and detections, at IoU 0.5.

    `right` holds the true positives and `wrong` the false positives, as rows of `Results`. `missed`
    holds the false negatives.
    """

    found: list[Annotation] = field(default_factory=list)
    missed: list[Annotation] = field(default_factory=list)
    right: list[list[float]] = field(default_factory=list)
    wrong: list[list[float]] = field(default_factory=list)


class Diagnosis:
    """Analyses a detector's errors at IoU 0.5. What AP ignores is no error here either."""

    def __init__(
        self, dataset: Dataset, results: Results, categories: Collection[int], cap: int
    ) -> None:
        self._matching = Matching(dataset, results, categories, cap)
        self.dataset = dataset

    def losses(self) -> list[ErrorCost]:
        return losses(self._matching)

    def confusion(self, threshold: float) -> list[tuple[int, int, int]]:
        """Returns the confusion matrix's non-zero cells: true category, detected one, count."""
        matching, (rows, truths, seen) = self._matching, self.truths(threshold)
        missed = matching.labels.boxes.category[matching.overall.is_wanted][seen < 0]
        counts = Counter(zip(truths.tolist(), matching.found.category[rows].tolist(), strict=True))
        counts.update((category, NOTHING) for category in missed.tolist())
        order = sorted(counts, key=lambda cell: [(index == NOTHING, index) for index in cell])
        return [(*cell, counts[cell]) for cell in order]

    def truths(self, threshold: float) -> tuple[Array, Array, Array]:
        """Matches detections to objects whatever their classes, for the confusion matrix.

        Returns:
            The detections' rows in `Matches`, and the category of each one's object or NOTHING.
            Then for each object, the score of its detection or -1.
        """
        matching, rows = self._matching, self._shown(threshold)
        rows = rows[np.argsort(-matching.results[rows, 5], kind="stable")]
        found, objects = matching.found[rows], matching.labels.boxes[matching.overall.is_wanted]
        pairs, is_wanted = Overlaps.of(found, objects, 0.5), np.ones(len(objects), bool)
        paired, taken = assign(pairs, found.image, IOU_THRESHOLDS[:1], is_wanted, ~is_wanted)
        paired, labels = paired[taken[:, 0] != UNMATCHED], taken[taken != UNMATCHED]
        truths, seen = np.full(len(found), NOTHING), np.full(len(objects), -1.0)
        truths[paired], seen[labels] = objects.category[labels], matching.results[rows[paired], 5]
        return rows, truths, seen

    def verdicts(self, threshold: float, images: Sequence[int]) -> dict[int, Verdicts]:
        """Matches detections to objects in these images, without crowds or difficult objects."""
        matching, outcomes, rows = self._matching, self._matching.overall, self._shown(threshold)
        verdicts = {index: Verdicts() for index in images}
        for row in rows[np.isin(matching.found.image[rows], images)]:
            verdict, box = verdicts[matching.found.image[row]], matching.results[row].tolist()
            (verdict.right if outcomes.right[row] & 1 else verdict.wrong).append(box)
        labels = [label for sample in matching.dataset.samples for label in sample.annotations]
        taken, image = set(outcomes.label[rows].tolist()), matching.labels.boxes.image
        for index in np.flatnonzero(outcomes.is_wanted & np.isin(image, images)).tolist():
            verdict = verdicts[image[index]]
            (verdict.found if index in taken else verdict.missed).append(labels[index])
        return verdicts

    def _shown(self, threshold: float) -> Array:
        """Returns the rows of the true and false positives that score at least this much."""
        matching = self._matching
        is_counted = matching.overall.ignored & 1 == 0
        return np.flatnonzero(is_counted & (matching.results[:, 5] >= threshold))


def most_mistaken(matches: Matches, threshold: float) -> list[int]:
    """Returns the images with false negatives or false positives at IoU 0.5, the worst first."""
    mistakes = count_by_image(matches, threshold)[1:].sum(axis=0)
    return [index for index in np.argsort(-mistakes, kind="stable").tolist() if mistakes[index]]
