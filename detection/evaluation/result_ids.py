"""Which categories the ids of a results file stand for, and what the user says that it means.

COCO's format has the dataset's own ids, but many tools write names or positions. A *reading* is a
map from the ids in the file to indices into the dataset.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from detection.data.class_names import coco_ids, coco_names, plain_name
from detection.data.dataset import Dataset, Id
from detection.evaluation.image_names import is_number
from detection.evaluation.readings import Probe, Verdict, weigh
from detection.evaluation.result_boxes import FORMATS
from detection.evaluation.results import Results
from detection.utils.errors import InputError, listing, notify

WrittenId = int | float | str
Reading = dict[WrittenId, int]
_Pairs = Mapping[
    tuple[int, WrittenId], int
]  # counts of an object's category and its detection's id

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
LEFT_OUT = -1  # a class that is known by name, and that the dataset lacks
_CLEARLY_BETTER = 0.15  # in the fraction of objects that get their own class


@dataclass(frozen=True)
class Conventions:
    """What the user says that the results' ids and boxes are. With `auto`, the labels tell."""

    images: str = "auto"
    categories: str = "auto"
    boxes: str = "auto"

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("--image-ids", self.images, IMAGE_IDS),
            ("--category-ids", self.categories, CATEGORY_IDS),
            ("--box-format", self.boxes, ("auto", *FORMATS)),
        ):
            if value not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


AS_STATED = Conventions("ids", "ids", "xywh")


def read_category_ids(
    origin: str,
    written: Sequence[WrittenId],
    names: Mapping[WrittenId, str],
    results: Results,
    dataset: Dataset,
    how: str,
) -> Reading:
    """Gives the reading of the category ids. It may map some to LEFT_OUT.

    Args:
        written: The distinct ids, which the last column of `results` indexes.
        names: What the file itself calls each id, if it says.
    """
    readings = _category_readings(written, names, dataset)
    fitting = {
        name: reading
        for name, reading in readings.items()
        if len(reading) == len(written) and set(reading.values()) != {LEFT_OUT}
    }
    chosen: str | None = how if how in fitting else None
    pairs: _Pairs = {}
    if how == "auto":
        probe = Probe(dataset, results)
        pairs = {(truth, written[n]): count for (truth, n), count in probe.class_pairs().items()}
        # Names overrule ids that fit only by contradicting them, not by another spelling.
        by_names = (
            names
            and "names" in fitting
            and (
                "ids" not in fitting
                or any(x not in (LEFT_OUT, fitting["ids"][n]) for n, x in fitting["names"].items())
            )
        )
        chosen = (
            "names" if by_names else _best_reading(origin, fitting, pairs, probe.trials, dataset)
        )
    if chosen is None:
        tried = readings.get(how, readings["ids"])
        raise _unknown_categories(origin, written, tried, fitting, dataset)
    reading = fitting[chosen]
    if how == "auto" and chosen != "ids":
        notify(f"{origin}: its category ids are read as {_CATEGORY_READINGS[chosen]}.")
    _check_names(origin, reading, names, pairs, dataset)
    return reading


def _check_names(
    origin: str, reading: Reading, names: Mapping[WrittenId, str], pairs: _Pairs, dataset: Dataset
) -> None:
    """Says which classes are left out or renamed, and refuses if the labels speak against that."""
    known, counts = [category.name for category in dataset.categories], Counter[WrittenId]()
    for (_, found), count in pairs.items():
        counts[found] += count
    undetected = dataset.used_categories.difference(reading.values())
    for (truth, found), count in pairs.items():
        is_synonym = found in names and truth in undetected and 2 * count > counts[found]
        if is_synonym and reading[found] == LEFT_OUT:
            raise InputError(
                f"{origin} has no class {known[truth]}, and detects those objects as "
                f"{names[found]}, which the dataset lacks. If that is the same class, add "
                f"--class-map '{known[truth]}={names[found]}'. If not, add --category-ids names."
            )
    if lacking := [names.get(x, x) for x, index in reading.items() if index == LEFT_OUT]:
        notify(f"{origin}: the dataset has no category for {listing(lacking)}. They are left out.")
    renamed = {
        x: f"{names[x]} as {known[index]}"
        for x, index in reading.items()
        if x in names and index != LEFT_OUT and plain_name(names[x]) != plain_name(known[index])
    }
    if not (renamed and dataset.names_classes):
        return
    differ = f"{origin} and the dataset have different names for the same category ids"
    examples = listing(list(renamed.values()), 4)
    if 2 * sum(pairs.get((reading[x], x), 0) for x in renamed) < sum(counts[x] for x in renamed):
        raise InputError(
            f"{differ} ({examples}), and most of those objects would get the wrong class. Map "
            "the names with --class-map DATASET_NAME=RESULTS_NAME, or add --category-ids ids."
        )
    notify(f"{differ}. These are scored: {examples}.")


def _best_reading(
    origin: str, fitting: Mapping[str, Reading], pairs: _Pairs, trials: int, dataset: Dataset
) -> str | None:
    """Picks the dataset's ids if they fit, unless the labels clearly bear out another reading."""
    distinct = {tuple(reading.items()): name for name, reading in list(fitting.items())[::-1]}
    right = {
        name: {pair for pair in pairs if fitting[name][pair[1]] == pair[0]}
        for name in reversed(distinct.values())
    }

    def count(chosen: set[tuple[int, WrittenId]]) -> int:
        return sum(pairs[pair] for pair in chosen)

    # Without any pair nothing speaks against a reading, but no detection is dropped on a guess.
    agreement = {
        name: count(right[name]) / sum(pairs.values())
        if pairs
        else float(LEFT_OUT not in fitting[name].values())
        for name in right
    }
    least = max(max(agreement.values(), default=0.0) - _CLEARLY_BETTER, 0.5)
    leading = [name for name, fraction in agreement.items() if fraction > least]
    if "ids" not in fitting:
        return leading[0] if len(leading) == 1 else None
    best = max(agreement, key=agreement.__getitem__)
    wins, losses = right[best] - right["ids"], right["ids"] - right[best]
    verdict = weigh(count(wins), count(losses), trials)
    if verdict == Verdict.NO or best not in leading:
        return "ids"
    # A detector that takes everything for one class looks the same as a shift of that class.
    is_shown = len(wins) > 1 or (dataset.has_spare_category and 0 in fitting["ids"].values())
    if verdict == Verdict.YES and is_shown and all(right[x] == right[best] for x in leading):
        return best
    raise InputError(
        f"{origin}: its category ids may be {_CATEGORY_READINGS[best]}, since more boxes then have "
        f"the right class. Add --category-ids {best}, or --category-ids ids if they are the "
        "dataset's own."
    )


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
    by_name, shared = _unique(plain) | _unique(dataset_names), set(plain)

    def named(name_of: Mapping[WrittenId, str]) -> Reading:
        reading = {}
        for category_id, name in ((x, name_of[x]) for x in written if x in name_of):
            if (index := by_name.get(name, by_name.get(plain_name(name)))) is not None:
                reading[category_id] = index
            elif plain_name(name) not in shared:  # or else several categories have that name
                reading[category_id] = LEFT_OUT
        return reading

    def counted(first: int) -> Reading:
        positions = by_text(written, range(first, first + len(dataset_names) - spare))
        # Labels without names show only the classes up to the highest that they use.
        beyond = [x for x in written if is_number(x) and float(x) >= first + len(dataset_names)]
        reading: Reading = dict.fromkeys([] if dataset.names_classes else beyond, LEFT_OUT)
        return reading | {
            category_id: position + spare for category_id, position in positions.items()
        }

    def in_coco(numbers: Sequence[int]) -> Reading:
        coco = coco_names()
        return named(
            {category_id: coco[index] for category_id, index in by_text(written, numbers).items()}
        )

    return {
        "ids": by_text(written, [category.id for category in dataset.categories]),
        "from-0": counted(0),
        "from-1": counted(1),
        "coco": in_coco(coco_ids()),
        "coco-80": in_coco(range(len(coco_ids()))),
        "names": named(
            names
            or {category_id: category_id for category_id in written if isinstance(category_id, str)}
        ),
    }


def by_text(written: Sequence[WrittenId], known: Sequence[Id]) -> Reading:
    """Matches ids as text, so that 7, 7.0 and "7" are the same id."""
    index = {f"{value}{tail}": i for tail in (".0", "") for i, value in enumerate(known)}
    return {value: index[str(value)] for value in written if str(value) in index}


def _unique(keys: Sequence[str]) -> dict[str, int]:
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}
