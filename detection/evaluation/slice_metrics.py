"""Each slice's AP, precision and recall, and whether it is significantly worse than the rest."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from detection.evaluation.bootstrap import (
    FEWEST_IMAGES,
    interval_of,
    mean_ap,
    resampling_weights,
    t_over_z,
)
from detection.evaluation.diagnosis import count_by_image
from detection.evaluation.matches import Matches
from detection.evaluation.matching import BITS
from detection.evaluation.slicing import OBJECT_SIZE, Slice
from detection.evaluation.weighted_ap import class_ap
from detection.utils.arrays import Array

_RESAMPLES, _COLUMNS_AT_ONCE = 40, 1024  # few, since there are many slices
_RISK = 0.05  # that any slice is named by chance
_FEWEST_TO_TEST, _LEAST_DEFICIT = 5, 0.02
_SIZES = (0, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class SliceMetrics:
    """A row of slices.csv. Precision and recall are at IoU 0.5 and at the run's threshold."""

    by: str
    name: str
    images: int
    objects: int
    ap: float | None
    ap_low: float | None
    ap_high: float | None
    precision: float | None
    recall: float | None
    # About how much AP it lacks against the other images, class for class, if that is significant.
    # Otherwise 0, or None if there are too few images for a test.
    deficit: float | None = None

    @property
    def title(self) -> str:
        return f"{self.by} {self.name}"


def slice_metrics(
    matches: Matches, slices: Sequence[Slice], threshold: float
) -> list[SliceMetrics]:
    """Returns a row for each slice, and then the recall by the objects' size."""
    counts, rows = count_by_image(matches, threshold), []
    aps, deficits = resampled_slices(matches, slices), significant_deficits(matches, slices)
    for part, values, deficit in zip(slices, aps, deficits, strict=True):
        hits, false_alarms, misses = counts[:, part.images].sum(axis=1).tolist()
        low = high = None
        if len(values) > 1:
            blocks = None if matches.blocks is None else matches.blocks[part.images]
            low, high = np.clip(interval_of(values, runs_high=True, blocks=blocks), 0, 1).tolist()
        ap = float(values[0]) if hits + misses else None
        precision, recall = _ratio(hits, hits + false_alarms), _ratio(hits, hits + misses)
        size = len(part.images), hits + misses
        rows.append(
            SliceMetrics(part.by, part.name, *size, ap, low, high, precision, recall, deficit)
        )
    return [*rows, *_recall_by_size(matches, threshold)]


def resampled_slices(matches: Matches, slices: Sequence[Slice]) -> Iterator[Array]:
    """Yields each slice's AP, followed by that in resamples of it if it has enough images.

    Runs on the same images get the same resamples, so their differences are paired.
    """
    is_labelled = np.bincount(matches.objects[:, 0], minlength=matches.images) > 0
    waiting: list[Array] = []
    for number, part in enumerate(slices, start=1):
        units = part.images if matches.blocks is None else matches.blocks[part.images]
        distinct, places = np.unique(units, return_inverse=True)
        is_enough = is_labelled[part.images].sum() >= FEWEST_IMAGES and len(distinct) > 3
        weights = np.zeros((matches.images, 1 + _RESAMPLES * is_enough), np.uint8)
        weights[part.images] = (
            resampling_weights(len(distinct), _RESAMPLES)[places] if is_enough else 1
        )
        waiting.append(weights)
        ends = np.cumsum([x.shape[1] for x in waiting])
        if number == len(slices) or ends[-1] + _RESAMPLES >= _COLUMNS_AT_ONCE:
            per_class = class_ap(matches, np.hstack(waiting))
            yield from np.split(mean_ap(per_class) if per_class else np.zeros(ends[-1]), ends[:-1])
            waiting = []


def critical_values(slices: Sequence[Slice], risk: float = _RISK) -> list[float]:
    """Returns the z that each slice must exceed, so that all together run this risk (Bonferroni).

    Those that the user chose are likeliest to differ. They share three quarters of it.
    """
    counts, kinds = Counter(x.by for x in slices), {x.by: x.is_chosen for x in slices}
    weights = {by: (3 if x else 1) / list(kinds.values()).count(x) for by, x in kinds.items()}
    risks = (risk * weights[x.by] / sum(weights.values()) / counts[x.by] for x in slices)
    return [-NormalDist().inv_cdf(x) for x in risks]


def significant_deficits(matches: Matches, slices: Sequence[Slice]) -> list[float | None]:
    """Tests each slice against the other images. Returns each `SliceMetrics.deficit`.

    A slice's own AP cannot tell: it depends on which classes are in it, and runs high if it is
    small. So the test is on what each image adds to its classes' AP in the whole dataset.
    """
    gains, objects = _gains(matches), np.bincount(matches.objects[:, 0], minlength=matches.images)
    units = np.arange(matches.images) if matches.blocks is None else matches.blocks
    deficits: list[float | None] = []
    for part, z in zip(slices, critical_values(slices), strict=True):
        is_in = np.zeros(matches.images, bool)
        is_in[part.images] = True
        counts = np.array([len(np.unique(units[x & (objects > 0)])) for x in (is_in, ~is_in)])
        if counts.min() < _FEWEST_TO_TEST:
            deficits.append(None)
            continue
        sizes = np.array([objects[is_in].sum(), objects[~is_in].sum()])
        side = (~is_in).astype(int)
        means = np.bincount(side, gains) / sizes
        residuals = (gains - means[side] * objects) * np.sqrt(counts / (counts - 1))[side]
        apart = np.bincount(units, residuals * (np.array([1, -1]) / sizes)[side]) ** 2
        # A few images may happen to be alike, so the spread is at least that of as many of all.
        pooled = np.bincount(units, residuals) ** 2 / sizes.prod()
        error = np.sqrt(max(apart.sum(), pooled.sum()))
        deficit, least = means[1] - means[0], z * t_over_z(counts.min() - 1, z) * error
        deficits.append(float(deficit) if deficit > max(least, _LEAST_DEFICIT) else 0.0)
    return deficits


def _gains(matches: Matches) -> Array:
    """Returns each image's influence on AP, in objects. Within each class they add up to 0.

    A class's AP is about its mean precision at the true positives, with 0 for a missed object. An
    image adds its own true positives' precisions, and moves those of all that rank below its
    detections. Each of its objects costs the class's AP, which allows for the mix of classes.
    """
    gains, of_object = np.zeros(len(matches.score)), np.zeros(len(matches.objects))
    order = np.argsort(matches.objects[:, 1], kind="stable")
    categories, starts = np.unique(matches.objects[order, 1], return_index=True)
    for category, own in zip(categories.tolist(), np.split(order, starts[1:]), strict=False):
        span = matches.span(category)
        span = slice(
            span.start, span.start + np.flatnonzero(matches.right[span]).max(initial=-1) + 1
        )
        is_hit, counts = (
            matches.right[span] & BITS[:, None] > 0,
            matches.ignored[span] & BITS[:, None] == 0,
        )
        ranks = np.maximum(counts.cumsum(axis=1), 1)
        precision = is_hit * is_hit.cumsum(axis=1) / ranks
        raised, lowered = (
            np.cumsum((x / ranks)[:, ::-1], axis=1)[:, ::-1]
            for x in (is_hit - precision, precision)
        )
        gains[span] = np.where(is_hit, precision + raised, -lowered * counts).mean(axis=0)
        of_object[own] = precision.sum() / len(BITS) / len(own)
    return np.bincount(matches.image, gains, matches.images) - np.bincount(
        matches.objects[:, 0], of_object, matches.images
    )


def _recall_by_size(matches: Matches, threshold: float) -> Iterator[SliceMetrics]:
    """An object's size is the square root of its box's area, in the image's own pixels."""
    assert matches.object_box is not None and matches.object_score is not None  # noqa: PT018
    sizes = np.sqrt(matches.object_box[:, 2:].clip(min=0).prod(axis=1))
    steps = np.searchsorted(_SIZES, sizes, side="right") - 1
    for step in np.unique(steps).tolist():
        (low, *high), rows = _SIZES[step : step + 2], steps == step
        name = f"{low} to {high[0]} px" if high else f"{low} px or more"
        images, recall = (
            np.unique(matches.objects[rows, 0]),
            matches.object_score[rows] >= threshold,
        )
        yield SliceMetrics(
            OBJECT_SIZE,
            name,
            len(images),
            len(recall),
            None,
            None,
            None,
            None,
            float(recall.mean()),
        )


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
