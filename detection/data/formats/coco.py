"""COCO's JSON format, as the common tools export it."""

import math
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from detection.data.dataset import Annotation, Category, Coverage, Id
from detection.data.formats import box_fields
from detection.data.formats.box_fields import pixels
from detection.data.formats.box_formats import (
    IN_WORDS,
    Box,
    BoxFormat,
    WrittenBoxes,
    infer_box_format,
    to_xywh,
)
from detection.data.formats.options import LabelOptions
from detection.data.formats.paths import locate_all, portable
from detection.data.formats.unread_formats import CONVERT, json_format
from detection.data.inventory import Entry, Inventory
from detection.structures import Size
from detection.utils.errors import InputError, counted, listing, notify
from detection.utils.files import read_json

_LARGEST_AREA = 1e10  # COCO's evaluation leaves out any larger object
_Parsed = TypeVar("_Parsed")
_MOST_CONFIRMATIONS = 1000  # comparing each box with its outline would be slow
_FEDERATED = ("neg_category_ids", "not_exhaustive_category_ids")
_OF_FILE = {"id", "file_name", "width", "height", "coco_url", "flickr_url", *_FEDERATED}


class CocoObject(NamedTuple):
    numbers: Sequence[float]
    is_xywh: bool  # because it comes from an outline, or its `bbox_mode` was applied
    area: float  # some tools write 0 or -1 for an area that they have not measured
    crowd: bool
    difficult: bool
    rotation: float  # CVAT's, in degrees

    @classmethod
    def parse(cls, annotation: dict[str, Any], options: LabelOptions) -> "CocoObject":
        """Raises ValueError or TypeError for a value that cannot be used."""
        box, mode = annotation.get("bbox"), annotation.get("bbox_mode")
        numbers: Sequence[float] | None = None if box else _around_outlines(annotation)
        is_xywh = numbers is not None or mode is not None
        if numbers is None:
            if not isinstance(box, list) or len(box) != 4:
                raise ValueError(f"bbox must be [x, y, width, height], not {reprlib.repr(box)}")
            numbers = [pixels(value, "bbox") for value in box]
            numbers = numbers if mode is None else box_fields.as_xywh(numbers, mode)
        area = pixels(annotation.get("area") or 0, "area", _LARGEST_AREA)
        if area <= 0:
            pixels(numbers[2] * numbers[3], "the area of bbox", _LARGEST_AREA)
        if str(crowd := annotation.get("iscrowd") or 0).lower() not in ("true", "false"):
            pixels(crowd, "iscrowd")
        rotation = 0.0
        if not annotation.get("segmentation"):  # with an outline, the box encloses that
            rotation = box_fields.rotation(_nested(annotation, "attributes"))
            if options.box_format is None:
                box_fields.refuse_unknown_angle(annotation, "xywh")
        marks = box_fields.markers(all_fields(annotation), options.ignore_field)
        return cls(numbers, is_xywh, area, *marks, rotation)

    def confirmed_formats(self, annotation: dict[str, Any]) -> set[BoxFormat]:
        """Returns the box formats that agree with the object's outline, or else with its area."""
        try:
            around = _around_outlines(annotation)
        except ValueError:  # with a box, the outline is not needed
            around = None
        if around:
            slack = 1 + 0.02 * max(around[2:])
            return {x for x in IN_WORDS if math.dist(to_xywh(self.numbers, x), around) <= slack}
        # An area of width times height proves nothing: converters compute it from the same numbers.
        _, _, width, height = to_xywh(self.numbers, "xyxy")
        is_corners = min(width, height) > 0 and math.isclose(
            self.area, width * height, rel_tol=2e-3
        )
        return {"xyxy"} if is_corners and not self._has_area_of_numbers else set()

    def annotation(self, category: int, box_format: BoxFormat) -> Annotation:
        box = to_xywh(self.numbers, "xywh" if self.is_xywh else box_format)
        box = box_fields.enclosing_rotated(box, self.rotation) if self.rotation else box
        is_misread = box_format == "xyxy" and not self.is_xywh and self._has_area_of_numbers
        area = max(box[2], 0) * max(box[3], 0) if self.area <= 0 or is_misread else self.area
        return Annotation(box, category, area, self.crowd, self.difficult)

    @property
    def _has_area_of_numbers(self) -> bool:
        return math.isclose(self.area, self.numbers[2] * self.numbers[3], rel_tol=2e-3)


def all_fields(annotation: dict[str, Any]) -> dict[str, Any]:
    """Returns an object's fields, with CVAT's `attributes` and CrowdHuman's `extra`."""
    return _nested(annotation, "extra") | _nested(annotation, "attributes") | annotation


def _nested(annotation: dict[str, Any], key: str) -> dict[str, Any]:
    return fields if isinstance(fields := annotation.get(key), dict) else {}


def _around_outlines(annotation: dict[str, Any]) -> Box | None:
    outlines = annotation.get("segmentation")
    if not (isinstance(outlines, list) and all(isinstance(x, list) for x in outlines)):
        return None
    points = [pixels(value, "segmentation") for outline in outlines for value in outline]
    return Annotation.of_corners(points[::2], points[1::2], 0).box if len(points) > 1 else None


def read_coco(path: Path, options: LabelOptions = LabelOptions()) -> Inventory:  # noqa: B008
    content = read_json(path)

    def parsed(key: str, parse: Callable[[dict[str, Any]], _Parsed]) -> list[_Parsed]:
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise InputError(f"{path} is not a COCO annotation file: {_diagnosis(content, key)}")
        return [parse_entry(f"{path}: {key}", i, e, parse) for i, e in enumerate(content[key])]

    entries = parsed("images", _image)
    if not entries:
        raise InputError(f"{path} lists no images.")
    categories = parsed("categories", lambda item: Category(as_id(item["id"]), _text(item, "name")))
    # The scorer breaks ties by the order of images, and a model without names goes by order.
    categories.sort(key=lambda category: id_order(category.id))
    category_index = _index(path, "categories", (category.id for category in categories))
    coverages = parsed("images", partial(_coverage, category_index=category_index))
    for entry, coverage in zip(entries, coverages, strict=True):
        entry.coverage = coverage
    entries.sort(key=lambda entry: id_order(entry.id))
    image_index = _index(path, "images", (entry.id for entry in entries))

    places = locate_all([entry.name for entry in entries], _image_folders(path))
    for entry, place in zip(entries, places, strict=True):
        entry.path = place

    strays = []
    objects: list[tuple[Entry, int, CocoObject]] = []
    written = WrittenBoxes()
    field_names: set[str] = set()

    def add(annotation: dict[str, Any]) -> None:
        image, category = str(as_id(annotation["image_id"])), str(as_id(annotation["category_id"]))
        if image not in image_index:
            strays.append(f"image_id {image}")
            return
        entry = entries[image_index[image]]
        if category not in category_index:
            entry.unknown_classes.append(f"category_id {category} in {entry.name}")
            return
        label = CocoObject.parse(annotation, options)
        objects.append((entry, category_index[category], label))
        field_names.update(all_fields(annotation) if options.ignore_field else ())
        if not label.is_xywh:
            written.add(entry, label.numbers)
            if len(written.confirmations) < _MOST_CONFIRMATIONS:
                written.confirmations.append(label.confirmed_formats(annotation))

    if "annotations" in content:  # a test split has none
        parsed("annotations", add)
    box_format = options.box_format or infer_box_format(path, written, "xywh", ["xyxy", "cxcywh"])
    for entry, category, label in objects:
        entry.annotations.append(label.annotation(category, box_format))
    if ignored := sum(label.difficult for _, _, label in objects):
        notify(
            f"{path} marks {counted(ignored, 'object')} as ignored or difficult, which need not be "
            "detected. `dataset.ignore_field none` scores them like any other, as pycocotools does."
        )
    return Inventory(
        "coco",
        "COCO JSON",
        tuple(entries),
        tuple(categories),
        is_box_format_given=options.box_format is not None,
        field_names=frozenset(field_names),
        objects_without_image=tuple(strays),
    )


def _diagnosis(content: Any, missing_key: str) -> str:
    if kind := json_format(content):
        return f"it looks like {kind}. {CONVERT}"
    if isinstance(content, list):
        return (
            f"it has no list '{missing_key}'. If it is a results file, use `yolometer score "
            "RESULTS --data DATA`."
        )
    return f"it has no list '{missing_key}'."


def parse_entry(
    place: str, index: int, entry: Any, parse: Callable[[dict[str, Any]], _Parsed]
) -> _Parsed:
    """Parses one entry of a JSON list. If `parse` fails, the error names the entry."""
    try:
        if not isinstance(entry, dict):
            raise TypeError(f"it is {reprlib.repr(entry)}, not an object")
        return parse(entry)
    except KeyError as error:
        raise InputError(f"{place}[{index}] has no {error}. Add it.") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{place}[{index}] cannot be used: {str(error)[:200]}.") from None


def as_id(value: Any) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) not in (int, str):
        raise ValueError(f"an id must be a whole number or text, not {reprlib.repr(value)}")
    return value


def id_order(value: Id) -> tuple[int, str]:
    is_number = str(value).removeprefix("-").isdecimal() and len(str(value)) < 100
    return (int(value), "") if is_number else (0, str(value))


def _index(path: Path, key: str, ids: Iterable[Id]) -> dict[str, int]:
    texts = [str(value) for value in ids]
    if repeated := [text for text, count in Counter(texts).items() if count > 1]:
        raise InputError(f"{path}: several {key} have the id {listing(repeated)}. Renumber them.")
    return {text: index for index, text in enumerate(texts)}


def _text(entry: dict[str, Any], key: str) -> str:
    if isinstance(value := entry[key], list | dict):
        raise TypeError(f"{key} must be text, not {reprlib.repr(value)}")
    return str(value)


def _image(image: dict[str, Any]) -> Entry:
    size = Size(*(int(pixels(image.get(side) or 0, side)) for side in ("width", "height")))
    is_by_url = image.get("coco_url") and not image.get("file_name")
    name = portable(_text(image, "coco_url" if is_by_url else "file_name"))
    nested = (x for x in image.values() if isinstance(x, dict))  # as Roboflow's `extra`
    fields = {
        key: value
        for part in (*nested, image)
        for key, value in part.items()
        if key not in _OF_FILE and not isinstance(value, dict)
    }
    return Entry(as_id(image["id"]), name, Path(), size if min(size) > 0 else None, fields=fields)


def _coverage(image: dict[str, Any], category_index: dict[str, int]) -> Coverage | None:
    """Reads LVIS's fields. A file that was cut to some categories may still list the others."""

    def indices(key: str) -> frozenset[int]:
        if not isinstance(ids := image.get(key) or [], list):
            raise TypeError(f"{key} must be a list of ids, not {reprlib.repr(ids)}")
        texts = (str(as_id(value)) for value in ids)
        return frozenset(category_index[text] for text in texts if text in category_index)

    is_federated = any(image.get(key) is not None for key in _FEDERATED)
    return Coverage(*map(indices, _FEDERATED)) if is_federated else None


def split_name(annotation_file: Path) -> str:
    return annotation_file.stem.removeprefix("instances_")


def _image_folders(annotation_file: Path) -> list[Path]:
    beside, split = annotation_file.parent, split_name(annotation_file)
    roots = (
        [beside.parent, beside] if beside.name.lower() == "annotations" else [beside, beside.parent]
    )
    within = (f"images/{split}", f"{split}/images", split, "images", "", "data", "JPEGImages")
    return [root / folder for root in roots for folder in within]
