"""NMS by torchvision: on a device, and where the package was installed without a compiler."""

import torch
from torch import Tensor


def nms_by_torchvision(
    boxes: Tensor, scores: Tensor, labels: Tensor, iou: float, limit: int
) -> Tensor:
    """Returns the indices of the best `limit` survivors, best first, on any device.

    A box's fate depends only on better boxes. So NMS runs on the best few, and on more only
    while fewer than `limit` survive: the result is that of NMS on all of them.
    """
    order = scores.argsort(descending=True, stable=True)
    considered = 4 * limit
    while True:
        best = order[:considered]
        kept = best[_survivors(boxes[best], scores[best], labels[best], iou)]
        if len(kept) >= limit or considered >= len(order):
            return kept[:limit]
        considered *= 4


def _survivors(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
    """Returns a mask of the boxes that NMS keeps.

    It avoids torchvision's batched_nms, which shifts boxes by class and so rounds their corners.
    """
    from torchvision.ops import nms  # importing it takes seconds and 150 MB

    if boxes.device.type == "cuda":
        return survivors_in_one_call(boxes, scores, labels, iou)
    by_class = labels.argsort(stable=True)
    counts = labels[by_class].unique_consecutive(return_counts=True)[1].tolist()
    mask = torch.zeros_like(labels, dtype=torch.bool)
    for members in by_class.split(counts):
        mask[members[nms(boxes[members], scores[members], iou)]] = True
    return mask


def survivors_in_one_call(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
    """Returns the mask of kept boxes with one NMS call, as each call waits for the GPU.

    Boxes are shifted by class in FP64, so that their corners are not rounded.
    """
    from torchvision.ops import nms

    mask = torch.zeros_like(labels, dtype=torch.bool)
    if len(boxes):
        wide = boxes.double()
        shifts = labels * (wide.max() - wide.min() + 1).ceil()
        mask[nms(wide + shifts[:, None], scores.double(), iou)] = True
    return mask
