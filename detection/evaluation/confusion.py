"""Noticing detections whose classes stand for other classes, or that find next to nothing."""

from collections import Counter

from detection.data.dataset import Dataset
from detection.evaluation.matches import Matches
from detection.evaluation.readings import Probe
from detection.evaluation.results import Results
from detection.utils.errors import InputError, listing, notify

_CONFIDENT, _FEWEST, _LOW_PRECISION = 0.25, 10, 0.15
_MAJORITY = 0.6


def note_few_true_positives(origin: str, matches: Matches) -> None:
    """Says so if a user's own code finds nothing, or is confident and nearly always wrong."""
    outcomes = matches.outcomes_at_iou_50()
    hits = outcomes[outcomes[:, 1] >= _CONFIDENT, 2]
    if not len(matches.score):
        notify(f"{origin}: there are no detections of the dataset's classes.")
    elif len(hits) >= _FEWEST and hits.mean() < _LOW_PRECISION:
        notify(
            f"{origin}: only {hits.sum():.0f} of {len(hits)} confident detections are true "
            "positives."
        )


def refuse_permuted_classes(
    dataset: Dataset, results: Results, advice: str, *, is_assumed: bool = False
) -> None:
    """Raises InputError if classes consistently stand for other classes.

    That comes from names in the wrong order or shifted numbers. A poor detector scatters its
    mistakes or makes them all in favour of one class, and is scored. The order is never inferred,
    as that would fit the detector to the test set.

    Args:
        advice: The sentence that says how to give the right order.
        is_assumed: Whether the classes were matched by their order, for want of names. One class
            in the place of another is then enough.
    """
    pairs = Probe(dataset, results).class_pairs()
    objects, detections = Counter[int](), Counter[int]()
    for (truth, found), count in pairs.items():
        objects[truth] += count
        detections[found] += count
    moved = {
        truth: found
        for (truth, found), count in pairs.most_common()
        if truth != found and count >= max(2, _MAJORITY * max(objects[truth], detections[found]))
    }
    wrong = sum(pairs[pair] for pair in moved.items())
    is_lone = (is_assumed or not dataset.names_classes) and objects.keys().isdisjoint(
        moved.values()
    )
    is_most = (len(moved) > 1 or is_lone) and wrong >= max(_FEWEST, pairs.total() / 2)
    often = {truth: found for truth, found in moved.items() if 2 * pairs[truth, found] >= _FEWEST}
    if is_most or _has_cycle(often):
        names = [category.name for category in dataset.categories]
        examples = [f"{names[truth]} as {names[found]}" for truth, found in moved.items()]
        if not dataset.names_classes:
            advice = "Give --data a data.yaml with the labels' class names."
        raise InputError(
            f"The classes seem to be in another order than the labels'. Of {pairs.total()} objects "
            f"that are localised correctly, {wrong} are detected as another class "
            f"({listing(examples, 3)}). {advice} To score them as they are, set "
            "`eval.check_classes false`."
        )


def _has_cycle(successors: dict[int, int]) -> bool:
    """Tells whether a one-to-one map leads from some key back to itself."""
    remaining = dict(successors)
    while remaining:
        start, current = remaining.popitem()
        while current in remaining:
            current = remaining.pop(current)
        if current == start:
            return True
    return False
