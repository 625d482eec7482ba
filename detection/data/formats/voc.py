"""Pascal VOC: an XML file per image."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from detection.data.dataset import Annotation
from detection.errors import InputError
from detection.files import read_text
from detection.structures import Size


@dataclass(frozen=True)
class VocObject:
    name: str
    corners: tuple[float, ...]  # xmin, ymin, xmax, ymax
    difficult: bool

    def annotation(self, category: int, origin: int) -> Annotation:
        """From 1, the corners name the first and last pixel; from 0, the edges of the box."""
        left, top, right, bottom = self.corners
        xs, ys = (left - origin, right), (top - origin, bottom)
        return Annotation.of_corners(xs, ys, category, self.difficult)


@dataclass(frozen=True)
class VocFile:
    size: Size | None
    objects: list[VocObject]
    is_from_the_challenge: bool


def read_voc(path: Path) -> VocFile:
    text = read_text(path).strip()
    if "<!ENTITY" in text:
        raise InputError(f"{path} defines XML entities, which no annotation needs. Remove them.")
    try:
        root = ElementTree.fromstring(text)
        if root.tag != "annotation":
            raise ValueError(f"it holds <{root.tag}>, not <annotation>")
        sides = [float(root.findtext(f"size/{side}") or 0) for side in ("width", "height")]
        return VocFile(
            Size(*map(int, sides)) if min(sides) >= 1 else None,
            [_object(element) for element in root.findall("object")],
            root.findtext("source/database", "").startswith("The VOC"),
        )
    except (ElementTree.ParseError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not a Pascal VOC annotation: {error}. Mend it.") from None


def _object(element: ElementTree.Element) -> VocObject:
    def text(tag: str) -> str:
        if not (content := element.findtext(tag, "").strip()):
            raise ValueError(f"an <object> has no {tag}")
        return content

    corners = tuple(float(text(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax"))
    if not math.isfinite(sum(corners)):
        raise ValueError(f"a box has the corners {corners}")
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
    return VocObject(text("name"), corners, difficult)


def guess_origin(files: Iterable[VocFile]) -> int:
    """The challenge counts pixels from 1, and most tools from 0. Boxes at the edge tell which."""
    least, is_challenge = math.inf, False
    for file in files:
        least = min([least, *(min(each.corners) for each in file.objects)])
        is_challenge |= file.is_from_the_challenge
    return int(least == 1 or (least > 1 and is_challenge))
