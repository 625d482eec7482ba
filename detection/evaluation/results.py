"""Detections for a whole dataset, in COCO's terms."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from detection.structures import Detections

Results = NDArray[np.float64]
"""A row per detection: index of the image, x, y, width, height, score, index of the category."""

HIGH_SCORE_CUT = 0.05  # if no score is lower, weak detections have probably been dropped


def tabulate_results(found: Mapping[int, Detections], categories: Mapping[int, int]) -> Results:
    """Converts detections, keyed by image index, to a table. Unmapped classes are left out.

    Values are rounded here, once, so that the file that is written scores what the run scored.
    """
    tables = [np.zeros((0, 7))]
    for image, detections in sorted(found.items()):
        corners = detections.boxes.astype(np.float64)
        table = np.column_stack([
            np.full(len(detections), image),
            corners[:, :2].round(3),
            (corners[:, 2:] - corners[:, :2]).round(3),
            detections.scores.astype(np.float64).round(9),
            [categories.get(label, -1) for label in detections.labels.tolist()],
        ])  # fmt: skip
        tables.append(table[table[:, 6] >= 0])
    return np.concatenate(tables)
