"""Decoding raw head maps to boxes and probabilities, always in FP32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detection.postprocess.faults import not_finite
from detection.structures import Head, Size


def decode(
    maps: Sequence[Tensor], heads: Sequence[Head], size: Size, min_objectness: float | None = None
) -> Tensor:
    """Decodes one image's maps, each (anchors x (5 + classes), rows, columns).

    Returns (N, 5 + classes): centre x, centre y, width and height in the pixels of an input of
    `size`, objectness, then class probabilities. Rows run by head, anchor, row, column. With
    `min_objectness`, only the boxes above it are decoded.
    """
    pairs = zip(maps, heads, strict=True)
    return torch.cat([_decode_head(raw, head, size, min_objectness) for raw, head in pairs])


def _decode_head(raw: Tensor, head: Head, size: Size, min_objectness: float | None) -> Tensor:
    raw = raw.unflatten(0, (len(head.anchors), -1)).permute(0, 2, 3, 1)
    _, rows, columns, _ = raw.shape
    objectness = raw[..., 4].float().contiguous()
    _require_finite(objectness)
    chosen = objectness.sigmoid() > (-1 if min_objectness is None else min_objectness)
    anchor, row, column = chosen.nonzero(as_tuple=True)

    logits = raw[anchor, row, column].float()
    _require_finite(logits)
    decoded = logits.sigmoid()
    cell = torch.stack([column, row], dim=1)
    # The head's stride, except in a cfg whose unpadded layers shrink the map.
    cell_size = logits.new_tensor([size.width / columns, size.height / rows])
    offsets, factors = box_terms(logits, decoded, head)
    decoded[:, :2] = (offsets + cell) * cell_size
    decoded[:, 2:4] = factors * logits.new_tensor(head.anchors)[anchor]
    return decoded


def box_terms(logits: Tensor, sigmoids: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """Decodes (N, 4 or more) logits to box centres and sizes.

    A centre is an offset from its cell's corner, in cells. A size is a multiple of its anchor.
    """
    offsets = head.scale_xy * sigmoids[:, :2] - (head.scale_xy - 1) / 2
    if head.sizes == "squared":
        return offsets, (2 * sigmoids[:, 2:4]).square()
    return offsets, logits[:, 2:4].clamp(max=30).exp()  # so that a box's area stays finite


def _require_finite(values: Tensor) -> None:
    if not values.sum().isfinite():
        raise not_finite()
