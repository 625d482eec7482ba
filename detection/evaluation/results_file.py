"""COCO results files: writing ours, and reading any detector's."""

from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detection.data.dataset import Dataset, Id
from detection.data.formats.box_fields import as_xywh
from detection.errors import InputError, counted, listing, notify
from detection.evaluation.confusion import warn_of_boxes_off_objects
from detection.evaluation.result_ids import (
    LEFT_OUT,
    IdOptions,
    WrittenId,
    read_category_ids,
    read_image_ids,
)
from detection.evaluation.results import HIGH_SCORE_CUT, Results
from detection.files import atomic_path, read_json

_CHUNK = 50_000
_TELLING_COUNT = 50  # of detections, from which a pattern in all of them is no chance
_EXPECTED = (
    "It must be a list of objects with image_id, category_id, bbox [x, y, width, height] and score."
)
_AUTO = IdOptions()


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
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(b"[")
        for start in range(0, len(results), _CHUNK):
            image, *box, score, category = results[start : start + _CHUNK].T
            entries = map(
                _Detection,
                map(image_ids.__getitem__, image.astype(int).tolist()),
                map(category_ids.__getitem__, category.astype(int).tolist()),
                zip(*(side.tolist() for side in box), strict=True),
                score.tolist(),
            )
            separator = b"," if start else b""
            file.write(separator + msgspec.json.encode(list(entries))[1:-1])
        file.write(b"]")


def read_results(
    path: Path, dataset: Dataset, ids: IdOptions = _AUTO, left_out: Collection[int] = ()
) -> Results:
    """Reads a COCO results file, without the categories `left_out` or images outside a subset."""
    try:
        content = read_json(path, _Content)
    except msgspec.ValidationError as error:
        if isinstance(whole := read_json(path), dict) and whole.keys() >= {"schema", "files"}:
            raise InputError(
                f"{path} is from `detect`, which keeps only confident boxes, and cannot be scored. "
                "Measure the model instead: yolometer --weights FILE --data DATASET"
            ) from None
        raise InputError(f"{path} is not a COCO results file: {error}. {_EXPECTED}") from None
    return _tabulated(str(path), content, dataset, ids, left_out)


def convert_results(
    entries: Any, dataset: Dataset, ids: IdOptions = _AUTO, left_out: Collection[int] = ()
) -> Results:
    """Reads what such a file holds. Its numbers may be NumPy's or torch's."""
    try:
        plain = msgspec.to_builtins(entries, enc_hook=lambda value: value.tolist())
        content: Any = msgspec.convert(plain, _Content, strict=False)
    except (msgspec.ValidationError, AttributeError) as error:
        raise InputError(
            f"The results are not a COCO results list: {error}. {_EXPECTED} Or give a dict from "
            "file names to Detections."
        ) from None
    return _tabulated("The results list", content, dataset, ids, left_out)


def _tabulated(
    origin: str, content: _Content, dataset: Dataset, ids: IdOptions, left_out: Collection[int]
) -> Results:
    whole = _CocoObject(content) if isinstance(content, list) else content
    entries = whole.annotations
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
    if not (finite := np.isfinite(results[:, 1:6]).all(axis=1)).all():
        raise InputError(f"{origin}: detection {finite.argmin()} has a value that is not finite.")

    files = {image.id: image.file_name for image in whole.images}
    file_names = [entry.file_name or files.get(entry.image_id) for entry in entries]
    image_ids = [entry.image_id for entry in entries]
    results[:, 0] = read_image_ids(origin, image_ids, file_names, dataset, ids.images)
    names = {category.id: category.name for category in whole.categories if category.name}
    names |= {entry.category_id: entry.category_name for entry in entries if entry.category_name}
    category_ids = [entry.category_id for entry in entries]
    reading = read_category_ids(origin, category_ids, names, results, dataset, ids.categories)
    results[:, 6] = np.fromiter(map(reading.__getitem__, category_ids), float, len(entries))
    is_left_out = np.isin(results[:, 6], [LEFT_OUT, *left_out])
    results = results[(results[:, 0] < len(dataset.samples)) & ~is_left_out]
    check_results(origin, results, dataset, left_out)
    warn_of_boxes_off_objects(origin, dataset, results)
    boxes = results[:, 1:5]
    if len(results) >= _TELLING_COUNT and (boxes[:, 2:] > boxes[:, :2]).all():
        notify(
            f"{origin}: the boxes may be corners (x1, y1, x2, y2), since every width exceeds x and "
            "every height exceeds y. They are read as x, y, width, height."
        )
    if flat := int((boxes[:, 2:] < 0).any(axis=1).sum()):
        notify(f"{origin}: {counted(flat, 'box has', 'boxes have')} a negative width or height.")
    return results


def check_results(
    origin: str, results: Results, dataset: Dataset, left_out: Collection[int] = ()
) -> None:
    """Looks for signs that detections from elsewhere mean something else than they say."""
    refuse_fractions(origin, results)
    images = len(dataset.samples)
    if silent := images - len(np.unique(results[:, 0])):
        hint = " If the results are from a run with --limit, give the same --limit."
        notify(
            f"{origin}: there are no detections for {silent} of the {counted(images, 'image')}. "
            f"Any objects there count as false negatives.{hint if 2 * silent >= images else ''}"
        )
    if absent := dataset.unmatched([*np.unique(results[:, 6]).astype(int).tolist(), *left_out]):
        notify(f"{origin}: nothing is detected as {listing(absent)}, so these categories score 0.")
    warn_of_score_cut(origin, results)


def refuse_fractions(origin: str, results: Results) -> None:
    """Raises InputError if the boxes are fractions of the image."""
    if len(results) and np.abs(results[:, 1:5]).max() < 1.5:
        raise InputError(
            f"{origin}: no box is larger than a pixel, so the coordinates seem to be normalised (0 "
            "to 1). They must be in pixels: multiply them by each image's width and height."
        )


def warn_of_score_cut(origin: str, results: Results) -> None:
    """Warns if the weak detections that AP needs have been dropped."""
    if len(results) >= _TELLING_COUNT and (least := results[:, 5].min()) >= HIGH_SCORE_CUT:
        notify(
            f"{origin}: no score is below {least:.2f}. A confidence threshold that high lowers AP: "
            "the usual one for evaluation is 0.001."
        )
