"""COCO results files: writing ours, and reading any detector's."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detection.data.class_names import plain_name
from detection.data.dataset import Dataset, Id
from detection.data.formats.box_fields import as_xywh
from detection.evaluation.result_boxes import read_boxes
from detection.evaluation.result_ids import (
    AS_STATED,
    LEFT_OUT,
    Conventions,
    WrittenId,
    read_category_ids,
)
from detection.evaluation.result_images import ImageReader
from detection.evaluation.results import HIGH_SCORE_CUT, Results
from detection.utils.errors import InputError, counted, listing, notify
from detection.utils.files import atomic_path, read_json

_CHUNK = 50_000
_TELLING_COUNT = 50  # of detections, from which a pattern in all of them is no chance
_LARGEST = 1e9  # of any coordinate or score
_EXPECTED = (
    "It must be a list of objects with image_id, category_id, bbox [x, y, width, height] and score."
)


@dataclass(frozen=True)
class Context:
    """What is known of results beyond what they say themselves.

    Attributes:
        left_out: The indices of the categories that are not scored.
        class_map: From the dataset's name for a class to the results' name.
        file_names: For the detections of a run: each of its images' file, by image id.
        class_names: For the detections of a run: each of its categories' name, by category id.
    """

    conventions: Conventions = AS_STATED
    left_out: Collection[int] = ()
    class_map: Mapping[str, str] = field(default_factory=dict)
    file_names: Mapping[WrittenId, str] = field(default_factory=dict)
    class_names: Mapping[WrittenId, str] = field(default_factory=dict)


class _Detection(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: WrittenId
    category_id: WrittenId
    bbox: tuple[float, float, float, float]
    score: float
    file_name: str | None = None
    category_name: str | None = None
    bbox_mode: int | str | None = None


class _Listed(msgspec.Struct):
    """An image or a category."""

    id: WrittenId
    file_name: str | None = None
    name: str | None = None


class _CocoObject(msgspec.Struct):
    """An annotation file whose annotations have scores."""

    annotations: list[_Detection]
    images: list[_Listed] = []
    categories: list[_Listed] = []


_Content = list[_Detection] | _CocoObject


def write_results(
    path: Path, results: Results, image_ids: Sequence[Id], category_ids: Sequence[Id]
) -> None:
    # An id may be a file's name with bytes that are not UTF-8, which only `json` can write.
    images: list[Any] = [msgspec.Raw(json.dumps(image_id)) for image_id in image_ids]
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(b"[")
        for start in range(0, len(results), _CHUNK):
            image, *box, score, category = results[start : start + _CHUNK].T
            entries = map(
                _Detection,
                map(images.__getitem__, image.astype(int).tolist()),
                map(category_ids.__getitem__, category.astype(int).tolist()),
                zip(*(side.tolist() for side in box), strict=True),
                score.tolist(),
            )
            separator = b"," if start else b""
            file.write(separator + msgspec.json.encode(list(entries))[1:-1])
        file.write(b"]")


def read_results(path: Path, dataset: Dataset, context: Context | None = None) -> Results:
    """Reads a COCO results file, without the categories left out or images outside a subset."""
    try:
        content = read_json(path, _Content)
    except msgspec.ValidationError as error:
        if isinstance(whole := read_json(path), dict) and whole.keys() >= {"schema", "files"}:
            raise InputError(
                f"{path} is from `detect`, which keeps only confident boxes, and cannot be scored. "
                "Measure the model instead: yolometer --weights FILE --data DATASET"
            ) from None
        raise InputError(f"{path} is not a COCO results file: {error}. {_EXPECTED}") from None
    return _tabulated(str(path), content, dataset, context or Context())


def convert_results(entries: Any, dataset: Dataset, context: Context) -> Results:
    """Reads what such a file holds. Its numbers may be NumPy's or torch's."""
    try:
        plain = msgspec.to_builtins(entries, enc_hook=lambda value: value.tolist())
        content: Any = msgspec.convert(plain, _Content, strict=False)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"The results are not a COCO results list: {error}. {_EXPECTED} Or give a dict from "
            "file names to Detections."
        ) from None
    return _tabulated("The results list", content, dataset, context)


def _tabulated(origin: str, content: _Content, dataset: Dataset, context: Context) -> Results:
    whole = _CocoObject(content) if isinstance(content, list) else content
    entries, conventions = whole.annotations, context.conventions
    results = _numbers(origin, entries)
    places = {x: n for n, x in enumerate(dict.fromkeys(entry.category_id for entry in entries))}
    results[:, 6] = [places[entry.category_id] for entry in entries]

    files = _file_names(origin, whole.images) or context.file_names
    images = [(x.image_id, x.file_name or files.get(x.image_id)) for x in entries]
    reader = ImageReader(origin, images, results, dataset, list(context.file_names.items()))
    results[:, 0] = reader.read(conventions.images)
    results = results[(results[:, 0] >= 0) & (results[:, 0] < len(dataset.samples))]
    results[:, 1:5] = read_boxes(origin, results, dataset, conventions.boxes, "xywh")

    names = _class_names(origin, whole, context)
    reading = read_category_ids(origin, [*places], names, results, dataset, conventions.categories)
    results[:, 6] = np.array([reading[x] for x in places])[results[:, 6].astype(int)]
    results = results[~np.isin(results[:, 6], [LEFT_OUT, *context.left_out])]
    describe_gaps(origin, results, dataset, context.left_out)
    return results


def _numbers(origin: str, entries: Sequence[_Detection]) -> Results:
    """Returns a table with the boxes and scores filled in."""
    results = np.zeros((len(entries), 7))
    sides = chain.from_iterable(
        entry.bbox if entry.bbox_mode is None else as_xywh(entry.bbox, entry.bbox_mode)
        for entry in entries
    )
    try:
        results[:, 1:5] = np.fromiter(sides, float, 4 * len(entries)).reshape(-1, 4)
    except ValueError as error:
        raise InputError(f"{origin}: {error}.") from None
    results[:, 5] = [entry.score for entry in entries]
    refuse_absurd_numbers(origin, results)
    return results


def _file_names(origin: str, images: Sequence[_Listed]) -> Mapping[WrittenId, str]:
    files: dict[WrittenId, str] = {}
    for image in images:
        if image.file_name and files.setdefault(image.id, image.file_name) != image.file_name:
            raise InputError(
                f"{origin} gives the image id {image.id} to both {files[image.id]} and "
                f"{image.file_name}. Give each image an id of its own."
            )
    return files


def _class_names(origin: str, whole: _CocoObject, context: Context) -> dict[WrittenId, str]:
    """Returns what the results call each category id, in the dataset's words if they are mapped."""
    names = {category.id: category.name for category in whole.categories if category.name}
    names |= {x.category_id: x.category_name for x in whole.annotations if x.category_name}
    mapped = {plain_name(to): name for name, to in context.class_map.items() if to}
    if mapped and not names:
        ids = {entry.category_id for entry in whole.annotations}
        names = {x: x for x in ids if isinstance(x, str) and not x.isdecimal()}
    if mapped and not names:
        notify(f"--class-map only leaves classes out here, since {origin} does not name any.")
    return {**context.class_names} | {
        x: mapped.get(plain_name(name), name) for x, name in names.items()
    }


def refuse_absurd_numbers(origin: str, results: Results) -> None:
    """Raises InputError for a coordinate or score that is not finite, or that no detector gives."""
    rows, columns = np.nonzero(~(np.abs(results[:, 1:6]) <= _LARGEST))
    if len(rows):
        value, kind = results[rows[0], 1 + columns[0]], "score" if columns[0] == 4 else "coordinate"
        fault = "far too large" if np.isfinite(value) else "not finite"
        raise InputError(
            f"{origin}: detection {rows[0]} has the {kind} {value:g}, which is {fault}. Fix or "
            "remove it."
        )


def describe_gaps(
    origin: str, results: Results, dataset: Dataset, left_out: Collection[int] = ()
) -> None:
    """Says which images, classes and scores have no detections, and which boxes have no area."""
    images = len(dataset.samples)
    if silent := images - len(np.unique(results[:, 0])):
        notify(
            f"{origin}: there are no detections for {silent} of the {counted(images, 'image')}. "
            "Any objects there count as false negatives."
        )
    if absent := dataset.unmatched([*np.unique(results[:, 6]).astype(int).tolist(), *left_out]):
        notify(f"{origin}: nothing is detected as {listing(absent)}, so these categories score 0.")
    if flat := int((results[:, 3:5] < 0).any(axis=1).sum()):
        notify(
            f"{origin}: {counted(flat, 'box has', 'boxes have')} a negative width or height, and "
            "can match no object."
        )
    warn_of_score_cut(origin, results)


def warn_of_score_cut(origin: str, results: Results) -> None:
    """Warns if the weak detections that AP needs have been dropped."""
    if len(results) >= _TELLING_COUNT and (least := results[:, 5].min()) >= HIGH_SCORE_CUT:
        notify(
            f"{origin}: no score is below {least:.2f}. A confidence threshold that high lowers AP: "
            "the usual one for evaluation is 0.001."
        )
