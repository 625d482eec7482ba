"""Where an image's label file lies, and which label files belong to no image."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from detection.data.formats.paths import children, with_suffix
from detection.data.formats.splits import is_split_name, split_at
from detection.data.formats.yolo_labels import are_yolo_labels
from detection.data.images import is_image_name
from detection.utils.errors import InputError, listing
from detection.utils.files import read_text

LABEL_FOLDERS = ("labels", "annotations", "label", "annotation")
NAMES_FILES = ("classes.txt", "labels.txt", "_darknet.labels", "predefined_classes.txt")
_IMAGE_FOLDERS = ("images", "jpegimages", "img", "imgs")
_FIFTYONE_IMAGES = "data"  # too common a name to count anywhere but just above the images
_LABEL_SUFFIXES = (".txt", ".xml", ".text", "")
_ROW_OF_NUMBERS = re.compile(r"\s*\S+([ \t,;]+-?[0-9.]+){4}")


def own_labels(images: Iterable[Path], suffix: str) -> dict[Path, Path]:
    """Returns the label file of each image that has one: for a.jpg, a.jpg.txt or else a.txt."""
    by_folder: dict[Path, list[Path]] = {}
    for image in images:
        by_folder.setdefault(image.parent, []).append(image)
    found = {}
    for folder, members in by_folder.items():
        files = label_files_for(folder, suffix, members)
        for image in members:
            if file := files.get(image.name) or files.get(image.stem):
                found[image] = file
    return found


def label_files_for(
    image_folder: Path, suffix: str, listed: Iterable[Path] = ()
) -> dict[str, Path]:
    """Returns label files by stem, from the first usual folder that labels any of the images.

    The `listed` images count even if they are missing.
    """
    stems = _image_keys(image_folder) | {image.stem for image in listed}
    for place in _places(image_folder):
        files = {path.stem: path for path in with_suffix(place, suffix)}
        if stems & files.keys():
            return files
    return {}


def has_labels(image_folder: Path) -> bool:
    """Tells whether there are label files for a folder of images, even if all are misnamed."""
    if any(label_files_for(image_folder, suffix) for suffix in (".txt", ".xml")):
        return True
    files = (file for place in _places(image_folder) for file in with_suffix(place, ".txt", ".xml"))
    return any(map(has_objects, files))


def image_folder_for(label_folder: Path) -> Path | None:
    """Finds the images, for a user who names the folder of the labels."""
    for folder in (label_folder, label_folder.parent):
        if folder.name.lower() in LABEL_FOLDERS:
            siblings = children(folder.parent)
            fiftyone = [path for path in siblings if path.name == _FIFTYONE_IMAGES]
            for sibling in (*filter(_holds_images, siblings), *fiftyone):
                return sibling / label_folder.relative_to(folder)
    return None


class OrphanSearch:
    """Finds files that look like label files, and have no image where theirs would be."""

    def __init__(self, images: Sequence[Path], labelled: Mapping[Path, Path]) -> None:
        self._read = set(labelled.values())
        self._read_folders = {file.parent for file in self._read}
        self._labelled_stems = {image.stem for image in labelled}
        self._served: dict[Path, set[Path]] = {}  # the folders of images of each usual place
        for folder in {image.parent for image in images}:
            for place in _places(folder):
                self._served.setdefault(place, set()).add(folder)
        self._listing, self._orphans = cache(_listing), cache(self._orphans_in)
        self.is_second_set = cache(self._is_second_set)

    def passed_over(self, images: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
        """Pairs images of one folder with their namesakes in a usual place that is not in use."""
        by_stem = {image.stem: image for image in images}
        for place in _places(images[0].parent):
            names = (name for name in self._label_names(place) if _stem(name) in by_stem)
            yield from ((by_stem[_stem(name)], place / name) for name in names)

    def near(self, image_folder: Path) -> list[Path]:
        """Returns the orphans in the usual places for a folder's labels."""
        places = dict.fromkeys(_places(image_folder))
        return [file for place in places for file in self._orphans(place)]

    def elsewhere(self, image_folder: Path) -> list[Path]:
        """Returns the orphans in the dataset's other label folders, such as another split's.

        A folder that repeats this one's names, as when each split counts from 1, is left out.
        """
        holder = next(filter(_holds_images, (image_folder, *image_folder.parents)), image_folder)
        tops = {image_folder, *([holder.parent] if _holds_images(holder) else [])}
        for split in (image_folder, holder.parent):
            if is_split_name(split.name):
                tops |= {x for x in self._folders_in(split.parent) if is_split_name(x.name)}
        trees = [tree for top in tops | {holder.parent} for tree in _label_folders(top)]
        folders = tops | self._read_folders | {x for tree in trees for x in self._below(tree)}
        others = sorted(folders - set(_places(image_folder)))
        if not self._read:  # nothing shows then whether the splits use the same names
            others = [x for x in others if split_at(x) in ("", split_at(image_folder))]
        return [file for x in others if not self._repeats_names(x) for file in self._orphans(x)]

    def _is_second_set(self, folder: Path) -> bool:
        """Tells a folder with other versions of the label files that are read."""
        return folder not in self._read_folders and self._repeats_names(folder)

    def _repeats_names(self, folder: Path) -> bool:
        names = (name for name in self._label_names(folder) if _stem(name) in self._labelled_stems)
        return any(folder / name not in self._read for name in names)

    def _orphans_in(self, place: Path) -> list[Path]:
        folders = {place, *self._served.get(place, ())}
        for tree in (place, *place.parents[:3]):
            if tree.name.lower() in LABEL_FOLDERS:
                holders = filter(_holds_images, self._folders_in(tree.parent))
                folders |= {top / place.relative_to(tree) for top in (tree.parent, *holders)}
        images = [name for x in folders for name in self._listing(x)[0] if is_image_name(name)]
        keys = {*images, *map(_stem, images)}
        return [
            place / name
            for name in self._label_names(place)
            if _stem(name) not in keys or not name.lower().endswith((".txt", ".xml"))
        ]

    def _label_names(self, folder: Path) -> Iterator[str]:
        for name in self._listing(folder)[0]:
            suffix = name[len(_stem(name)) :].strip().lower()
            if suffix in _LABEL_SUFFIXES and name not in NAMES_FILES:
                yield name

    def _folders_in(self, folder: Path) -> list[Path]:
        return [folder / name for name in self._listing(folder)[1]]

    def _below(self, folder: Path, depth: int = 3) -> Iterator[Path]:
        yield folder
        for inner in self._folders_in(folder) if depth else ():
            yield from self._below(inner, depth - 1)


def lone_labels(images: Sequence[Path], suffix: str, read: Iterable[Path]) -> list[Path]:
    """Finds label files without an image. Those in `read` have one, which may be missing."""
    lone: set[Path] = set()
    taken = set(read)  # one folder of labels may serve several of images
    for folder in {image.parent for image in images}:
        stems, files = _image_keys(folder), label_files_for(folder, suffix)
        taken |= {file for stem, file in files.items() if stem in stems}
        for place in {file.parent for file in files.values()} or _places(folder):
            if place == folder:  # beside the images, a text file may be anything
                others = (file for file in with_suffix(place, suffix) if file.stem not in stems)
                lone.update(filter(has_objects, others))
            else:
                lone.update(with_suffix(place, suffix))
            lone.update(_in_folders_without_images(place, folder, suffix))
    return [file for file in sorted(lone - taken) if file.name not in NAMES_FILES]


def passed_over(root: Path) -> str:
    """Names the files near unlabelled images that may have been meant as labels."""
    near = (root, *children(root))
    files = [
        path for folder in near for path in with_suffix(folder, ".txt", ".xml", ".json", ".csv")
    ]
    if not files:
        return ""
    examples = listing([path.relative_to(root) for path in files], 2)
    return f" (YOLO or VOC labels belong next to the images or in labels/; not read: {examples})"


def is_xml(file: Path) -> bool:
    return file.suffix.strip().lower() == ".xml"


def has_readable_objects(file: Path) -> bool:
    return has_objects(file) if is_xml(file) else are_yolo_labels(file)


def has_objects(file: Path) -> bool:
    """Tells a label file with objects, readable or not, from a caption or other metadata."""
    try:
        text = read_text(file)
    except InputError:
        return False
    if file.suffix.lower() == ".json":  # LabelMe's, Supervisely's or Create ML's
        return bool(re.search(r'"(shapes|objects|annotations)"\s*:\s*\[\s*\{', text))
    if is_xml(file):
        return "bndbox" in text
    return bool(_ROW_OF_NUMBERS.match(text)) or are_yolo_labels(file)


def _places(image_folder: Path) -> list[Path]:
    above = [folder for folder in (image_folder, *image_folder.parents) if _holds_images(folder)]
    places = [
        sibling / image_folder.relative_to(folder)
        for folder in above[:1]
        for sibling in _label_folders(folder.parent)
    ]
    places += [image_folder, *_label_folders(image_folder)]
    places += [sibling / image_folder.name for sibling in _label_folders(image_folder.parent)]
    places.append(image_folder.parent / image_folder.name.replace("images", "labels"))
    if image_folder.name == _FIFTYONE_IMAGES:
        places += _label_folders(image_folder.parent)
    return places


def _in_folders_without_images(labels: Path, images: Path, suffix: str) -> Iterator[Path]:
    for below in children(labels) if labels != images else ():
        if below.is_dir() and not _image_keys(images / below.name):
            yield from filter(has_objects, with_suffix(below, suffix))


def _listing(folder: Path) -> tuple[list[str], list[str]]:
    """Lists files and folders as plain names, which is quick enough for a training split."""
    _, folders, files = next(os.walk(folder), ("", [], []))
    return sorted(x for x in files if x[0] != "."), sorted(x for x in folders if x[0] != ".")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def _image_keys(folder: Path) -> set[str]:
    images = [path for path in children(folder) if is_image_name(path.name)]
    return {key for path in images for key in (path.stem, path.name)}


def _holds_images(folder: Path) -> bool:
    return folder.name.lower() in _IMAGE_FOLDERS


def _label_folders(parent: Path) -> list[Path]:
    found: list[Path] = []
    for name in LABEL_FOLDERS:
        spelt = [parent / x for x in (name, name.capitalize(), name.upper())]
        # Where the file system ignores case, all three are one folder.
        found += reversed({x.stat().st_ino: x for x in reversed(spelt) if x.is_dir()}.values())
    return found
