"""Crops of what changed between two runs, with each run's detections drawn on its own image."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from detection.evaluation.overlaps import Boxes, Overlaps
from detection.results.changes import ChangedBox
from detection.results.comparison import Comparison
from detection.results.drawing import as_jpeg, draw_change
from detection.results.run import Run, stored_dataset
from detection.structures import Image
from detection.utils.errors import InputError, notify

_MOST, _NEAR = 12, 0.2  # of each kind; the IoU of a detection that is drawn


@dataclass(frozen=True, eq=False)
class Pair:
    box: ChangedBox
    missed_by: Run | None
    jpegs: list[bytes] = field(default_factory=list)  # the baseline's, then the candidate's


def pictures_of(comparison: Comparison) -> dict[str, list[Pair]]:
    """Returns the first few of each kind of change, under its title, if the images are at hand."""
    if (changes := comparison.objects) is None:
        return {}
    a, b = comparison.baseline, comparison.candidate
    kinds = {
        "Lost": [Pair(box, b) for box in changes.lost[:_MOST]],
        "Gained": [Pair(box, a) for box in changes.gained[:_MOST]],
        "New false positives": [Pair(box, None) for box in changes.new_false_positives[:_MOST]],
    }
    pairs = sorted((x for listed in kinds.values() for x in listed), key=lambda x: x.box.image)
    try:
        for run in (a, b) if pairs else ():
            has_digests = bool(run.record.data.images_sha256)
            samples = stored_dataset(run, with_images=has_digests).samples
            for index, own in groupby(pairs, key=lambda x: x.box.image):
                with suppress(InputError):
                    image = samples[index].read()
                    for pair in own:
                        pair.jpegs.append(as_jpeg(_drawn(image, pair, run)))
    except InputError as error:
        notify(f"The page has no pictures. {error}")
    drawn = {title: [x for x in listed if len(x.jpegs) == 2] for title, listed in kinds.items()}
    return {title: listed for title, listed in drawn.items() if listed}


def _drawn(image: Image, pair: Pair, run: Run) -> Image:
    matches, scores, (left, top, right, bottom) = (
        run.located_matches,
        run.record.scores,
        pair.box.box,
    )
    assert matches.box is not None and scores is not None  # noqa: PT018
    names = dict(zip(matches.categories.tolist(), (x.name for x in scores.per_class), strict=True))
    is_shown = (matches.score >= run.review.threshold) & (matches.ignored & 1 == 0)
    rows = np.flatnonzero(is_shown & (matches.image == pair.box.image))
    found = Boxes.of(0 * rows, rows, matches.box[rows].astype(float))
    own = Boxes.of(np.zeros(1), np.zeros(1), np.array([[left, top, right - left, bottom - top]]))
    near = [
        (
            found.corners[:, x],
            bool(matches.right[rows[x]] & 1),
            f"{names[matches.category[rows[x]]]} {matches.score[rows[x]]:.2f}",
        )
        for x in Overlaps.of(found, own, _NEAR).first
    ]
    return draw_change(image, pair.box.box, run is pair.missed_by, near)
