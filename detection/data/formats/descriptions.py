"""Files that say which images belong to a split: data.yaml, Darknet's .data, and plain lists."""

import reprlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detection.data.class_names import numbered_names
from detection.data.formats import paths
from detection.data.formats.label_files import read_labelled_images
from detection.data.formats.options import ClassCount, LabelOptions
from detection.data.formats.splits import Split, is_training_name, split_at, split_in
from detection.data.images import is_image_name
from detection.data.inventory import Inventory
from detection.utils.errors import InputError, counted
from detection.utils.files import read_text, read_yaml

_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_LARGEST_LIST = 1 << 30  # bytes
_LABELS = (".txt", ".xml")


def yaml_splits(path: Path, options: LabelOptions) -> list[Split]:
    content = read_yaml(path)
    if not isinstance(content, dict) or not any(map(content.get, _SPLIT_KEYS)):
        raise InputError(f"{path} names no images. Add a line such as `val: images/val`.")
    folders = [path.parent, Path(), path.parent.parent]
    if root := content.get("path"):
        folders.insert(0, paths.locate_all([str(root)], folders)[0])
    names = content.get("names")
    if isinstance(names, str):
        options = replace(options, names_file=paths.locate(names, path, folders))
    elif names is not None:
        options = replace(options, names=numbered_names(names, path))
    options = replace(options, keypoint_shape=content.get("kpt_shape"))
    return _splits(path, content, "nc", folders, options)


def darknet_splits(path: Path, options: LabelOptions) -> list[Split]:
    content: dict[str, str] = {}
    for line in read_text(path).split("\n"):
        key, equals, value = line.partition(" #")[0].partition("=")
        if equals:
            content.setdefault(key.strip(), value.strip().strip("\"'"))
    if not any(map(content.get, _SPLIT_KEYS)):
        raise InputError(f"{path} names no images. Add a line such as `valid = valid.txt`.")
    folders = [path.parent, path.parent.parent, Path()]
    if names := content.get("names"):
        options = replace(options, names_file=paths.locate(names, path, folders))
    return _splits(path, content, "classes", folders, options)


def _splits(
    path: Path, content: Any, count_key: str, folders: list[Path], options: LabelOptions
) -> list[Split]:
    if (count := content.get(count_key)) is not None:
        options = replace(options, class_count=ClassCount(count, f"{path}: {count_key}"))
    options = replace(options, suffixes=_LABELS)
    return [
        Split(key, path, partial(_read_split, path, content, key, folders, options))
        for key in _SPLIT_KEYS
        if content.get(key)
    ]


def _read_split(
    path: Path, content: Any, key: str, folders: list[Path], options: LabelOptions
) -> Inventory:
    images: list[Path] = []
    places = _places(path, content[key], folders)
    for place in places:
        found = list(paths.images_under(place)) if place.is_dir() else _listed(place, folders)
        if not found:
            raise InputError(f"{path} names {place}, which holds no images. Fix the path.")
        images += found
    inventory = read_labelled_images(images, path.parent, options)
    if key == "train":
        return inventory
    if not content.get("train"):
        is_training = all(is_training_name(split_at(place)) for place in places)
        return replace(inventory, is_training_split=is_training)
    shared = _count_in_training(set(images), path, content["train"], folders)
    overlap = f"; {counted(shared, 'image is', 'images are')} also in the training split"
    return replace(
        inventory,
        layout=inventory.layout + (overlap if shared else ""),
        is_training_split=2 * shared > len(inventory.entries),
    )


def _places(path: Path, given: Any, folders: list[Path]) -> list[Path]:
    """Finds the folders and image lists that a split's entry names."""
    names = given if isinstance(given, list) else [given]
    for written in names:
        if type(written) not in (str, int):
            raise InputError(
                f"{path}: {reprlib.repr(written)} is not the path of a folder or of an image list."
            )
    return [paths.locate(str(written), path, folders) for written in names]


def _count_in_training(images: set[Path], path: Path, given: Any, folders: list[Path]) -> int:
    """Counts the images that the `train` entry names too, without listing its many files."""
    shared: set[Path] = set()
    names = {image.name for image in images}
    with suppress(InputError):  # a machine that only evaluates often lacks the training split
        for place in _places(path, given, folders):
            if place.is_dir():
                shared |= {image for image in images if image.is_relative_to(place)}
            elif any(line.rpartition("/")[2] in names for line in _lines(place)):
                shared |= images.intersection(_listed(place, folders))
    return len(shared)


def is_image_list(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            first = file.read(4096).replace(b"\0", b"").strip().splitlines()[:3]
    except OSError:
        return False
    return any(is_image_name(Path(line.decode("latin-1").strip('" \t')).name) for line in first)


def list_split(path: Path, options: LabelOptions) -> Split:
    options = replace(options, suffixes=_LABELS)
    return Split(
        split_in(path.stem) or path.stem,
        path,
        lambda: read_labelled_images(_listed(path, []), path.parent, options),
    )


def _lines(path: Path) -> list[str]:
    text = read_text(path, _LARGEST_LIST).replace("\\", "/")
    lines = (line.strip().strip('"') for line in text.split("\n"))
    return [line for line in lines if line and not line.startswith("#")]


def _listed(path: Path, more_folders: Sequence[Path]) -> list[Path]:
    names = _lines(path)
    if not any(is_image_name(Path(name).name) for name in names):
        raise InputError(
            f"{path} is not a dataset. Give --data a folder, a COCO annotation file, a data.yaml, "
            "a Darknet .data file, or a list with an image's path on each line."
        )
    beside = path.parent
    near = [beside / "images" / path.stem, beside / path.stem, beside / "images"]
    return paths.locate_all(names, [beside, *more_folders, beside.parent, Path(), *near])


def voc_splits(root: Path, options: LabelOptions) -> list[Split]:
    """Returns a split for each list in ImageSets/Main, except per-class lists like cat_val.txt."""

    def read(listed: Path) -> Inventory:
        stems = [line.strip() for line in read_text(listed).split("\n") if line.strip()]
        if not stems:
            raise InputError(f"{listed} lists no images. Choose another --split.")
        folder = root / "JPEGImages"
        found = {str(p.relative_to(folder).with_suffix("")): p for p in paths.images_under(folder)}
        images = [found.get(stem, folder / f"{stem}.jpg") for stem in stems]
        return read_labelled_images(images, root, options)

    lists = paths.with_suffix(root / "ImageSets" / "Main", ".txt")
    stems = {path.stem for path in lists}
    whole = [p for p in lists if "_" not in p.stem or p.stem.rpartition("_")[2] not in stems]
    return [Split(path.stem, root, partial(read, path)) for path in whole]
