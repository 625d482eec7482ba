"""Lists of class names: reading them, and telling when two spellings mean one class."""

import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from detection.utils.errors import InputError, listing, notify, suggestion
from detection.utils.files import read_text, read_yaml, user_path
from detection.utils.locations import COCO_NAMES

ASSUMING_COCO = (
    "The model does not name its 80 classes, so they are assumed to be COCO's. "
    "If they are not, give --class-name-path."
)
_ASSUMING_COCO_IDS = (
    "The model does not name its classes, so its labels are assumed to be COCO's category ids, "
    "1 to 90. If they are not, give --class-name-path."
)
UNUSED = "N/A"  # the name of a label that stands for no class
_DARKNET_SPELLINGS = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def plain_name(name: str) -> str:
    """The name without case, spaces, underscores and hyphens, and in COCO's spelling."""
    name = unicodedata.normalize("NFKC", name)
    plain = "".join(name.casefold().replace("_", " ").replace("-", " ").split())
    return _DARKNET_SPELLINGS.get(plain, plain)


def name_key(first: Iterable[str], second: Iterable[str]) -> Callable[[str], str]:
    """Gives what to match names by: `plain_name`, except where both lists have, say, K and k."""

    def exact(name: str) -> str:
        return unicodedata.normalize("NFC", name.strip())

    def alike(names: Iterable[str]) -> set[str]:
        spellings = Counter(map(plain_name, set(map(exact, names))))
        return {plain for plain, count in spellings.items() if count > 1}

    kept_apart = alike(first) & alike(second)
    return lambda name: exact(name) if plain_name(name) in kept_apart else plain_name(name)


def names_in_order(names: Any) -> list[Any] | None:
    """Returns the names from a list, or from a dict with keys 0, 1, 2, ... Otherwise None."""
    if isinstance(names, dict) and set(names) == set(range(len(names))):
        return [names[index] for index in range(len(names))]
    return list(names) if isinstance(names, list | tuple) else None


def numbered_names(names: Any, source: Path) -> dict[int, str]:
    """Returns names by class index, from a YAML list or a YAML map of numbers to names."""
    numbered = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(numbered, dict) or not all(str(key).isdecimal() for key in numbered):
        raise InputError(f"{source} holds no class names. Write `names: [first, second]`.")
    for number, name in numbered.items():
        if type(name) not in (str, int):
            raise InputError(
                f"{source}: YAML does not read name {number} as text. Put it in quotes."
            )
    return {int(number): str(name) for number, name in numbered.items()}


def has_names(yaml_file: Path) -> bool:
    return bool(re.search(r"^names\s*:", read_text(yaml_file), re.MULTILINE))


def read_numbered_names(
    path: Path, *, count: int | None = None, used: Collection[int] | None = None
) -> dict[int, str]:
    """Reads YAML (a list, or `class_names` or `names` in a map), or text with a name a line.

    Args:
        count: The number of classes, if something else states it.
        used: The class numbers that the labels use, if they are known.
    """
    if path.suffix.lower() not in (".yaml", ".yml"):
        return _names_by_line(path, count, used)
    content = read_yaml(path)
    if isinstance(content, dict):
        content = content.get("class_names", content.get("names"))
    return numbered_names(content, path)


def _names_by_line(path: Path, count: int | None, used: Collection[int] | None) -> dict[int, str]:
    """Some tools count a blank line as a class. The count and the labels tell if that was so."""
    lines = [line.strip() for line in read_text(path).rstrip().split("\n")]
    places = [number for number, line in enumerate(lines) if line]
    skipping = dict(enumerate(filter(None, lines)))
    if len(places) == len(lines) or not places:
        return skipping
    blank = f"{path}, line {lines.index('') + 1} is blank"
    fits_skipping = count in (None, len(places)) and all(n < len(places) for n in used or ())
    fits_counting = count in (None, len(lines)) and set(used or ()) <= set(places)
    if fits_counting and not fits_skipping:
        notify(f"{blank}. It is counted as a class, since only then do the class numbers fit.")
        return {number: line or f"class {number}" for number, line in enumerate(lines)}
    is_double_spaced = len(places) > 1 and all(b - a > 1 for a, b in pairwise(places))
    moves_a_label = max(used or (), default=-1) >= lines.index("")
    if fits_counting and fits_skipping and moves_a_label and not is_double_spaced:
        raise InputError(
            f"{blank}, and the labels do not show whether it stands for a class. If the labelling "
            "tool counted it, write a name on that line. Otherwise, delete the line."
        )
    return skipping


def read_class_names(path: Path, *, count: int | None = None) -> list[str]:
    """Reads a list of names. `count` is the number of classes, if something else states it."""
    names = names_in_order(read_numbered_names(path, count=count))
    if names is None:
        raise InputError(f"{path}: the names must be numbered 0, 1, 2 and so on, without gaps.")
    return _without_numbers(names) or names


def _without_numbers(lines: Sequence[Any]) -> list[str] | None:
    """Reads the `0 person` lines of TFLite's label files. Names such as `5 euros` are not these."""
    found = [re.fullmatch(r"(\d{1,5})[\s:]+(.+)", str(line)) for line in lines]
    names = {int(match[1]): match[2] for match in found if match}
    real = [name for name in names.values() if not is_placeholder(name)]
    is_list = len(names) == len(lines) > 1 and list(names) == sorted(names) and 0 in names
    if is_list and max(names) < 1.2 * len(names) and len(set(real)) == len(real):
        return [names.get(number, UNUSED) for number in range(max(names) + 1)]
    return None


def given_class_names(names: Any) -> list[str]:
    """Reads a Python argument: a list of names, a dict from labels to names, or a file of them."""
    if isinstance(names, str | os.PathLike):
        names = read_class_names(user_path(names))
    elif isinstance(names, Mapping) and all(str(key).isdecimal() for key in names):
        numbered = {int(key): name for key, name in names.items()}  # COCO's ids have gaps
        names = [numbered.get(n, f"class {n}") for n in range(max(numbered, default=-1) + 1)]
    is_ordered = isinstance(names, Iterable) and not isinstance(names, Mapping | set | frozenset)
    listed = list(names) if is_ordered else []
    if not listed or not all(isinstance(name, str) for name in listed):
        raise InputError(
            "class_names must be a list of names in the order of the labels, a dict from labels "
            "to names, or a file with one name per line."
        )
    return [str(name) for name in listed]


def display_names(names: tuple[str, ...] | None, classes: int) -> tuple[str, ...] | None:
    """The names to show with detections. 80 or 91 unnamed labels are taken for COCO's."""
    numberings = _coco_names(), tuple(by_coco_ids())
    return names or next((numbering for numbering in numberings if len(numbering) == classes), None)


def places_of(wanted: Sequence[str], names: Sequence[str], owner: str) -> tuple[int, ...] | None:
    """Finds the classes of `--classes` among `names`. Returns None if that leaves none out."""
    key, places = name_key(wanted, names), set()
    for word in wanted:
        found = [place for place, name in enumerate(names) if key(name) == key(word)]
        if not found and word.isdecimal() and int(word) < len(names):
            found = [int(word)]
        if not (found := [place for place in found if names[place] != UNUSED]):
            known = [name for name in names if name != UNUSED]
            near = "person" if word.lower() == "people" else word.lower()
            hint = (
                suggestion(near, known, 1 if near in known else 3)
                or f" It has {listing(known, 20)}."
            )
            raise InputError(f"--classes: the {owner} has no class {word}.{hint}")
        places.update(found)
    return tuple(sorted(places)) if 0 < len(places) < len(names) else None


def assuming_coco(classes: int) -> str:
    """The notice that goes with `display_names` of a model without names."""
    return ASSUMING_COCO if classes == len(_coco_names()) else _ASSUMING_COCO_IDS


def is_placeholder(name: str) -> bool:
    """Tells whether a name marks the background, or a label that is never used."""
    return plain_name(name) in ("n/a", "background", "bg", "???", "unlabeled", "unlabelled")


def labels_in_use(names: Sequence[str] | None, classes: int) -> list[int]:
    """A model's labels without its unused ones, as label files number the classes."""
    known = names or display_names(None, classes) or [""] * classes
    at_coco_ids = [plain_name(known[label]) for label in coco_ids() if label < classes]
    if at_coco_ids == list(map(plain_name, _coco_names())):  # some name the ids that COCO dropped
        return coco_ids()
    return [label for label, name in enumerate(known) if name != UNUSED]


def by_coco_ids(names: Sequence[str] | None = None) -> list[str]:
    """Puts 80 names, by default COCO's, at COCO's category ids in a list of 91."""
    placed = dict(zip(coco_ids(), names or _coco_names(), strict=True))
    return [placed.get(label, UNUSED) for label in range(max(placed) + 1)]


def coco_ids() -> list[int]:
    """COCO's category id for each of `coco_names`. Ten of the 90 were never used."""
    return [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def coco_names() -> list[str]:
    return list(_coco_names())


@functools.cache
def _coco_names() -> tuple[str, ...]:
    return tuple(read_class_names(COCO_NAMES))
