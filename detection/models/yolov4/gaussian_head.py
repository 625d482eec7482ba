"""The head of Gaussian YOLOv3, which also predicts how uncertain each box is."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class GaussianHead(nn.Module):
    """Turns the map of a [Gaussian_yolo] into the map of a [yolo] with the same boxes and scores.

    Per anchor, the input holds x, y, width and height, each followed by its uncertainty, then the
    objectness and the classes. Darknet multiplies each score by 1 - u, where u is the mean
    uncertainty. Here that factor goes into the objectness logit t:

        logit(sigmoid(t) (1 - u)) = t + log(1 - u) - softplus(t + log(u))
    """

    BOX, UNCERTAINTIES, OBJECTNESS = (0, 2, 4, 6), (1, 3, 5, 7), 8
    SMALLEST = 1e-6  # keeps both logarithms finite

    def __init__(self, anchors: int, classes: int) -> None:
        super().__init__()
        self.anchors = anchors
        self.channels_per_anchor = self.OBJECTNESS + 1 + classes

    def forward(self, x: Tensor) -> Tensor:
        rows = x.unflatten(1, (self.anchors, self.channels_per_anchor))
        box, objectness, classes = rows.tensor_split([self.OBJECTNESS, self.OBJECTNESS + 1], dim=2)
        uncertainty = box[:, :, 1::2].sigmoid().mean(dim=2, keepdim=True)
        log_certainty = (1 - uncertainty).clamp(min=self.SMALLEST).log()
        log_uncertainty = uncertainty.clamp(min=self.SMALLEST).log()
        objectness = objectness + log_certainty - F.softplus(objectness + log_uncertainty)
        return torch.cat([box[:, :, ::2], objectness, classes], dim=2).flatten(1, 2)

    def extra_repr(self) -> str:
        return f"anchors={self.anchors}, channels_per_anchor={self.channels_per_anchor}"
