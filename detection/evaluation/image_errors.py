"""Each image's true positives, false positives and false negatives at one threshold."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset, Id
from detection.evaluation.matches import Matches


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
