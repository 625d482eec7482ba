"""Datasets with one label file per image: YOLO text labels and Pascal VOC XML."""

import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from detection.data.class_names import has_names, name_key, read_numbered_names
from detection.data.dataset import Category, Id
from detection.data.formats import label_places, voc
from detection.data.formats.box_formats import WrittenBoxes, infer_box_format
from detection.data.formats.label_places import (
    LABEL_FOLDERS,
    NAMES_FILES,
    has_objects,
    has_readable_objects,
    is_xml,
)
from detection.data.formats.misnamed_labels import find_strays
from detection.data.formats.options import ClassCount, LabelOptions
from detection.data.formats.paths import children, with_suffix
from detection.data.formats.splits import is_split_name
from detection.data.formats.yolo_labels import are_keypoints, read_yolo_labels
from detection.data.image_files import UNSUPPORTED_SUFFIXES
from detection.data.inventory import Entry, Inventory
from detection.utils.errors import InputError, counted, listing, muted_notices, notify
from detection.utils.files import read_text, read_yaml

_Labelled = Sequence[tuple[Entry, Path]]


def read_labelled_images(images: Sequence[Path], root: Path, options: LabelOptions) -> Inventory:
    """Finds and reads the label file of each image. An image without one counts as background.

    `root` is the dataset's folder.
    """
    images = sorted(listed := set(images))
    common = Path(os.path.commonpath([image.parent for image in images]))
    names = [image.relative_to(common).as_posix() for image in images]
    entries = tuple(map(Entry, _ids(names), names, images))
    folders = sorted({image.parent for image in images})
    unopened = [
        p for f in folders for p in with_suffix(f, *UNSUPPORTED_SUFFIXES) if p not in listed
    ]
    files = _own_files(images, options.suffixes)
    strays = find_strays(images, files)
    files |= strays.certain
    if not files:
        layout = f"images without label files{label_places.passed_over(root)}"
        return Inventory("images", layout, entries, None, unopened_images=tuple(map(str, unopened)))

    labelled = [(entry, files[entry.path]) for entry in entries if entry.path in files]
    place = Path(os.path.commonpath([file.parent for _, file in labelled]))
    usual = [file.parent for image, file in files.items() if image not in strays.certain]
    inventory = _read(labelled, options, [Path(os.path.commonpath(usual or [place])), common, root])
    background = [entry for entry in entries if entry.path not in files]
    as_json = label_places.own_labels((entry.path for entry in background), ".json")
    for entry in background:
        file = strays.doubtful.get(entry.path) or as_json.get(entry.path)
        if file and has_readable_objects(file):
            entry.unread_labels = f"{file} may be meant for {entry.name}: rename or remove it"
        elif file and has_objects(file):
            entry.unread_labels = f"{file} is in a format that is not read: convert it"

    where = os.path.relpath(place, root)
    layout = f"{inventory.layout}, in {'the same folder' if where == '.' else where}"
    if len(background) == 1:
        layout += "; 1 image has no label file, and counts as background"
    elif background:
        layout += f"; {len(background):,} images have no label file, and count as background"
    suffix = ".xml" if inventory.format == "voc" else ".txt"
    lone = label_places.lone_labels(images, suffix, [*files.values(), *strays.doubtful.values()])
    # A photograph may lie beside its raw file, which is then no image of its own.
    lost = {x: f for x, f in label_places.own_labels(unopened, suffix).items() if f in lone}
    return replace(
        inventory,
        entries=entries,
        layout=layout,
        is_box_format_given=options.box_format is not None,
        labels_without_image=tuple(str(file) for file in lone if file not in lost.values()),
        unopened_images=tuple(str(image) for image in unopened if image not in lost),
        unopened_labelled_images=tuple(map(str, lost)),
        misnamed_labels=tuple(f"{file} for {x.name}" for x, file in strays.certain.items()),
    )


def _ids(names: Sequence[str]) -> Sequence[Id]:
    """Returns image ids as other YOLO tools do: the file's stem, as a number if all are numeric."""
    stems = [Path(name).stem for name in names]
    options: list[Sequence[Id]] = [stems, names]
    if all(stem.isascii() and stem.isdecimal() and len(stem) < 16 for stem in stems):
        options.insert(0, [int(stem) for stem in stems])
    return next(ids for ids in options if len(set(ids)) == len(names))


def _own_files(images: Sequence[Path], suffixes: tuple[str, str]) -> dict[Path, Path]:
    """Chooses each image's label file: in one format if that has all objects, or else in both."""
    first, second = (label_places.own_labels(images, suffix) for suffix in suffixes)
    if not (first and second):
        return first or second
    # A .txt among XML files may be a caption, and an .xml among text labels may be metadata.
    full = [
        {x: f for x, f in files.items() if has_readable_objects(f)} for files in (first, second)
    ]
    if full[1].keys() <= full[0].keys() and (full[0] or len(first) >= len(second)):
        return first
    if suffixes[0] == ".xml" and full[0].keys() <= full[1].keys():
        return second
    if suffixes[0] == ".txt" and first.keys() <= second.keys():  # converted, and maybe corrected
        return full[1] | first
    # The text files of images without XML are read in any case, so that a faulty one is reported.
    text, xml = (first, second) if suffixes[0] == ".txt" else (second, first)
    return {x: file for x, file in text.items() if x not in xml} | full[1] | full[0]


def _read(labelled: _Labelled, options: LabelOptions, folders: Sequence[Path]) -> Inventory:
    """Reads label files into their entries. Of a mix, the more common format gives the ids."""
    for entry, file in labelled:
        entry.label_file = file
    xml = [(entry, file) for entry, file in labelled if is_xml(file)]
    text = [(entry, file) for entry, file in labelled if not is_xml(file)]
    if not (xml and text):
        return _read_voc(xml, options) if xml else _read_yolo(text, options, folders)

    by_name, by_number = _read_voc(xml, options), _read_yolo(text, options, folders)
    is_yolo = options.suffixes[0] == ".txt" or len(text) >= len(xml)
    main, other = (by_number, by_name) if is_yolo else (by_name, by_number)
    layout = f"{main.layout}, and {counted(len(other.entries), 'file')} of {other.layout}"
    main = replace(main, layout=layout, field_names=by_name.field_names)
    if by_number.categories is not None:
        # Whoever converted the XML files may have left out a class on purpose.
        originals = label_places.own_labels((entry.path for entry, _ in text), ".xml")
        return _merged(main, other, is_converted=len(originals) == len(text))
    for entry in other.entries:
        if entry.annotations:
            entry.annotations = []
            entry.unread_labels = (
                f"{entry.label_file} is in a second format, and nothing says which class number "
                "has which name: add a classes.txt"
            )
    return main


def _merged(main: Inventory, other: Inventory, *, is_converted: bool) -> Inventory:
    """Gives the objects of `other` the categories of `main` that have the same names."""
    categories, others = list(main.categories or ()), other.categories or ()
    key = name_key((entry.name for entry in categories), (entry.name for entry in others))
    index = {key(category.name): position for position, category in enumerate(categories)}
    for entry in other.entries:
        annotations, entry.annotations = entry.annotations, []
        for annotation in annotations:
            name = others[annotation.category].name
            if key(name) not in index and main.format == "voc":  # whose classes are those in use
                index[key(name)] = len(categories)
                categories.append(Category(name, name))
            if key(name) in index:
                entry.annotations.append(replace(annotation, category=index[key(name)]))
            elif not is_converted:
                entry.unknown_classes.append(f"{name} in {entry.label_file}")
    return replace(main, categories=tuple(categories))


def _read_voc(labelled: _Labelled, options: LabelOptions) -> Inventory:
    entries = tuple(entry for entry, _ in labelled)
    files = [voc.read_voc(file, options) for _, file in labelled]
    folder, origin = labelled[0][1].parent, options.voc_origin
    if origin is None:
        origin = voc.guess_origin(files, is_in_devkit=(folder.parent / "ImageSets").is_dir())
    written = WrittenBoxes()
    for entry, file in zip(entries, files, strict=True):
        entry.size = file.size
        for label in file.objects:
            written.add(entry, label.corners)
    box_format = options.box_format or infer_box_format(folder, written, "xyxy", ["xywh"])
    names = sorted({label.name for file in files for label in file.objects})
    index = {name: position for position, name in enumerate(names)}
    for entry, file in zip(entries, files, strict=True):
        entry.annotations = [x.annotation(index[x.name], origin, box_format) for x in file.objects]
    return Inventory(
        "voc",
        f"Pascal VOC XML with pixels counted from {origin}",
        entries,
        tuple(Category(name, name) for name in names),
        field_names=frozenset(name for file in files for name in file.field_names),
    )


def _read_yolo(labelled: _Labelled, options: LabelOptions, folders: Sequence[Path]) -> Inventory:
    near = _folders_near(folders)
    entries = tuple(entry for entry, _ in labelled)
    files, has_keypoints = [file for _, file in labelled], options.has_keypoints
    if has_keypoints is None:
        has_keypoints = are_keypoints(files, options.keypoint_shape or _keypoint_shape(near))
    objects = [read_yolo_labels(file, has_keypoints=has_keypoints) for file in files]
    written = WrittenBoxes()
    for entry, labels in zip(entries, objects, strict=True):
        entry.in_fractions = True
        for label in labels:
            if len(label.values) == 4:
                written.add(entry, label.values)
    box_format = options.box_format or infer_box_format(
        folders[0], written, "cxcywh", ["xyxy", "xywh"]
    )

    used = {label.category for labels in objects for label in labels}
    names, names_file, layout = options.names, options.names_file, "YOLO text labels"
    if names is None and names_file is None and (names_file := _names_file(near)):
        layout += f" with class names from {names_file.name}"
    stated = options.class_count
    count = int(stated.value) if stated and re.fullmatch(r"\d{1,9}", str(stated.value)) else None
    if names_file:
        names = read_numbered_names(names_file, count=count, used=used)
    if names and stated and count != len(names) and (options.names or options.names_file):
        names = _as_counted(names, stated, count, used)
    index = {number: position for position, number in enumerate(sorted(names or ()))}
    for entry, file, labels in zip(entries, files, objects, strict=True):
        for label in labels:
            if not names or label.category in index:
                category = index.get(label.category, label.category)
                entry.annotations.append(label.annotation(category, box_format))
            else:
                known = f"only classes {min(index)} to {max(index)} have names"
                entry.unknown_classes.append(f"class {label.category} in {file} ({known})")
    categories = tuple(Category(number, names[number]) for number in index) if names else None
    return Inventory("yolo", layout, entries, categories)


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
