"""Checks a dataset's images and labels in one pass, before inference."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from detection.data.dataset import Annotation, Category, Dataset, Finding, Sample
from detection.data.images import WrongSizeError, inspect_image, read_image
from detection.data.inventory import Entry, Inventory
from detection.errors import InputError, counted, notify
from detection.files import sha256_of
from detection.progress import progress_bar
from detection.structures import Size

_EXAMPLES = 3
_SLACK = 1.0  # pixels by which rounding may push a box over the edge
_NOMINAL_SIZE = Size(640, 480)  # for the areas of objects whose image has no known size


@dataclass(frozen=True)
class _Kind:
    name: str  # stored in result.json as Finding.kind
    consequence: str
    stops: bool = False  # it is an error, unless --skip-bad is given


_NO_DETECTIONS = "Each is scored as an image with no detections."
_LEFT_OUT = "They are left out."
_AS_GIVEN = "They are scored as they are."
_MISSING = _Kind("missing images", _NO_DETECTIONS, stops=True)
_UNREADABLE = _Kind("unreadable images", _NO_DETECTIONS, stops=True)
_WRONG_SIZE = _Kind("images of another size than annotated", _NO_DETECTIONS, stops=True)
_UNKNOWN_CLASS = _Kind("objects of unknown classes", _LEFT_OUT, stops=True)
_UNKNOWN_IMAGE = _Kind("objects in images that are not listed", _LEFT_OUT, stops=True)
_LONE_LABELS = _Kind("label files without an image", _LEFT_OUT)
_OTHER_FORMAT = _Kind(
    "label files in another format", "They are not read, so their images count as background."
)
_OUTSIDE = _Kind("boxes that reach outside their image", _AS_GIVEN)
_NO_AREA = _Kind("boxes without area", _AS_GIVEN)
_REPEATED = _Kind("boxes that are given twice", _AS_GIVEN)
_TURNED = _Kind(
    "images with an EXIF orientation",
    "Their labels are assumed to refer to the rotated image, as a viewer shows it.",
)
_DIM = _Kind(
    "16-bit images that use 12 bits or fewer", "They look nearly black once converted to 8 bits."
)
_UNOPENED = _Kind("images in formats that cannot be opened", _LEFT_OUT)
_NAMESAKES = _Kind(
    "images that share a label file with another", "Each of them is scored against that file."
)

_Seen = dict[_Kind, list[str]]


def check_dataset(
    inventory: Inventory,
    entries: Sequence[Entry],
    *,
    class_names: Sequence[str] | None = None,
    skip_bad: bool = False,
    needs_images: bool = True,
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

    seen: _Seen = defaultdict(list)
    seen[_UNKNOWN_IMAGE] += inventory.objects_without_image
    seen[_LONE_LABELS] += inventory.labels_without_image
    seen[_OTHER_FORMAT] += inventory.labels_in_other_format
    seen[_UNOPENED] += inventory.unopened_images
    seen[_NAMESAKES] += inventory.images_sharing_labels
    samples = []
    for entry in progress_bar(entries, desc="Checking", unit="image", delay=1):
        size = entry.size or _NOMINAL_SIZE
        sample = Sample(entry.id, entry.name, size, (), partial(read_image, entry.path, entry.size))
        # Of an image that is only listed, nothing but its file says that it is in the dataset.
        is_only_listed = inventory.format == "voc" and not (entry.size or entry.annotations)
        is_opened = needs_images or inventory.in_fractions or is_only_listed
        sample = _check_image(entry, sample, seen) if is_opened else sample
        annotations = _placed(entry, sample.size, inventory.in_fractions, len(categories), seen)
        if entry.size or (is_opened and not sample.fault):
            _check_boxes(entry.name, annotations, sample.size, seen)
        samples.append(replace(sample, annotations=annotations, coverage=entry.coverage))

    if not inventory.in_fractions:
        _refuse_fractions(inventory, samples)
    taken = {sample.id for sample in samples}
    return Dataset(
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
        findings=_report(inventory.source, seen, samples, skip_bad),
    )


def _check_image(entry: Entry, sample: Sample, seen: _Seen) -> Sample:
    if not os.path.isfile(entry.path):  # noqa: PTH113  (Path.is_file raises for a long name)
        seen[_MISSING].append(str(entry.path))
        return replace(sample, fault=f"{entry.path} is missing.")
    try:
        header = inspect_image(entry.path, entry.size)
    except InputError as error:
        seen[_WRONG_SIZE if isinstance(error, WrongSizeError) else _UNREADABLE].append(str(error))
        return replace(sample, fault=str(error))
    if header.is_dim:
        seen[_DIM].append(entry.name)
    if entry.annotations and not header.is_certain:
        seen[_TURNED].append(entry.name)
    return replace(sample, size=header.size, digest=sha256_of(entry.path))


def _placed(
    entry: Entry, size: Size, in_fractions: bool, classes: int, seen: _Seen
) -> tuple[Annotation, ...]:
    """Returns the annotations of known classes, with their boxes in pixels."""
    seen[_UNKNOWN_CLASS] += entry.unknown_classes
    placed = []
    for annotation in entry.annotations:
        if annotation.category >= classes:
            seen[_UNKNOWN_CLASS].append(
                f"class {annotation.category} in {entry.name} (the classes are 0 to {classes - 1})"
            )
        elif in_fractions:
            x, y, width, height = annotation.box
            box = x * size.width, y * size.height, width * size.width, height * size.height
            placed.append(replace(annotation, box=box, area=max(box[2], 0) * max(box[3], 0)))
        else:
            placed.append(annotation)
    return tuple(placed)


def _check_boxes(name: str, annotations: Sequence[Annotation], size: Size, seen: _Seen) -> None:
    earlier = set()
    for annotation in annotations:
        x, y, width, height = box = annotation.box
        kind = None
        if min(width, height) <= 0:
            kind = _NO_AREA
        elif max(-x, -y, x + width - size.width, y + height - size.height) > _SLACK:
            kind = _OUTSIDE
        elif (box, annotation.category) in earlier:
            kind = _REPEATED
        earlier.add((box, annotation.category))
        if kind:
            seen[kind].append(f"{width:g} x {height:g} at ({x:g}, {y:g}) in {name} ({size})")


def _refuse_fractions(inventory: Inventory, samples: Sequence[Sample]) -> None:
    boxes = [
        annotation.box
        for sample in samples
        if min(sample.size) > 4
        for annotation in sample.annotations
    ]
    if boxes and all(0 < max(box) <= 1 for box in boxes):
        raise InputError(
            f"{inventory.source}: no box is larger than one pixel, so the coordinates seem to be "
            "normalised (0 to 1). This format needs pixels: multiply them by each image's width "
            "and height."
        )


def _report(
    source: str, seen: _Seen, samples: Sequence[Sample], skip_bad: bool
) -> tuple[Finding, ...]:
    found = {kind: Finding(kind.name, len(e), e[:_EXAMPLES]) for kind, e in seen.items() if e}
    has_images = not all(sample.fault for sample in samples)
    if not has_images or (not skip_bad and any(kind.stops for kind in found)):
        lines = [f"{source} has errors. In the {counted(len(samples), 'image')} checked:"]
        for finding in found.values():
            lines.append(f"  {finding.kind}: {finding.count}")
            lines += [f"    {example}" for example in finding.examples]
        lines.append(
            (
                "Fix them, or add --skip-bad. A bad image is then scored as having no detections, "
                "and an object of an unknown class or image is left out."
            )
            if has_images
            else "No image can be used. Check that the images are at the paths above."
        )
        raise InputError("\n".join(lines))
    for kind, finding in found.items():
        examples = "; ".join(example.rstrip(".") for example in finding.examples)
        notify(f"Found {kind.name}: {finding.count}. {kind.consequence} For example: {examples}.")
    if len(seen[_OUTSIDE]) > max(sum(len(sample.annotations) for sample in samples) / 4, 5):
        notify(
            "Many boxes reach outside their image, so the scores are probably wrong. Check that "
            "boxes have a width and a height, not corners (x1, y1, x2, y2), and that the images "
            "were not resized after labelling."
        )
    return tuple(found.values())
