"""Dividing a dataset's images into slices: by folder, by any of their fields, and by looks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from detection.data.dataset import Dataset, Sample
from detection.data.image_statistics import ImageStatistics
from detection.evaluation.matches import Matches
from detection.utils.arrays import Array
from detection.utils.errors import notify

FOLDER, OBJECT_SIZE = "folder", "object_size"
MEASURED = ("brightness", "sharpness", "image_size", "objects")  # and not given by the user
_MOST_VALUES, _MOST_SIZES = 50, 6
_NONE, _OTHERS = "(none)", "(others)"
_OBJECT_COUNTS = (0, 1, 2, 4, 8, 16, 64, 256)
_Groups = dict[str, list[int]]


@dataclass(frozen=True)
class Slice:
    """Some of a dataset's images. Those that share a `by` overlap only if it is a list of tags."""

    by: str
    name: str
    images: list[int]
    is_chosen: bool = False  # by the user, as a folder or a column of their table


def slices_of(
    dataset: Dataset, matches: Matches, statistics: Mapping[int, ImageStatistics]
) -> list[Slice]:
    """Lists the slices. What all images have in common gives none."""
    sizes = [sample.size for sample in dataset.samples]
    by_size = _by_value([[str(size)] for size in sizes])
    megapixels = {index: math.prod(size) / 1e6 for index, size in enumerate(sizes)}
    groups = {
        FOLDER: _by_folder(dataset.samples),
        **dict(_by_fields(dataset)),
        "brightness": _by_thirds({index: x.brightness for index, x in statistics.items()}),
        "sharpness": _by_thirds({index: x.sharpness for index, x in statistics.items()}),
        "image_size": by_size if len(by_size) <= _MOST_SIZES else _by_thirds(megapixels, " MP"),
        "objects": _by_count(np.bincount(matches.objects[:, 0], minlength=len(sizes))),
    }
    chosen = {FOLDER, *map(_title, dataset.given_fields)}
    return [
        Slice(by, name, images, by in chosen)
        for by, named in groups.items()
        if len(named) > 1
        for name, images in named.items()
    ]


def _by_folder(samples: Sequence[Sample]) -> _Groups:
    """Names a folder by what sets it apart: day/images and night/images become day and night."""
    files = (x.path.as_posix() if x.path else x.name for x in samples)
    folders = [file.rpartition("/")[0] for file in files]
    parts = {folder: PurePosixPath(folder).parts for folder in folders}
    start = _shared_length(parts.values())
    end = _shared_length(x[start:][::-1] for x in parts.values())
    inner = {folder: x[start : len(x) - end] for folder, x in parts.items()}
    depth = max(map(len, inner.values()))
    while depth > 1 and len({x[:depth] for x in inner.values()}) > _MOST_VALUES:
        depth -= 1
    return _by_value([["/".join(inner[folder][:depth]) or "."] for folder in folders])


def _shared_length(paths: Iterable[Sequence[str]]) -> int:
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))


def _by_fields(dataset: Dataset) -> Iterator[tuple[str, _Groups]]:
    samples = dataset.samples
    for key in dict.fromkeys(key for sample in samples for key in sample.fields):
        values = [_texts(sample.fields.get(key)) for sample in samples]
        counts = Counter(text for texts in values for text in texts)
        # A field such as a time or a URL has another value for nearly every image.
        shared = sum(count for _, count in counts.most_common(_MOST_VALUES) if count > 1)
        is_few = key in dataset.given_fields and len(counts) <= _MOST_VALUES
        is_category = is_few or (2 * shared >= counts.total() and len(counts) <= _MOST_VALUES)
        numbers = None if is_category else _numbers(values)
        if numbers and not key.lower().endswith("id"):
            yield _title(key), _by_thirds(numbers)
        elif is_category or 2 * shared >= counts.total():
            yield _title(key), _by_value(values)
        elif key in dataset.given_fields:
            notify(f"The column {key} gives no slices, because few images share a value.")


def _title(key: str) -> str:
    return f"{key} (field)" if key in (FOLDER, OBJECT_SIZE, *MEASURED) else key


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    texts = (str(x).lower() if isinstance(x, bool) else str(x) for x in items if x is not None)
    return [text for text in dict.fromkeys(texts) if text]


def _numbers(values: Sequence[list[str]]) -> dict[int, float] | None:
    try:
        numbers = {
            index: float(text.replace(",", "."))
            for index, texts in enumerate(values)
            for text in texts
        }
    except ValueError:
        return None
    return {index: number for index, number in numbers.items() if math.isfinite(number)}


def _by_value(values: Sequence[list[str]]) -> _Groups:
    counts = Counter(text for texts in values for text in texts)
    kept, groups = dict(counts.most_common(_MOST_VALUES)), defaultdict(list)
    for index, texts in enumerate(values):
        for name in {text if text in kept else _OTHERS for text in texts} or [_NONE]:
            groups[name].append(index)

    def order(name: str) -> tuple[bool, int, str]:
        return name not in kept, len(name) * name.isdecimal(), name

    return {name: groups[name] for name in sorted(groups, key=order)}


def _by_thirds(values: Mapping[int, float], unit: str = "") -> _Groups:
    """Equal values stay together, so there may be fewer than three."""
    if not values:
        return {}
    images, numbers = np.array(sorted(values.items())).T
    edges = np.quantile(numbers, (1 / 3, 2 / 3), method="lower")
    thirds = np.searchsorted(edges, numbers)
    present = np.unique(thirds).tolist()
    words = ("low", "middle", "high") if len(present) > 2 else ("low", "high")
    groups = {}
    for word, third in zip(words, present, strict=False):
        own = numbers[thirds == third]
        low, high = (f"{x:.0f}" if abs(x) >= 100 else f"{x:.3g}" for x in (own.min(), own.max()))
        groups[f"{word} ({low} to {high}{unit})"] = images[thirds == third].astype(int).tolist()
    return groups


def _by_count(counts: Array) -> _Groups:
    groups, steps = {}, np.searchsorted(_OBJECT_COUNTS, counts, side="right") - 1
    for step in np.unique(steps).tolist():
        low, *rest = _OBJECT_COUNTS[step : step + 2]
        name = f"{low} or more" if not rest else f"{low} to {rest[0] - 1}" if low > 1 else str(low)
        groups[name] = np.flatnonzero(steps == step).tolist()
    return groups
