"""Pascal VOC: an XML file per image."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from detection.data.dataset import Annotation
from detection.data.formats import box_fields
from detection.data.formats.box_formats import BoxFormat, to_xywh
from detection.data.formats.options import LabelOptions
from detection.data.formats.paths import portable
from detection.structures import Size
from detection.utils.errors import InputError, notify
from detection.utils.files import read_text


@dataclass(frozen=True)
class VocObject:
    name: str
    corners: tuple[float, ...]  # xmin, ymin, xmax, ymax
    crowd: bool
    difficult: bool
    rotation: float  # CVAT's, in degrees

    def annotation(self, category: int, origin: int, box_format: BoxFormat) -> Annotation:
        """Converts to an annotation. With origin 1 the corners are pixels, and with 0 edges."""
        left, top, right, bottom = self.corners
        if box_format != "xyxy":
            left, top, width, height = to_xywh(self.corners, box_format)
            right, bottom = left - origin + width, top - origin + height
        box = Annotation.of_corners((left - origin, right), (top - origin, bottom), category).box
        box = box_fields.enclosing_rotated(box, self.rotation) if self.rotation else box
        return Annotation(box, category, box[2] * box[3], self.crowd, self.difficult)


@dataclass(frozen=True)
class VocFile:
    size: Size | None
    objects: list[VocObject]
    image_name: str
    is_from_the_challenge: bool
    names_its_source: bool  # as LabelImg's and CVAT's files do, which count from 0
    field_names: frozenset[str]  # all that any of its objects has


def read_voc(path: Path, options: LabelOptions) -> VocFile:
    text = read_text(path).strip()
    if "<!ENTITY" in text:
        raise InputError(f"{path} defines XML entities, which no annotation needs. Remove them.")
    try:
        root = ElementTree.fromstring(text)
        if root.tag != "annotation":
            raise ValueError(f"it holds <{root.tag}>, not <annotation>")
        sides = [
            box_fields.pixels(root.findtext(f"size/{side}", "").strip() or 0, f"<{side}>")
            for side in ("width", "height")
        ]
        elements = root.findall("object")
        return VocFile(
            Size(*map(int, sides)) if min(sides) >= 1 else None,
            [_object(element, options) for element in elements],
            portable(root.findtext("filename", "")).rpartition("/")[2],
            root.findtext("source/database", "").startswith("The VOC"),
            root.find("source/database") is not None,
            frozenset(name for x in elements for name in _children(x) | _attributes(x)),
        )
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{path} is not a Pascal VOC annotation: {error}. Fix the file.") from None


def _children(element: ElementTree.Element) -> dict[str, str]:
    return {child.tag: child.text or "" for child in element}


def _attributes(element: ElementTree.Element) -> dict[str, str]:
    """Returns CVAT's attributes of an object."""
    items = element.findall("attributes/attribute")
    return {item.findtext("name", ""): item.findtext("value", "") for item in items}


def _object(element: ElementTree.Element, options: LabelOptions) -> VocObject:
    def text(tag: str) -> str:
        if not (content := element.findtext(tag, "").strip()):
            raise ValueError(f"an <object> has no {tag}")
        return content

    tags = ("xmin", "ymin", "xmax", "ymax")
    corners = tuple(box_fields.pixels(text(f"bndbox/{tag}"), f"<{tag}>") for tag in tags)
    fields, attributes = _children(element), _attributes(element)
    if options.box_format is None:
        box_fields.refuse_unknown_angle(fields, "xyxy")
    marks = [box_fields.markers(values, options.ignore_field) for values in (fields, attributes)]
    crowd, difficult = map(any, zip(*marks, strict=True))
    return VocObject(text("name"), corners, crowd, difficult, box_fields.rotation(attributes))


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
    like = "in the VOC challenge, whose layout they have" if origin else "in most labelling tools"
    notify(
        f"The VOC files are read with pixels counted from {origin}, as {like}. "
        f"`dataset.voc_origin {1 - origin}` overrules this."
    )
    return origin
