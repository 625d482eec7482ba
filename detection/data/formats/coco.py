"""COCO's JSON format, as the common tools export it."""

import math
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from detection.data.dataset import Annotation, Category, Coverage, Id
from detection.data.formats import box_fields
from detection.data.formats.paths import locate_all, portable
from detection.data.formats.unread_formats import CONVERT, json_format
from detection.data.inventory import Entry, Inventory
from detection.errors import InputError, listing
from detection.files import read_json
from detection.structures import Size

_Parsed = TypeVar("_Parsed")
_FEDERATED = ("neg_category_ids", "not_exhaustive_category_ids")


def read_coco(path: Path, ignore_field: str = "") -> Inventory:
    """Reads an annotation file. An object whose `ignore_field` is true counts as difficult."""
    content = read_json(path)

    def parsed(key: str, parse: Callable[[dict[str, Any]], _Parsed]) -> list[_Parsed]:
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise InputError(f"{path} is not a COCO annotation file: {_diagnosis(content, key)}")
        return [parse_entry(f"{path}: {key}", i, e, parse) for i, e in enumerate(content[key])]

    # The scorer breaks ties by the order of images, and a model without names goes by order.
    entries = parsed("images", _image)
    if not entries:
        raise InputError(f"{path} lists no images.")
    categories = parsed("categories", lambda item: Category(as_id(item["id"]), str(item["name"])))
    categories.sort(key=lambda category: id_order(category.id))
    category_index = _index(path, "categories", (category.id for category in categories))
    coverages = parsed("images", partial(_coverage, category_index=category_index))
    for entry, coverage in zip(entries, coverages, strict=True):
        entry.coverage = coverage
    entries.sort(key=lambda entry: id_order(entry.id))
    image_index = _index(path, "images", (entry.id for entry in entries))

    strays = []
    unread: Counter[str] = Counter()
    field_names: set[str] = set()

    def add(annotation: dict[str, Any]) -> None:
        image, category = str(as_id(annotation["image_id"])), str(as_id(annotation["category_id"]))
        if image not in image_index:
            strays.append(f"image_id {image}")
        elif category not in category_index:
            entry = entries[image_index[image]]
            entry.unknown_classes.append(f"category_id {category} in {entry.name}")
        else:
            attributes = annotation.get("attributes")  # CVAT's
            fields = attributes | annotation if isinstance(attributes, dict) else annotation
            unread.update(box_fields.unread(fields, ignore_field))
            field_names.update(fields if ignore_field else ())
            label = _annotation(annotation, category_index[category])
            if ignore_field and box_fields.is_set(fields.get(ignore_field)):
                label = replace(label, difficult=True)
            entries[image_index[image]].annotations.append(label)

    if "annotations" in content:  # a test split has none
        parsed("annotations", add)
    box_fields.warn_of_unread(path, unread, "annotations")
    if field_names:
        box_fields.warn_of_absent_field(path, ignore_field, field_names)
    places = locate_all([entry.name for entry in entries], _image_folders(path))
    for entry, place in zip(entries, places, strict=True):
        entry.path = place
    return Inventory(
        "coco", "COCO JSON", tuple(entries), tuple(categories), objects_without_image=tuple(strays)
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


def _image(image: dict[str, Any]) -> Entry:
    size = Size(*(int(float(image.get(side) or 0)) for side in ("width", "height")))
    name = portable(str(image.get("file_name") or image.get("coco_url") or image["file_name"]))
    return Entry(as_id(image["id"]), name, Path(), size if min(size) > 0 else None)


def _coverage(image: dict[str, Any], category_index: dict[str, int]) -> Coverage | None:
    """Reads LVIS's fields. A file that was cut to some categories may still list the others."""

    def indices(key: str) -> frozenset[int]:
        if not isinstance(ids := image.get(key) or [], list):
            raise TypeError(f"{key} must be a list of ids, not {reprlib.repr(ids)}")
        texts = (str(as_id(value)) for value in ids)
        return frozenset(category_index[text] for text in texts if text in category_index)

    is_federated = any(image.get(key) is not None for key in _FEDERATED)
    return Coverage(*map(indices, _FEDERATED)) if is_federated else None


def _annotation(annotation: dict[str, Any], category: int) -> Annotation:
    box, outlines = annotation.get("bbox"), annotation.get("segmentation")
    mode = annotation.get("bbox_mode") if box else None
    if not box and outlines and isinstance(outlines, list):
        points = [float(value) for outline in outlines for value in outline]
        box = list(Annotation.of_corners(points[::2], points[1::2], category).box)
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f"bbox must be [x, y, width, height], not {reprlib.repr(box)}")
    x, y, width, height = box_fields.as_xywh(list(map(float, box)), mode)
    area = float(annotation.get("area") or 0)
    if not math.isfinite(x + y + width * height + area):
        raise ValueError(f"its bbox {box} or its area {area} is not finite")
    if area <= 0:  # some tools write 0 or -1 for an area that they have not measured
        area = max(width, 0) * max(height, 0)
    crowd = str(annotation.get("iscrowd") or 0).lower()
    is_crowd = crowd == "true" or (crowd != "false" and bool(float(crowd)))
    return Annotation((x, y, width, height), category, area, is_crowd)


def split_name(annotation_file: Path) -> str:
    return annotation_file.stem.removeprefix("instances_")


def _image_folders(annotation_file: Path) -> list[Path]:
    beside, split = annotation_file.parent, split_name(annotation_file)
    roots = (
        [beside.parent, beside] if beside.name.lower() == "annotations" else [beside, beside.parent]
    )
    within = (f"images/{split}", f"{split}/images", split, "images", "", "data", "JPEGImages")
    return [root / folder for root in roots for folder in within]
