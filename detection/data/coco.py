"""Datasets in COCO's JSON format."""

import json
import math
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from detection.data.dataset import Annotation, Category, Dataset, Id, Sample
from detection.data.images import read_image
from detection.errors import InputError, listing
from detection.files import read_text
from detection.structures import Size

_Parsed = TypeVar("_Parsed")


def find_annotation_file(path: Path, preferred: str) -> Path | None:
    """`path` itself, or the annotation file of the dataset in that folder."""
    if not path.is_dir():
        return path if path.exists() else None
    for folder in (path / "annotations", path / "coco" / "annotations", path):
        files = sorted(folder.glob("*.json"))
        if folder / preferred in files:
            return folder / preferred
        if len(files) > 1:
            raise InputError(
                f"{folder} has several annotation files: {listing([file.name for file in files])}. "
                "Give --data the one to use."
            )
        if files:
            return files[0]
    return None


def read_coco(path: Path) -> Dataset:
    try:
        content = json.loads(read_text(path, limit=None))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a COCO annotation file: not JSON ({error}).") from None

    def entries(key: str, parse: Callable[[Any], _Parsed]) -> list[_Parsed]:
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise InputError(f"{path} is not a COCO annotation file: it has no list '{key}'.")
        parsed = []
        for index, entry in enumerate(content[key]):
            try:
                parsed.append(parse(entry))
            except KeyError as error:
                raise InputError(f"{path}: {key}[{index}] has no {error}. Add it.") from None
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"{path}: {key}[{index}] cannot be used: {error}.") from None
        return parsed

    categories = entries("categories", lambda entry: Category(_id(entry["id"]), str(entry["name"])))
    # The scorer breaks ties by the order of images, and a model without names goes by order.
    categories.sort(key=lambda category: _id_order(category.id))
    images = sorted(entries("images", _image), key=lambda image: _id_order(image[0]))
    if not images:
        raise InputError(f"{path} lists no images.")
    category_index = _index(path, "categories", (category.id for category in categories))
    image_index = _index(path, "images", (image[0] for image in images))

    annotations: list[list[Annotation]] = [[] for _ in images]
    parse = partial(_annotation, image_index, category_index)
    for image, annotation in entries("annotations", parse):
        annotations[image].append(annotation)

    folder = _image_folder(path, [name for _, name, _ in images])
    samples = tuple(
        Sample(
            image_id,
            name,
            size,
            tuple(own),
            partial(read_image, folder / name, size),
            folder / name,
        )
        for (image_id, name, size), own in zip(images, annotations, strict=True)
    )
    return Dataset("coco", str(path.resolve()), tuple(categories), samples, len(samples))


def _id(value: Any) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) not in (int, str):
        raise ValueError(f"an id must be a whole number or text, not {reprlib.repr(value)}")
    return value


def _id_order(value: Id) -> tuple[int, str]:
    return (int(value), "") if str(value).removeprefix("-").isdecimal() else (0, str(value))


def _index(path: Path, key: str, ids: Iterable[Id]) -> dict[str, int]:
    texts = [str(value) for value in ids]
    if repeated := [text for text, count in Counter(texts).items() if count > 1]:
        raise InputError(f"{path}: several {key} have the id {listing(repeated)}. Renumber them.")
    return {text: index for index, text in enumerate(texts)}


def _image(entry: Any) -> tuple[Id, str, Size]:
    size = Size(int(float(entry["width"])), int(float(entry["height"])))
    if min(size) < 1:
        raise ValueError(f"its size is {size}")
    return _id(entry["id"]), str(entry["file_name"]).replace("\\", "/"), size


def _annotation(
    images: dict[str, int], categories: dict[str, int], entry: Any
) -> tuple[int, Annotation]:
    image, category = str(_id(entry["image_id"])), str(_id(entry["category_id"]))
    if image not in images:
        raise ValueError(f"its image_id {image} is not among the images")
    if category not in categories:
        raise ValueError(f"its category_id {category} is not among the categories")
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise ValueError(f"bbox must be [x, y, width, height], not {reprlib.repr(entry['bbox'])}")
    x, y, width, height = map(float, entry["bbox"])
    area = width * height if entry.get("area") is None else float(entry["area"])
    if not math.isfinite(x + y + width + height + area) or min(width, height, area) < 0:
        raise ValueError(f"its bbox {entry['bbox']} or area {area} is negative or not finite")
    crowd = bool(int(entry.get("iscrowd") or 0))
    return images[image], Annotation((x, y, width, height), categories[category], area, crowd)


def _image_folder(annotation_file: Path, names: list[str]) -> Path:
    """The usual place that holds most of the first images. Reading reports a missing one."""
    beside = annotation_file.resolve().parent
    split = annotation_file.stem.removeprefix("instances_")
    places = [
        root / folder
        for root in (beside.parent, beside)
        for folder in (f"images/{split}", split, "images", "")
    ]
    if beside.name != "annotations":
        places = places[4:] + places[:4]
    return max(places, key=lambda place: sum((place / name).is_file() for name in names[:20]))
