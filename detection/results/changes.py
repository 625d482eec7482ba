"""What one run finds that another does not: objects, false positives, and the AP of slices."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from detection.data.dataset import Id
from detection.evaluation.bootstrap import Interval, interval_of
from detection.evaluation.matches import Matches
from detection.evaluation.overlaps import Boxes, Overlaps
from detection.evaluation.slice_metrics import critical_values, resampled_slices
from detection.results.run import Run
from detection.utils.arrays import Array

_SAME_BOX, _TWO_SIDED_RISK, _LEAST_CHANGE = 0.5, 0.025, 0.005


@dataclass(frozen=True)
class ChangedBox:
    """An object or a false positive, with each run's score for it, also if under its threshold."""

    image: int
    image_id: Id
    file_name: str
    class_name: str
    box: list[float]  # x1, y1, x2, y2
    baseline_score: float | None
    candidate_score: float | None

    def to_dict(self) -> dict[str, Any]:
        values = vars(self).items()
        return {key.replace("class_name", "class"): x for key, x in values if key != "image"}


@dataclass(frozen=True)
class ObjectChanges:
    """What the candidate finds differently, at IoU 0.5 and with each run at its own threshold.

    In each list, the box whose score moved most comes first.
    """

    lost: list[ChangedBox]
    gained: list[ChangedBox]
    new_false_positives: list[ChangedBox]

    @classmethod
    def of(cls, a: Run, b: Run) -> "ObjectChanges":
        """Both must be scored on the same labels."""
        first, second, thresholds = (
            a.located_matches,
            b.located_matches,
            [a.review.threshold, b.review.threshold],
        )
        assert first.object_box is not None and second.box is not None  # noqa: PT018
        scores = np.column_stack([first.object_score, second.object_score])  # type: ignore[list-item]
        was_found, is_found = (scores >= thresholds).T
        objects = (*first.objects.T, first.object_box, scores)

        wrong = np.flatnonzero(_is_wrong(second) & (second.score >= thresholds[1]))
        earlier = _scores_in(first, _boxes(second, wrong))
        of_both = np.column_stack([earlier, second.score[wrong]])
        false_positives = second.image[wrong], second.category[wrong], second.box[wrong], of_both
        return cls(
            _listed(b, was_found & ~is_found, *objects),
            _listed(b, is_found & ~was_found, *objects),
            _listed(b, earlier < thresholds[0], *false_positives),
        )

    def to_dict(self) -> dict[str, Any]:
        return {name: [box.to_dict() for box in boxes] for name, boxes in vars(self).items()}


def _is_wrong(matches: Matches) -> Array:
    return (matches.right | matches.ignored) & 1 == 0


def _boxes(matches: Matches, rows: Array) -> Boxes:
    assert matches.box is not None
    return Boxes.of(matches.image[rows], matches.category[rows], matches.box[rows].astype(float))


def _scores_in(matches: Matches, boxes: Boxes) -> Array:
    """Returns the best score of a run's false positives at each of these boxes, or -1."""
    rows, scores = np.flatnonzero(_is_wrong(matches)), np.full(len(boxes), -1.0)
    pairs = Overlaps.of(boxes.by_class(), _boxes(matches, rows).by_class(), _SAME_BOX)
    np.maximum.at(scores, pairs.first, matches.score[rows[pairs.second]])
    return scores


def _listed(
    run: Run, is_listed: Array, image: Array, category: Array, box: Array, scores: Array
) -> list[ChangedBox]:
    assert run.record.scores is not None
    categories, images = run.matches.categories.tolist(), run.review.images
    names = dict(zip(categories, (row.name for row in run.record.scores.per_class), strict=True))
    rows = np.flatnonzero(is_listed)
    rows = rows[np.argsort(-np.ptp(scores[rows].clip(min=0), axis=1), kind="stable")]
    corners = np.hstack([box[rows, :2], box[rows, :2] + box[rows, 2:]]).astype(float).round(2)
    columns = (x.tolist() for x in (image[rows], category[rows], corners, scores[rows].round(5)))
    return [
        ChangedBox(
            index, images[index].image_id, images[index].file_name, names[label], place,
            *(None if score < 0 else score for score in pair),
        )
        for index, label, place, pair in zip(*columns, strict=True)
    ]  # fmt: skip


@dataclass(frozen=True)
class SliceChange:
    """The change in AP on a slice of the images, from the baseline to the candidate.

    Attributes:
        by: What the images are sliced by, such as "folder".
        name: The name of the slice.
        images: The number of its images.
        baseline: The baseline's AP, from 0 to 1.
        candidate: The candidate's AP, from 0 to 1.
        change: The candidate's AP minus the baseline's.
        interval: The 95 % confidence interval of the change. None with too few images.
        significant: True if the change is at least 0.005, and beyond chance for so many slices.
    """

    by: str
    name: str
    images: int
    baseline: float
    candidate: float
    change: float
    interval: Interval | None
    significant: bool


def slice_changes(a: Run, b: Run) -> list[SliceChange]:
    """Compares on the baseline's slices, by a paired test. Both must have the same labels."""
    # Such as a CSV file that only the candidate was given.
    known = {part.by for part in a.sliced.members}
    members = [*a.sliced.members, *(part for part in b.sliced.members if part.by not in known)]
    before, after = (resampled_slices(run.matches, members) for run in (a, b))
    changes, blocks = [], a.matches.blocks
    for part, first, second, z in zip(
        members, before, after, critical_values(members, _TWO_SIDED_RISK), strict=True
    ):
        if np.isfinite(change := float(second[0] - first[0])):
            own = None if blocks is None else blocks[part.images]
            interval = interval_of(second - first, blocks=own) if len(first) > 1 else None
            least = max((interval[1] - change) * z / 1.96, _LEAST_CHANGE) if interval else np.inf
            aps = float(first[0]), float(second[0]), change
            changes.append(
                SliceChange(
                    part.by, part.name, len(part.images), *aps, interval, abs(change) > least
                )
            )
    return changes
