"""Lists of class names: reading them, and telling when two spellings mean one class."""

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
    plain = "".join(name.casefold().replace("_", " ").replace("-", " ").split())
    return _DARKNET_SPELLINGS.get(plain, plain)


def names_in_order(names: Any) -> list[Any] | None:
    """From a list, or a map from 0, 1, 2, ... None for anything else."""
    if isinstance(names, dict) and set(names) == set(range(len(names))):
        return [names[index] for index in range(len(names))]
    return list(names) if isinstance(names, list | tuple) else None


def read_class_names(path: Path) -> list[str]:
    """From YAML (a list, or `class_names` or `names` in a map) or text with a name a line."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return [line.strip() for line in read_text(path).split("\n") if line.strip()]
    names = read_yaml(path)
    if isinstance(names, dict):
        names = names.get("class_names", names.get("names"))
    names = names_in_order(names)
    if names is None:
        raise InputError(f"{path} holds no class names. Write `class_names: [first, second]`.")
    for index, name in enumerate(names):
        if type(name) not in (str, int):
            raise InputError(f"{path}: YAML does not read name {index} as text. Put it in quotes.")
    return [str(name) for name in names]


def coco_names() -> list[str]:
    return read_class_names(COCO_NAMES)
