"""What a dataset's label files say, before any image has been decoded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from detection.data.dataset import Annotation, Category, Coverage, Fields, Id
from detection.structures import Size
from detection.utils.files import sha256_of


@dataclass
class Entry:
    id: Id
    name: str
    path: Path
    size: Size | None = None  # as annotated
    annotations: list[Annotation] = field(default_factory=list)
    unknown_classes: list[str] = field(default_factory=list)  # an example for each such object
    coverage: Coverage | None = None
    in_fractions: bool = False  # boxes are fractions of the image's sides
    label_file: Path | None = None
    unread_labels: str | None = None  # why a file that may hold its labels was not read
    fields: Fields = field(default_factory=dict)


@dataclass(frozen=True)
class Inventory:
    format: str
    layout: str
    entries: tuple[Entry, ...]
    categories: tuple[Category, ...] | None  # None if a category is just a class's number
    is_box_format_given: bool = False  # by the user, who has then vouched for the boxes
    field_names: frozenset[str] = frozenset()  # all that any object has
    objects_without_image: tuple[str, ...] = ()
    labels_without_image: tuple[str, ...] = ()
    unopened_images: tuple[str, ...] = ()
    unopened_labelled_images: tuple[str, ...] = ()
    misnamed_labels: tuple[str, ...] = ()  # which were read all the same
    source: str = ""  # with the split, it opens the same images again
    split: str = ""
    is_training_split: bool = False

    def without_labels(self) -> "Inventory":
        """Keeps only the images, and what is known of them."""
        entries = (Entry(x.id, x.name, x.path, x.size, fields=x.fields) for x in self.entries)
        layout = self.layout if self.format == "video" else ""
        return Inventory(
            self.format, layout, tuple(entries), None, source=self.source, split=self.split
        )


def without_copies(entries: Sequence[Entry], others: Iterable[Path]) -> tuple[Entry, ...]:
    """Leaves out the entries whose image is one of the files `others`, or a copy of one."""
    sizes, other_sizes = [_size(x.path) for x in entries], {x: _size(x) for x in others}
    shared = set(sizes).intersection(other_sizes.values()) - {0}  # so that few files are read
    digests = {sha256_of(path) for path, size in other_sizes.items() if size in shared}
    return tuple(
        entry
        for entry, size in zip(entries, sizes, strict=True)
        if size not in shared or sha256_of(entry.path) not in digests
    )


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
