"""COCO results files: writing ours, and reading any detector's."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath

import msgspec
import numpy as np
from numpy.typing import NDArray

from detection.data.dataset import Dataset, Id
from detection.errors import InputError, listing, notices
from detection.evaluation.results import Results
from detection.files import atomic_path, read_json

_CHUNK = 50_000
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
    """Detections in the images that a subset leaves out are dropped."""
    try:
        entries = read_json(path, list[_Detection])
    except msgspec.ValidationError as error:
        raise InputError(
            f"{path} is not a COCO results file: {error}. It must be a list of objects with "
            "image_id, category_id, bbox [x, y, width, height] and score."
        ) from None
    results = np.empty((len(entries), 7))
    sides = chain.from_iterable(each.bbox for each in entries)
    results[:, 1:5] = np.fromiter(sides, float, 4 * len(entries)).reshape(-1, 4)
    results[:, 5] = [each.score for each in entries]
    if not (finite := np.isfinite(results[:, 1:6]).all(axis=1)).all():
        raise InputError(f"{path}: detection {finite.argmin()} has a value that is not finite.")
    results[:, 0] = _image_indices(path, [each.image_id for each in entries], dataset)
    results[:, 6] = _category_indices(path, [each.category_id for each in entries], dataset)
    results = results[results[:, 0] >= 0]
    for doubt in _doubts(path, results, dataset):
        notices.warning(f"{path}: {doubt}")
    return results


def _indices(ids: _Ids, known: Sequence[Id]) -> tuple[NDArray[np.int64], list[str]]:
    """The position of each among the known, and the unknown ones. 7, 7.0 and "7" are one id."""
    by_text = {f"{each}{tail}": i for tail in (".0", "") for i, each in enumerate(known)}
    index = {each: by_text.get(str(each), -1) for each in dict.fromkeys(ids)}
    unknown = [str(each) for each, position in index.items() if position < 0]
    return np.fromiter(map(index.__getitem__, ids), np.int64, len(ids)), unknown


def _image_indices(path: Path, ids: _Ids, dataset: Dataset) -> NDArray[np.int64]:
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
            f"{path} has image ids that {dataset.source} lacks: {listing(unknown, 4)}. "
            f"The dataset's are {listing(own, 4)}. {cause}"
        )
    return np.where(indices < len(own), indices, -1)


def _category_indices(path: Path, ids: _Ids, dataset: Dataset) -> NDArray[np.int64]:
    indices, unknown = _indices(ids, [category.id for category in dataset.categories])
    if unknown:
        known = [f"{category.id} ({category.name})" for category in dataset.categories]
        raise InputError(
            f"{path} has category ids that {dataset.source} lacks: {listing(unknown)}. The "
            f"dataset's are {listing(known, 5)}. A model's class numbers are often not the "
            "dataset's ids: convert them."
        )
    return indices


def _doubts(path: Path, results: Results, dataset: Dataset) -> Iterator[str]:
    """Signs that the file means something else than it says."""
    images, boxes = results[:, 0].astype(int), results[:, 1:5]
    if len(results) and np.abs(boxes).max() < 1.5:
        raise InputError(
            f"{path}: no box is larger than a pixel, so these are fractions of the image where "
            "pixels belong. Multiply them by each image's width and height."
        )
    if silent := len(dataset.samples) - len(np.unique(images)):
        yield f"{silent} of the {len(dataset.samples)} images have no detections, and count."
    if absent := dataset.unmatched(np.unique(results[:, 6]).astype(int).tolist()):
        yield f"nothing is detected as {listing(absent)}, so these categories score 0."
    if len(results) >= 50 and (boxes[:, 2:] > boxes[:, :2]).all():
        yield "every box could be x1, y1, x2, y2. They are read as x, y, width, height."
    if len(results) >= 50 and (least := results[:, 5].min()) >= 0.05:
        yield f"no score is below {least:.2f}. A cut there understates AP: the usual one is 0.001."
    if flat := int((boxes[:, 2:] < 0).any(axis=1).sum()):
        yield f"{flat} boxes have a negative width or height."
