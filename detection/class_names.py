"""Lists of class names: reading them, and telling when two spellings mean one class."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from detection.errors import InputError
from detection.files import read_text, read_yaml
from detection.locations import COCO_NAMES

ASSUMING_COCO = (
    "The model does not name its 80 classes, so they are taken to be COCO's. "
    "If they are not, give --class-name-path."
)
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


def names_in_order(names: Any) -> list[Any] | None:
    """From a list, or a map from 0, 1, 2, ... None for anything else."""
    if isinstance(names, dict) and set(names) == set(range(len(names))):
        return [names[index] for index in range(len(names))]
    return list(names) if isinstance(names, list | tuple) else None


def numbered_names(names: Any, source: Path) -> dict[int, str]:
    """From YAML's list of names, or its map from numbers to names."""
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


def read_numbered_names(path: Path) -> dict[int, str]:
    """From YAML (a list, or `class_names` or `names` in a map) or text with a name a line."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return dict(enumerate(line.strip() for line in read_text(path).split("\n") if line.strip()))
    content = read_yaml(path)
    if isinstance(content, dict):
        content = content.get("class_names", content.get("names"))
    return numbered_names(content, path)


def read_class_names(path: Path) -> list[str]:
    names = names_in_order(read_numbered_names(path))
    if names is None:
        raise InputError(f"{path}: the names must be numbered 0, 1, 2 and so on, without gaps.")
    return names


def given_class_names(names: Any) -> list[str]:
    """Reads a Python argument: a list of names, a dict from labels to names, or a file of them."""
    if isinstance(names, str | os.PathLike):
        names = read_class_names(Path(names).expanduser())
    elif isinstance(names, Mapping) and all(str(key).isdecimal() for key in names):
        numbered = {int(key): name for key, name in names.items()}  # COCO's ids have gaps
        names = [numbered.get(n, f"class {n}") for n in range(max(numbered, default=-1) + 1)]
    is_ordered = isinstance(names, Iterable) and not isinstance(names, Mapping | set | frozenset)
    listed = list(names) if is_ordered else []
    if not listed or not all(isinstance(name, str) for name in listed):
        raise InputError(
            "class_names must be a list of names in the order of the labels, a dict from labels "
            "to names, or a file with one name a line."
        )
    return [str(name) for name in listed]


def display_names(names: tuple[str, ...] | None, classes: int) -> tuple[str, ...] | None:
    """The names to show with detections. A model with 80 unnamed classes is taken for COCO's."""
    if names is None and classes == len(_coco_names()):
        return _coco_names()
    return names


def coco_names() -> list[str]:
    return list(_coco_names())


@functools.cache
def _coco_names() -> tuple[str, ...]:
    return tuple(read_class_names(COCO_NAMES))
