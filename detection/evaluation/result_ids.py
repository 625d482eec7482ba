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
    "from-0": "class indices from 0 (as YOLOv5 and most models write them)",
    "from-1": "class indices from 1 (Ultralytics adds 1 to the classes of a YOLO dataset)",
    "coco": "COCO's ids from 1 to 90 (as Darknet, Ultralytics and torchvision write them for COCO)",
    "coco-80": "COCO's 80 classes from 0 (as a model that was trained on COCO numbers them)",
    "names": "the categories' names",
}
CATEGORY_IDS = ("auto", *_CATEGORY_READINGS)
_STEM_WRITERS = "Ultralytics and YOLOv5 use the file name without its extension as the image_id."
LEFT_OUT = -1  # a class that is known by name, and that the dataset lacks
_CLEARLY_BETTER = 0.15  # in the fraction of objects that get their own class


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
    """Returns each detection's image index. Images outside the subset come after its samples.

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
            if any(by_id.get(image_id) != by_file[str(named[image_id])] for image_id in written):
                notify(
                    f"{origin}: images are matched by each entry's file_name, since its image_id "
                    f"is not the dataset's. {_STEM_WRITERS}"
                )
            return indices
        unknown = listing([name for name in distinct if name not in by_file], 3)
        if how == "names" or by_file:
            raise InputError(
                f"{origin} has file names that are missing or not unique in {dataset.source}: "
                f"{unknown}. Give --data the dataset and split that the results were made on, or "
                "add --image-ids ids to match by image_id."
            )
        notify(f"{origin}: no file_name is in the dataset ({unknown}), so image_id is used.")

    by_stem = _by_name(written, known_names)
    ids_fit, stems_fit = len(by_id) == len(written), len(by_stem) == len(written)
    if how == "auto" and ids_fit and stems_fit and by_stem != by_id:
        notify(
            f"{origin}: its image ids are read as the dataset's ids, but they could also be the "
            f"images' file names. {_STEM_WRITERS} If they are, add --image-ids names."
        )
    # A few small numbers may be file names by chance.
    is_telling = 2 * len(written) >= len(known_ids) or not all(map(_is_number, written))
    if how == "auto" and stems_fit and is_telling and not ids_fit:
        notify(f"{origin}: its image ids are read as the images' file names. {_STEM_WRITERS}")
        how = "names"
    reading = by_stem if how == "names" else by_id
    if unread := [image_id for image_id in written if image_id not in reading]:
        cause = (
            "They seem to be the images' file names: if so, add --image-ids names."
            if stems_fit
            else "Give --data the dataset and split that the results were made on."
        )
        raise InputError(
            f"{origin} has image ids that {dataset.source} lacks: {listing(unread, 4)}. "
            f"The dataset's are {listing(known_ids, 4)}. {cause} {_STEM_WRITERS}"
        )
    return [reading[image_id] for image_id in ids]


def read_category_ids(
    origin: str,
    ids: Sequence[WrittenId],
    names: Mapping[WrittenId, str],
    boxes: Results,
    dataset: Dataset,
    how: str,
) -> Reading:
    """Gives the reading of the category ids. It may map some to LEFT_OUT.

    Args:
        ids: The id of each row of `boxes`, whose last column is not filled in yet.
        names: What the file itself calls each id, if it says.
    """
    written = list(dict.fromkeys(ids))
    readings = _category_readings(written, names, dataset)
    fitting = {
        name: reading
        for name, reading in readings.items()
        if len(reading) == len(written) and set(reading.values()) != {LEFT_OUT}
    }
    if how == "auto":
        # Names overrule ids that fit only by contradicting them, not by another spelling.
        by_names = (
            names
            and "names" in fitting
            and (
                "ids" not in fitting
                or any(x not in (LEFT_OUT, fitting["ids"][n]) for n, x in fitting["names"].items())
            )
        )
        chosen = "names" if by_names else _best_reading(origin, fitting, ids, boxes, dataset)
    else:
        chosen = how if how in fitting else None
    if chosen is None:
        raise _unknown_categories(
            origin, written, readings.get(how, readings["ids"]), fitting, dataset
        )
    reading, dataset_names = fitting[chosen], [category.name for category in dataset.categories]
    if how == "auto" and chosen != "ids":
        notify(f"{origin}: its category ids are read as {_CATEGORY_READINGS[chosen]}.")
    if lacking := [
        names.get(category_id, category_id)
        for category_id in written
        if reading[category_id] == LEFT_OUT
    ]:
        notify(f"{origin}: the dataset has no category for {listing(lacking)}. They are left out.")
    pairs = [
        (names[x], dataset_names[reading[x]])
        for x in written
        if x in names and reading[x] != LEFT_OUT
    ]
    if renamed := [f"{a} as {b}" for a, b in pairs if plain_name(a) != plain_name(b)]:
        notify(
            f"{origin} and the dataset have different names for the same category ids. These are "
            f"scored: {listing(renamed, 4)}."
        )
    return reading


def _best_reading(
    origin: str,
    fitting: Mapping[str, Reading],
    ids: Sequence[WrittenId],
    boxes: Results,
    dataset: Dataset,
) -> str | None:
    """Picks the dataset's ids if they fit, or else the one reading that the labels bear out."""
    distinct = {tuple(reading.items()): name for name, reading in list(fitting.items())[::-1]}
    if list(distinct.values()) == ["ids"]:
        return "ids"
    agreement = {name: _agreement(fitting[name], ids, boxes, dataset) for name in distinct.values()}
    best = max(agreement.values(), default=0.0)
    leading = [
        name for name, fraction in agreement.items() if fraction > max(best - _CLEARLY_BETTER, 0.5)
    ]
    if "ids" not in fitting:
        return leading[0] if len(leading) == 1 else None
    if leading and "ids" not in leading:  # the format's own reading is never overruled unasked
        notify(
            f"{origin}: its category ids are read as the dataset's, but many boxes then have the "
            "wrong class, so AP is probably too low. They match the labels better when read as "
            f"{_CATEGORY_READINGS[leading[0]]}. To read them that way, add --category-ids "
            f"{leading[0]}."
        )
    return "ids"


def _unknown_categories(
    origin: str,
    written: Sequence[WrittenId],
    tried: Reading,
    fitting: Mapping[str, Reading],
    dataset: Dataset,
) -> InputError:
    unknown = [
        category_id for category_id in written if tried.get(category_id, LEFT_OUT) == LEFT_OUT
    ]
    known = [f"{category.id} ({category.name})" for category in dataset.categories]
    ways = [f"{n} for {_CATEGORY_READINGS[n]}" for n in fitting or ("from-0", "from-1", "coco")]
    advice = (
        "Choose how to read them with"
        if fitting
        else "Check --data. They do not fit any of these values of"
    )
    return InputError(
        f"{origin} has category ids that {dataset.source} lacks: {listing(unknown)}. The dataset's "
        f"are {listing(known, 5)}. {advice} --category-ids: {'; '.join(ways)}. Class indices "
        "follow the order of the dataset's categories. If yours differs, give each entry a "
        "category_name."
    )


def _category_readings(
    written: Sequence[WrittenId], names: Mapping[WrittenId, str], dataset: Dataset
) -> dict[str, Reading]:
    """Returns every reading of the category ids, each with the ids that it can explain."""
    dataset_names = [category.name for category in dataset.categories]
    spare = int(dataset.has_spare_category)
    plain = list(map(plain_name, dataset_names))
    by_name = _unique(plain) | _unique(dataset_names)

    def named(name_of: Mapping[WrittenId, str]) -> Reading:
        reading = {}
        for category_id, name in ((x, name_of[x]) for x in written if x in name_of):
            if (index := by_name.get(name, by_name.get(plain_name(name)))) is not None:
                reading[category_id] = index
            elif plain_name(name) not in plain:  # or else several categories have that name
                reading[category_id] = LEFT_OUT
        return reading

    def counted(first: int) -> Reading:
        positions = _by_text(written, range(first, first + len(dataset_names) - spare))
        return {category_id: position + spare for category_id, position in positions.items()}

    def in_coco(numbers: Sequence[int]) -> Reading:
        coco = coco_names()
        return named(
            {category_id: coco[index] for category_id, index in _by_text(written, numbers).items()}
        )

    return {
        "ids": _by_text(written, [category.id for category in dataset.categories]),
        "from-0": counted(0),
        "from-1": counted(1),
        "coco": in_coco(coco_ids()),
        "coco-80": in_coco(range(len(coco_ids()))),
        "names": named(
            names
            or {category_id: category_id for category_id in written if isinstance(category_id, str)}
        ),
    }


def _agreement(
    reading: Reading, ids: Sequence[WrittenId], boxes: Results, dataset: Dataset
) -> float:
    """Returns the fraction of correctly localised objects that also get the correct class."""
    results = boxes.copy()
    results[:, 6] = np.fromiter(map(reading.__getitem__, ids), float, len(ids))
    pairs = class_pairs(dataset, results[results[:, 0] < len(dataset.samples)])
    if not pairs:  # nothing speaks against it, but detections are not dropped on a mere guess
        return float(LEFT_OUT not in reading.values())
    return sum(count for (truth, found), count in pairs.items() if truth == found) / pairs.total()


def _by_text(written: Sequence[WrittenId], known: Sequence[Id]) -> Reading:
    """Matches ids as text, so that 7, 7.0 and "7" are the same id."""
    index = {f"{value}{tail}": i for tail in (".0", "") for i, value in enumerate(known)}
    return {value: index[str(value)] for value in written if str(value) in index}


def _by_name(written: Sequence[WrittenId], known: Sequence[str]) -> Reading:
    """By the whole path, the file's name or its stem, where only one image has it."""
    paths = [PurePosixPath(name) for name in known]
    by_stem = _unique([_as_number(path.stem) for path in paths]) | _unique([p.stem for p in paths])
    by_path = _unique([path.name for path in paths]) | _unique(known)
    reading = {}
    for value in written:
        path = PurePosixPath(portable(str(value)))
        tails = ("/".join(path.parts[start:]) for start in range(len(path.parts)))
        stems = path.name, _as_number(path.name), path.stem
        found = (*map(by_path.get, tails), *map(by_stem.get, stems))
        if (index := next((x for x in found if x is not None), None)) is not None:
            reading[value] = index
    return reading


def _unique(keys: Sequence[str]) -> dict[str, int]:
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}


def _is_number(value: WrittenId) -> bool:
    return str(value).removesuffix(".0").isdecimal()


def _as_number(stem: str) -> str:
    return stem.removesuffix(".0").lstrip("0") or "0" if _is_number(stem) else stem
