"""Datasets with one label file per image: YOLO text labels and Pascal VOC XML."""

import os
import re
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detection.class_names import has_names, read_numbered_names
from detection.data.dataset import Category, Id
from detection.data.formats import box_fields, label_places, voc
from detection.data.formats.keypoints import check_keypoints, guess_keypoints
from detection.data.formats.label_places import (
    LABEL_FOLDERS,
    NAMES_FILES,
    label_files_for,
    own_label,
)
from detection.data.formats.paths import children, with_suffix
from detection.data.formats.splits import is_split_name
from detection.data.formats.yolo_labels import read_yolo_labels
from detection.data.inventory import Entry, Inventory
from detection.errors import InputError, listing, muted_notices, notify
from detection.files import read_text, read_yaml

_UNOPENED_SUFFIXES = (".avif", ".dng", ".gif", ".heic", ".heif", ".jp2", ".jxl")


@dataclass(frozen=True)
class ClassCount:
    """The number of classes that a data.yaml or a .data file states."""

    value: Any
    place: str  # the file and the key, for messages


@dataclass(frozen=True)
class LabelOptions:
    names: Mapping[int, str] | None = None  # by a class's number; None looks for a file of them
    suffixes: tuple[str, ...] = (".xml", ".txt")  # the first that any image has is taken
    has_keypoints: bool | None = None  # None guesses it
    voc_origin: int | None = None  # None guesses it
    ignore_field: str = ""
    names_file: Path | None = None
    class_count: ClassCount | None = None
    keypoint_shape: Any = None  # a data.yaml's kpt_shape


def read_labelled_images(images: Sequence[Path], root: Path, options: LabelOptions) -> Inventory:
    """Finds and reads the label file of each image. An image without one counts as background.

    `root` is the dataset's folder.
    """
    images = sorted(listed := set(images))
    common = Path(os.path.commonpath([image.parent for image in images]))
    names = [image.relative_to(common).as_posix() for image in images]
    entries = tuple(map(Entry, _ids(names), names, images))
    folders = {image.parent for image in images}
    unopened = tuple(str(p) for f in sorted(folders) for p in with_suffix(f, *_UNOPENED_SUFFIXES))
    unopened = tuple(name for name in unopened if Path(name) not in listed)
    for suffix in options.suffixes:
        known = {folder: label_files_for(folder, suffix) for folder in folders}
        files = [own_label(known[image.parent], image) for image in images]
        if any(files):
            break
    else:
        layout = f"images without label files{label_places.passed_over(root)}"
        return Inventory("images", layout, entries, None, unopened_images=unopened)

    labelled = [(entry, file) for entry, file in zip(entries, files, strict=True) if file]
    place = Path(os.path.commonpath([file.parent for _, file in labelled]))
    if suffix == ".xml":
        inventory = _read_voc(entries, labelled, options)
    else:
        inventory = _read_yolo(entries, labelled, options, [place, common, root])
    where = os.path.relpath(place, root)
    layout = f"{inventory.layout}, in {'the same folder' if where == '.' else where}"
    background = [image for image, file in zip(images, files, strict=True) if not file]
    if len(background) == 1:
        layout += "; 1 image has no label file, and counts as background"
    elif background:
        layout += f"; {len(background):,} images have no label file, and count as background"
    uses = Counter(file for _, file in labelled)
    return replace(
        inventory,
        layout=layout,
        labels_without_image=label_places.lone_labels(known, suffix, uses),
        labels_in_other_format=label_places.labels_in_other_formats(background, suffix),
        unopened_images=unopened,
        images_sharing_labels=tuple(entry.name for entry, file in labelled if uses[file] > 1),
    )


def _ids(names: Sequence[str]) -> Sequence[Id]:
    """Returns image ids as other YOLO tools do: the file's stem, as a number if all are numeric."""
    stems = [Path(name).stem for name in names]
    options: list[Sequence[Id]] = [stems, names]
    if all(stem.isascii() and stem.isdecimal() and len(stem) < 16 for stem in stems):
        options.insert(0, [int(stem) for stem in stems])
    return next(ids for ids in options if len(set(ids)) == len(names))


def _read_voc(
    entries: tuple[Entry, ...], labelled: Sequence[tuple[Entry, Path]], options: LabelOptions
) -> Inventory:
    files = [voc.read_voc(file, options.ignore_field) for _, file in labelled]
    folder, origin = labelled[0][1].parent, options.voc_origin
    if origin is None:
        origin = voc.guess_origin(files, is_in_devkit=(folder.parent / "ImageSets").is_dir())
    unread = Counter(name for file in files for name in file.unread_fields)
    box_fields.warn_of_unread(folder, unread, "files")
    if field_names := {name for file in files for name in file.field_names}:
        box_fields.warn_of_absent_field(folder, options.ignore_field, field_names)
    names = sorted({label.name for file in files for label in file.objects})
    index = {name: position for position, name in enumerate(names)}
    for (entry, _), file in zip(labelled, files, strict=True):
        entry.size = file.size
        entry.annotations = [label.annotation(index[label.name], origin) for label in file.objects]
    categories = tuple(Category(name, name) for name in names)
    return Inventory(
        "voc", f"Pascal VOC XML with pixels counted from {origin}", entries, categories
    )


def _read_yolo(
    entries: tuple[Entry, ...],
    labelled: Sequence[tuple[Entry, Path]],
    options: LabelOptions,
    folders: Sequence[Path],
) -> Inventory:
    near = _folders_near(folders)
    files, has_keypoints = [file for _, file in labelled], options.has_keypoints
    if has_keypoints is None:
        shape = options.keypoint_shape or _keypoint_shape(near)
        check_keypoints(files, shape)
        has_keypoints = bool(shape) or guess_keypoints(files)
    objects = [read_yolo_labels(file, has_keypoints=has_keypoints) for file in files]
    used = {label.category for labels in objects for label in labels}
    if used:  # YOLO labels have no named fields
        box_fields.warn_of_absent_field(folders[0], options.ignore_field, ())

    names, names_file, layout = options.names, options.names_file, "YOLO text labels"
    if names is None and names_file is None and (names_file := _names_file(near)):
        layout += f" with class names from {names_file.name}"
    stated = options.class_count
    count = int(stated.value) if stated and str(stated.value).isdecimal() else None
    if names_file:
        names = read_numbered_names(names_file, count=count, used=used)
    if names and stated and count != len(names) and (options.names or options.names_file):
        names = _as_counted(names, stated, count, used)
    index = {number: position for position, number in enumerate(sorted(names or ()))}
    for (entry, file), labels in zip(labelled, objects, strict=True):
        for label in labels:
            if not names or label.category in index:
                entry.annotations.append(
                    replace(label, category=index.get(label.category, label.category))
                )
            else:
                known = f"only classes {min(index)} to {max(index)} have names"
                entry.unknown_classes.append(f"class {label.category} in {file} ({known})")
    categories = tuple(Category(number, names[number]) for number in index) if names else None
    return Inventory("yolo", layout, entries, categories, in_fractions=True)


def _as_counted(
    names: Mapping[int, str], stated: ClassCount, count: int | None, used: set[int]
) -> Mapping[int, str]:
    """Cuts the names to the stated class count, as Darknet does, unless the labels use more."""
    mismatch = f"{stated.place} is {reprlib.repr(stated.value)}, but there are {len(names)} names."
    if not count or count > len(names):
        raise InputError(f"{mismatch} Fix one of the two.")
    first = dict(sorted(names.items())[:count])
    if used <= first.keys():
        notify(f"{mismatch} The labels need only the first {count}, so the others are left out.")
        return first
    notify(f"{mismatch} The labels use more than the first {count}, so all names are kept.")
    return names


def _folders_near(folders: Sequence[Path]) -> list[Path]:
    """Returns the label and image folders, and the folder that holds their splits."""
    place = folders[0]
    tops = [p.parent for p in (place, place.parent) if p.name.lower() in LABEL_FOLDERS]
    return [*folders, *tops, *(top.parent for top in tops if is_split_name(top.name))]


def _keypoint_shape(folders: Sequence[Path]) -> Any:
    files = (path for folder in folders for path in with_suffix(folder, ".yaml", ".yml"))
    stating = (path for path in files if re.search(r"(?m)^kpt_shape\s*:", read_text(path)))
    return next((read_yaml(path)["kpt_shape"] for path in stating), None)


def _names_file(folders: Sequence[Path]) -> Path | None:
    for folder in folders:
        files = [p for p in children(folder) if p.name in NAMES_FILES or p.suffix == ".names"]
        files = files or [p for p in with_suffix(folder, ".yaml", ".yml") if has_names(p)]
        with muted_notices():  # the one that is taken is read again, with the labels at hand
            lists = {tuple(read_numbered_names(file).items()) for file in files}
        if len(lists) > 1:
            raise InputError(
                f"{folder} has several lists of class names: {listing([f.name for f in files])}. "
                "Give --data a data.yaml or a .data file that names the right one."
            )
        if files:
            return files[0]
    return None
