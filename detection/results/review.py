"""Which images fail and which labels look wrong. It is stored as review.json, and as CSV files."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from operator import attrgetter
from pathlib import Path

from detection.data.dataset import Dataset
from detection.evaluation.diagnosis import ImageErrors, image_errors
from detection.evaluation.label_suspects import Suspect, suspect_labels
from detection.evaluation.matches import Matches
from detection.evaluation.metrics import Accuracy
from detection.evaluation.operating_points import Goal, UnreachableError, operating_point
from detection.evaluation.results import Results
from detection.results.folder import DERIVED_FILE_FIX, IMAGES, REVIEW, SUSPECTS
from detection.utils.files import read_versioned, write_csv, write_text

VERSION = 1
STRONG_SUSPICION = 0.5


@dataclass(frozen=True)
class Review:
    """The rows of images.csv and of suspected_labels.csv."""

    schema: int
    threshold: float  # of `images`
    images: list[ImageErrors]
    suspects: list[Suspect]

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        results: Results,
        matches: Matches,
        accuracy: Accuracy,
        last_resort: float,
    ) -> "Review":
        """Counts errors at the operating point; without one, at the best F1 or at `last_resort`."""
        point = best = accuracy.operating_point
        if not point or point.goal != Goal():
            with suppress(UnreachableError):
                best = operating_point(matches, Goal())
        balanced = best.threshold if best else None
        threshold = point.threshold if point else balanced or last_resort
        scored, has_labels = matches.categories.tolist(), not dataset.reference
        suspects = suspect_labels(dataset, results, scored, balanced) if has_labels else []
        return cls(VERSION, threshold, image_errors(dataset, matches, threshold), suspects)

    @classmethod
    def read(cls, folder: Path) -> "Review":
        return read_versioned(folder / REVIEW, cls, VERSION, DERIVED_FILE_FIX)

    def write(self, folder: Path) -> None:
        write_text(folder / REVIEW, json.dumps(asdict(self)))
        for name, kind, rows in (
            (IMAGES, ImageErrors, self.images),
            (SUSPECTS, Suspect, self.suspects),
        ):
            header = [column.name for column in fields(kind)]
            write_csv(folder / name, header, map(attrgetter(*header), rows))

    def worst_images(self) -> list[ImageErrors]:
        """Returns the images that have errors, those with the most first."""
        return sorted((image for image in self.images if image.errors), key=lambda x: -x.errors)
