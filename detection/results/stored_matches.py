"""Reading a run's matches.npz, which is trusted only if it gives the figures in result.json."""

from pathlib import Path

import numpy as np

from detection.evaluation.matches import Matches, read_matches
from detection.evaluation.metrics import Accuracy
from detection.evaluation.weighted_ap import precision_curve
from detection.utils.errors import InputError

_AP_TOLERANCE = 1e-6


def read_verified_matches(path: Path, accuracy: Accuracy) -> Matches | None:
    """Returns the matches in a file, or None if it is damaged or belongs to another run."""
    try:
        matches = read_matches(path)
        return matches if gives_figures(matches, accuracy) else None
    except Exception:  # zipfile, zlib and NumPy have many errors for damaged bytes and arrays
        return None


def require_figures(matches: Matches, accuracy: Accuracy, origin: Path) -> Matches:
    """Returns the matches that were computed from the detections in `origin`, if they fit."""
    if not gives_figures(matches, accuracy):
        raise InputError(
            f"{origin} does not give the AP in the result.json beside it, so one of them is "
            "damaged, or belongs to another run. Restore the folder, or delete it and run again."
        )
    return matches


def gives_figures(matches: Matches, accuracy: Accuracy) -> bool:
    """Tests whether the matches give each class's recorded AP, and the operating point."""
    if (matches.images, len(matches.categories)) != (accuracy.images, len(accuracy.per_class)):
        return False
    for category, row in zip(matches.categories.tolist(), accuracy.per_class, strict=True):
        if np.count_nonzero(matches.objects[:, 1] == category) != row.objects:
            return False
        if row.ap is not None and not (
            abs(precision_curve(matches, category).mean() - row.ap) <= _AP_TOLERANCE
        ):
            return False
    if (point := accuracy.operating_point) is None:
        return True
    _, scores, is_hit = matches.outcomes_at_iou_50().T
    kept = is_hit[scores >= point.threshold]
    return (kept.sum(), len(kept) - kept.sum()) == (point.true_positives, point.false_positives)
