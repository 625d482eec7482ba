"""Which images and categories the ids of a results file stand for.

COCO's format has the dataset's own ids, but many tools write names or positions. A *reading* is a
map from the ids in the file to indices into the dataset.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from detection.class_names import coco_ids, coco_names, plain_name
from detection.data.dataset import Dataset, Id
from detection.data.formats.paths import portable
from detection.errors import InputError, listing, notify
from detection.evaluation.confusion import class_pairs
from detection.evaluation.results import Results

WrittenId = int | float | str
Reading = dict[WrittenId, int]

IMAGE_IDS = ("auto", "ids", "names")
# With what they are, and who writes them so.
_CATEGORY_READINGS = {
    "ids": "the dataset's own ids",
    "from-0": "class numbers from 0 (as YOLOv5 and most models write them)",
    "from-1": "class numbers from 1 (Ultralytics adds 1 to the classes of a YOLO dataset)",
    "coco": "COCO's ids from 1 to 90 (as Darknet, Ultralytics and torchvision write them for COCO)",
    "names": "the categories' names",
}
CATEGORY_IDS = ("auto", *_CATEGORY_READINGS)
_STEM_WRITERS = "Ultralytics, YOLOv5 and Darknet write a file's stem as its image_id."


@dataclass(frozen=True)
class IdOptions:
    """What the user says that the ids are. `auto` takes the only reading that fits."""

    images: str = "auto"
    categories: str = "auto"

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("--image-ids", self.images, IMAGE_IDS),
            ("--category-ids", self.categories, CATEGORY_IDS),
        ):
            if value not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def read_image_ids(
    origin: str, ids: Sequence[WrittenId], names: Sequence[str | None], dataset: Dataset, how: str
) -> list[int]:
    """Gives each detection's index into the samples; beyond them for one that a subset lacks.

    Args:
        names: Each detection's `file_name`, where it has one.
    """
    known_ids = [*(sample.id for sample in dataset.samples), *dataset.other_image_ids]
    known_names = [*(sample.name for sample in dataset.samples), *dataset.other_image_names]
    written = list(dict.fromkeys(ids))
    by_id = _by_text(written, known_ids)
    named = dict(zip(ids, names, strict=True))
    if how != "ids" and written and all(names):
        distinct = list(dict.fromkeys(map(str, names)))
        by_file = _by_name(distinct, known_names)
        if len(by_file) == len(distinct):
            indices = [by_file[str(name)] for name in names]
            if any(by_id.get(each) != by_file[str(named[each])] for each in written):
                notify(
                    f"{origin}: images are matched by each entry's file_name, since its image_id "
                    f"is not the dataset's. {_STEM_WRITERS}"
                )
            return indices
        unknown = listing([name for name in distinct if name not in by_file], 3)
        if how == "names" or by_file:
            raise InputError(
                f"{origin} has file names that {dataset.source} lacks, or has twice: {unknown}. "
                "Give --data the dataset and split that the results were made on, or add "
                "--image-ids ids to go by image_id."
            )
        notify(f"{origin}: no file_name is in the dataset ({unknown}), so image_id is used.")

    by_stem = _by_name(written, known_names)
    ids_fit, stems_fit = len(by_id) == len(written), len(by_stem) == len(written)
    if how == "auto" and ids_fit and stems_fit and by_stem != by_id:
        notify(
            f"{origin}: its image ids are read as the dataset's ids, but they could also be the "
            f"images' file names. {_STEM_WRITERS} For that, add --image-ids names."
        )
    # A few small numbers may be file names by chance.
    is_telling = 2 * len(written) >= len(known_ids) or not all(map(_is_number, written))
    if how == "auto" and stems_fit and is_telling and not ids_fit:
        notify(f"{origin}: its image ids are read as the images' file names. {_STEM_WRITERS}")
        how = "names"
    reading = by_stem if how == "names" else by_id
    if unread := [each for each in written if each not in reading]:
        cause = (
            "They are the images' file names, it seems: if so, add --image-ids names."
            if stems_fit
            else "Give --data the dataset and split that the results were made on."
        )
        raise InputError(
            f"{origin} has image ids that {dataset.source} lacks: {listing(unread, 4)}. "
            f"The dataset's are {listing(known_ids, 4)}. {cause} {_STEM_WRITERS}"
        )
    return [reading[each] for each in ids]


def read_category_ids(
    origin: str,
    ids: Sequence[WrittenId],
    names: Mapping[WrittenId, str],
    boxes: Results,
    dataset: Dataset,
    how: str,
) -> Reading:
    """Gives the reading of the category ids.

    Args:
        ids: The id of each row of `boxes`, whose last column is not filled in yet.
        names: What the file itself calls each id, if it says.
    """
    written = list(dict.fromkeys(ids))
    readings = _category_readings(written, names, dataset)
    fitting = {name: each for name, each in readings.items() if len(each) == len(written)}
    if how in fitting:
        return fitting[how]
    if how == "auto" and names and "names" in fitting and fitting["names"] != readings["ids"]:
        notify(f"{origin}: categories are matched by the names in the file, as their ids differ.")
        return fitting["names"]
    distinct = {tuple(each.items()): name for name, each in reversed(fitting.items())}
    candidates = [name for name in fitting if name in distinct.values()] if how == "auto" else []
    if candidates == ["ids"]:
        return fitting["ids"]

    agreeing = [n for n in candidates if _agrees_with_labels(fitting[n], ids, boxes, dataset)]
    if "ids" in candidates:  # the format's own reading is never overruled without being asked
        if agreeing and "ids" not in agreeing:
            notify(
                f"{origin}: its category ids are read as the dataset's, but most boxes then have "
                f"the wrong class, so AP is probably too low. They agree with the labels as "
                f"{_CATEGORY_READINGS[agreeing[0]]}: for that, add --category-ids {agreeing[0]}."
            )
        return fitting["ids"]
    if len(agreeing) == 1:
        notify(f"{origin}: its category ids are read as {_CATEGORY_READINGS[agreeing[0]]}.")
        return fitting[agreeing[0]]

    tried = "ids" if how == "auto" else how
    unknown = [each for each in written if each not in readings[tried]]
    known = [f"{category.id} ({category.name})" for category in dataset.categories]
    ways = [f"{n} for {_CATEGORY_READINGS[n]}" for n in fitting or ("from-0", "from-1", "coco")]
    advice = "Say what they are with" if fitting else "Check --data. They also fit none of"
    raise InputError(
        f"{origin} has category ids that {dataset.source} lacks: {listing(unknown)}. The "
        f"dataset's are {listing(known, 5)}. {advice} --category-ids: {'; '.join(ways)}."
    )


def _category_readings(
    written: Sequence[WrittenId], names: Mapping[WrittenId, str], dataset: Dataset
) -> dict[str, Reading]:
    """Each holds the written ids that it can explain."""
    own = [category.name for category in dataset.categories]
    spare = int(dataset.has_spare_category)
    by_name = _unique(list(map(plain_name, own))) | _unique(own)

    def named(name_of: Mapping[WrittenId, str]) -> Reading:
        found = {x: by_name.get(name, by_name.get(plain_name(name))) for x, name in name_of.items()}
        return {each: index for each in written if (index := found.get(each)) is not None}

    def counted(first: int) -> Reading:
        positions = _by_text(written, range(first, first + len(own) - spare))
        return {each: position + spare for each, position in positions.items()}

    in_coco, coco = _by_text(written, coco_ids()), coco_names()
    return {
        "ids": _by_text(written, [category.id for category in dataset.categories]),
        "from-0": counted(0),
        "from-1": counted(1),
        "coco": named({each: coco[index] for each, index in in_coco.items()}),
        "names": named(names or {each: each for each in written if isinstance(each, str)}),
    }


def _agrees_with_labels(
    reading: Reading, ids: Sequence[WrittenId], boxes: Results, dataset: Dataset
) -> bool:
    """Tells whether most objects that are found in place get their own class, or none is found."""
    results = boxes.copy()
    results[:, 6] = np.fromiter(map(reading.__getitem__, ids), float, len(ids))
    pairs = class_pairs(dataset, results[results[:, 0] < len(dataset.samples)])
    right = sum(count for (truth, found), count in pairs.items() if truth == found)
    return 2 * right > pairs.total() or not pairs


def _by_text(written: Sequence[WrittenId], known: Sequence[Id]) -> Reading:
    """7, 7.0 and "7" are one id."""
    index = {f"{each}{tail}": i for tail in (".0", "") for i, each in enumerate(known)}
    return {each: index[str(each)] for each in written if str(each) in index}


def _by_name(written: Sequence[WrittenId], known: Sequence[str]) -> Reading:
    """By the whole path, the file's name or its stem, where only one image has it."""
    paths = [PurePosixPath(name) for name in known]
    by_stem = _unique([_as_number(path.stem) for path in paths]) | _unique([p.stem for p in paths])
    by_path = _unique([path.name for path in paths]) | _unique(known)
    reading = {}
    for each in written:
        path = PurePosixPath(portable(str(each)))
        tails = ("/".join(path.parts[start:]) for start in range(len(path.parts)))
        stems = path.name, _as_number(path.name), path.stem
        found = (*map(by_path.get, tails), *map(by_stem.get, stems))
        if (index := next((x for x in found if x is not None), None)) is not None:
            reading[each] = index
    return reading


def _unique(keys: Sequence[str]) -> dict[str, int]:
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}


def _is_number(value: WrittenId) -> bool:
    return str(value).removesuffix(".0").isdecimal()


def _as_number(stem: str) -> str:
    return stem.removesuffix(".0").lstrip("0") or "0" if _is_number(stem) else stem
