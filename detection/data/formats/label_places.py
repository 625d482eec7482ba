"""Where an image's label file lies, and which label files belong to no image."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from detection.data.formats.paths import children, with_suffix
from detection.data.formats.yolo_labels import are_yolo_labels
from detection.data.images import is_image_name
from detection.errors import InputError, listing
from detection.files import read_text

LABEL_FOLDERS = ("labels", "annotations")
NAMES_FILES = ("classes.txt", "labels.txt", "_darknet.labels", "predefined_classes.txt")
_IMAGE_FOLDERS = ("images", "jpegimages", "img", "imgs")
_FIFTYONE_IMAGES = "data"  # too common a name to count anywhere but just above the images
_MARKS = {".xml": "<bndbox", ".json": '"shapes"'}


def own_label(label_files: Mapping[str, Path], image: Path) -> Path | None:
    """Returns the label file of an image: for a.jpg that is a.txt, or else a.jpg.txt."""
    return label_files.get(image.stem) or label_files.get(image.name)


def label_files_for(image_folder: Path, suffix: str) -> dict[str, Path]:
    """Returns label files by stem, from the first usual folder that labels any of the images."""
    stems = _image_keys(image_folder)
    for place in _places(image_folder):
        files = {path.stem: path for path in with_suffix(place, suffix)}
        if stems & files.keys():
            return files
    return {}


def image_folder_for(label_folder: Path) -> Path | None:
    """Finds the images, for a user who names the folder of the labels."""
    for folder in (label_folder, label_folder.parent):
        if folder.name.lower() in LABEL_FOLDERS:
            siblings = children(folder.parent)
            fiftyone = [path for path in siblings if path.name == _FIFTYONE_IMAGES]
            for sibling in (*filter(_holds_images, siblings), *fiftyone):
                return sibling / label_folder.relative_to(folder)
    return None


def lone_labels(
    known: Mapping[Path, Mapping[str, Path]], suffix: str, read: Iterable[Path]
) -> tuple[str, ...]:
    """Finds label files without an image.

    Args:
        known: `label_files_for` each folder of images.
        read: The label files of the listed images, which may be missing.
    """
    lone: set[Path] = set()
    taken = set(read)  # one folder of labels may serve several of images
    for folder, files in known.items():
        stems = _image_keys(folder)
        taken |= {file for stem, file in files.items() if stem in stems}
        for place in {file.parent for file in files.values()} or _places(folder):
            if place == folder:  # beside the images, a text file may be anything
                others = (file for file in with_suffix(place, suffix) if file.stem not in stems)
                lone.update(filter(_has_objects, others))
            else:
                lone.update(with_suffix(place, suffix))
            lone.update(_in_folders_without_images(place, folder, suffix))
    return tuple(str(file) for file in sorted(lone - taken) if file.name not in NAMES_FILES)


def labels_in_other_formats(unlabelled: Iterable[Path], suffix: str) -> tuple[str, ...]:
    """Finds the label files of images that have none with `suffix`."""
    images, found = list(unlabelled), []
    for other in sorted({".txt", *_MARKS} - {suffix}):
        known = {folder: label_files_for(folder, other) for folder in {x.parent for x in images}}
        files = (own_label(known[image.parent], image) for image in images)
        found += [str(file) for file in files if file and _has_objects(file)]
    return tuple(found)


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
            yield from filter(_has_objects, with_suffix(below, suffix))


def _has_objects(file: Path) -> bool:
    if (mark := _MARKS.get(file.suffix.lower())) is None:
        return are_yolo_labels(file)
    try:
        return mark in read_text(file)
    except InputError:
        return False


def _image_keys(folder: Path) -> set[str]:
    images = [path for path in children(folder) if is_image_name(path.name)]
    return {key for path in images for key in (path.stem, path.name)}


def _holds_images(folder: Path) -> bool:
    return folder.name.lower() in _IMAGE_FOLDERS


def _label_folders(parent: Path) -> list[Path]:
    spellings = (parent / spelt for name in LABEL_FOLDERS for spelt in (name, name.capitalize()))
    return [folder for folder in spellings if folder.is_dir()]
