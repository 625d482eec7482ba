"""Drawing detections on images."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from detection.data.images import with_channels
from detection.errors import InputError
from detection.files import atomic_path
from detection.structures import Detections, Image

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_Rectangle = tuple[int, int, int, int]  # left, top, right, bottom


def draw_detections(image: Image, found: Detections, names: Sequence[str]) -> Image:
    """An RGB copy with a box and a caption for each detection. Better ones lie on top."""
    picture = with_channels(image, 3).copy()
    scale = max(max(picture.shape[:2]) / 640, 0.8)
    boxes = [tuple(box) for box in found.boxes.round().astype(int).tolist()]
    colours = [_colour(label) for label in found.labels.tolist()]
    for box, colour in reversed(list(zip(boxes, colours, strict=True))):
        cv2.rectangle(picture, box[:2], box[2:], colour, max(round(2 * scale), 1))

    font_scale, weight, margin = 0.42 * scale, max(round(0.7 * scale), 1), round(2 * scale)
    captions = []
    taken: list[_Rectangle] = []
    for box, label, score in zip(boxes, found.labels, found.scores, strict=True):
        captions.append(f"{names[label]} {score:.2f}")
        (width, height), descent = cv2.getTextSize(captions[-1], _FONT, font_scale, weight)
        taken.append(_place(box, width + 2 * margin, height + descent + margin, picture, taken))
    for caption, place, colour in reversed(list(zip(captions, taken, colours, strict=True))):
        left, top, right, bottom = place
        cv2.rectangle(picture, (left, top), (right - 1, bottom - 1), colour, cv2.FILLED)
        origin = left + margin, bottom - 2 * margin
        cv2.putText(picture, caption, origin, _FONT, font_scale, (0, 0, 0), weight, cv2.LINE_AA)
    return picture


def write_picture(path: Path, picture: Image) -> None:
    """In the format that the extension names."""
    encoded, data = cv2.imencode(path.suffix, cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
    if not encoded:
        raise InputError(f"Cannot write {path}: the picture is too large for that format.")
    with atomic_path(path) as partial:
        partial.write_bytes(np.asarray(data).tobytes())


def _colour(label: int) -> tuple[int, ...]:
    """Light enough for black text. The golden ratio keeps neighbouring classes' hues apart."""
    hue = (0.14 + label * 0.618034) % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.62, 1.0))


def _place(
    box: Sequence[int], width: int, height: int, picture: Image, taken: list[_Rectangle]
) -> _Rectangle:
    """The spot along the box's top or bottom edge where a caption covers least of the others."""
    options = []
    for top in (box[1] - height, box[1], box[3] - height, box[3]):
        for left in (box[0], box[2] - width):
            x = max(min(left, picture.shape[1] - width), 0)
            y = max(min(top, picture.shape[0] - height), 0)
            options.append((x, y, x + width, y + height))
    return min(options, key=lambda option: sum(_overlap(option, other) for other in taken))


def _overlap(a: _Rectangle, b: _Rectangle) -> int:
    return max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
