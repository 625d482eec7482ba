"""Labels that may be wrong, most suspect first. They are suspicions: no label is ever changed."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from detection.data.dataset import Dataset, Id
from detection.evaluation.label_evidence import NO_LABEL, Evidence, sigmoid
from detection.evaluation.results import Results

MISSING, WRONG_CLASS, BAD_BOX, DUPLICATE = "missing_label", "wrong_class", "bad_box", "duplicate"
_LEAST_SCORE, SHORTEST_LIST = 0.02, 1000


@dataclass(frozen=True, slots=True)
class Suspect:
    """A row of suspected_labels.csv. Boxes are in the image's pixels.

    Attributes:
        kind: missing_label, wrong_class, bad_box or duplicate.
        x1: With y1, x2 and y2, the suspected label's box. Of a missing label, the detection's.
        score: How suspect it is, from 0 to 1. It ranks, and is not a probability.
        label: The class that it is labelled as, or None if the label is missing.
        other_class: With the other box, the evidence: a detection, or a duplicate's twin label.
        confidence: The score of that detection.
    """

    image_id: Id
    file_name: str
    kind: str
    x1: float
    y1: float
    x2: float
    y2: float
    score: float
    label: str | None
    other_class: str
    other_x1: float
    other_y1: float
    other_x2: float
    other_y2: float
    confidence: float | None

    @property
    def box(self) -> tuple[float, float, float, float]:
        return self.x1, self.y1, self.x2, self.y2

    @property
    def other_box(self) -> tuple[float, float, float, float]:
        return self.other_x1, self.other_y1, self.other_x2, self.other_y2

    def __str__(self) -> str:
        seen = f"{self.other_class} ({self.confidence or 0:.2f})"
        return {
            MISSING: f"Possibly missing label: {seen} is detected here",
            WRONG_CLASS: f"Possibly wrong class: labelled {self.label}, detected as {seen}",
            BAD_BOX: f"Possibly bad box: {seen} is detected with another box",
            DUPLICATE: f"Possible duplicate: labelled {self.label}, and again {self.other_class}",
        }[self.kind]


def suspect_labels(
    dataset: Dataset, results: Results, categories: Collection[int], threshold: float | None
) -> list[Suspect]:
    """Ranks the suspects, most suspect first: up to 1,000, or as many as there are images.

    Args:
        categories: The indices of those that the model knows. Other labels are never suspected.
        threshold: The score with the best F1. With None, the detections count as no evidence.
    """
    evidence = Evidence(dataset, results if threshold else results[:0], categories, threshold or 1)
    by_kind = {
        MISSING: evidence.missing_labels(),
        WRONG_CLASS: evidence.wrong_classes(),
        BAD_BOX: evidence.bad_boxes(),
        DUPLICATE: evidence.duplicates(),
    }
    kinds = list(by_kind)
    ends = np.cumsum([len(found.labels) for found in by_kind.values()])
    log_odds, labels, others = map(np.concatenate, zip(*by_kind.values(), strict=True))
    scores = sigmoid(log_odds)
    rows = np.flatnonzero(scores >= _LEAST_SCORE)
    suspects: list[Suspect] = []
    listed: set[tuple[str, int]] = set()
    for row in rows[np.argsort(-log_odds[rows], kind="stable")]:
        kind, label, other = kinds[np.searchsorted(ends, row, "right")], labels[row], others[row]
        # A label or a detection is listed once, under its likeliest explanation.
        boxes = {("label", label), ("detection", other)} - {("label", NO_LABEL)}
        boxes = {("label", label)} if kind == DUPLICATE else boxes
        if listed.isdisjoint(boxes):
            listed |= boxes
            suspects.append(_describe(dataset, evidence, kind, float(scores[row]), label, other))
        if len(suspects) == max(SHORTEST_LIST, len(dataset.samples)):
            break
    return suspects


def _describe(
    dataset: Dataset, evidence: Evidence, kind: str, score: float, label: int, other: int
) -> Suspect:
    labels, others = evidence.labels, evidence.labels if kind == DUPLICATE else evidence.found
    sample, categories = dataset.samples[others.image[other]], dataset.categories
    other_box = others.corners[:, other].round(2).tolist()
    box = other_box if label == NO_LABEL else labels.corners[:, label].round(2).tolist()
    row: tuple[Any, ...] = (
        sample.id, sample.name, kind, *box, round(score, 4),
        None if label == NO_LABEL else categories[labels.category[label]].name,
        categories[others.category[other]].name, *other_box,
        None if kind == DUPLICATE else round(float(evidence.scores[other]), 4),
    )  # fmt: skip
    return Suspect(*row)
