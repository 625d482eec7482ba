"""COCO results files: writing ours, and reading any detector's."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset, Id
from detection.errors import InputError, listing, notify
from detection.evaluation.results import Results
from detection.files import atomic_path, read_json

_CHUNK = 50_000
_TELLING_COUNT = 50  # of detections, from which a pattern in all of them is no chance
_HIGH_CUT = 0.05
_EXPECTED = (
    "It must be a list of objects with image_id, category_id, bbox [x, y, width, height] and score."
)
_Ids = list[int | float | str]


class _Detection(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float, float, float, float]
    score: float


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
            file.write(b"," * bool(start) + msgspec.json.encode(list(entries))[1:-1])
        file.write(b"]")


def read_results(path: Path, dataset: Dataset) -> Results:
    """Reads a COCO results file. Detections in the images that a subset leaves out are dropped."""
    try:
        entries = read_json(path, list[_Detection])
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a COCO results file: {error}. {_EXPECTED}") from None
    return _tabulated(str(path), entries, dataset)


def convert_results(entries: Any, dataset: Dataset) -> Results:
    """Reads the list that such a file holds. Its numbers may be NumPy's or torch's."""
    try:
        plain = msgspec.to_builtins(entries, enc_hook=lambda value: value.tolist())
        converted = msgspec.convert(plain, list[_Detection], strict=False)
    except (msgspec.ValidationError, AttributeError) as error:
        raise InputError(
            f"The results are not a COCO results list: {error}. {_EXPECTED} Or give a dict from "
            "file names to Detections."
        ) from None
    return _tabulated("The results list", converted, dataset)


def _tabulated(origin: str, entries: list[_Detection], dataset: Dataset) -> Results:
    results = np.empty((len(entries), 7))
    sides = chain.from_iterable(each.bbox for each in entries)
    results[:, 1:5] = np.fromiter(sides, float, 4 * len(entries)).reshape(-1, 4)
    results[:, 5] = [each.score for each in entries]
    if not (finite := np.isfinite(results[:, 1:6]).all(axis=1)).all():
        raise InputError(f"{origin}: detection {finite.argmin()} has a value that is not finite.")
    results[:, 0] = _image_indices(origin, [each.image_id for each in entries], dataset)
    results[:, 6] = _category_indices(origin, [each.category_id for each in entries], dataset)
    results = results[results[:, 0] >= 0]
    check_results(origin, results, dataset)
    boxes = results[:, 1:5]
    if len(results) >= _TELLING_COUNT and (boxes[:, 2:] > boxes[:, :2]).all():
        notify(
            f"{origin}: every box could be x1, y1, x2, y2. They are read as x, y, width, height."
        )
    if flat := int((boxes[:, 2:] < 0).any(axis=1).sum()):
        notify(f"{origin}: {flat} boxes have a negative width or height.")
    return results


def _indices(ids: _Ids, known: Sequence[Id]) -> tuple[NDArray[np.int64], list[str]]:
    """The position of each among the known, and the unknown ones. 7, 7.0 and "7" are one id."""
    by_text = {f"{each}{tail}": i for tail in (".0", "") for i, each in enumerate(known)}
    index = {each: by_text.get(str(each), -1) for each in dict.fromkeys(ids)}
    unknown = [str(each) for each, position in index.items() if position < 0]
    return np.fromiter(map(index.__getitem__, ids), np.int64, len(ids)), unknown


def _image_indices(origin: str, ids: _Ids, dataset: Dataset) -> NDArray[np.int64]:
    own = [sample.id for sample in dataset.samples]
    indices, unknown = _indices(ids, [*own, *dataset.other_image_ids])
    if unknown:
        stems = [PurePosixPath(sample.name).stem for sample in dataset.samples]
        cause = (
            "They are the images' file names, and must be their ids."
            if PurePosixPath(unknown[0]).stem in stems or unknown[0].zfill(12) in stems
            else "Give --data the dataset and split that the results were made on."
        )
        raise InputError(
            f"{origin} has image ids that {dataset.source} lacks: {listing(unknown, 4)}. "
            f"The dataset's are {listing(own, 4)}. {cause}"
        )
    return np.where(indices < len(own), indices, -1)


def _category_indices(origin: str, ids: _Ids, dataset: Dataset) -> NDArray[np.int64]:
    indices, unknown = _indices(ids, [category.id for category in dataset.categories])
    if unknown:
        known = [f"{category.id} ({category.name})" for category in dataset.categories]
        raise InputError(
            f"{origin} has category ids that {dataset.source} lacks: {listing(unknown)}. The "
            f"dataset's are {listing(known, 5)}. A model's class numbers are often not the "
            "dataset's ids: convert them."
        )
    return indices


def check_results(origin: str, results: Results, dataset: Dataset) -> None:
    """Looks for signs that detections from elsewhere mean something else than they say."""
    refuse_fractions(origin, results)
    images = len(dataset.samples)
    if silent := images - len(np.unique(results[:, 0])):
        notify(f"{origin}: {silent} of the {images} images have no detections, and count.")
    if absent := dataset.unmatched(np.unique(results[:, 6]).astype(int).tolist()):
        notify(f"{origin}: nothing is detected as {listing(absent)}, so these categories score 0.")
    warn_of_score_cut(origin, results)


def refuse_fractions(origin: str, results: Results) -> None:
    """Raises InputError if the boxes are fractions of the image."""
    if len(results) and np.abs(results[:, 1:5]).max() < 1.5:
        raise InputError(
            f"{origin}: no box is larger than a pixel, so these are fractions of the image where "
            "pixels belong. Multiply them by each image's width and height."
        )


def warn_of_score_cut(origin: str, results: Results) -> None:
    """Warns if the weak detections that AP needs have been dropped."""
    if len(results) >= _TELLING_COUNT and (least := results[:, 5].min()) >= _HIGH_CUT:
        notify(
            f"{origin}: no score is below {least:.2f}. A cut there understates AP: the usual one "
            "is 0.001."
        )
