"""Matching two runs' detections box by box."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import box_iou

from detection.processing.nms import Thresholds
from detection.processing.torch_decoding import corners_of, select_detections
from detection.structures import Detections

_PIXELS = 0.05  # corners that are this near are the same
_MOST_CUT_SLACK = 0.25  # or a side that finds nothing would pass in a low precision


def match_detections(
    ours: Tensor, theirs: Tensor, thresholds: Thresholds, slack: float
) -> Counter[str]:
    """Counts both sides' detections, from their candidates, as `same`, `tied` or `different`.

    Two are the same if they have one class, scores within `slack` and an IoU of 1 - `slack`. One
    is tied if the other side had it too, and lost it to a threshold or to an equal in NMS.
    """
    counts: Counter[str] = Counter()
    found = [select_detections(candidates, thresholds) for candidates in (ours, theirs)]
    for side, kept, candidates in ((found[0], found[1], theirs), (found[1], found[0], ours)):
        same = _has_match(side, torch.from_numpy(kept.boxes), _scores_by_class(side, kept), slack)
        counts["same"] += int(same.sum())
        corners = corners_of(candidates)
        for index in (~same).nonzero().ravel().tolist():
            one = Detections(side.boxes[[index]], side.scores[[index]], side.labels[[index]])
            scores = candidates[:, 4] * candidates[:, 5 + side.labels[index]]
            counts["tied" if _has_match(one, corners, scores[None], slack) else "different"] += 1
    return counts


@dataclass(frozen=True)
class Listed:
    """One side's detections in an image, with what tells why it lacks one of the other's."""

    kept: Detections
    candidates: Detections  # before our thresholds and NMS, as far as the outputs hold them
    lowest: float  # a box that scores less may be missing from the candidates
    iou: float | None = None  # of an NMS within the model, whose losers are missing too


def match_lists(subject: Listed, reference: Listed, slack: float) -> Counter[str]:
    """Does what `match_detections` does, for models of any family. The order does not matter."""
    counts: Counter[str] = Counter()
    for kept, other in ((subject.kept, reference), (reference.kept, subject)):
        rest = kept[~_is_among(kept, other.kept, slack)]
        is_tied = _is_among(rest, other.candidates, slack)
        is_tied |= rest.scores <= other.lowest + min(slack, _MOST_CUT_SLACK)
        if other.iou is not None:
            overlaps = box_iou(torch.from_numpy(rest.boxes), torch.from_numpy(other.kept.boxes))
            is_better = (
                _scores_by_class(rest, other.kept) >= torch.tensor(rest.scores)[:, None] - slack
            )
            is_tied |= ((overlaps >= other.iou - slack) & is_better).any(dim=1).numpy()
        tied = int(is_tied.sum())
        counts.update(same=len(kept) - len(rest), tied=tied, different=len(rest) - tied)
    return counts


def _is_among(found: Detections, others: Detections, slack: float) -> NDArray[np.bool_]:
    boxes, scores = torch.from_numpy(others.boxes), _scores_by_class(found, others)
    return _has_match(found, boxes, scores, slack, max(_PIXELS, 10 * slack)).numpy()


def _scores_by_class(found: Detections, others: Detections) -> Tensor:
    """(found, others): the others' scores where the classes are equal, and else minus infinity."""
    is_equal = found.labels[:, None] == others.labels
    return torch.from_numpy(np.where(is_equal, others.scores, -np.inf))


def _has_match(
    found: Detections, boxes: Tensor, scores: Tensor, slack: float, pixels: float = _PIXELS
) -> Tensor:
    """`scores` is (found, boxes): what each box scores in each detection's class."""
    corners = torch.from_numpy(found.boxes)
    # IoU says little about a box of almost no area.
    is_near = (box_iou(corners, boxes) >= 1 - slack) | (
        torch.cdist(corners, boxes, p=torch.inf) <= pixels
    )
    return (is_near & ((scores - torch.from_numpy(found.scores)[:, None]).abs() <= slack)).any(
        dim=1
    )
