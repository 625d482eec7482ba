"""The parts of a dataset, and choosing one."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from detection.data.inventory import Inventory
from detection.utils.errors import InputError, listing

_SPLIT_NAME = re.compile(
    r"(train|training|trainval|val|valid|validation|eval|test|testing)([-_]?[0-9]*|-dev.*)"
)
# Words in the name of a split's file or folder that say nothing about which dataset it is.
_PLAIN_WORD = re.compile(r"(jpeg)?images?|imgs?|labels?|annotations?|data|set|split|coco|v?[0-9]+")


@dataclass(frozen=True)
class Split:
    name: str  # empty for a dataset that is not split
    source: Path  # given as --data with this name as --split, it is found again
    read: Callable[[], Inventory]


class NoSplitError(InputError):
    """The dataset has no split of the wanted name."""


def is_split_name(name: str) -> bool:
    return bool(_SPLIT_NAME.fullmatch(name.lower()))


def split_in(name: str) -> str:
    """The split that a name such as val2017, val_images or autosplit_val stands for; or nothing."""
    words = [name, *re.split("[-_ ]", name)]
    return next(filter(is_split_name, words), "")


def is_training_name(split: str) -> bool:
    return split.lower().startswith("train")


def split_at(path: Path) -> str:
    """The split that a path names: images/train, train/images, train.txt. Empty if there is none.

    Folders further up do not count, and nor does train_station: they name a project.
    """
    for place in (path, *path.parents[:2]):
        is_file = place == path and path.is_file()
        words = re.split("[-_ .]", place.stem if is_file else place.name)
        words = [word for word in words if word and not _PLAIN_WORD.fullmatch(word.lower())]
        if splits := list(filter(is_split_name, words if is_file else words[-1:])):
            return splits[-1]
        if words and not (is_file and path.suffix.lower() == ".json"):
            break
    return ""


def split_to_name(source: str, split: str) -> str:
    """Returns the --split that selects this split of `source`. Empty for a one-split file."""
    return "" if source.lower().endswith((".json", ".txt")) else split


def _is_validation(name: str) -> bool:
    return any(word.startswith(("val", "eval")) for word in re.findall("[a-z]+", name.lower()))


def choose_split(path: Path, splits: Sequence[Split], wanted: str, preferred: str) -> Split:
    """Returns the wanted split, or else the only, the preferred or the only validation split."""
    if wanted:
        is_plain_val = wanted.lower() in ("val", "valid", "validation")
        tests = [
            lambda name: name.lower() == wanted.lower(),
            lambda name: _is_validation(name) if is_plain_val else name.startswith(wanted),
        ]
    else:
        tests = [lambda _: True, lambda name: name == preferred, _is_validation]
    for test in tests:
        if len(matches := [split for split in splits if test(split.name)]) == 1:
            return matches[0]
    if [split.name for split in splits] == [""]:
        raise NoSplitError(f"{path} is not divided into splits. Leave out --split.")
    choices = listing([f"{split.name or 'the rest'} ({split.source.name})" for split in splits], 12)
    problem = f"has no unique split named {wanted}" if wanted else "holds several sets of images"
    is_absent = not any(test(split.name) for test in tests for split in splits)
    raise (NoSplitError if is_absent else InputError)(
        f"{path} {problem}. Choose one with --split, or give its path to --data: {choices}."
    )
