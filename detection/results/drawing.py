"""Drawing detections on images."""

import colorsys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from detection.data.images import with_channels
from detection.data.own_pictures import marked_as_ours
from detection.evaluation.diagnosis import Verdicts
from detection.evaluation.label_suspects import Suspect
from detection.processing.tiles import Tile
from detection.structures import Detections, Image, Size, Tiling
from detection.utils.arrays import Array
from detection.utils.errors import InputError, printable
from detection.utils.files import atomic_path

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_Rectangle = tuple[int, int, int, int]  # left, top, right, bottom
_FOUND, _RIGHT, _MISSED, _WRONG = (255, 255, 255), (60, 220, 120), (255, 210, 60), (255, 110, 230)
_PAGE_SIDE, _MOST_CAPTIONS = 640, 8
_VISIBLE, _MOST_CENTRES = 16, 500  # pixels across; boxes that a crop is chosen from
_CROP = 400, 300  # width and height
_CROP_MARKS = 900  # a page shows crops small, so their captions are large
_FAR = 1 << 20  # OpenCV's coordinates have 32 bits


class _Mark(NamedTuple):
    box: Sequence[float]  # x1, y1, x2, y2
    colour: tuple[int, ...]
    caption: str = ""


def draw_detections(
    image: Image, found: Detections, names: Sequence[str], tiling: Tiling | None = None
) -> Image:
    """An RGB copy with a box and a caption for each detection. Better ones lie on top.

    With tiles, lines and captions are as thin as in one tile, so that they hide no small object.
    """
    rows = zip(found.boxes.tolist(), found.labels.tolist(), found.scores, strict=True)
    marks = [
        _Mark(box, _colour(label), f"{names[label]} {score:.2f}") for box, label, score in rows
    ]
    return _draw(image, marks, min(max(tiling.size), max(image.shape)) if tiling else None)


def visible_part(image: Size, boxes: ArrayLike, side: int = _PAGE_SIDE) -> Tile:
    """Returns the whole image, unless these x, y, width, height would be too small to see in a
    picture of this side. Then it returns a crop that shows as many of them as it can.
    """
    boxes, whole = np.reshape(boxes, (-1, 4))[:_MOST_CENTRES], Tile(0, 0, *image)
    if not len(boxes):
        return whole
    width = max(np.median(np.sqrt(boxes[:, 2] * boxes[:, 3])) / _VISIBLE, 1) * side
    if max(image) < 2 * width:
        return whole
    sides = np.minimum(image, (round(width), round(0.75 * width)))
    centres = boxes[:, :2] + boxes[:, 2:] / 2
    are_near = (abs(centres[:, None] - centres) < 0.4 * sides).all(axis=2)
    corner = (centres[are_near.sum(axis=1).argmax()] - sides / 2).clip(0, image - sides).astype(int)
    return Tile(*corner.tolist(), *(corner + sides).tolist())


def draw_verdicts(image: Image, part: Tile, verdicts: Verdicts, names: Sequence[str]) -> Image:
    """Draws a part of an image for a page, with a colour per verdict and large mistakes named."""
    scaled, scale = fitted(part.of(image), (_PAGE_SIDE, _PAGE_SIDE))

    def mark(box: Sequence[float], colour: tuple[int, ...], caption: str = "") -> _Mark:
        x, y, width, height = (side * scale for side in np.subtract(box, (*part[:2], 0, 0)))
        is_seen = -width < x < scaled.shape[1] and -height < y < scaled.shape[0]
        return _Mark((x, y, x + width, y + height), colour, caption * bool(is_seen))

    mistakes = [mark(label.box, _MISSED, names[label.category]) for label in verdicts.missed]
    mistakes += [
        mark(row[1:5], _WRONG, f"{names[int(row[6])]} {row[5]:.2f}") for row in verdicts.wrong
    ]
    mistakes.sort(key=lambda x: (not x.caption, (x.box[0] - x.box[2]) * (x.box[3] - x.box[1])))
    marks = mistakes[:_MOST_CAPTIONS] + [
        mistake._replace(caption="") for mistake in mistakes[_MOST_CAPTIONS:]
    ]
    marks += [mark(row[1:5], _RIGHT) for row in verdicts.right]
    marks += [mark(detection.box, _FOUND) for detection in verdicts.found]
    return _draw(scaled, marks)


def draw_suspect(image: Image, suspect: Suspect) -> Image:
    """Crops around a suspected label, and draws it with the detection or label against it."""
    if suspect.confidence is None:
        marks = [_Mark(suspect.other_box, _FOUND, suspect.other_class)]
    else:
        marks = [
            _Mark(suspect.other_box, _WRONG, f"{suspect.other_class} {suspect.confidence:.2f}")
        ]
    if suspect.label is not None:
        marks.append(_Mark(suspect.box, _MISSED, f"label: {suspect.label}"))
    return _draw_around(image, np.array([suspect.box, suspect.other_box]), marks)


def draw_change(
    image: Image, box: Sequence[float], is_missed: bool, found: Sequence[tuple[Array, bool, str]]
) -> Image:
    """Crops around a box, and draws detections: their corners, verdicts and captions."""
    marks = [_Mark(x.tolist(), _RIGHT if is_hit else _WRONG, text) for x, is_hit, text in found]
    return _draw_around(image, np.array([box]), [_Mark(box, _MISSED)] * is_missed + marks)


def _draw_around(image: Image, boxes: Array, marks: Sequence[_Mark]) -> Image:
    low, high = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
    limits = np.array(image.shape[1::-1])
    # The crop has the picture's shape and some context, and is moved to lie within the image.
    sides = np.minimum(max(((high - low) * 1.4 / _CROP).max(), 0.2) * np.array(_CROP), limits)
    left, top = start = ((low + high - sides) / 2).clip(0, limits - sides).astype(int)
    width, height = np.ceil(sides).astype(int)
    crop, scale = fitted(image[top : top + height, left : left + width], _CROP)
    marks = [x._replace(box=(x.box - np.tile(start, 2)) * scale) for x in marks]
    return _draw(crop, marks, _CROP_MARKS)


def fitted(image: Image, size: tuple[int, int]) -> tuple[Image, float]:
    """Scales an image to fit a width and a height, in RGB. Returns it with the scale."""
    scale = min(size[0] / image.shape[1], size[1] / image.shape[0])
    scaled = cv2.resize(
        with_channels(image, 3),
        [max(round(side * scale), 1) for side in image.shape[1::-1]],
        interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR,
    )
    return np.asarray(scaled, np.uint8), scale


def _draw(image: Image, marks: Sequence[_Mark], side: int | None = None) -> Image:
    """Earlier marks lie on top. They are as large as on a picture of this side."""
    picture = with_channels(image, 3).copy()
    scale = max((side or max(picture.shape[:2])) / 640, 0.8)
    boxes = np.clip([mark.box for mark in marks], -_FAR, _FAR).round().astype(int).tolist()
    for box, mark in reversed(list(zip(boxes, marks, strict=True))):
        cv2.rectangle(picture, box[:2], box[2:], mark.colour, max(round(2 * scale), 1))

    font_scale, weight, margin = 0.42 * scale, max(round(0.7 * scale), 1), round(2 * scale)
    captioned = [  # OpenCV crashes on text that is not valid UTF-8, such as a Latin-1 argument
        (box, mark._replace(caption=printable(mark.caption)))
        for box, mark in zip(boxes, marks, strict=True)
        if mark.caption
    ]
    taken = np.zeros((len(captioned), 4), int)
    for row, (box, mark) in enumerate(captioned):
        (width, height), descent = cv2.getTextSize(mark.caption, _FONT, font_scale, weight)
        size = width + 2 * margin, height + descent + margin
        taken[row] = _place(box, *size, picture, taken[:row])
    for (_, mark), (left, top, right, bottom) in zip(
        captioned[::-1], taken[::-1].tolist(), strict=True
    ):
        cv2.rectangle(picture, (left, top), (right - 1, bottom - 1), mark.colour, cv2.FILLED)
        origin = left + margin, bottom - 2 * margin
        cv2.putText(
            picture, mark.caption, origin, _FONT, font_scale, (0, 0, 0), weight, cv2.LINE_AA
        )
    return picture


def as_jpeg(picture: Image, quality: int = 80) -> bytes:
    bgr = cv2.cvtColor(picture, cv2.COLOR_RGB2BGR)
    return np.asarray(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]).tobytes()


def write_picture(path: Path, picture: Image) -> None:
    """In the format that the extension names."""
    encoded, data = cv2.imencode(path.suffix, cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
    if not encoded:
        raise InputError(f"Cannot write {path}: the picture is too large for that format.")
    content = np.asarray(data).tobytes()
    with atomic_path(path) as partial:
        partial.write_bytes(marked_as_ours(content) if path.suffix == ".jpg" else content)


def _colour(label: int) -> tuple[int, ...]:
    """Light enough for black text. The golden ratio keeps neighbouring classes' hues apart."""
    hue = (0.14 + label * 0.618034) % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.62, 1.0))


def _place(box: Sequence[int], width: int, height: int, picture: Image, taken: Array) -> _Rectangle:
    """The spot along the box's top or bottom edge where a caption covers least of the others."""
    options = []
    for top in (box[1] - height, box[1], box[3] - height, box[3]):
        for left in (box[0], box[2] - width):
            x = max(min(left, picture.shape[1] - width), 0)
            y = max(min(top, picture.shape[0] - height), 0)
            options.append((x, y, x + width, y + height))
    spots = np.array(options)[:, None]
    sides = np.minimum(spots[..., 2:], taken[:, 2:]) - np.maximum(spots[..., :2], taken[:, :2])
    return options[sides.clip(min=0).prod(axis=2).sum(axis=1).argmin()]
