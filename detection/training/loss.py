"""The loss of Scaled-YOLOv4 (arXiv 2011.08036), for heads in either box convention.

Each term is a mean within a level. The means are over a whole optimiser step, so the gradient is
the same however the step's images are shared out among micro-batches and ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.ops import complete_box_iou_loss

from detection.processing.torch_decoding import box_terms
from detection.structures import Head, Size

TERMS = ("box", "objectness", "class")
_LEVEL_WEIGHTS = (4.0, 1.0, 0.4, 0.1)  # of objectness, fine to coarse
_FIVE_LEVEL_WEIGHTS = (4.0, 1.0, 0.5, 0.4, 0.1)
_SIDES = 1e-3, 1e4  # in cells. Beyond them CIoU's gradient is not finite


@dataclass(frozen=True)
class Assigned:
    """A row for each pair of an object and a prediction. Lengths are in cells."""

    image: Tensor
    anchor: Tensor
    row: Tensor
    column: Tensor
    label: Tensor
    box: Tensor  # (N, 4): the centre from the cell's corner, then width and height
    anchor_size: Tensor  # (N, 2)

    def __len__(self) -> int:
        return len(self.image)

    def to(self, device: torch.device) -> "Assigned":
        return Assigned(*(getattr(self, field.name).to(device) for field in fields(self)))


def size_mismatch(sizes: Tensor, anchors: Tensor) -> Tensor:
    """Returns the worse of the width and height ratios (1 or more), as (sizes, anchors)."""
    ratios = sizes[:, None] / anchors[None]
    return torch.maximum(ratios, 1 / ratios).amax(dim=2)


def assign(targets: Tensor, head: Head, grid: Size, image: Size, most_mismatch: float) -> Assigned:
    """Assigns each object to the cells and anchors of one head.

    `targets` is (N, 6): image, class, then centre x, centre y, width, height as fractions.

    An object takes every anchor of about its size, in its own cell and in the nearer neighbour
    along each axis, provided that the head's centres can reach that far out of a cell.
    """
    cells = torch.tensor(grid, dtype=torch.float32)
    centres, sizes = targets[:, 2:4] * cells, targets[:, 4:6] * cells
    anchors = torch.tensor(head.anchors, dtype=torch.float32) * cells / torch.tensor(image)
    home_cell = centres.floor().clamp(torch.zeros(2), cells - 1)

    reach = min((head.scale_xy - 1) / 2, 0.5)
    within = centres - home_cell
    step = (within > 1 - reach).float() - (within < reach).float()
    has_neighbour = (step != 0) & (home_cell + step >= 0) & (home_cell + step < cells)
    places = torch.stack([home_cell, *(home_cell + step * axis for axis in torch.eye(2))], dim=1)
    is_place = torch.cat([torch.ones(len(home_cell), 1, dtype=torch.bool), has_neighbour], dim=1)

    fits = size_mismatch(sizes, anchors) < most_mismatch
    target, place, anchor = (is_place[:, :, None] & fits[:, None, :]).nonzero(as_tuple=True)
    cell = places[target, place]
    return Assigned(
        image=targets[target, 0].long(),
        anchor=anchor,
        row=cell[:, 1].long(),
        column=cell[:, 0].long(),
        label=targets[target, 1].long(),
        box=torch.cat([centres[target] - cell, sizes[target]], dim=1),
        anchor_size=anchors[anchor],
    )


@dataclass(frozen=True)
class Loss:
    heads: tuple[Head, ...]
    box_gain: float = 0.05
    objectness_gain: float = 1.0
    class_gain: float = 0.5
    label_smoothing: float = 0.0
    most_mismatch: float = 4.0

    def assign(self, targets: Tensor, grids: Sequence[Size], image: Size) -> list[Assigned]:
        pairs = zip(self.heads, grids, strict=True)
        return [assign(targets, head, grid, image, self.most_mismatch) for head, grid in pairs]

    def __call__(
        self,
        maps: Sequence[Tensor],
        assigned: Sequence[Assigned],
        counts: Sequence[int],
        images: int,
    ) -> Tensor:
        """Returns these maps' contribution to the three weighted loss TERMS.

        `counts`, the assigned pairs of each level, and `images` are those of the whole step.
        """
        total = maps[0].new_zeros(3, dtype=torch.float32)
        for level, weight in enumerate(self._level_weights()):
            head, pairs = self.heads[level], max(counts[level], 1)
            raw = maps[level].float().unflatten(1, (len(head.anchors), -1))
            box, objectness, label = self._sums(raw, head, assigned[level].to(raw.device))
            cells, classes = images * raw[0, :, 4].numel(), raw.shape[2] - 5
            means = box / pairs, weight * objectness / cells, label / (pairs * classes)
            total = total + torch.stack(means)
        deep = 1.4 if len(self.heads) >= 4 else 1.0
        gains = self.box_gain, self.objectness_gain * deep, self.class_gain
        return total * total.new_tensor(gains) * 3 / len(self.heads)

    def _level_weights(self) -> list[float]:
        table = _FIVE_LEVEL_WEIGHTS if len(self.heads) >= 5 else _LEVEL_WEIGHTS
        strides = sorted(head.stride for head in self.heads)  # a cfg may list the coarsest first
        return [table[min(strides.index(head.stride), len(table) - 1)] for head in self.heads]

    def _sums(self, raw: Tensor, head: Head, assigned: Assigned) -> tuple[Tensor, Tensor, Tensor]:
        """Sums each loss term over one head's (batch, anchors, 5 + classes, rows, columns)."""
        _, anchors, _, rows, columns = raw.shape
        logits = raw[assigned.image, assigned.anchor, :, assigned.row, assigned.column]
        offsets, factors = box_terms(logits, logits[:, :4].sigmoid(), head)
        predicted = _corners(offsets, (factors * assigned.anchor_size).clamp(*_SIDES))
        box = complete_box_iou_loss(predicted, _corners(assigned.box[:, :2], assigned.box[:, 2:]))

        objectness = raw[:, :, 4].flatten()
        cell = (
            (assigned.image * anchors + assigned.anchor) * rows + assigned.row
        ) * columns + assigned.column
        wanted = torch.zeros_like(objectness).scatter_reduce(0, cell, 1 - box.detach(), "amax")

        classes = logits[:, 5:]
        labels = torch.full_like(classes, self.label_smoothing / 2)
        labels.scatter_(1, assigned.label[:, None], 1 - self.label_smoothing / 2)
        return (
            box.sum(),
            binary_cross_entropy_with_logits(objectness, wanted, reduction="sum"),
            binary_cross_entropy_with_logits(classes, labels, reduction="sum")
            * (classes.shape[1] > 1),
        )


def _corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)
