"""The kinds of problem that the check of a dataset finds, and what the user is told of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from detection.data.dataset import Finding, Sample
from detection.utils.errors import InputError, counted, notify

_EXAMPLES = 3


@dataclass(frozen=True)
class Problem:
    name: str  # stored in result.json as Finding.kind
    consequence: str
    stops: bool = False  # it is an error, unless --skip-bad is given


Examples = dict[Problem, list[str]]

_NO_DETECTIONS = "A bad image is scored as having no detections."
_UNKNOWN = "An object of an unknown class or image is left out."
_LEFT_OUT = "They are left out."
_AS_IN_COCO = "They are scored as they are, as by pycocotools."
MISSING = Problem("missing images", _NO_DETECTIONS, stops=True)
UNREADABLE = Problem("unreadable images", _NO_DETECTIONS, stops=True)
WRONG_SIZE = Problem("images of another size than annotated", _NO_DETECTIONS, stops=True)
UNKNOWN_CLASS = Problem("objects of unknown classes", _UNKNOWN, stops=True)
UNKNOWN_IMAGE = Problem("objects in images that are not listed", _UNKNOWN, stops=True)
UNREAD_LABELS = Problem(
    "images whose labels may be in a file that is not read",
    "An image whose label file is not read counts as background.",
    stops=True,
)
SHARED_LABELS = Problem(
    "different images that share a label file",
    "Images that share a label file are each scored against it.",
    stops=True,
)
UNOPENED_LABELLED = Problem(
    "labelled images in formats that cannot be opened",
    "An image in such a format is left out.",
    stops=True,
)
MISNAMED_LABELS = Problem(
    "label files with another name or folder than their image", "They are read as its labels."
)
LONE_LABELS = Problem("label files without an image", _LEFT_OUT)
UNOPENED = Problem("images in formats that cannot be opened", _LEFT_OUT)
COPIES = Problem("copies of an image that share its label file", "Each copy is scored.")
OUTSIDE = Problem("boxes that reach outside their image", "They are scored as they are.")
BACKWARDS = Problem("boxes with a negative width or height", "They extend left or up from x, y.")
NO_AREA = Problem("boxes without area", _LEFT_OUT)
NO_AREA_IN_COCO = Problem(NO_AREA.name, _AS_IN_COCO)
REPEATED = Problem("boxes that are given twice", "Each counts once.")
REPEATED_IN_COCO = Problem(REPEATED.name, _AS_IN_COCO)
TURNED = Problem("images with an EXIF orientation", "They are rotated as a viewer shows them.")
UNTURNED = Problem(
    "images whose boxes fit only without their EXIF orientation", "They are not rotated."
)
ANIMATED = Problem("animated images", "The first frame is used, as labelling tools show it.")


def report(
    source: str, seen: Examples, samples: Sequence[Sample], skip_bad: bool
) -> tuple[Finding, ...]:
    """Raises InputError if any problem stops the run. Otherwise gives a notice for each."""
    found = {kind: Finding(kind.name, len(e), e[:_EXAMPLES]) for kind, e in seen.items() if e}
    has_images = not all(sample.fault for sample in samples)
    skipped = dict.fromkeys(kind.consequence for kind in found if kind.stops)
    if not has_images or (skipped and not skip_bad):
        lines = [f"{source} has errors. In the {counted(len(samples), 'image')} checked:"]
        for finding in found.values():
            lines.append(f"  {finding.kind}: {finding.count}")
            lines += [f"    {example}" for example in finding.examples]
        lines.append(
            f"Fix them, or add --skip-bad. With that flag: {' '.join(skipped)}"
            if has_images
            else "No image can be used. Check that the images are at the paths above."
        )
        raise InputError("\n".join(lines))
    for kind, finding in found.items():
        examples = "; ".join(example.rstrip(".") for example in finding.examples)
        notify(f"Found {kind.name}: {finding.count}. {kind.consequence} For example: {examples}.")
    return tuple(found.values())
