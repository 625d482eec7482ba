"""Pascal VOC: an XML file per image."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from detection.data.dataset import Annotation
from detection.data.formats.box_fields import is_set, unread
from detection.errors import InputError, notify
from detection.files import read_text
from detection.structures import Size


@dataclass(frozen=True)
class VocObject:
    name: str
    corners: tuple[float, ...]  # xmin, ymin, xmax, ymax
    difficult: bool

    def annotation(self, category: int, origin: int) -> Annotation:
        """Converts to an annotation. With origin 1 the corners are pixels, and with 0 edges."""
        left, top, right, bottom = self.corners
        xs, ys = (left - origin, right), (top - origin, bottom)
        return Annotation.of_corners(xs, ys, category, self.difficult)


@dataclass(frozen=True)
class VocFile:
    size: Size | None
    objects: list[VocObject]
    is_from_the_challenge: bool
    names_its_source: bool = False  # as LabelImg's and CVAT's files do, which count from 0
    unread_fields: frozenset[str] = frozenset()  # those that would change what a box means
    field_names: frozenset[str] = frozenset()  # all that any of its objects has


def read_voc(path: Path, ignore_field: str = "") -> VocFile:
    """Reads one file. An object whose `ignore_field` is true counts as difficult."""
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
            [_object(element, ignore_field) for element in root.findall("object")],
            root.findtext("source/database", "").startswith("The VOC"),
            root.find("source/database") is not None,
            frozenset().union(*(unread(_fields(x), ignore_field) for x in root.findall("object"))),
            _field_names(root),
        )
    except (ElementTree.ParseError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not a Pascal VOC annotation: {error}. Fix the file.") from None


def _fields(element: ElementTree.Element) -> dict[str, str]:
    """An object's own values, with CVAT's attributes. `difficult` is read, so it is left out."""
    values = {child.tag: child.text or "" for child in element if child.tag != "difficult"}
    attributes = element.findall("attributes/attribute")
    return values | {item.findtext("name", ""): item.findtext("value", "") for item in attributes}


def _field_names(root: ElementTree.Element) -> frozenset[str]:
    tags = (child.tag for child in root.findall("object/*"))
    names = root.findall("object/attributes/attribute/name")
    return frozenset([*tags, *(name.text or "" for name in names)])


def _object(element: ElementTree.Element, ignore_field: str) -> VocObject:
    def text(tag: str) -> str:
        if not (content := element.findtext(tag, "").strip()):
            raise ValueError(f"an <object> has no {tag}")
        return content

    corners = tuple(float(text(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax"))
    if not math.isfinite(sum(corners)):
        raise ValueError(f"a box has the corners {corners}")
    difficult = is_set(element.findtext("difficult")) or is_set(_fields(element).get(ignore_field))
    return VocObject(text("name"), corners, difficult)


def guess_origin(files: Iterable[VocFile], *, is_in_devkit: bool = False) -> int:
    """Tells whether pixels count from 1, as the challenge's do, or from 0, as most tools' do.

    LabelImg counts from 0 but raises a corner below 1 to 1, so a least corner of 1 proves nothing.
    """
    least, is_challenge, names_source = math.inf, False, False
    for file in files:
        least = min([least, *(min(label.corners) for label in file.objects)])
        is_challenge |= file.is_from_the_challenge
        names_source |= file.names_its_source
    if least != 1 or is_challenge or names_source:
        return int(least >= 1 and is_challenge)
    origin = int(is_in_devkit)
    notify(
        "The VOC files do not say whether pixel coordinates start at 0 or at 1. They are assumed "
        f"to start at {origin}. If that is wrong, set `dataset.voc_origin {1 - origin}`."
    )
    return origin
