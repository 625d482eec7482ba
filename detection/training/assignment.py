"""Which cells and anchors of a head are to find each object."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from detection.structures import Head, Size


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
