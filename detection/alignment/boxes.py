"""Matching two runs' detections box by box."""

from collections import Counter

import torch
from torch import Tensor
from torchvision.ops import box_iou

from detection.postprocess.nms import Thresholds, corners_of, select_detections
from detection.structures import Detections


def match_detections(
    ours: Tensor, theirs: Tensor, thresholds: Thresholds, slack: float
) -> Counter[str]:
    """Counts both sides' detections, from their candidates, as `same`, `tied` or `different`.

    Two are the same if they have one class, scores within `slack` and an IoU of 1 - `slack`. One
    is tied if the other side had it too, and lost it to a threshold or to an equal in NMS.
    """
    counts: Counter[str] = Counter()
    found = [select_detections(candidates, thresholds) for candidates in (ours, theirs)]
    for own, kept, candidates in ((found[0], found[1], theirs), (found[1], found[0], ours)):
        labels = torch.from_numpy(own.labels)
        kept_scores = torch.where(
            labels[:, None] == torch.from_numpy(kept.labels), torch.from_numpy(kept.scores), -1
        )
        same = _has_match(own, torch.from_numpy(kept.boxes), kept_scores, slack)
        counts["same"] += int(same.sum())
        corners = corners_of(candidates)
        for index in (~same).nonzero().ravel().tolist():
            one = Detections(own.boxes[[index]], own.scores[[index]], own.labels[[index]])
            scores = candidates[:, 4] * candidates[:, 5 + labels[index]]
            counts["tied" if _has_match(one, corners, scores[None], slack) else "different"] += 1
    return counts


def _has_match(found: Detections, boxes: Tensor, scores: Tensor, slack: float) -> Tensor:
    """`scores` is (found, boxes): what each box scores in each detection's class."""
    own = torch.from_numpy(found.boxes)
    # IoU says little about a box of almost no area.
    is_near = (box_iou(own, boxes) >= 1 - slack) | (torch.cdist(own, boxes, p=torch.inf) <= 0.05)
    return (is_near & ((scores - torch.from_numpy(found.scores)[:, None]).abs() <= slack)).any(
        dim=1
    )
