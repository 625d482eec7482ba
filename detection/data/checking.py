"""Checks a dataset's images and labels in one pass, before inference."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from detection.data import findings
from detection.data.dataset import Annotation, Category, Dataset, Sample
from detection.data.deep_images import with_pixel_range
from detection.data.findings import Examples
from detection.data.images import WrongSizeError, inspect_image, read_image
from detection.data.inventory import Entry, Inventory
from detection.structures import Size
from detection.utils.errors import InputError
from detection.utils.files import sha256_of
from detection.utils.progress import progress_bar

_SLACK = 1.0  # pixels by which rounding may push a box over the edge
_NOMINAL_SIZE = Size(640, 480)  # for the areas of objects whose image has no known size
_THUMBNAIL = 32  # pixels a side
_COPY_DIFFERENCE = 24  # of 255, that compression may cause in a thumbnail's pixel


def check_dataset(
    inventory: Inventory,
    entries: Sequence[Entry],
    *,
    class_names: Sequence[str] | None = None,
    skip_bad: bool = False,
    needs_images: bool = True,
    pixel_range: Sequence[float] = (),
) -> Dataset:
    """Checks `entries`, a subset of the inventory's, and returns them as a dataset.

    `class_names` are the model's, for an inventory without any. Without `needs_images`, an image
    is opened only if its boxes cannot be placed without its size.
    """
    used = {label.category for entry in inventory.entries for label in entry.annotations}
    categories = inventory.categories
    if categories is None:
        names = class_names or [f"class {index}" for index in range(max(used, default=0) + 1)]
        categories = tuple(Category(index, name) for index, name in enumerate(names))

    seen: Examples = defaultdict(list)
    seen[findings.UNKNOWN_IMAGE] += inventory.objects_without_image
    seen[findings.MISNAMED_LABELS] += inventory.misnamed_labels
    seen[findings.LONE_LABELS] += inventory.labels_without_image
    seen[findings.UNOPENED] += inventory.unopened_images
    seen[findings.UNOPENED_LABELLED] += inventory.unopened_labelled_images
    _check_shared_labels(inventory.entries, seen)
    samples, sized = [], []
    for entry in progress_bar(entries, desc="Checking", unit="image", delay=1):
        size, read = entry.size or _NOMINAL_SIZE, partial(read_image, entry.path, entry.size)
        sample = Sample(entry.id, entry.name, size, (), read, path=entry.path, fields=entry.fields)
        is_opened = needs_images or _must_be_opened(entry, inventory)
        sample = _check_image(entry, sample, seen, needs_images) if is_opened else sample
        seen[findings.UNREAD_LABELS] += [entry.unread_labels] if entry.unread_labels else []
        annotations = _placed(entry, sample.size, len(categories), seen)
        annotations = _sound_boxes(entry.name, annotations, inventory.format == "coco", seen)
        samples.append(replace(sample, annotations=annotations, coverage=entry.coverage))
        if entry.size or (is_opened and not sample.fault):
            sized.append(samples[-1])

    if inventory.format != "yolo":
        _refuse_fractions(inventory, samples)
    _check_placement(inventory, sized, seen)
    taken = {sample.id for sample in samples}
    dataset = Dataset(
        format=inventory.format,
        source=inventory.source,
        categories=categories,
        samples=tuple(samples),
        used_categories=frozenset(index for index in used if index < len(categories)),
        other_image_ids=tuple(other.id for other in inventory.entries if other.id not in taken),
        other_image_names=tuple(other.name for other in inventory.entries if other.id not in taken),
        split=inventory.split,
        is_training_split=inventory.is_training_split,
        layout=inventory.layout,
        names_classes=inventory.categories is not None,
        findings=findings.report(inventory.source, seen, samples, skip_bad),
    )
    return with_pixel_range(dataset, inventory, pixel_range, infers=needs_images)


def _must_be_opened(entry: Entry, inventory: Inventory) -> bool:
    """Tells whether an image's file matters even where no model is run."""
    if inventory.format == "images":
        return not os.path.isfile(entry.path)  # noqa: PTH113
    # Of an image that is only listed, nothing but its file says that it is in the dataset.
    is_only_listed = inventory.format != "coco" and not (entry.size or entry.annotations)
    return entry.in_fractions or is_only_listed


def _check_image(entry: Entry, sample: Sample, seen: Examples, needs_pixels: bool) -> Sample:
    if not os.path.isfile(entry.path):  # noqa: PTH113  (Path.is_file raises for a long name)
        seen[findings.MISSING].append(str(entry.path))
        return replace(sample, fault=f"{entry.path} is missing.")
    try:
        header = inspect_image(entry.path, entry.size, needs_pixels=needs_pixels)
    except InputError as error:
        is_wrong_size = isinstance(error, WrongSizeError)
        seen[findings.WRONG_SIZE if is_wrong_size else findings.UNREADABLE].append(str(error))
        return replace(sample, fault=str(error))
    if header.is_animated:
        seen[findings.ANIMATED].append(entry.name)
    sample = replace(sample, size=header.size, digest=sha256_of(entry.path), levels=header.levels)
    if entry.annotations and not header.is_certain:
        stored = Size(*header.size[::-1]) if header.orientation >= 5 else header.size
        fits = [
            not any(_is_outside(x, s) for x in entry.annotations) for s in (header.size, stored)
        ]
        if not entry.in_fractions and fits == [False, True]:
            seen[findings.UNTURNED].append(entry.name)
            return replace(sample, size=stored, read=partial(read_image, entry.path, stored))
        seen[findings.TURNED].append(entry.name)
    return sample


def _check_shared_labels(entries: Sequence[Entry], seen: Examples) -> None:
    """Checks that a.jpg and a.png, which both have the labels in a.txt, show the same."""
    sharing = defaultdict(list)
    for entry in entries:
        if entry.label_file and entry.annotations:
            sharing[entry.label_file].append(entry)
    for file, (first, *others) in sharing.items():
        for other in others:
            is_copy = _look_alike(first.path, other.path)
            example = f"{first.name} and {other.name} ({file.name})"
            seen[findings.COPIES if is_copy else findings.SHARED_LABELS].append(example)


def _look_alike(*paths: Path) -> bool:
    try:
        images = [read_image(path) for path in paths]
    except InputError:
        return False
    size = _THUMBNAIL, _THUMBNAIL
    first, second = (cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in images)
    return bool(np.max(cv2.absdiff(first, second)) <= _COPY_DIFFERENCE)


def _placed(entry: Entry, size: Size, classes: int, seen: Examples) -> tuple[Annotation, ...]:
    """Returns the annotations of known classes, with their boxes in pixels."""
    seen[findings.UNKNOWN_CLASS] += entry.unknown_classes
    placed = []
    for annotation in entry.annotations:
        if annotation.category >= classes:
            seen[findings.UNKNOWN_CLASS].append(
                f"class {annotation.category} in {entry.name} (the classes are 0 to {classes - 1})"
            )
        elif entry.in_fractions:
            x, y, width, height = annotation.box
            box = x * size.width, y * size.height, width * size.width, height * size.height
            placed.append(replace(annotation, box=box, area=max(box[2], 0) * max(box[3], 0)))
        else:
            placed.append(annotation)
    return tuple(placed)


def _sound_boxes(
    name: str, annotations: Sequence[Annotation], is_coco: bool, seen: Examples
) -> tuple[Annotation, ...]:
    """Turns boxes that were drawn backwards, and leaves out those that no detector can match.

    A COCO file keeps them: its annotations may differ in their masks, and pycocotools counts them.
    """
    sound, earlier = [], set()
    for written in annotations:
        annotation, (x, y, width, height) = written, written.box
        if min(width, height) < -1 and width * height:  # -1 stands for "no box"
            seen[findings.BACKWARDS].append(_described(written, name))
            turned = Annotation.of_corners((x, x + width), (y, y + height), written.category)
            annotation = replace(written, box=turned.box, area=written.area or turned.area)
        kind, key = None, (annotation.box, annotation.category, annotation.counts)
        if min(annotation.box[2:]) <= 0:
            kind = findings.NO_AREA_IN_COCO if is_coco else findings.NO_AREA
        elif key in earlier:
            kind = findings.REPEATED_IN_COCO if is_coco else findings.REPEATED
        earlier.add(key)
        if kind:
            seen[kind].append(_described(annotation, name))
        if is_coco or not kind:
            sound.append(annotation)
    return tuple(sound)


def _described(annotation: Annotation, name: str) -> str:
    x, y, width, height = annotation.box
    return f"{width:g} x {height:g} at ({x:g}, {y:g}) in {name}"


def _is_outside(annotation: Annotation, size: Size) -> bool:
    x, y, width, height = annotation.box
    return max(-x, -y, x + width - size.width, y + height - size.height) > _SLACK


def _check_placement(inventory: Inventory, samples: Sequence[Sample], seen: Examples) -> None:
    """Counts the boxes that overhang their image, and refuses labels of other images' sizes."""
    total, astray = 0, []
    for sample in samples:
        total += len(sample.annotations)
        for annotation in sample.annotations:
            x, y, width, height = annotation.box
            if min(width, height) > 0 and _is_outside(annotation, sample.size):
                example = f"{_described(annotation, sample.name)} ({sample.size})"
                seen[findings.OUTSIDE].append(example)
                across, down = x + width / 2, y + height / 2
                if not (0 <= across <= sample.size.width and 0 <= down <= sample.size.height):
                    astray.append(example)
    is_many = len(astray) > max(total / 10, 5) or len(astray) > max(total / 2, 1)
    if is_many and not inventory.is_box_format_given:
        usual = {"coco": "xywh", "voc": "xyxy", "yolo": "cxcywh"}[inventory.format]
        raise InputError(
            f"{inventory.source}: {len(astray):,} of {total:,} boxes lie mostly outside their "
            f"image, such as {astray[0]}. Check that the images were not resized or cropped after "
            "labelling, and that x comes before y. If the boxes are right as they are, set "
            f"`dataset.box_format {usual}`."
        )


def _refuse_fractions(inventory: Inventory, samples: Sequence[Sample]) -> None:
    boxes = [
        annotation.box
        for sample in samples
        if min(sample.size) > 4
        for annotation in sample.annotations
    ]
    if boxes and all(max(box) < 1.5 for box in boxes) and any(max(box) > 0 for box in boxes):
        raise InputError(
            f"{inventory.source}: no box is larger than one pixel, so the coordinates seem to be "
            "normalised (0 to 1). This format needs pixels: multiply them by each image's width "
            "and height."
        )
